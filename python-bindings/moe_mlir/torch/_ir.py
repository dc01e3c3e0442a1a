"""Writes the text of one MLIR function."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any, TypeAlias

import torch

from .. import CompileError

Size: TypeAlias = Any  # An int, or a torch.SymInt for a number of rows that each call decides.
Shape: TypeAlias = tuple[Size, ...]
Axes: TypeAlias = Sequence[int]

ELEMENTS = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float64: "f64",
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}
_NO_ARITHMETIC = "a number of tokens can be used only as it is, with no arithmetic"


class UnsupportedError(CompileError):
    """A traced function does something that the compiler cannot express."""


def is_dynamic(size: Size) -> bool:
    return not isinstance(size, int)


def estimate(size: Size) -> int:
    """A number that `size` may stand for. Unlike `int`, it leaves a symbolic size free."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 2)))


def is_one(size: Size) -> bool:
    return not is_dynamic(size) and size == 1


def get_wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def format_element(dtype: torch.dtype) -> str:
    if dtype not in ELEMENTS:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return ELEMENTS[dtype]


def format_float(number: float, dtype: torch.dtype = torch.float64) -> str:
    """As bits, which also serves infinities and NaN."""
    if dtype == torch.float64:
        return "0x" + struct.pack(">d", number).hex()
    if abs(number) > torch.finfo(torch.float32).max:
        number *= float("inf")
    return "0x" + struct.pack(">f", number).hex()


@dataclass(eq=False)
class Value:
    """A tensor, with what later ops may use in its place."""

    name: str
    shape: Shape
    dtype: torch.dtype
    #: The arguments that it is computed from.
    sources: frozenset[int] = frozenset()
    #: This tensor with its last two axes swapped, if it was made from that.
    transposed: "Value | None" = None
    #: The same numbers in a narrower type.
    narrow: "Value | None" = None
    #: The f32 sums that were rounded to give this product.
    unrounded: "Value | None" = None

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        sizes = "".join("?x" if is_dynamic(size) else f"{size}x" for size in self.shape)
        return f"tensor<{sizes}{format_element(self.dtype)}>"


@dataclass
class Scalar:
    """An element, in the body of a `linalg.generic`."""

    name: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return format_element(self.dtype)


def join_types(values: Sequence[Value | Scalar]) -> str:
    return ", ".join(value.type for value in values)


def join_names(values: Sequence[object]) -> str:
    return ", ".join(map(str, values))


