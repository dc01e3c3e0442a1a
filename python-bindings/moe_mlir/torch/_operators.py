"""The torch.library operators. Each carries its IR, so a graph needs nothing else to run.

`call` is what graphs record. When it runs, it asks `forward` to prepare the gradients of just the
arguments that then need one.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from .. import ArgumentError, Function, TensorInfo
from ._ir import DTYPES, Shape, Size, estimate, is_dynamic
from ._program import GRADIENT, Program, count_own_results, get_device, name_gradients, name_tensors

_library = torch.library.Library("moe_mlir", "DEF")
_library.define("call(str program, Tensor[] arguments) -> Tensor[]")
# With gradients, the results are followed by the saved tensors, and by an empty one whose first
# size is the step's bound on received rows.
_library.define("forward(str program, int[] wrt, Tensor[] arguments) -> Tensor[]")
_library.define(
    "backward(str program, int[] wrt, Tensor[] arguments, Tensor bound, SymInt[] rows) -> Tensor[]"
)
ops = torch.ops.moe_mlir


def _get_functions(program: str, wrt: Sequence[int], tensors: Sequence[Tensor]) -> list[Function]:
    device = get_device(tensors)
    # Every target gives the same shapes, so fake tensors can do without theirs.
    if device.type == "meta" or device.type == "cuda" and not torch.cuda.is_available():
        device = torch.device("cpu")
    return Program.load(program).get_functions(device, tuple(wrt))


def _call(program: str, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    is_differentiable = torch.is_grad_enabled() and Program.load(program).gives_floats
    wrt = [i for i, tensor in enumerate(arguments) if is_differentiable and tensor.requires_grad]
    results: Sequence[Tensor] = ops.forward.default(program, wrt, arguments)
    if wrt and is_dynamic(bound := results[-1].shape[0]):
        # Tracers expect to find each new size in a result, but this one may stay with autograd.
        bound.node.shape_env.ignorable_fresh_unbacked_symbols.append(bound.node.expr)
    return results[: count_own_results(_get_functions(program, wrt, arguments)[0])]


def _forward(program: str, wrt: Sequence[int], arguments: Sequence[Tensor]) -> list[Tensor]:
    function, loaded = _get_functions(program, wrt, arguments)[0], Program.load(program)
    if not wrt:
        return loaded.run(function, arguments)
    bound = loaded.count_receive_rows(function, arguments)
    return [*loaded.run(function, arguments, bound), arguments[0].new_empty((bound, 0))]


def _backward(
    program: str, wrt: Sequence[int], arguments: Sequence[Tensor], bound: Tensor, rows: Any
) -> list[Tensor]:
    function = _get_functions(program, wrt, [bound])[1]
    return Program.load(program).run(function, arguments, bound.shape[0])


def _list_dynamic(infos: Sequence[TensorInfo]) -> list[int]:
    return [i for i, info in enumerate(infos) if None in info.shape]


def _make_fake(info: TensorInfo, rows: Size, like: Tensor) -> Tensor:
    shape = [rows if size is None else size for size in info.shape]
    return like.new_empty(shape, dtype=DTYPES[info.dtype])


def _ask_shapes(function: Function, shapes: Sequence[Shape], bound: int) -> list[Shape] | None:
    try:
        return function.result_shapes(*shapes, receive_rows=bound)
    except ArgumentError:
        return None


def _find_bound(function: Function, arguments: Sequence[Tensor], is_saved: bool) -> Size:
    """The bound on received rows: an argument's rows if they go back, or else a new size."""
    shapes = [tuple(map(estimate, argument.shape)) for argument in arguments]
    if without := _ask_shapes(function, shapes, 0):
        shows = is_saved or without != _ask_shapes(function, shapes, 1)
        return torch.library.get_ctx().new_dynamic_size() if shows else 0
    rows = (argument.shape[0] for argument in arguments if argument.dim())
    return next((size for size in rows if _ask_shapes(function, shapes, estimate(size))), 0)


