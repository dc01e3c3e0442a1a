"""Callables on PyTorch's tensors, which choose a program for each kind of call."""

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from .. import CompileError, Function, parse
from ._ir import estimate
from ._layer_ops import ROW_OPERANDS
from ._operators import ops
from ._program import Program, Step, get_device, make_readable
from ._ranks import Parallel, get_group_name
from ._signature import Signature
from ._tracing import Argument, Trace, current, trace

_POLICIES = ("none", "activation", "elementwise")
_PLAIN = (Tensor, torch.nn.Parameter)
_MAX_REMEMBERED_CALLS = 256
# torch.compile can hold a string in its graph, but no callable of ours.
_by_handle: weakref.WeakValueDictionary[str, "Compiled"] = weakref.WeakValueDictionary()
_handles = itertools.count()


@dataclass(frozen=True)
class _Variant:
    program: Program
    #: The IR for one device.
    ir: str
    arguments: tuple[Argument, ...]
    #: None if the number of results decides.
    gives_tuple: bool | None = None

    def arrange(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors as the program takes them."""
        return [
            tensor.mT if argument.transposed else tensor
            for tensor, argument in zip(tensors, self.arguments, strict=True)
        ]

    def wrap(self, results: Sequence[Tensor]) -> Any:
        return tuple(results) if self.gives_tuple or len(results) != 1 else results[0]


def _get_autocast(tensor: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _describe(tensor: Tensor) -> Argument:
    """Reads symbolic sizes without fixing them."""
    shape, strides = tuple(map(estimate, tensor.shape)), tuple(map(estimate, tensor.stride()))
    transposed = len(shape) > 1 and min(shape[-2:]) > 1 and strides[-2:] == (1, shape[-2])
    return Argument(shape, tensor.dtype, transposed)


def _with_dynamic_rows(
    arguments: Sequence[Argument], dynamic: Collection[int]
) -> tuple[Argument, ...]:
    return tuple(
        Argument((None, *each.shape[1:]), each.dtype) if i in dynamic and each.shape else each
        for i, each in enumerate(arguments)
    )


def _needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, a mode or a subclass has to see the call."""
    wants_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _PLAIN or wants_gradients and tensor.requires_grad:
            return True
    return bool(
        tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def _dispatch(program: Program, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if forward_ad._current_level >= 0:
        raise RuntimeError("moe_mlir has no forward-mode gradients")
    return ops.call.default(program.text, tensors)  # type: ignore[no-any-return]


class Compiled:
    """What `compile` and `from_ir` give: a differentiable callable on tensors, by position."""

    def __init__(self, recompute: str, parallel: Parallel | None) -> None:
        if recompute not in _POLICIES:
            raise ValueError(f"'recompute' must be one of {_POLICIES}, but it is {recompute!r}")
        self._recompute, self._parallel = recompute, parallel
        self._variants: dict[Any, _Variant] = {}
        self._calls: dict[Any, tuple[_Variant, Function, bool]] = {}
        self._handle = f"compiled{next(_handles)}"
        _by_handle[self._handle] = self

    def __deepcopy__(self, memo: Any) -> "Compiled":
        return self

    def __call__(self, *tensors: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _call_in_graph(self._handle, *tensors)
        return self._call(tensors)

    def ir(self, *tensors: Tensor) -> str:
        """The IR for one device, without compiling it. The tensors may be meta tensors."""
        return self._choose(tensors, in_place=False).ir

    def freeze(self, *examples: Tensor) -> "Frozen":
        """The function for inference on packed weights. The examples may be meta tensors."""
        return Frozen(self._choose(examples, in_place=False))

    def start(self, *tensors: Tensor) -> Step:
        """Runs the forward pass of a step for the tensors that require gradients."""
        variant = self._choose(tensors)
        wrt = tuple(i for i, tensor in enumerate(tensors) if tensor.requires_grad)
        if not wrt:
            raise ValueError("a step needs a tensor that requires a gradient")
        transposed = [i for i, argument in enumerate(variant.arguments) if argument.transposed]
        operands = variant.arrange([tensor.detach() for tensor in tensors])
        return Step(variant.program, operands, wrt, transposed)

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        if not tensors or _needs_dispatcher(tensors):
            variant = self._choose(tensors)
            return variant.wrap(_dispatch(variant.program, variant.arrange(tensors)))
        device = get_device(tensors)
        key = (
            device,
            _get_autocast(tensors[0]),
            *[(t.shape, t.stride(), t.dtype) for t in tensors],
        )
        if (known := self._calls.get(key)) is None:
            if len(self._calls) >= _MAX_REMEMBERED_CALLS:
                self._calls.clear()
            variant = self._choose(tensors)
            known = self._calls[key] = (
                variant,
                variant.program.get_functions(device)[0],
                any(argument.transposed for argument in variant.arguments),
            )
        variant, function, transposes = known
        operands = variant.arrange(tensors) if transposes else tensors
        return variant.wrap(variant.program.run(function, operands))

    def _choose(self, tensors: Sequence[Tensor], in_place: bool = True) -> _Variant:
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            kinds = [type(tensor).__name__ for tensor in tensors]
            raise TypeError(f"a compiled function takes one or more tensors, but got {kinds}")
        arguments = [_describe(tensor) for tensor in tensors]
        if not in_place:
            arguments = [argument._replace(transposed=False) for argument in arguments]
        variant = self._find_variant(arguments, _get_autocast(tensors[0]))
        for tensor, argument in zip(tensors, variant.arguments, strict=True):
            for size, expected in zip(tensor.shape, argument.shape, strict=True):
                if expected is not None:
                    int(size)  # A graph with symbolic sizes now holds for this one alone.
        return variant

    def _find_variant(
        self, arguments: Sequence[Argument], autocast: torch.dtype | None
    ) -> _Variant:
        raise NotImplementedError

    def _make_program(self, ir: str, names: Sequence[str] = (), group: str = "") -> Program:
        options = Program.Options(ir, names, self._recompute, group=group)
        if parallel := self._parallel:
            options = options._replace(
                ir=str(parse(ir).run_passes(parallel.partition_pass)),
                pipeline=parallel.pipeline_pass,
                group=get_group_name(parallel.group),
            )
        return Program.create(options)


class _FromIR(Compiled):
    def __init__(self, text: str, recompute: str, parallel: Parallel | None) -> None:
        super().__init__(recompute, parallel)
        self._text, self._signature = text, Signature(parse(text))

    def __reduce__(self) -> tuple[Any, ...]:
        return _FromIR, (self._text, self._recompute, self._parallel)

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        if len(tensors) == len(self._signature.arguments) and _get_autocast(tensors[0]):
            tensors = [
                tensor.to(declared.dtype) if tensor.is_floating_point() else tensor
                for tensor, declared in zip(tensors, self._signature.arguments, strict=True)
            ]
        return super()._call(tensors)

    def _find_variant(
        self, arguments: Sequence[Argument], autocast: torch.dtype | None
    ) -> _Variant:
        declared = self._signature.arguments
        if len(arguments) != len(declared):
            raise TypeError(f"the function takes {len(declared)} tensors, but got {len(arguments)}")
        dynamic = [i for i, argument in enumerate(declared) if None in argument.shape]
        key = _with_dynamic_rows(arguments, dynamic)
        if key not in self._variants:
            transposed = [
                i for i, each in enumerate(key) if each.transposed and len(declared[i].shape) > 1
            ]
            ir = self._signature.transpose(transposed)
            program = self._make_program(ir, [argument.name for argument in declared])
            self._variants[key] = _Variant(program, ir, key)
        return self._variants[key]


def _multiply_size(argument: Argument, axis: int, factor: int) -> Argument:
    sizes = [size and size * factor if i == axis else size for i, size in enumerate(argument.shape)]
    return argument._replace(shape=tuple(sizes))


def _find_tensor_axes(ir: str, arguments: Sequence[Argument]) -> dict[int, int]:
    """Asks the partitioner which axes it cuts, of a layer that is as narrow as one rank's.

    Any number of slices that divides those widths gives the same answer.
    """
    sizes = {size for argument in arguments for size in argument.shape if size}
    errors = []
    for slices in range(2, max(sizes) + 1):
        if any(size % slices == 0 for size in sizes):
            passes = f"moe-partition{{tensor-parallel={slices}}}"
            try:
                cut = Signature(parse(ir).run_passes(passes)).arguments
            except CompileError as error:
                errors.append(error)
            else:
                return {i: a.tensor_axis for i, a in enumerate(cut) if a.tensor_axis is not None}
    raise errors[0]


class _Traced(Compiled):
    def __init__(
        self,
        function: Callable[..., Any],
        recompute: str,
        parallel: Parallel | None,
        dynamic: Collection[int] | None,
    ) -> None:
        super().__init__(recompute, parallel)
        self._function, self._dynamic = function, dynamic
        self._choices = [] if dynamic is None else [tuple(dynamic)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Traced, (self._function, self._recompute, self._parallel, self._dynamic)

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        if current.tracer:
            return self._function(*tensors)
        return super()._call(tensors)

    def _find_variant(
        self, arguments: Sequence[Argument], autocast: torch.dtype | None
    ) -> _Variant:
        for dynamic in self._choices:
            if variant := self._variants.get((_with_dynamic_rows(arguments, dynamic), autocast)):
                return variant
        dynamic = self._find_dynamic(arguments, autocast)
        local = _with_dynamic_rows(arguments, dynamic)
        traced = self._trace(self._make_whole(local, autocast), autocast)
        program = self._make_program(traced.ir, group=traced.group)
        variant = _Variant(program, traced.ir, local, traced.gives_tuple)
        self._variants[local, autocast] = variant
        if dynamic not in self._choices:
            self._choices.append(dynamic)
        return variant

    def _trace(self, arguments: Sequence[Argument], autocast: torch.dtype | None) -> Trace:
        return trace(self._function, arguments, autocast)

    def _find_dynamic(
        self, arguments: Sequence[Argument], autocast: torch.dtype | None
    ) -> tuple[int, ...]:
        if self._dynamic is not None:
            return tuple(self._dynamic)
        # PyTorch's decompositions take short cuts for empty tensors.
        examples = [a._replace(shape=tuple(size or 2 for size in a.shape)) for a in arguments]
        return tuple(self._trace(examples, autocast).tied)

    def _make_whole(
        self, local: Sequence[Argument], autocast: torch.dtype | None
    ) -> Sequence[Argument]:
        """The arguments of the layer on one device, from those of a rank."""
        whole, parallel = list(local), self._parallel
        if parallel and parallel.expert > 1:
            for i in self._trace(local, autocast).per_expert:
                whole[i] = _multiply_size(whole[i], 0, parallel.expert)
        if parallel and parallel.tensor > 1:
            narrow = [argument._replace(transposed=False) for argument in whole]
            for i, axis in _find_tensor_axes(self._trace(narrow, autocast).ir, narrow).items():
                whole[i] = _multiply_size(whole[i], axis, parallel.tensor)
        return whole


class Frozen:
    """A function for inference, whose weights may be packed copies. It gives no gradients."""

    def __init__(self, variant: _Variant) -> None:
        self._variant, self._text = variant, variant.program.text

    def __deepcopy__(self, memo: Any) -> "Frozen":
        return self

    def pack(self, position: int, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """A snapshot of an argument, in the layout that is fastest on its device.

        With `out`, which an earlier call gave, the snapshot is renewed in place.
        """
        function = self._variant.program.get_functions(tensor.device)[0]
        tensor = tensor.detach()
        if function.arguments[position].packed_shape:
            increment_version([] if out is None else [out])
            return function.pack(position, make_readable(tensor), out=out)
        if out is None:
            return tensor.clone(memory_format=torch.contiguous_format)
        return out.copy_(tensor)

    def __call__(self, *tensors: Tensor, out: Tensor | Sequence[Tensor] | None = None) -> Any:
        """Takes all the weights as `pack` gave them, or none. Writes the results to `out`."""
        outs = [out] if isinstance(out, Tensor) else out
        if torch.compiler.is_compiling():
            results = ops.call.default(self._text, [tensor.detach() for tensor in tensors])
            if outs:
                results = [o.copy_(result) for o, result in zip(outs, results, strict=True)]
            return self._variant.wrap(results)
        program = self._variant.program
        function = program.get_functions(get_device(tensors))[0]
        if outs:
            increment_version(outs)
        return self._variant.wrap(program.run(function, tensors, out=outs))


@overload
def compile(function: Callable[..., Any], /, **options: Any) -> Compiled: ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    recompute: str = "elementwise",
    parallel: Parallel | None = None,
    dynamic: Collection[int] | None = None,
) -> Any:
    """Compiles a function of tensors as one fused module, with its backward pass.

    `dynamic` lists the arguments whose first size may change from call to call. By default they
    are the first argument and those that the ops tie to it.
    """
    if fn is None:
        return partial(compile, recompute=recompute, parallel=parallel, dynamic=dynamic)
    return _Traced(fn, recompute, parallel, dynamic)


_load_ir = lru_cache(maxsize=64)(_FromIR)


def from_ir(
    text: str, *, recompute: str = "elementwise", parallel: Parallel | None = None
) -> Compiled:
    """The one public function of some IR. With `parallel` the tensors are one rank's."""
    if torch.compiler.is_dynamo_compiling() and parallel is None:
        return partial(_call_ir_in_graph, text, recompute)  # type: ignore[return-value]
    if parallel:  # The cache would keep its group alive.
        return _FromIR(str(text), recompute, parallel)
    return _load_ir(str(text), recompute, None)


@lru_cache(maxsize=256, typed=True)
def _compile_op(name: str, keys: tuple[str, ...], **options: Any) -> Compiled:
    def apply(*tensors: Tensor) -> Any:
        return apply_op(name, **dict(zip(keys, tensors, strict=True)), **options)

    return compile(apply, dynamic=[i for i, key in enumerate(keys) if key in ROW_OPERANDS])


@torch.compiler.allow_in_graph
def apply_op(name: str, **operands: Any) -> tuple[Tensor, ...]:
    """Adds an op of the dialect to the function that is being traced, or runs it alone."""
    if current.tracer:
        return current.tracer.apply_layer_op(name, operands)
    tensors, options = {}, {}
    for key, operand in operands.items():
        if isinstance(operand, Tensor):
            tensors[key] = operand
        elif isinstance(operand, torch.SymInt | torch.SymFloat):
            options[key] = int(operand) if isinstance(operand, torch.SymInt) else float(operand)
        else:
            options[key] = operand
    return _compile_op(name, tuple(tensors), **options)._call(list(tensors.values()))  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph
def _call_in_graph(handle: str, *tensors: Tensor) -> Any:
    return _by_handle[handle]._call(tensors)


@torch.compiler.allow_in_graph
def _call_ir_in_graph(text: str, recompute: str, *tensors: Tensor) -> Any:
    return _load_ir(text, recompute, None)._call(tensors)
