"""Random graphs of `moe` and upstream ops, each written as IR and as an f64 function."""

import math
from dataclasses import dataclass

import numpy as np
from ir_builder import Function, Scalar, Tensor, maps

FUNCTIONS = {"absf": np.abs, "atan": np.arctan, "erf": np.vectorize(math.erf)}


def call(name, x):
    """Applies a math function to a scalar of the IR, or to an array."""
    if isinstance(x, Scalar):
        return x.math(name)
    return (FUNCTIONS.get(name) or getattr(np, name))(x)


# Each keeps values near 1, so that long graphs stay well conditioned.
FORMULAS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - b,
    lambda a, b: call("tanh", a) * b,
    lambda a, b: a / (b * b + 1),
    lambda a, b: a / (call("exp", -a) + 1) * call("cos", b),
    lambda a, b: call("erf", a) + call("log", call("absf", b) + 1),
]


@dataclass
class Node:
    tensor: Tensor
    compute: object  # From the arguments and the earlier nodes' values, by name.
    is_routed: bool = False  # It has a row for each route, which the f64 side keeps in order.

    @property
    def width(self):
        return self.tensor.shape[1]


class Graph(Function):
    """Routes come from the argument `ids`, so that no difference crosses a selection."""

    def __init__(self, seed, steps):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.experts, self.k = int(self.rng.integers(1, 6)), int(self.rng.integers(1, 4))
        self.nodes, self.deviations = [], {}
        self.ids = self.argument("ids", (None, self.k), "i32")
        x = self.parameter(None, self.draw_width())
        self.add(x, lambda values: values[x.name])
        _, self.counts, self.slots = self.dispatch(x, self.ids, self.experts)
        kinds = [self.elementwise, self.product, self.product, self.cross, self.cross]
        kinds += [self.broadcast, self.halves, self.slice, self.normalize, self.peak]
        for _ in range(steps):
            self.pick(kinds)(self.pick(self.nodes[-3:]))
        ends = [self.cross(node) if node.is_routed else node for node in self.nodes[-2:]]
        self.results = {f"y{i}": node for i, node in enumerate(ends)}
        self.ir = self.finish(**{name: node.tensor for name, node in self.results.items()})

    def random(self, tokens):
        tensors = {"ids": self.rng.integers(-1, self.experts, (tokens, self.k), np.int32)}
        shapes = {name: self.arguments[name].shape for name in self.deviations}
        shapes |= {f"grad.{name}": node.tensor.shape for name, node in self.results.items()}
        for name, shape in shapes.items():
            values = self.rng.standard_normal([size or tokens for size in shape], np.float32)
            tensors[name] = values * np.float32(self.deviations.get(name, 1))
        return tensors

    def evaluate(self, tensors):
        values = {f"%{name}": tensor for name, tensor in tensors.items()}
        for node in self.nodes:
            values[node.tensor.name] = node.compute(values)
        return {name: values[node.tensor.name] for name, node in self.results.items()}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def draw_width(self):
        return self.pick([2, 6, 17, 34, 70])

    def parameter(self, *shape, deviation=1.0):
        name = f"p{len(self.arguments)}"
        self.deviations[name] = deviation
        return self.argument(name, shape, "f32")

    def add(self, tensor, compute, is_routed=False):
        self.nodes.append(Node(tensor, compute, is_routed))
        return self.nodes[-1]

    def apply(self, node, formula, *others):
        """Others are broadcast as `Function.map` does."""
        inputs = [node.tensor, *others]
        tensor = self.map(formula, "f32", *inputs)
        return self.add(tensor, lambda v: formula(*(v[t.name] for t in inputs)), node.is_routed)

    def elementwise(self, node):
        alike = [n for n in self.nodes if (n.width, n.is_routed) == (node.width, node.is_routed)]
        self.apply(node, self.pick(FORMULAS), self.pick(alike).tensor)

    def broadcast(self, node):
        self.apply(node, self.pick(FORMULAS), self.parameter(node.width))

    def normalize(self, node):
        x = node.tensor
        total = self.sum_rows(lambda a: a * a, x, keep_axis=True)
        self.add(total, lambda v: (v[x.name] ** 2).sum(1, keepdims=True), node.is_routed)
        self.apply(node, lambda a, s: a / call("sqrt", s / node.width + 1), total)

    def peak(self, node):
        x = node.tensor
        start = self.map(lambda a: a * 0 - 9, "f32", self.columns(x, 0, 1, 1))
        name = self.emit(
            f"linalg.generic {{indexing_maps = {maps('r, c', 'r, c', 'r, 0')},"
            f' iterator_types = ["parallel", "reduction"]}} ins({x} : {x.type})'
            f" outs({start} : {start.type}) {{ ^bb0(%a: f32, %m: f32):"
            f" %n = arith.maximumf %a, %m : f32 linalg.yield %n : f32 }} -> {start.type}"
        )
        peak = Tensor(name, start.shape, "f32")
        self.add(peak, lambda v: v[x.name].max(1, keepdims=True, initial=-9), node.is_routed)
        self.apply(node, lambda a, m: a - m * 0.5, peak)

    def take(self, node, first, width, step):
        x, columns = node.tensor, slice(first, first + width * step, step)
        tensor = self.columns(x, first, width, step)
        return self.add(tensor, lambda v: v[x.name][:, columns], node.is_routed)

    def slice(self, node):
        if node.width > 3:
            self.take(node, 1, (node.width - 1) // 2, self.pick([1, 2]))

    def halves(self, node):
        if node.width % 2 == 0:
            half = node.width // 2
            second, step = self.pick([(half, 1), (1, 2)])
            first = self.take(node, 0, half, step)
            self.apply(first, self.pick(FORMULAS), self.take(node, second, half, step).tensor)

    def product(self, node):
        x, width, layout = node.tensor, self.draw_width(), self.pick(["out_in", "in_out"])
        shape = (width, node.width) if layout == "out_in" else (node.width, width)
        stack = [self.experts] * node.is_routed
        weights = self.parameter(*stack, *shape, deviation=node.width**-0.5)

        def get_matrices(values):
            return values[weights.name].mT if layout == "out_in" else values[weights.name]

        if not node.is_routed:
            self.add(self.project(x, weights, layout), lambda v: v[x.name] @ get_matrices(v))
            return
        bias = self.pick([None, self.parameter(self.experts, width)])

        def multiply(values):
            ids = values["%ids"].ravel()
            sums = np.einsum("rd,rdw->rw", values[x.name], get_matrices(values)[ids])
            return sums + (values[bias.name][ids] if bias else 0)

        self.add(self.expert_matmul(x, weights, self.counts, bias, layout), multiply, True)

    def cross(self, node):
        """Combines routed rows, and dispatches others."""
        x, weights = node.tensor, self.pick([None, self.parameter(None, self.k)])

        def get_factors(values):
            return (values["%ids"] >= 0) * (values[weights.name] if weights else 1)

        def combine(values):
            rows = values[x.name].reshape(-1, self.k, node.width)
            return np.einsum("tj,tjw->tw", get_factors(values), rows)

        def dispatch(values):
            return np.repeat(values[x.name], self.k, 0) * get_factors(values).reshape(-1, 1)

        if node.is_routed:
            return self.add(self.combine(x, self.slots, weights), combine)
        return self.add(self.dispatch(x, self.ids, self.experts, weights)[0], dispatch, True)
