"""Writes a small core of PyTorch's operators as upstream ops. The tracer decomposes the others.

A lowering takes the builder, the operator's fake result and its arguments, with values for tensors.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._ir import Builder, Scalar, UnsupportedError, Value, get_wide, is_dynamic

aten, prims = torch.ops.aten, torch.ops.prims
Lowering = Callable[..., Value | Sequence[Value]]
AnyLowering = TypeVar("AnyLowering", bound=Lowering)
LOWERINGS: dict[Any, Lowering] = {}


def _lowers(*ops: Any) -> Callable[[AnyLowering], AnyLowering]:
    def register(lowering: AnyLowering) -> AnyLowering:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


# Elementwise operators


def _elementwise(
    b: Builder,
    out: Tensor,
    operands: Sequence[Any],
    body: Callable[..., Scalar],
    dtypes: Sequence[torch.dtype] = (),
) -> Value:
    """`body` gets each tensor or number in its type of `dtypes`, by default the result's."""

    def compute(*elements: Scalar) -> Scalar:
        remaining = iter(elements)
        types = dtypes or [get_wide(out.dtype)] * len(operands)
        return body(
            *(
                b.convert(next(remaining), dtype) if isinstance(x, Value) else b.constant(x, dtype)
                for x, dtype in zip(operands, types, strict=True)
            )
        )

    values = [operand for operand in operands if isinstance(operand, Value)]
    return b.map(values, tuple(out.shape), out.dtype, compute)


_ARITHMETIC = {  # For floats, integers and booleans.
    "add": ("addf", "addi", "ori"),
    "sub": ("subf", "subi", "xori"),
    "mul": ("mulf", "muli", "andi"),
    "maximum": ("maximumf", "maxsi", "ori"),
    "minimum": ("minimumf", "minsi", "andi"),
}


def _arithmetic(b: Builder, name: str, x: Scalar, y: Scalar) -> Scalar:
    kind = 0 if x.dtype.is_floating_point else 2 if x.dtype == torch.bool else 1
    return b.apply(f"arith.{_ARITHMETIC[name][kind]}", x, y)


def _lower_arithmetic(name: str, b: Builder, out: Tensor, x: Any, y: Any, alpha: Any = 1) -> Value:
    def body(x: Scalar, y: Scalar) -> Scalar:
        if alpha != 1:
            y = _arithmetic(b, "mul", y, b.constant(alpha, y.dtype))
        return _arithmetic(b, name, x, y)

    return _elementwise(b, out, [x, y], body)


def _lower_simple(op: str, b: Builder, out: Tensor, *operands: Any) -> Value:
    return _elementwise(b, out, operands, partial(b.apply, op))


def _lower_comparison(relation: str, b: Builder, out: Tensor, x: Any, y: Any) -> Value:
    examples = [
        torch.empty([1] * min(v.rank, 1), dtype=v.dtype) if isinstance(v, Value) else v
        for v in (x, y)
    ]
    common = torch.result_type(*examples)
    return _elementwise(b, out, [x, y], partial(b.compare, relation), [common, common])


