"""Writes the ops of the `moe` dialect. Their verifiers check the operands and options."""

from collections.abc import Callable
from typing import Any

import torch

from ._ir import Builder, Scalar, Shape, Value, format_float, join_names, join_types
from ._ranks import find_group

#: The operands that have a row for each token or route.
ROW_OPERANDS = frozenset(
    [
        "logits",
        "mask",
        "sample_noise",
        "given_ids",
        "drop_keys",
        "x",
        "ids",
        "weights",
        "rows",
        "slots",
        "like",
    ]
)
_FLOAT_OPTIONS = {
    "epsilon": torch.float32,
    "p": torch.float32,
    "scale": torch.float32,
    "from": torch.float32,
    "to": torch.float32,
    "capacity_factor": torch.float64,
    "eval_capacity_factor": torch.float64,
}
_GATE_DEFAULTS = {"drop": "choice_then_position", "group_score": "max"}


def _format_options(options: dict[str, Any]) -> str:
    words = []
    for name, option in options.items():
        if isinstance(option, Value):
            words.append(f"{name}({option} : {option.type})")
        elif option is True:
            words.append(name)
        elif option is not None and option is not False:
            is_float = name in _FLOAT_OPTIONS
            words += [name, format_float(option, _FLOAT_OPTIONS[name]) if is_float else str(option)]
    return " ".join(words)


def _expect_rank(rank: int, **operands: Value) -> None:
    for name, value in operands.items():
        if value.rank != rank:
            raise ValueError(f"'{name}' must have {rank} axes, but it has {value.rank}")


def _present(*values: Value | None) -> list[Value]:
    return [value for value in values if value]


def _to_int32(b: Builder, indices: Value) -> Value:
    """Saturates, so that what is out of range stays so."""
    if indices.dtype != torch.int64:
        return indices

    def saturate(index: Scalar) -> Scalar:
        index = b.apply("arith.maxsi", index, b.constant(-(2**31), torch.int64))
        return b.apply("arith.minsi", index, b.constant(2**31 - 1, torch.int64))

    return b.map([indices], indices.shape, torch.int32, saturate)


def gate(
    b: Builder, logits: Value, top_k: int, returns: tuple[str, ...], **options: Any
) -> list[Value]:
    _expect_rank(2, logits=logits)
    logits = logits.unrounded or logits
    routes = (logits.shape[0], max(top_k, 1))
    extras: dict[str, tuple[Shape, torch.dtype]] = {
        "chosen_ids": (routes, torch.int32),
        "counts": (logits.shape[1:], torch.int32),
    }
    words = _format_options(
        {name: option for name, option in options.items() if option != _GATE_DEFAULTS.get(name)}
    )
    if returns:
        words += f" returns({', '.join(returns)})"
    results = b.emit(
        f"moe.gate {logits} top_k {top_k} {words} : {logits.type}",
        [logits],
        (routes, torch.int32),
        (routes, torch.float32),
        *(extras.get(name, ((), torch.float32)) for name in returns),
    )
    b.tie(
        logits,
        *(result for result in results if result.rank == 2),
        *(option for name, option in options.items() if name in ROW_OPERANDS),
    )
    return results


def dispatch(b: Builder, x: Value, ids: Value, weights: Value | None, experts: int) -> list[Value]:
    _expect_rank(2, x=x, ids=ids)
    operands = _present(x, ids, weights)
    words = _format_options({"weights": weights and weights.name, "experts": experts})
    rows, counts, slots = b.emit(
        f"moe.dispatch {x} by {ids} {words} : {join_types(operands)}",
        operands,
        ((x.shape[0] * ids.shape[1], x.shape[1]), x.dtype),
        ((max(experts, 1),), torch.int32),
        ((x.shape[0], ids.shape[1]), torch.int32),
    )
    b.tie(*operands, rows, slots)
    return [rows, counts, slots]


def _multiply_in_f64(
    b: Builder, rows: Value, weight: Value, counts: Value, bias: Value | None, layout: str
) -> Value:
    """The dialect sums in f32, so these are plain loops that look each row's expert up."""
    experts, *sides = weight.shape
    width, depth = sides if layout == "out_in" else sides[::-1]
    if depth != rows.shape[1] or bias and bias.shape != (experts, width):
        raise ValueError(f"cannot multiply and add {join_types(_present(rows, weight, bias))}")

    def count_from_one() -> Scalar:
        index = b.scalar(f"arith.index_cast {b.index(0)} : index to i32", torch.int32)
        return b.convert(b.apply("arith.addi", index, b.constant(1, torch.int32)), torch.float32)

    # A product of ones checks the counts, and gives each row its expert's number, or 0 if dead.
    table = b.generic([], b.empty((experts, 1, 1), torch.float32), range(3), count_from_one)
    ones = b.full((rows.shape[0], 1), 1, torch.float32)
    numbers = b.reshape(_multiply(b, ones, table, counts, None, layout), rows.shape[:1])

    def if_live(number: Scalar, x: Scalar) -> Scalar:
        live = b.convert(number, torch.bool)
        return b.apply("arith.select", live, x, b.constant(0, x.dtype))

    def look_up(tensor: Value, number: Scalar, *loops: int) -> Scalar:
        one = b.constant(1, torch.int32)
        number = b.apply("arith.maxsi", b.convert(number, torch.int32), one)
        expert = b.define(f"arith.index_cast {b.apply('arith.subi', number, one)} : i32 to index")
        place = join_names([expert, *map(b.index, loops)])
        element = b.scalar(f"tensor.extract {tensor}[{place}] : {tensor.type}", tensor.dtype)
        return b.convert(element, torch.float64)

    def add_product(x: Scalar, number: Scalar, total: Scalar) -> Scalar:
        factor = look_up(weight, number, *((1, 2) if layout == "out_in" else (2, 1)))
        return b.apply("arith.addf", total, b.apply("arith.mulf", if_live(number, x), factor))

    def finish(total: Scalar, number: Scalar) -> Scalar:
        if bias:
            total = b.apply("arith.addf", total, look_up(bias, number, 1))
        return if_live(number, total)

    zeros = b.full((rows.shape[0], width), 0, torch.float64)
    sums = b.generic([(rows, (0, 2)), (numbers, (0,))], zeros, (0, 1), add_product)
    return b.generic([(sums, (0, 1)), (numbers, (0,))], zeros, (0, 1), finish)


