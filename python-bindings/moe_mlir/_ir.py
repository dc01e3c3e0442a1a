"""Modules of IR. The compiler is loaded when the first one is made."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, get_args

from ._errors import CompileError

if TYPE_CHECKING:
    from ._compiler import IR

# In the order of MoeOutput, which starts with the module itself.
Listing = Literal["llvm", "ptx", "plan"]
FilePath = str | os.PathLike[str]


class Module:
    """Verified IR, as `parse` and `import_layer` give it. `str` prints it."""

    def __init__(self, ir: IR) -> None:
        self._ir = ir

    def __str__(self) -> str:
        return self.format()

    def format(self, *, generic: bool = False) -> str:
        """The generic form can be read by MLIR tools that do not know the dialect."""
        return self._ir.print(generic).decode()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return parse, (str(self),)

    def run_passes(self, pipeline: str) -> Module:
        """Runs passes in place, as moe-opt names them. A failure changes nothing."""
        self._ir.run_passes(pipeline)
        return self

    def emit(self, kind: Listing, target: str = "cpu", *, gpu: int = 0) -> str:
        """Shows the generated code, as moe-compile's --emit does."""
        kinds = get_args(Listing)
        if kind not in kinds:
            raise CompileError(f"cannot emit {kind!r}; the kinds are {', '.join(kinds)}")
        return self._ir.compile(target, gpu, "", 1 + kinds.index(kind)).decode()

    def _compile(self, target: str, gpu: int, tuning: FilePath | None) -> bytes:
        return self._ir.compile(target, gpu, os.fspath(tuning or ""), 0)


def encode(source: Module | str | bytes) -> bytes:
    if isinstance(source, Module | str):
        return str(source).encode()
    if isinstance(source, bytes):
        return source
    raise TypeError(f"IR is a Module, text or bytecode, not a {type(source).__name__}")


def parse(source: str | bytes) -> Module:
    """Parses and verifies MLIR text or bytecode."""
    from . import _compiler

    return Module(_compiler.parse(encode(source)))


def import_layer(
    config: str,
    tensors: Mapping[str, tuple[str, Sequence[int]]] | None = None,
    *,
    layer: int = 0,
    stack: str = "",
    prefix: str | None = None,
    dtype: str | None = None,
    router_logits: bool = False,
    as_module: bool = False,
    training: bool = False,
) -> Module:
    """Describes an MoE block of a Hugging Face model, as moe-import does.

    `config` is the text of config.json. `tensors` maps the weights' names to (dtype, shape).
    """
    from . import _compiler

    weights = [(name, element, list(shape)) for name, (element, shape) in (tensors or {}).items()]
    return Module(
        _compiler.import_layer(
            config, weights, layer, stack, prefix, dtype, router_logits, as_module, training
        )
    )
