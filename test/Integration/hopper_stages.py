"""Matmul stages like those of a training step, written by hand, and their meaning in numpy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ir_builder import DTYPES, Function, Scalar, Tensor, maps, names, types

K = 2
AXES = "r, c, e, t, j"


def sigmoid(x):
    exp = (-x).math("exp") if isinstance(x, Scalar) else np.exp(-x)
    one = x.function.scalar(1) if isinstance(x, Scalar) else 1
    return one / (exp + 1)


def swiglu_and_its_operands(g, u):
    return g, u, g * sigmoid(g) * u


def swiglu_gradient(d, g, u, w):
    s = sigmoid(g)
    a = g * s * u
    return d * w * u * (s + g * (s - s * s)), d * w * g * s, a * w, d * a


@dataclass(frozen=True)
class Stage:
    """`results` are such as "bf16", "bf16x2" and "sums". Each of `ins` is a name and a type.

    `w` is read by token and choice, `bias` by expert and column, and the others by element. Those
    are the halves of `saved`, or its even and odd columns, if their names start with that.
    """

    body: Callable
    results: tuple
    ins: tuple = ()
    products: int = 1
    plus: bool = False
    gather: bool = False
    interleaved: bool = False
    layout: str = "in_out"
    experts: int = 5
    depth: int = 72
    width: int = 200
    next_width: int = 0  # Of a second stage, which multiplies the last result, rounded.

    def weights_shape(self, depth, width):
        return (self.experts, *((depth, width) if self.layout == "in_out" else (width, depth)))

    def part(self, number):
        """Of a pair's columns."""
        if self.interleaved:
            return slice(number, None, 2)
        return slice(number * self.width, (number + 1) * self.width, 1)

    def view(self, f, whole, number):
        part, rank = self.part(number), len(whole.shape)
        view = Tensor("", (*whole.shape[:-1], self.width), whole.dtype)
        zero = f.emit("arith.constant 0 : index")
        first = whole.shape[0] or f.emit(f"tensor.dim {whole}, {zero} : {whole.type}")
        offsets, steps = [0] * (rank - 1) + [part.start], [1] * (rank - 1) + [part.step]
        sizes = ", ".join(map(str, (first, *view.shape[1:])))
        op = f"tensor.extract_slice {whole}{offsets} [{sizes}] {steps}"
        return Tensor(f.emit(f"{op} : {whole.type} to {view.type}"), view.shape, view.dtype)

    def declare_input(self, f, name, dtype):
        if name == "w":
            return f.argument(name, (None, K), dtype), "t, j"
        if name == "bias":
            return f.argument(name, (self.experts, self.width), dtype), "e, c"
        if name.startswith("saved"):
            saved = f.argument("saved", (None, 2 * self.width), dtype)
            return self.view(f, saved, int(name[-1])), "r, c"
        return f.argument(name, (None, self.width), dtype), "r, c"

    def declare_weights(self, f):
        if self.products == 2 and self.layout == "in_out":
            both = f.argument("weights", self.weights_shape(self.depth, 2 * self.width), "bf16")
            return [self.view(f, both, number) for number in range(2)]
        shape = self.weights_shape(self.depth, self.width)
        return [f.argument(f"weights{i}", shape, "bf16") for i in range(self.products + self.plus)]

    def result_type(self, kind):
        if kind == "sums":
            return Tensor("", (None, -(-self.width // 32)), "f32")
        dtype, _, parts = kind.partition("x")
        return Tensor("", (None, self.width * int(parts or 1)), dtype)

    def write(self, f, head, arguments, body, results):
        """Emits a stage whose region takes `arguments`, and gives its results."""
        name = f.emit(f"moe.matmul_stage {head} {{", len(results))
        scalars = [f"{name}_{i}" for i in range(len(arguments))]
        f.lines.append(f"^bb0({', '.join(map(': '.join, zip(scalars, arguments, strict=True)))}):")
        wide = [
            Scalar(f, s if dtype == "f32" else f.emit(f"arith.extf {s} : {dtype} to f32"))
            for s, dtype in zip(scalars, arguments, strict=True)
        ]
        dtypes = [r.dtype for r in results for _ in range(1 + (r.shape[1] == 2 * self.width))]
        yielded = [
            v.name if dtype == "f32" else f.emit(f"arith.truncf {v.name} : f32 to {dtype}")
            for v, dtype in zip(body(*wide), dtypes, strict=True)
        ]
        f.lines.append(f"moe.yield {', '.join(yielded)} : {', '.join(dtypes)}")
        f.lines.append(f"}} -> {types(*results)}")
        return [Tensor(f"{name}#{i}", r.shape, r.dtype) for i, r in enumerate(results)]

    def build(self):
        f = Function()
        if self.gather:
            ids = f.argument("ids", (None, K), "i32")
            route = f.emit(f"moe.route {ids} experts {self.experts} : {ids.type}", 3)
            counts = Tensor(f"{route}#0", (self.experts,), "i32")
        else:
            counts = f.argument("counts", [self.experts], "i32")
        lhs = f.argument("lhs", (None, self.depth), "bf16")
        head = f"{lhs} : {lhs.type}"
        if self.plus:
            head += f" plus({f.argument('second', lhs.shape, 'bf16')} : {lhs.type})"
        weights = self.declare_weights(f)
        groups = f"layout {self.layout} groups({counts} : {counts.type})"
        head += f" weights({names(*weights)} : {types(*weights)}) {groups}"
        if self.gather:
            head += f" gather({route}#2 : tensor<?xi32>) k {K}"
        if self.ins:
            ins, indices = zip(*(self.declare_input(f, *each) for each in self.ins), strict=True)
            head += f" ins({names(*ins)} : {types(*ins)}) at {maps(AXES, *indices)}"
        head += " interleaved" * self.interleaved
        arguments = ["f32"] * self.products + [dtype for _, dtype in self.ins]
        results = self.write(f, head, arguments, self.body, [*map(self.result_type, self.results)])
        if self.next_width:
            rows = results.pop()
            down = f.argument("down", self.weights_shape(self.width, self.next_width), "bf16")
            head = f"{rows} : {rows.type} weights({down} : {down.type}) {groups}"
            y = Tensor("", (None, self.next_width), "bf16")
            results += self.write(f, head, ["f32"], lambda total: [total], [y])
        return f, f.finish(**{f"y{i}": result for i, result in enumerate(results)})

    @property
    def ir(self):
        return self.build()[1]

    def random(self, counts, dead):
        """Eighths, so that every order of adding the products gives the same sums."""
        rng, live = np.random.default_rng(0), sum(counts)
        rows = live + dead
        tensors = {}
        for name, tensor in self.build()[0].arguments.items():
            by_token = self.gather and name in ("lhs", "w")
            shape = (tensor.shape[0] or (rows // K if by_token else rows), *tensor.shape[1:])
            if name == "ids":
                ids = np.repeat(range(-1, self.experts), [dead, *counts])
                tensors[name] = np.int32(rng.permutation(ids).reshape(-1, K))
            elif name == "counts":
                tensors[name] = np.int32(counts)
            else:
                tensors[name] = (rng.integers(-8, 9, shape) / 8).astype(DTYPES[tensor.dtype])
                if not tensor.shape[0] and not by_token:
                    tensors[name][live:] = np.nan
        return tensors

    def expect(self, tensors):
        """The live rows of the results, in f64."""
        if self.gather:
            ids = tensors["ids"].ravel()
            counts = np.bincount(ids[ids >= 0], minlength=self.experts)
            sources = np.argsort(ids, kind="stable")[np.sum(ids < 0) :]
        else:
            counts = tensors["counts"]
        live, experts = counts.sum(), np.repeat(range(self.experts), counts)
        t = {name: array.astype(float) for name, array in tensors.items()}

        def multiply(rows, weights):
            weights = weights if self.layout == "in_out" else weights.swapaxes(1, 2)
            groups = np.split(rows[:live], np.cumsum(counts)[:-1])
            return np.concatenate([g @ w for g, w in zip(groups, weights, strict=True)])

        def read(name):
            if name == "w":
                return t[name].reshape(-1, 1)[sources]
            if name.startswith("saved"):
                return t["saved"][:live, self.part(int(name[-1]))]
            return t[name][experts] if name == "bias" else t[name][:live]

        lhs = t["lhs"][sources // K] if self.gather else t["lhs"]
        if "weights" in t:
            sums = [multiply(lhs, t["weights"][..., self.part(i)]) for i in range(2)]
        else:
            sums = [multiply(lhs, t[f"weights{i}"]) for i in range(self.products)]
        if self.plus:
            sums[0] += multiply(t["second"], t["weights1"])
        values, results = iter(self.body(*sums, *(read(name) for name, _ in self.ins))), []
        for kind in self.results:
            if kind == "sums":
                results.append(np.add.reduceat(next(values), range(0, self.width, 32), axis=1))
            elif kind.endswith("x2"):
                results.append(np.empty((live, 2 * self.width)))
                for part in range(2):
                    results[-1][:, self.part(part)] = next(values)
            else:
                results.append(next(values))
        if self.next_width:
            results[-1] = multiply(results[-1].astype(DTYPES["bf16"]).astype(float), t["down"])
        return results

    def check(self, tensors, results):
        """Gives the live rows of `results`, which are within a rounding of what is expected."""
        expected = self.expect(tensors)
        actual = [results[f"y{i}"][: len(e)] for i, e in enumerate(expected)]
        for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            rtol = 2**-7 if got.itemsize == 2 else 1e-5
            np.testing.assert_allclose(got.astype(float), wanted, rtol, 1e-4, err_msg=f"y{number}")
        return {f"y{i}": got for i, got in enumerate(actual)}
