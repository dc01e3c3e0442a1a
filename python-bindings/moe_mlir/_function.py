"""The functions of a compiled module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _runtime
from ._communicator import Communicator
from ._errors import ArgumentError

Shape = tuple[int, ...]

# In the order of MoeHolding.
_HOLDINGS = ("whole", "tokens", "local", "partial", "seed")


@dataclass(frozen=True)
class Placement:
    """What a rank holds of a tensor: its kind, and the axes that are cut over the grid's."""

    kind: str
    expert_axis: int | None
    tensor_axis: int | None
    blocks: int


@dataclass(frozen=True)
class TensorInfo:
    """An argument or a result. A dynamic size is None."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    packed_shape: Shape | None
    placement: Placement


def _unless_negative(number: int) -> int | None:
    return None if number < 0 else number


def _describe(description: _runtime._Description) -> TensorInfo:
    name, dtype, shape, packed_shape, (kind, expert_axis, tensor_axis, blocks) = description
    axes = _unless_negative(expert_axis), _unless_negative(tensor_axis)
    return TensorInfo(
        name,
        dtype,
        tuple(map(_unless_negative, shape)),
        packed_shape if all(packed_shape) else None,
        Placement(_HOLDINGS[kind], *axes, blocks),
    )


def _get_shapes(shapes_or_tensors: Sequence[Any]) -> list[list[int]]:
    return [list(map(int, getattr(each, "shape", each))) for each in shapes_or_tensors]


class Function:
    """Runs on DLPack tensors. Any number of threads may call it at once."""

    def __init__(self, handle: _runtime.Function) -> None:
        self._handle = handle
        self.name = handle.name
        #: In a training step, the name of the function that runs before this one.
        self.follows = handle.follows
        arguments, results = handle.describe()
        self.arguments = tuple(map(_describe, arguments))
        self.results = tuple(map(_describe, results))

    def __repr__(self) -> str:
        arguments, results = (
            ", ".join(f"{each.name}: {each.dtype}{list(each.shape)}" for each in tensors)
            for tensors in (self.arguments, self.results)
        )
        return f"<Function {self.name}({arguments}) -> ({results})>"

    def __call__(
        self,
        /,
        *tensors: Any,
        out: Any = None,
        workspace: Any = None,
        stream: int | None = None,
        threads: int = 0,
        communicator: Communicator | None = None,
        receive_rows: int | None = None,
        **by_name: Any,
    ) -> Any:
        """Gives the only result, or a tuple of them. `out` has the same form."""
        results = self.run(
            self._bind(tensors, by_name) if by_name else tensors,
            out=out if out is None or isinstance(out, list | tuple) else (out,),
            workspace=workspace,
            stream=stream,
            threads=threads,
            communicator=communicator,
            receive_rows=receive_rows,
        )
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self,
        tensors: Sequence[Any],
        *,
        out: Sequence[Any] | None = None,
        workspace: Any = None,
        stream: int | None = None,
        threads: int = 0,
        communicator: Communicator | None = None,
        receive_rows: int | None = None,
    ) -> list[Any]:
        """As a call, from a sequence to a list. Results that are None in `out` are allocated."""
        ranks = None if communicator is None else communicator._handle
        return self._handle.run(tensors, out, workspace, stream, threads, ranks, receive_rows)

    def result_shapes(self, *shapes_or_tensors: Any, receive_rows: int = 0) -> list[Shape]:
        return self._handle.get_result_shapes(_get_shapes(shapes_or_tensors), receive_rows)

    def workspace_bytes(
        self, *shapes_or_tensors: Any, threads: int = 0, receive_rows: int = 0
    ) -> int:
        shapes = _get_shapes(shapes_or_tensors)
        return self._handle.get_workspace_size(shapes, threads, receive_rows)

    def receive_rows(self, *shapes_or_tensors: Any, communicator: Communicator) -> int:
        """Collective. A bound that suffices for any routing, or 0 if none is needed."""
        return self._handle.get_receive_rows(_get_shapes(shapes_or_tensors), communicator._handle)

    def can_overwrite(self, result: int | str, argument: int | str) -> bool:
        """Whether the result may be written to the very memory of the argument."""
        return self._handle.can_overwrite(
            self._find("result", self.results, result),
            self._find("argument", self.arguments, argument),
        )

    def pack(
        self,
        argument: int | str,
        weights: Any,
        *,
        first: int = 0,
        out: Any = None,
        threads: int = 0,
    ) -> Any:
        """Lays weights out for the CPU. They may be some experts only, from number `first` on."""
        index = self._find("argument", self.arguments, argument)
        return self._handle.pack(index, weights, first, out, threads)

    def _find(self, kind: str, tensors: Sequence[TensorInfo], key: int | str) -> int:
        for index, tensor in enumerate(tensors):
            if key in (index, tensor.name):
                return index
        names = ", ".join(tensor.name for tensor in tensors)
        raise ArgumentError(f"function '{self.name}' has no {kind} {key!r}, but {names}")

    def _bind(self, tensors: tuple[Any, ...], by_name: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = [argument.name for argument in self.arguments[len(tensors) :]]
        if by_name.keys() != set(rest):
            for name in by_name:
                if self._find("argument", self.arguments, name) < len(tensors):
                    raise ArgumentError(f"argument '{name}' is given twice")
            missing = ", ".join(repr(name) for name in rest if name not in by_name)
            raise ArgumentError(f"function '{self.name}' also needs {missing}")
        return (*tensors, *[by_name[name] for name in rest])


def release_workspace() -> None:
    """Frees the scratch memory that this thread keeps for calls on the CPU."""
    _runtime.Function.release_workspace()