for _name in _ARITHMETIC:
    LOWERINGS[getattr(aten, _name)] = partial(_lower_arithmetic, _name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    LOWERINGS[getattr(aten, _name)] = partial(_lower_comparison, _name)
for _name in [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log1p",
    "sqrt",
    "rsqrt",
    "tanh",
    "erf",
    "sin",
    "cos",
    "floor",
    "ceil",
    "trunc",
]:
    LOWERINGS[getattr(aten, _name)] = partial(_lower_simple, f"math.{_name}")
for _name in ("and", "or", "xor"):
    for _kind in ("logical", "bitwise"):
        LOWERINGS[getattr(aten, f"{_kind}_{_name}")] = partial(_lower_simple, f"arith.{_name}i")
LOWERINGS[aten.round.default] = partial(_lower_simple, "math.roundeven")
LOWERINGS[aten.div.Tensor] = LOWERINGS[aten.div.Scalar] = partial(_lower_simple, "arith.divf")


@_lowers(aten.logical_not, aten.bitwise_not)
def _not(b: Builder, out: Tensor, x: Value) -> Value:
    return _lower_simple("arith.xori", b, out, x, -1)


@_lowers(aten.neg)
def _neg(b: Builder, out: Tensor, x: Value) -> Value:
    if out.is_floating_point():
        return _lower_simple("arith.negf", b, out, x)
    return _lower_simple("arith.subi", b, out, 0, x)


@_lowers(aten.abs)
def _abs(b: Builder, out: Tensor, x: Value) -> Value:
    return _lower_simple("math.absf" if out.is_floating_point() else "math.absi", b, out, x)


@_lowers(aten.reciprocal)
def _reciprocal(b: Builder, out: Tensor, x: Value) -> Value:
    return _lower_simple("arith.divf", b, out, 1, x)


@_lowers(aten.relu)
def _relu(b: Builder, out: Tensor, x: Value) -> Value:
    return _lower_arithmetic("maximum", b, out, x, 0)


def _times_sigmoid(b: Builder, factor: Scalar, x: Scalar) -> Scalar:
    exp = b.apply("math.exp", b.apply("arith.negf", x))
    return b.apply("arith.divf", factor, b.apply("arith.addf", exp, b.constant(1, x.dtype)))


@_lowers(aten.sigmoid)
def _sigmoid(b: Builder, out: Tensor, x: Value) -> Value:
    return _elementwise(b, out, [1, x], partial(_times_sigmoid, b))


@_lowers(aten.silu)
def _silu(b: Builder, out: Tensor, x: Value) -> Value:
    return _elementwise(b, out, [x], lambda x: _times_sigmoid(b, x, x))


@_lowers(aten.pow)
def _pow(b: Builder, out: Tensor, x: Any, power: Any) -> Value:
    if isinstance(power, int | float) and power in range(1, 9):
        multiply = partial(_arithmetic, b, "mul")
        return _elementwise(b, out, [x], lambda x: reduce(multiply, [x] * int(power)))
    if not out.is_floating_point():
        raise UnsupportedError("an integer's power must be a constant from 1 to 8")
    roots = {0.5: "math.sqrt", -0.5: "math.rsqrt"}
    if power in roots:
        return _lower_simple(roots[power], b, out, x)
    return _lower_simple("math.powf", b, out, x, power)


@_lowers(aten.where.self, prims.where)
def _where(b: Builder, out: Tensor, *operands: Any) -> Value:
    dtypes = [torch.bool, out.dtype, out.dtype]
    return _elementwise(b, out, operands, partial(b.apply, "arith.select"), dtypes)


@_lowers(aten.clamp, aten.clamp_min)
def _clamp(b: Builder, out: Tensor, x: Value, min: Any = None, max: Any = None) -> Value:
    """Selects, as PyTorch counts a value that equals a bound as inside."""
    bounds = {name: bound for name, bound in (("lt", min), ("gt", max)) if bound is not None}

    def body(x: Scalar, *limits: Scalar) -> Scalar:
        for relation, limit in zip(bounds, limits, strict=True):
            x = b.apply("arith.select", b.compare(relation, x, limit), limit, x)
        return x

    return _elementwise(b, out, [x, *bounds.values()], body)


@_lowers(aten.clamp_max)
def _clamp_max(b: Builder, out: Tensor, x: Value, max: Any) -> Value:
    return _clamp(b, out, x, None, max)


@_lowers(aten.hardtanh)
def _hardtanh(b: Builder, out: Tensor, x: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    return _elementwise(
        b,
        out,
        [x, min_val, max_val],
        lambda x, low, high: _arithmetic(b, "minimum", _arithmetic(b, "maximum", x, low), high),
    )


# Copies, constants and views


@_lowers(aten._to_copy, prims.convert_element_type, aten.clone, aten.alias, aten.lift_fresh)
def _copy(b: Builder, out: Tensor, x: Value, *_: Any, **__: Any) -> Value:
    return b.cast(x, out.dtype)


@_lowers(aten.copy)
def _overwrite(b: Builder, out: Tensor, _: Value, x: Value, *__: Any) -> Value:
    return b.cast(x, out.dtype) if str(x.shape) == str(tuple(out.shape)) else _expand(b, out, x)


@_lowers(aten.empty_like, aten.rand_like, aten.randn_like, aten.native_dropout)
def _refuse_noise(*_: Any, **__: Any) -> Value:
    raise UnsupportedError("dropout and other noise must come from functional.random")


@_lowers(aten.detach)
def _detach(b: Builder, out: Tensor, x: Value) -> Value:
    return b.detach(x)


def _lower_full(number: Any, b: Builder, out: Tensor, *arguments: Any, **_: Any) -> Value:
    """Without a `number`, it is the operator's last argument."""
    result = b.full(tuple(out.shape), arguments[-1] if number is None else number, out.dtype)
    if isinstance(like := arguments[0], Value) and str(like.shape) == str(result.shape):
        b.tie(like, result)
    return result


for _name, _number in (("zeros", 0), ("ones", 1), ("full", None)):
    for _form in ("{}", "{}_like", "new_{}"):
        LOWERINGS[getattr(aten, _form.format(_name))] = partial(_lower_full, _number)
LOWERINGS[aten.scalar_tensor] = partial(_lower_full, None)


@_lowers(aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
def _reshape(b: Builder, out: Tensor, x: Value, *_: Any) -> Value:
    return b.reshape(x, tuple(out.shape))


@_lowers(aten.expand)
def _expand(b: Builder, out: Tensor, x: Value, *_: Any, **__: Any) -> Value:
    return _elementwise(b, out, [x], lambda x: x, [x.dtype])


@_lowers(aten.permute)
def _permute(b: Builder, out: Tensor, x: Value, dims: Sequence[int]) -> Value:
    return b.permute(x, [axis % x.rank for axis in dims])


@_lowers(aten.t, aten.transpose)
def _transpose(b: Builder, out: Tensor, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return b.permute(x, order)


def _get_static_size(x: Value, axis: int) -> int:
    if is_dynamic(x.shape[axis]):
        raise UnsupportedError("a slice must take all the tokens")
    return int(x.shape[axis])


@_lowers(aten.slice)
def _slice(
    b: Builder, out: Tensor, x: Value, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> Value:
    if not start and step == 1 and (end is None or not is_dynamic(end) and end >= 2**62):
        return x
    taken = range(_get_static_size(x, dim))[start:end:step]
    return b.slice(x, dim % x.rank, taken.start, len(taken), step)


@_lowers(aten.select)
def _select(b: Builder, out: Tensor, x: Value, dim: int, index: int) -> Value:
    part = b.slice(x, dim % x.rank, index % _get_static_size(x, dim), 1)
    return b.reshape(part, tuple(out.shape))


@_lowers(aten.split, aten.split_with_sizes)
def _split(b: Builder, out: Sequence[Tensor], x: Value, _: Any, dim: int = 0) -> list[Value]:
    _get_static_size(x, dim)
    sizes = [part.shape[dim] for part in out]
    return [b.slice(x, dim % x.rank, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


# Reductions and products


def _lower_reduction(
    name: str, b: Builder, out: Tensor, x: Value, dim: Any = None, keepdim: bool = False, **_: Any
) -> Value:
    reduced = {axis % max(x.rank, 1) for axis in dim or range(x.rank)}
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    dtype = get_wide(out.dtype)
    if len(kept) == x.rank:
        return b.cast(x, out.dtype)
    if name != "add" and not dtype.is_floating_point:
        raise UnsupportedError("only floats have a maximum or a minimum")
    start = {"add": 0, "maximum": -math.inf, "minimum": math.inf}[name]
    total = b.generic(
        [(x, range(x.rank))],
        b.full(tuple(x.shape[axis] for axis in kept), start, dtype),
        kept,
        lambda x, total: _arithmetic(b, name, total, b.convert(x, dtype)),
    )
    return b.reshape(b.cast(total, out.dtype), tuple(out.shape))


LOWERINGS[aten.sum] = partial(_lower_reduction, "add")
LOWERINGS[aten.amax] = LOWERINGS[aten.max.default] = partial(_lower_reduction, "maximum")
LOWERINGS[aten.amin] = LOWERINGS[aten.min.default] = partial(_lower_reduction, "minimum")


def _lower_extremum(name: str, b: Builder, out: Any, x: Value, dim: int, *_: Any) -> list[Any]:
    """The indices have no value, which is an error only if they are used."""
    return [_lower_reduction(name, b, out[0], x, [dim]), None]


LOWERINGS[aten.max.dim] = partial(_lower_extremum, "maximum")
LOWERINGS[aten.min.dim] = partial(_lower_extremum, "minimum")


def _multiply(b: Builder, x: Value, w: Value) -> Value:
    """Gives the unrounded sums. Factors are read as they are stored, and widened in the loop."""
    dtype = get_wide(x.dtype)
    if not dtype.is_floating_point:
        raise UnsupportedError("only floats can be multiplied as matrices")
    stored, axes = (w.transposed, (1, 2)) if w.transposed else (w, (2, 1))

    def body(x: Scalar, w: Scalar, total: Scalar) -> Scalar:
        product = b.apply("arith.mulf", b.convert(x, dtype), b.convert(w, dtype))
        return b.apply("arith.addf", total, product)

    zeros = b.full((x.shape[0], w.shape[1]), 0, dtype)
    return b.generic(
        [(x.narrow or x, (0, 2)), (stored.narrow or stored, axes)], zeros, (0, 1), body
    )


def _round_product(b: Builder, sums: Value, dtype: torch.dtype) -> Value:
    result = b.cast(sums, dtype)
    result.unrounded = sums
    return result


@_lowers(aten.mm)
def _mm(b: Builder, out: Tensor, x: Value, w: Value, *_: Any) -> Value:
    return _round_product(b, _multiply(b, x, w), out.dtype)


@_lowers(aten.addmm.default)
def _addmm(
    b: Builder, out: Tensor, bias: Value, x: Value, w: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    if (beta, alpha) != (1, 1):
        raise UnsupportedError("'beta' and 'alpha' must be 1")
    sums = _multiply(b, x, w)
    total = b.map(
        [sums, bias],
        sums.shape,
        sums.dtype,
        lambda total, bias: b.apply("arith.addf", total, b.convert(bias, total.dtype)),
    )
    return _round_product(b, total, out.dtype)


# Operators for which PyTorch's own decompositions leave the core above, or differ in a gradient.


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    result = dtype or x.dtype
    count = math.prod(x.shape[axis] for axis in dim or range(x.dim()))
    return (x.sum(dim, keepdim, dtype=get_wide(result)) / count).to(result)


def _var(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    wide = x.to(get_wide(x.dtype))
    count = math.prod(x.shape[axis] for axis in dim or range(x.dim()))
    squares = (wide - wide.mean(dim, True)).square().sum(dim, keepdim)
    return (squares / (count - (1 if correction is None else correction))).to(x.dtype)


def _var_mean(x: Tensor, dim: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    return _var(x, dim, **options), _mean(x, dim, options.get("keepdim", False))


def _hardswish(x: Tensor) -> Tensor:
    wide = x.to(get_wide(x.dtype))
    return (wide * torch.nn.functional.relu6(wide + 3) / 6).to(x.dtype)


def _shift_by_maximum(x: Tensor, dim: int) -> Tensor:
    wide = x.to(get_wide(x.dtype))
    return wide - wide.detach().amax(dim, keepdim=True)


def _softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    powers = _shift_by_maximum(x, dim).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(torch.float32 if to_float else x.dtype)


def _log_softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    shifted = _shift_by_maximum(x, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result.to(torch.float32 if to_float else x.dtype)


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    wide = x.to(get_wide(x.dtype))
    shift = wide.detach().amax(dim, keepdim=True)
    shift = shift.where(shift.abs() < math.inf, 0)
    result = ((wide - shift).exp().sum(dim, keepdim=True).log() + shift).to(x.dtype)
    return result if keepdim else result.squeeze(dim)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.mean: _mean,
    aten.var.correction: _var,
    aten.var_mean.correction: _var_mean,
    aten.hardswish: _hardswish,
    aten.isnan: lambda x: x != x,
    aten.sign: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.logsumexp: _logsumexp,
    aten._softmax: _softmax,
    aten._log_softmax: _log_softmax,
}