class Builder:
    def __init__(self, new_size: Callable[[], Size]) -> None:
        self.new_size = new_size
        self.arguments: list[Value] = []
        self.lines: list[str] = []
        #: Each set holds tensors whose numbers of rows are all static or all dynamic.
        self.ties: dict[Value, set[Value]] = {}
        #: The arguments that have an entry for each expert.
        self.per_expert: set[int] = set()
        #: The process group of the function's own exchanges.
        self.group = ""
        self._with_rows: list[Value] = []
        self._names = 0

    def _name(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def _value(self, shape: Sequence[Size], dtype: torch.dtype, sources: frozenset[int]) -> Value:
        if any(map(is_dynamic, shape[1:])):
            raise UnsupportedError("only a tensor's first size may depend on the number of tokens")
        value = Value(self._name(), tuple(shape), dtype, sources)
        if shape and is_dynamic(shape[0]):
            self._with_rows.append(value)
        return value

    def argument(self, shape: Shape, dtype: torch.dtype) -> Value:
        self.arguments.append(self._value(shape, dtype, frozenset([len(self.arguments)])))
        return self.arguments[-1]

    def emit(
        self, text: str, operands: Sequence[Value], *types: tuple[Shape, torch.dtype]
    ) -> list[Value]:
        """Appends an op. In `text`, `$type` stands for the type of its first result."""
        sources = frozenset[int]().union(*(operand.sources for operand in operands))
        results = [self._value(shape, dtype, sources) for shape, dtype in types]
        self.lines.append(f"{join_names(results)} = {text.replace('$type', results[0].type)}")
        return results

    def define(self, text: str) -> str:
        name = self._name()
        self.lines.append(f"{name} = {text}")
        return name

    def tie(self, *values: Value | None) -> None:
        tied = set().union(*(self.ties.get(v, {v}) for v in values if v is not None))
        self.ties.update(dict.fromkeys(tied, tied))

    def size(self, size: Size) -> str:
        """A size as an operand of a slice or a reshape."""
        if not is_dynamic(size):
            return str(size)
        for value in self._with_rows:
            if value.shape[0].node.expr == size.node.expr:
                zero = self.define("arith.constant 0 : index")
                return self.define(f"tensor.dim {value}, {zero} : {value.type}")
        raise UnsupportedError(_NO_ARITHMETIC)

    def scalar(self, text: str, dtype: torch.dtype) -> Scalar:
        return Scalar(self.define(text), dtype)

    def index(self, loop: int) -> str:
        return self.define(f"linalg.index {loop} : index")

    def constant(self, number: Any, dtype: torch.dtype) -> Scalar:
        if isinstance(number, torch.SymInt):
            count = f"arith.index_cast {self.size(number)} : index to i64"
            return self.convert(self.scalar(count, torch.int64), dtype)
        if not isinstance(number, int | float):
            raise UnsupportedError(_NO_ARITHMETIC)
        if get_wide(dtype) != dtype:
            return self.convert(self.constant(number, torch.float32), dtype)
        if dtype.is_floating_point:
            text = format_float(number, dtype)
        else:
            text = str(int(bool(number) if dtype == torch.bool else number))
        return self.scalar(f"arith.constant {text} : {format_element(dtype)}", dtype)

    def apply(self, op: str, *operands: Scalar) -> Scalar:
        """An op whose result has the type of its last operand."""
        return self.scalar(f"{op} {join_names(operands)} : {operands[-1].type}", operands[-1].dtype)

    def compare(self, relation: str, a: Scalar, b: Scalar) -> Scalar:
        """`relation` is eq, ne, lt, le, gt or ge. Only ne holds for NaN."""
        if a.dtype.is_floating_point:
            op = "arith.cmpf " + ("une" if relation == "ne" else f"o{relation}")
        else:
            sign = "" if relation in ("eq", "ne") else "u" if a.dtype == torch.bool else "s"
            op = f"arith.cmpi {sign}{relation}"
        return self.scalar(f"{op}, {a}, {b} : {a.type}", torch.bool)

    def convert(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        if x.dtype == dtype:
            return x
        if dtype == torch.bool:
            return self.compare("ne", x, self.constant(0, x.dtype))
        widens = dtype.itemsize > x.dtype.itemsize
        if x.dtype == torch.bool:
            op = "uitofp" if dtype.is_floating_point else "extui"
        elif not x.dtype.is_floating_point:
            op = "sitofp" if dtype.is_floating_point else "extsi" if widens else "trunci"
        elif not dtype.is_floating_point:
            op = "fptosi"
        elif dtype.itemsize == x.dtype.itemsize:
            return self.convert(self.convert(x, torch.float32), dtype)
        else:
            op = "extf" if widens else "truncf"
        return self.scalar(f"arith.{op} {x} : {x.type} to {format_element(dtype)}", dtype)

    def empty(self, shape: Shape, dtype: torch.dtype) -> Value:
        sizes = join_names([self.size(size) for size in shape if is_dynamic(size)])
        return self.emit(f"tensor.empty({sizes}) : $type", [], (shape, dtype))[0]

    def full(self, shape: Shape, number: Any, dtype: torch.dtype) -> Value:
        element, init = self.constant(number, dtype), self.empty(shape, dtype)
        text = f"linalg.fill ins({element} : {element.type}) outs({init} : $type) -> $type"
        return self.emit(text, [], (shape, dtype))[0]

    def generic(
        self,
        inputs: Sequence[tuple[Value, Axes]],
        init: Value,
        axes: Axes,
        body: Callable[..., Scalar],
    ) -> Value:
        """Loops that are not among the result's `axes` reduce, and `body` then gets the sum too."""
        values = [value for value, _ in inputs]
        maps = [*(loops for _, loops in inputs), axes]
        loops = range(1 + max((loop for each in maps for loop in each), default=-1))
        elements = [Scalar(self._name(), value.dtype) for value in (*values, init)]
        outer, self.lines = self.lines, []
        last = body(*(elements if len(loops) > len(axes) else elements[:-1]))
        inner, self.lines = self.lines, outer

        def dims(numbers: Axes) -> str:
            return join_names([f"d{number}" for number in numbers])

        indexing = join_names([f"affine_map<({dims(loops)}) -> ({dims(each)})>" for each in maps])
        kinds = join_names(['"parallel"' if loop in axes else '"reduction"' for loop in loops])
        ins = f"ins({join_names(values)} : {join_types(values)}) " if values else ""
        text = "\n    ".join(
            [
                f"linalg.generic {{indexing_maps = [{indexing}], iterator_types = [{kinds}]}}",
                f"{ins}outs({init} : $type) {{",
                f"^bb0({join_names([f'{element}: {element.type}' for element in elements])}):",
                *inner,
                f"linalg.yield {last} : {last.type}",
                "} -> $type",
            ]
        )
        (result,) = self.emit(text, values, (init.shape, init.dtype))
        if axes:
            along = [value for value, loops in inputs if loops and loops[0] == axes[0]]
            if is_one(result.shape[0]):
                # One row may be one token's, or be meant for all tokens.
                along = [v for v in along if v in self.ties.get(self.arguments[0], ())] or along[:1]
            self.tie(result, *along)
        return result

    def map(
        self, inputs: Sequence[Value], shape: Shape, dtype: torch.dtype, body: Callable[..., Scalar]
    ) -> Value:
        """An elementwise op, whose inputs broadcast as in PyTorch."""

        def broadcast(value: Value) -> tuple[Value, Axes]:
            first = len(shape) - value.rank
            kept = [
                axis
                for axis, size in enumerate(value.shape)
                if not is_one(size) or is_one(shape[first + axis])
            ]
            sizes = tuple(value.shape[axis] for axis in kept)
            return self.reshape(value, sizes), [first + axis for axis in kept]

        return self.generic(
            [broadcast(value) for value in inputs],
            self.empty(shape, dtype),
            range(len(shape)),
            lambda *elements: self.convert(body(*elements), dtype),
        )

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        if x.narrow and x.narrow.dtype == dtype:
            return x.narrow
        if x.transposed:
            return self.transpose(self.cast(x.transposed, dtype))
        result = self.map([x], x.shape, dtype, lambda element: element)
        if dtype == get_wide(x.dtype):
            result.narrow, result.unrounded = x, x.unrounded
        return result

    def detach(self, x: Value) -> Value:
        if not x.dtype.is_floating_point:
            return x
        if x.transposed:
            return self.transpose(self.detach(x.transposed))
        (result,) = self.emit(f"moe.detach {x} : $type", [x], (x.shape, x.dtype))
        self.tie(x, result)
        return result

    def permute(self, x: Value, order: Axes) -> Value:
        axes = list(range(x.rank))
        if list(order) == axes:
            return x
        swaps_last = list(order) == [*axes[:-2], *axes[:-3:-1]]
        if swaps_last and x.transposed:
            return x.transposed
        init = self.empty(tuple(x.shape[axis] for axis in order), x.dtype)
        result = self.generic([(x, [order.index(a) for a in axes])], init, axes, lambda e: e)
        result.transposed = x if swaps_last else None
        return result

    def transpose(self, x: Value) -> Value:
        return self.permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Keeps the outer and inner axes that agree, and goes through one axis for the others."""
        old, new = [str(size) for size in x.shape], [str(size) for size in shape]
        if old == new:
            return x
        shorter = min(len(old), len(new))
        kept = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
        outer = max(min(kept, shorter - 1), 0)
        inner = 0
        while outer + inner + 1 < shorter and old[-1 - inner] == new[-1 - inner]:
            inner += 1
        middle = outer + inner + 1 if shorter else 0

        def group(rank: int) -> list[list[int]]:
            edges = [*range(outer + 1), *range(rank - inner, rank + 1)] if middle else []
            return [list(range(first, end)) for first, end in pairwise(edges)]

        result = x
        if x.rank > middle:
            sizes = tuple(math.prod(x.shape[axis] for axis in axes) for axes in group(x.rank))
            text = f"tensor.collapse_shape {x} {group(x.rank)} : {x.type} into $type"
            (result,) = self.emit(text, [x], (sizes, x.dtype))
        if len(shape) > middle:
            text = (
                f"tensor.expand_shape {result} {group(len(shape))} output_shape "
                f"[{join_names([self.size(size) for size in shape])}] : {result.type} into $type"
            )
            (result,) = self.emit(text, [x], (shape, x.dtype))
        if kept or min(x.rank, len(shape)) > 1:
            self.tie(x, result)
        return result

    def slice(self, x: Value, axis: int, first: int, count: int, step: int = 1) -> Value:
        if x.transposed:
            stored = {x.rank - 1: x.rank - 2, x.rank - 2: x.rank - 1}.get(axis, axis)
            return self.transpose(self.slice(x.transposed, stored, first, count, step))

        def place(value: Size, others: Sequence[Size]) -> Shape:
            return (*others[:axis], value, *others[axis + 1 :])

        shape = place(count, x.shape)
        lists = place(first, [0] * x.rank), map(self.size, shape), place(step, [1] * x.rank)
        ranges = " ".join(f"[{join_names(list(each))}]" for each in lists)
        text = f"tensor.extract_slice {x}{ranges} : {x.type} to $type"
        (result,) = self.emit(text, [x], (shape, x.dtype))
        if axis:
            self.tie(x, result)
        return result

    def finish(self, results: Sequence[Value]) -> str:
        arguments = join_names([f"{value}: {value.type}" for value in self.arguments])
        lines = [
            f"func.func @layer({arguments}) -> ({join_types(results)}) {{",
            *self.lines,
            f"return {join_names(results)} : {join_types(results)}",
        ]
        return "\n  ".join(lines) + "\n}\n"
