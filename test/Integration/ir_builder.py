"""Writes one function of `moe` and upstream ops as text, with a method for each op."""

from dataclasses import dataclass
from functools import partialmethod

import ml_dtypes
import numpy as np

DTYPES = {
    "f32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "i32": np.int32,
    "i64": np.int64,
}


@dataclass(frozen=True)
class Tensor:
    """An SSA value. A first size of None is dynamic."""

    name: str
    shape: tuple
    dtype: str

    def __str__(self):
        return self.name

    @property
    def type(self):
        sizes = ["?" if size is None else str(size) for size in self.shape]
        return f"tensor<{'x'.join([*sizes, self.dtype])}>"


@dataclass(frozen=True)
class Scalar:
    """An f32 in the body of a linalg.generic. Arithmetic on it writes ops."""

    function: "Function"
    name: str

    def apply(self, op, *others):
        operands = [self.name, *(self.function.scalar(other).name for other in others)]
        return Scalar(self.function, self.function.emit(f"{op} {', '.join(operands)} : f32"))

    __add__ = partialmethod(apply, "arith.addf")
    __sub__ = partialmethod(apply, "arith.subf")
    __mul__ = partialmethod(apply, "arith.mulf")
    __truediv__ = partialmethod(apply, "arith.divf")
    __neg__ = partialmethod(apply, "arith.negf")
    at_most = partialmethod(apply, "arith.minimumf")
    at_least = partialmethod(apply, "arith.maximumf")

    def math(self, name, *others):
        return self.apply(f"math.{name}", *others)


def names(*tensors):
    return ", ".join(tensor.name for tensor in tensors if tensor)


def types(*tensors):
    return ", ".join(tensor.type for tensor in tensors if tensor)


def maps(loops, *results):
    return "[" + ", ".join(f"affine_map<({loops}) -> ({result})>" for result in results) + "]"


