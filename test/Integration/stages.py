"""The stages of a backward pass as hand-written IR, each with its inputs and its meaning in f64."""

from dataclasses import dataclass

import numpy as np
import oracle
from ir_builder import DTYPES, Function, Scalar, Tensor, maps, names, types

SUMMED_COLUMNS = 32


@dataclass(frozen=True)
class Stage:
    """A function of one stage. With `k`, a `moe.route` gives its groups and it gathers rows."""

    experts: int | None
    k: int | None

    @property
    def ir(self):
        f = Function()
        return f.finish(**self.build(f))

    def add_groups(self, f):
        """Gives the stage's clauses for groups and gather."""
        if not self.k:
            counts = self.experts and f.argument("counts", [self.experts], "i32")
            return f"groups({counts} : {counts.type})" if counts else ""
        ids = f.argument("ids", (None, self.k), "i32")
        route = f.emit(f"moe.route {ids} experts {self.experts} : {ids.type}", 3)
        return (
            f"groups({route}#0 : tensor<{self.experts}xi32>)"
            f" gather({route}#2 : tensor<?xi32>) k {self.k}"
        )

    def draw(self, sizes, dead=3):
        """Random arguments for groups of `sizes` rows. What only dead rows would read is NaN."""
        rng, f, live = np.random.default_rng(0), Function(), sum(sizes)
        self.build(f)
        rows = live + dead if self.experts else live
        given = {"counts": np.int32(sizes)}
        if self.k:
            rows += -rows % self.k
            ids = np.repeat(np.arange(-1, self.experts, dtype=np.int32), [rows - live, *sizes])
            given["ids"] = rng.permutation(ids).reshape(-1, self.k)
        tensors = {}
        for name, argument in f.arguments.items():
            is_by_token = self.k and name.startswith("token_")
            first = argument.shape[0] or (rows // self.k if is_by_token else rows)
            array = rng.standard_normal((first, *argument.shape[1:]), np.float32)
            array = given[name] if name in given else array.astype(DTYPES[argument.dtype])
            if is_by_token:
                array[(given["ids"] < 0).all(axis=1)] = np.nan
            elif argument.shape[0] is None and name not in given:
                array[live:] = np.nan
            tensors[name] = array
        return tensors

    def find_groups(self, tensors, rows):
        """Each live row's expert, and its route if the stage gathers."""
        if not self.k:
            counts = tensors["counts"] if self.experts else [rows]
            return np.repeat(range(len(counts)), counts), None
        ids = tensors["ids"].ravel()
        routes = np.argsort(ids, kind="stable")[(ids < 0).sum() :]
        return ids[routes], routes

    def assert_matches(self, tensors, *runs):
        wide = {name: t if t.dtype == np.int32 else t.astype(float) for name, t in tensors.items()}
        expected = self.evaluate(wide)
        for results in runs:
            assert results.keys() == expected.keys()
            for name, array in expected.items():
                actual = results[name][: len(array)]
                oracle.assert_close(actual, array)
                assert not actual[array == 0].any(), name


@dataclass(frozen=True)
class OuterProduct(Stage):
    """`dtypes` are those of lhs, rhs and the result. `margin` columns surround each operand."""

    height: int
    width: int
    dtypes: tuple
    side: str = "rhs"
    onto: str | None = None
    margin: int = 0

    def name(self, side):
        return f"token_{side}" if self.k and side == self.side else side

    def build(self, f):
        def factor(side, width, dtype):
            whole = f.argument(self.name(side), (None, width + 2 * self.margin), dtype)
            return f.columns(whole, self.margin, width, 1) if self.margin else whole

        lhs = factor("lhs", self.height, self.dtypes[0])
        rhs = factor("rhs", self.width, self.dtypes[1])
        shape = (*([self.experts] if self.experts else []), self.height, self.width)
        clauses = self.add_groups(f) + (f" side {self.side}" if self.k else "")
        if self.onto:
            onto = f.argument("onto", shape, self.onto)
            clauses += f" onto({onto} : {onto.type})"
        result = Tensor("", shape, self.dtypes[2])
        op = f"moe.outer_product {names(lhs, rhs)} : {types(lhs, rhs)} {clauses} -> {result.type}"
        return {"y": Tensor(f.emit(op), shape, result.dtype)}

    def evaluate(self, tensors):
        experts, routes = self.find_groups(tensors, len(tensors[self.name("lhs")]))

        def factor(side, width):
            rows = slice(len(experts)) if self.name(side) == side else routes // self.k
            return tensors[self.name(side)][rows, self.margin : self.margin + width]

        lhs, rhs = factor("lhs", self.height), factor("rhs", self.width)
        y = np.stack([lhs[experts == e].T @ rhs[experts == e] for e in range(self.experts or 1)])
        return {"y": (y if self.experts else y[0]) + tensors.get("onto", 0)}


@dataclass(frozen=True)
class Matmul(Stage):
    """`results` holds each result's kind, which is whole, pair or sums, and its type."""

    depth: int
    width: int
    dtype: str
    results: tuple
    layout: str = "in_out"
    products: str = "one"  # or two, or plus
    weights_dtype: str | None = None
    interleaved: bool = False
    zero_dead_rows: bool = False

    @property
    def lhs_name(self):
        return "token_lhs" if self.k else "lhs"

    @staticmethod
    def epilogue(a, b, g, w, number):
        """Value `number` of those yielded, from the sums, an element and a route's weight."""
        return a * g * (number + 1.0) + b * w

    def build(self, f):
        lhs = f.argument(self.lhs_name, (None, self.depth), self.dtype)
        second = self.products == "plus" and f.argument("second", lhs.shape, self.dtype)
        matrix = (self.depth, self.width)[:: 1 if self.layout == "in_out" else -1]
        shape = (self.experts, *matrix) if self.experts else matrix
        weights = [
            f.argument(name, shape, self.weights_dtype or self.dtype)
            for name in ["w0", "w1"][: 1 if self.products == "one" else 2]
        ]
        g = f.argument("g", (None, self.width), self.dtype)
        w = f.argument("token_w", (None, self.k or 1), "f32")
        indexing = maps("r, c, e, t, j", "r, c", "t, j" if self.k else "r, 0")
        flags = [flag for flag in ("interleaved", "zero_dead_rows") if getattr(self, flag)]
        stage = f.emit(
            f"moe.matmul_stage {lhs} : {lhs.type}"
            f" {f'plus({second} : {second.type})' if second else ''}"
            f" weights({names(*weights)} : {types(*weights)}) layout {self.layout}"
            f" {self.add_groups(f)} ins({names(g, w)} : {types(g, w)}) at {indexing}"
            f" {' '.join(flags)} {{",
            len(self.results),
        )
        self.build_epilogue(f)
        widths = {
            "whole": self.width,
            "pair": 2 * self.width,
            "sums": -(-self.width // SUMMED_COLUMNS),
        }
        results = {
            f"y{i}": Tensor(f"{stage}#{i}", (None, widths[kind]), dtype)
            for i, (kind, dtype) in enumerate(self.results)
        }
        f.lines.append(f"}} -> {types(*results.values())}")
        return results

    def build_epilogue(self, f):
        sums = ["%a", "%b"] if self.products == "two" else ["%a"]
        declared = ", ".join(f"{name}: f32" for name in sums)
        f.lines.append(f"^bb0({declared}, %element: {self.dtype}, %weight: f32):")
        g = "%element"
        if self.dtype != "f32":
            g = f.emit(f"arith.extf {g} : {self.dtype} to f32")
        arguments = [Scalar(f, name) for name in (sums[0], sums[-1], g, "%weight")]
        dtypes = [dtype for kind, dtype in self.results for _ in range(1 + (kind == "pair"))]
        values = []
        for number, dtype in enumerate(dtypes):
            value = self.epilogue(*arguments, number).name
            narrow = f"arith.truncf {value} : f32 to {dtype}"
            values.append(value if dtype == "f32" else f.emit(narrow))
        f.lines.append(f"moe.yield {', '.join(values)} : {', '.join(dtypes)}")

    def evaluate(self, tensors):
        rows = len(tensors["g"])
        experts, routes = self.find_groups(tensors, rows)
        live = len(experts)

        def multiply(lhs, name):
            weights = tensors[name] if self.experts else tensors[name][None]
            sums = np.zeros((live, self.width))
            for e, matrix in enumerate(weights):
                matrix = matrix if self.layout == "in_out" else matrix.T
                sums[experts == e] = lhs[:live][experts == e] @ matrix
            return sums

        lhs, w = tensors[self.lhs_name], tensors["token_w"].ravel()
        if self.k:
            lhs, w = lhs[routes // self.k], w[routes]
        a = b = multiply(lhs, "w0")
        if self.products == "two":
            b = multiply(lhs, "w1")
        elif self.products == "plus":
            a = b = a + multiply(tensors["second"], "w1")
        values = (
            self.epilogue(a, b, tensors["g"][:live], w[:live, None], number)
            for number in range(2 * len(self.results))
        )
        results = {}
        for i, (kind, _) in enumerate(self.results):
            y = next(values)
            if kind == "pair":
                y = np.stack([y, next(values)], 1 + self.interleaved).reshape(live, 2 * self.width)
            elif kind == "sums":
                y = np.add.reduceat(y, range(0, self.width, SUMMED_COLUMNS), axis=1)
            results[f"y{i}"] = np.pad(y, [(0, rows - live), (0, 0)]) if self.zero_dead_rows else y
        return results
