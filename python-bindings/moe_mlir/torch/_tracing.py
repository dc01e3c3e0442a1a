"""Runs a PyTorch function on fake tensors, and writes each operator that it calls as IR."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ._aten import DECOMPOSITIONS, LOWERINGS
from ._ir import Builder, UnsupportedError, Value
from ._layer_ops import LAYER_OPS


class Argument(NamedTuple):
    """All that a trace depends on of a tensor. A first size of None is dynamic."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    #: Whether the IR takes it with its last two axes swapped, as it lies in memory.
    transposed: bool = False


@dataclass(frozen=True)
class Trace:
    ir: str
    gives_tuple: bool
    #: The arguments whose rows the ops tie to those of the first.
    tied: Collection[int]
    per_expert: Collection[int]
    group: str


class _Current(threading.local):
    tracer: "Tracer | None" = None


current = _Current()
_one_at_a_time = threading.Lock()  # Entering a mode also sets some global flags.


def _look_up(table: dict[Any, Any], op: Any) -> Any:
    return table.get(op) or table.get(op.overloadpacket)


class Tracer(TorchDispatchMode):
    def __init__(self, faking: FakeTensorMode) -> None:
        super().__init__()
        self._faking = faking

        def new_size() -> Any:
            size = faking.shape_env.create_unbacked_symint()
            torch._check(size >= 0)
            return size

        self.builder = Builder(new_size)
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._aliases = Counter[int]()
        self._paused = False

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _bind(self, tensor: Tensor, value: Value) -> Tensor:
        if id(tensor) not in self._values:
            self._aliases[tensor.untyped_storage()._cdata] += 1
        self._values[id(tensor)] = tensor, value
        return tensor

    def _make(self, value: Value) -> Tensor:
        with self._pause():
            return self._bind(torch.empty(value.shape, dtype=value.dtype), value)

    def get_value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            if getattr(tensor, "fake_mode", None) is self._faking:
                raise UnsupportedError("the indices of a maximum or a minimum are not supported")
            raise UnsupportedError(
                f"the function closes over a tensor of shape {list(tensor.shape)}; "
                "pass it as an argument"
            )
        return self._values[id(tensor)][1]

    def add_argument(self, argument: Argument) -> Tensor:
        b = self.builder
        shape = tuple(b.new_size() if size is None else size for size in argument.shape)
        if argument.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        value = b.argument(shape, torch.int8 if argument.dtype == torch.bool else argument.dtype)
        b.tie(value)
        value = b.cast(value, argument.dtype)
        tensor = self._make(b.transpose(value) if argument.transposed else value)
        self._aliases[tensor.untyped_storage()._cdata] += 1  # The caller's.
        return tensor

    def _follow_grad_mode(self, value: Value) -> Value:
        if torch.is_grad_enabled():
            return value
        if not torch._C._is_fwd_grad_enabled():
            raise UnsupportedError("an autograd.Function or inference mode cannot be traced")
        return self.builder.detach(value)

    def apply_layer_op(self, name: str, operands: dict[str, Any]) -> tuple[Tensor, ...]:
        results = LAYER_OPS[name](self.builder, **tree_map_only(Tensor, self.get_value, operands))
        return tuple(self._make(self._follow_grad_mode(result)) for result in results)

    def _apply_in_place(self, op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
        if packet in (None, op.overloadpacket) or torch.Tag.inplace_view in op.tags:
            raise UnsupportedError("it writes to a tensor")
        if not torch.is_grad_enabled():
            raise UnsupportedError("it writes to a tensor under torch.no_grad()")
        value = self.get_value(target)
        if self._aliases[target.untyped_storage()._cdata] > 1:
            raise UnsupportedError("it writes to an argument, or to a tensor that has views")
        with self:
            value = self.get_value(packet(target, *args, **kwargs).to(value.dtype))
        return self._bind(target, value)

    def _apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._lift(args[0])
        if op._schema.is_mutable:
            return self._apply_in_place(op, *args, **kwargs)
        if lowering := _look_up(LOWERINGS, op):
            operands, options = tree_map_only(Tensor, self.get_value, (args, kwargs))
            out = op(*args, **kwargs)
            values = lowering(self.builder, out, *operands, **options)
            for tensor, value in zip(tree_leaves(out), tree_leaves(values), strict=True):
                if value:
                    self._bind(tensor, self._follow_grad_mode(value))
            return out
        with self:
            out = (_look_up(DECOMPOSITIONS, op) or op.decompose)(*args, **kwargs)
            if out is NotImplemented and op in decomposition_table:
                out = decomposition_table[op](*args, **kwargs)
        if out is NotImplemented:
            raise UnsupportedError("the compiler has no such op")
        return out

    def _lift(self, literal: Tensor) -> Tensor:
        """What `torch.tensor(2.0)` makes."""
        if literal.numel() != 1:
            raise UnsupportedError("a constant of several numbers must be passed as an argument")
        with _disable_current_modes():
            number = literal.item()
        return self._make(self.builder.full(tuple(literal.shape), number, literal.dtype))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused or op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        try:
            return self._apply(op, args, kwargs or {})
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot compile {op}: {error}") from None


def _forget_sizes() -> None:
    """ShapeEnv's methods remember their calls without limit, and so every trace."""
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


def _trace(
    function: Callable[..., Any], arguments: Sequence[Argument], autocast: torch.dtype | None
) -> Trace:
    casting = torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False)
    faking = FakeTensorMode(shape_env=ShapeEnv())
    faking.cache_enabled = False  # Its cache is global, and would keep every trace's sizes.
    current.tracer = tracer = Tracer(faking)
    try:
        with faking, tracer, casting:
            returned = function(*map(tracer.add_argument, arguments))
    except GuardOnDataDependentSymNode as error:
        raise UnsupportedError("the function branches on the number of tokens") from error
    finally:
        _forget_sizes()
    gives_tuple = isinstance(returned, tuple | list)
    results = returned if gives_tuple else [returned]
    if not results or not all(isinstance(r, Tensor) and r.dtype != torch.bool for r in results):
        raise UnsupportedError("the function must return a tensor of numbers, or a tuple of them")
    b = tracer.builder
    return Trace(
        ir=b.finish([tracer.get_value(result) for result in results]),
        gives_tuple=gives_tuple,
        tied=[i for i, value in enumerate(b.arguments) if value in b.ties[b.arguments[0]]],
        per_expert=b.per_expert,
        group=b.group,
    )


def trace(
    function: Callable[..., Any], arguments: Sequence[Argument], autocast: torch.dtype | None = None
) -> Trace:
    if current.tracer:
        raise UnsupportedError("a function that is being traced cannot start another trace")
    # PyTorch keeps its modes for each thread. A new one has none of the caller's, who may be in
    # inference mode, in a checkpoint or in a trace of PyTorch's own. But export's modes are global.
    with _one_at_a_time, _disable_current_modes(), ThreadPoolExecutor(1) as thread:
        return thread.submit(_trace, function, arguments, autocast).result()