class Function:
    def __init__(self):
        self.arguments = {}
        self.lines = []

    def argument(self, name, shape, dtype):
        return self.arguments.setdefault(name, Tensor(f"%{name}", tuple(shape), dtype))

    def finish(self, **results):
        """Gives the whole function's text."""
        arguments = (f'{t}: {t.type} {{moe.name = "{n}"}}' for n, t in self.arguments.items())
        outputs = (f'{t.type} {{moe.name = "{n}"}}' for n, t in results.items())
        return "\n".join(
            [
                f"func.func @layer({', '.join(arguments)}) -> ({', '.join(outputs)}) {{",
                *self.lines,
                f"return {names(*results.values())} : {types(*results.values())}",
                "}\n",
            ]
        )

    def emit(self, op, results=1):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name}{f':{results}' if results > 1 else ''} = {op}")
        return name

    def scalar(self, value):
        if isinstance(value, Scalar):
            return value
        return Scalar(self, self.emit(f"arith.constant {value:e} : f32"))

    def gate(self, logits, k, options=""):
        name = self.emit(f"moe.gate {logits} top_k {k} {options} : {logits.type}", 2)
        shape = (logits.shape[0], k)
        return Tensor(f"{name}#0", shape, "i32"), Tensor(f"{name}#1", shape, "f32")

    def dispatch(self, x, ids, experts, weights=None):
        scaled = f"weights {weights}" if weights else ""
        op = f"moe.dispatch {x} by {ids} {scaled} experts {experts} : {types(x, ids, weights)}"
        name = self.emit(op, 3)
        tokens, k = ids.shape
        return (
            Tensor(f"{name}#0", (tokens and tokens * k, x.shape[1]), x.dtype),
            Tensor(f"{name}#1", (experts,), "i32"),
            Tensor(f"{name}#2", ids.shape, "i32"),
        )

    def expert_matmul(self, rows, weights, counts, bias=None, layout="out_in"):
        name = self.emit(
            f"moe.expert_matmul {rows}, {weights} groups {counts} {f'bias {bias}' if bias else ''}"
            f" layout {layout} : {types(rows, weights, bias)}"
        )
        width = weights.shape[1 if layout == "out_in" else 2]
        return Tensor(name, (rows.shape[0], width), rows.dtype)

    def combine(self, rows, slots, weights=None):
        scaled = f"weights {weights}" if weights else ""
        name = self.emit(f"moe.combine {rows} at {slots} {scaled} : {types(rows, slots, weights)}")
        return Tensor(name, (slots.shape[0], rows.shape[1]), rows.dtype)

    def project(self, x, weights, layout="out_in"):
        """A dense product, in f32."""
        out_in = layout == "out_in"
        sums = self._zeros(x, [weights.shape[0 if out_in else 1]], "f32")
        indexing = maps("r, c, d", "r, d", "c, d" if out_in else "d, c", "r, c")
        name = self.emit(
            f"linalg.contract indexing_maps = {indexing} ins({x}, {weights} : {types(x, weights)})"
            f" outs({sums} : {sums.type}) -> {sums.type}"
        )
        return Tensor(name, sums.shape, "f32")

    def columns(self, x, first, width, step):
        result = Tensor("", (x.shape[0], width), x.dtype)
        name = self.emit(
            f"tensor.extract_slice {x}[0, {first}] [{self._rows(x)}, {width}] [1, {step}]"
            f" : {x.type} to {result.type}"
        )
        return Tensor(name, result.shape, x.dtype)

    def map(self, formula, dtype, *inputs):
        """Applies `formula` in f32. Inputs after the first may be broadcast over it."""
        return self._generic(formula, inputs, self._zeros(inputs[0], inputs[0].shape[1:], dtype))

    def sum_rows(self, formula, x, keep_axis):
        """Each row's f32 sum of `formula`, as a vector or as a single column."""
        sums = self._zeros(x, [1] if keep_axis else [], "f32")
        return self._generic(formula, [x], sums, reduces=True)

    def _rows(self, x):
        if x.shape[0] is not None:
            return x.shape[0]
        return self.emit(f"tensor.dim {x}, {self.emit('arith.constant 0 : index')} : {x.type}")

    def _zeros(self, like, row_shape, dtype):
        result = Tensor("", (like.shape[0], *row_shape), dtype)
        sizes = f"[{self._rows(like)}]" if like.shape[0] is None else ""
        zero = self.emit(f"arith.constant 0.0 : {dtype}")
        return Tensor(self.emit(f"tensor.splat {zero}{sizes} : {result.type}"), result.shape, dtype)

    def _generic(self, formula, inputs, out, reduces=False):
        def indices(tensor):
            if len(tensor.shape) == 1:
                return "r" if tensor.shape[0] == inputs[0].shape[0] else "c"
            spans = tensor.shape[1] == inputs[0].shape[1] and not (reduces and tensor is out)
            return "r, c" if spans else "r, 0"

        def widen(name, dtype):
            return name if dtype == "f32" else self.emit(f"arith.extf {name} : {dtype} to f32")

        operands = [*inputs, out]
        elements = [(f"%e{i}", tensor.dtype) for i, tensor in enumerate(operands)]
        name = self.emit(
            f"linalg.generic {{indexing_maps = {maps('r, c', *map(indices, operands))},"
            f' iterator_types = ["parallel", "{"reduction" if reduces else "parallel"}"]}}'
            f" ins({names(*inputs)} : {types(*inputs)}) outs({out} : {out.type}) {{"
        )
        self.lines.append(f"^bb0({', '.join(f'{e}: {dtype}' for e, dtype in elements)}):")
        value = formula(*(Scalar(self, widen(*element)) for element in elements[:-1]))
        result = (Scalar(self, elements[-1][0]) + value if reduces else value).name
        if out.dtype != "f32":
            result = self.emit(f"arith.truncf {result} : f32 to {out.dtype}")
        self.lines.append(f"linalg.yield {result} : {out.dtype}\n}} -> {out.type}")
        return Tensor(name, out.shape, out.dtype)
