from collections.abc import Sequence

class IR:
    def print(self, generic: bool, /) -> bytes: ...
    def run_passes(self, pipeline: str, /) -> None: ...
    def compile(self, target: str, gpu: int, tuning_path: str, output: int, /) -> bytes: ...

def parse(source: bytes, /) -> IR: ...
def import_layer(
    config: str,
    tensors: Sequence[tuple[str, str, Sequence[int]]],
    layer: int,
    stack: str,
    prefix: str | None,
    dtype: str | None,
    router_logits: bool,
    as_module: bool,
    training: bool,
) -> IR: ...
