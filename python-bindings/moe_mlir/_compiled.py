"""Compiled modules."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from . import _runtime
from ._errors import ArgumentError, InvalidModuleError
from ._files import publish
from ._function import Function
from ._ir import FilePath


class Grid(NamedTuple):
    """Rank e * tensor + t holds run number e of the experts, and slice t of each."""

    expert: int
    tensor: int
    sequence: bool


class CompiledModule:
    """Native code, as moe-compile writes it: load only what you trust."""

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._handle = _runtime.Module(code)
        self.functions = {each.name: Function(each) for each in self._handle.list_functions()}
        self.target = self._handle.target
        self.grid = Grid(*self._handle.grid)

    @property
    def source(self) -> str:
        """The IR that it was compiled from."""
        return self._handle.source

    def __repr__(self) -> str:
        return f"<CompiledModule for {self.target}: {', '.join(self.functions)}>"

    def __reduce__(self) -> tuple[type[CompiledModule], tuple[bytes]]:
        return CompiledModule, (self._code,)

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            raise KeyError(f"there is no function {name!r}, but {', '.join(self.functions)}")
        return self.functions[name]

    def __call__(self, /, *tensors: Any, **options: Any) -> Any:
        """Calls the only function."""
        if len(self.functions) != 1:
            raise ArgumentError(f"choose a function by its name: {', '.join(self.functions)}")
        [function] = self.functions.values()
        return function(*tensors, **options)

    def save(self, path: FilePath) -> None:
        publish(Path(path), self._code)

    def prepare(self, gpu: int = 0) -> None:
        """Loads the kernels on a GPU, which must be done before a graph is captured."""
        self._handle.prepare(gpu)

    def check_faults(self, gpu: int = 0, stream: int = 0) -> None:
        """Waits for a CUDA stream, and raises the faults that the kernels have met."""
        self._handle.check_faults(gpu, stream)


def load(path: FilePath) -> CompiledModule:
    """Loads what `save` or moe-compile wrote."""
    try:
        return CompiledModule(Path(path).read_bytes())
    except InvalidModuleError as error:
        raise InvalidModuleError(f"{path}: {error}") from None