def _multiply(
    b: Builder, rows: Value, weight: Value, counts: Value, bias: Value | None, layout: str
) -> Value:
    counts = _to_int32(b, counts)
    shape = (rows.shape[0], weight.shape[1 if layout == "out_in" else 2])
    words = _format_options({"groups": counts.name, "bias": bias and bias.name, "layout": layout})
    types = join_types(_present(rows, weight, bias))
    text = f"moe.expert_matmul {rows}, {weight} {words} : {types}"
    return b.emit(text, [rows], (shape, rows.dtype))[0]


def expert_matmul(
    b: Builder, rows: Value, weight: Value, counts: Value, bias: Value | None, layout: str
) -> list[Value]:
    _expect_rank(2, rows=rows)
    _expect_rank(3, weight=weight)
    _expect_rank(1, counts=counts)
    if counts.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"'counts' must be int32 or int64, but they are {counts.dtype}")
    if layout not in ("out_in", "in_out"):
        raise ValueError(f"'layout' must be 'out_in' or 'in_out', but it is {layout!r}")
    for value in _present(weight, bias):
        b.per_expert |= value.sources
    if torch.is_autocast_enabled("cpu") and rows.dtype != torch.float64:
        rows, weight = (b.cast(v, torch.get_autocast_dtype("cpu")) for v in (rows, weight))
    if weight.transposed:
        weight, layout = weight.transposed, "in_out" if layout == "out_in" else "out_in"
    multiply = _multiply_in_f64 if rows.dtype == torch.float64 else _multiply
    result = multiply(b, rows, weight, counts, bias, layout)
    b.tie(rows, result)
    return [result]


def combine(b: Builder, rows: Value, slots: Value, weights: Value | None) -> list[Value]:
    _expect_rank(2, rows=rows, slots=slots)
    slots = _to_int32(b, slots)
    operands = _present(rows, slots, weights)
    words = _format_options({"weights": weights and weights.name})
    (result,) = b.emit(
        f"moe.combine {rows} at {slots} {words} : {join_types(operands)}",
        operands,
        ((slots.shape[0], rows.shape[1]), rows.dtype),
    )
    b.tie(*operands, result)
    return [result]


def mask(b: Builder, x: Value, mask: Value) -> list[Value]:
    (result,) = b.emit(f"moe.mask {x} by {mask} : {join_types([x, mask])}", [x], (x.shape, x.dtype))
    b.tie(x, mask, result)
    return [result]


def random(
    b: Builder,
    seed: Value,
    like: Value,
    gumbel: bool,
    low: float | None,
    high: float | None,
    stream: int,
) -> list[Value]:
    words = _format_options({"from": low, "to": high, "stream": stream})
    text = f"moe.random {'gumbel ' * gumbel}{seed} like {like} {words} : {join_types([seed, like])}"
    (result,) = b.emit(text, [seed], (like.shape, torch.float32))
    b.tie(like, result)
    return [result]


def all_to_all(
    b: Builder, rows: Value, counts: Value, like: Value | None, group: str
) -> list[Value]:
    """With `like` the rows go back, and become as many as it has."""
    _expect_rank(2, rows=rows)
    _expect_rank(1, counts=counts)
    if b.group not in ("", group):
        raise ValueError("the exchanges of one function must all have the same group")
    b.group, ranks = group, find_group(group).size()
    counts = _to_int32(b, counts)
    operands, size, experts = f"{rows}, {counts}", rows.shape[0], counts.shape[0]
    if like:
        size = like.shape[0]
        operands = f"back {operands} size {b.size(size)}"
    elif ranks > 1:
        size, experts = b.new_size(), experts // ranks
    results = b.emit(
        f"moe.all_to_all {operands} ranks {ranks} : {join_types([rows, counts])}",
        [rows],
        ((size, rows.shape[1]), rows.dtype),
        ((experts,), torch.int32),
    )
    b.tie(rows, like, results[0])
    return results


LAYER_OPS: dict[str, Callable[..., list[Value]]] = {
    op.__name__: op for op in (gate, dispatch, expert_matmul, combine, mask, random, all_to_all)
}