def _find_rows(function: Function, arguments: Sequence[Tensor], bound: Size) -> dict[int, Size]:
    """Each dynamic result has a multiple of some argument's rows, or of `bound`.

    The module gives only numbers. So ask it with ever more of those sizes not set to 0.
    """
    shapes = [tuple(map(estimate, argument.shape)) for argument in arguments]
    function.result_shapes(*shapes, receive_rows=estimate(bound))  # Reports what does not fit.
    sizes = {i: arguments[i].shape[0] for i in _list_dynamic(function.arguments)} | {-1: bound}
    numbers = {i: estimate(size) for i, size in sizes.items() if estimate(size)}
    results, rows = _list_dynamic(function.results), dict[int, Size]()
    for count in range(len(numbers)):
        for kept in combinations(numbers, count + 1):
            emptied = sizes.keys() - kept
            probe = [(0, *shape[1:]) if i in emptied else shape for i, shape in enumerate(shapes)]
            answer = _ask_shapes(function, probe, numbers[-1] if -1 in kept else 0)
            for result in results:
                if answer and (number := answer[result][0]):
                    source = next(i for i in kept if number % numbers[i] == 0)
                    rows.setdefault(result, sizes[source] * (number // numbers[source]))
            if len(rows) == len(results):
                return rows
    return rows


def _fake_forward(program: str, wrt: Sequence[int], arguments: Sequence[Tensor]) -> list[Tensor]:
    function, like = _get_functions(program, wrt, arguments)[0], arguments[0]
    bound = _find_bound(function, arguments, bool(wrt)) if Program.load(program).is_ragged else 0
    rows = _find_rows(function, arguments, bound)
    results = [_make_fake(info, rows.get(i, 0), like) for i, info in enumerate(function.results)]
    return [*results, like.new_empty((bound, 0))] if wrt else results


def _fake_backward(
    program: str, wrt: Sequence[int], arguments: Any, bound: Tensor, rows: Sequence[Size]
) -> list[Tensor]:
    function = _get_functions(program, wrt, [bound])[1]
    return [_make_fake(info, n, bound) for info, n in zip(function.results, rows, strict=True)]


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.program, ctx.wrt, arguments = inputs
    ctx.count = len(arguments)
    if not ctx.wrt:
        return
    ctx.functions = forward, backward = _get_functions(*inputs)
    own = count_own_results(forward)
    ctx.results = [(result.shape, result.dtype, result.device) for result in output[:own]]
    ctx.rows = [arguments[i].shape[0] if arguments[i].dim() else 0 for i in ctx.wrt]
    available = name_tensors(forward, arguments, output[:-1])
    ctx.names = [info.name for info in backward.arguments if info.name in available]
    ctx.save_for_backward(output[-1], *(available[name] for name in ctx.names))
    ctx.mark_non_differentiable(*output[own:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_mlir has no double backward, so create_graph must be False")
    if missing := [i for i in range(ctx.count) if ctx.needs_input_grad[2][i] and i not in ctx.wrt]:
        raise RuntimeError(f"this graph was made when arguments {missing} needed no gradient")
    forward, backward = ctx.functions
    bound, *saved = ctx.saved_tensors
    named = dict(zip(ctx.names, saved, strict=True))
    named |= name_gradients(forward, gradients, ctx.results)
    operands = [named[info.name] for info in backward.arguments]
    results = ops.backward.default(ctx.program, ctx.wrt, operands, bound, ctx.rows)
    found = {info.name: result for info, result in zip(backward.results, results, strict=True)}
    return None, None, [found.get(GRADIENT + info.name) for info in forward.arguments]


_library.impl("call", _call, "CompositeImplicitAutograd")
_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("moe_mlir::forward", _fake_forward, lib=_library)
torch.library.register_fake("moe_mlir::backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "moe_mlir::forward", _differentiate, setup_context=_save, lib=_library
)
