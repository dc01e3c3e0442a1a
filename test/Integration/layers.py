"""Describes MoE layers, and makes their IR and seeded tensors."""

from dataclasses import dataclass

import numpy as np
from ir_builder import DTYPES, Function


@dataclass(frozen=True)
class Layer:
    hidden: int = 24
    width: int = 40
    experts: int = 5
    k: int = 2
    tokens: int | None = None  # Dynamic unless given.

    dtype: str = "f32"
    weights_dtype: str | None = None  # `dtype` unless given, as is the router's.
    router_dtype: str | None = None
    ids_dtype: str = "i32"

    # "router" projects x. With "logits" the caller gives those, and with "ids" the gate's results.
    routing: str = "router"
    score: str = "softmax"
    selection_bias: bool = False
    groups: int | None = None
    keep: int | None = None
    group_score: str | None = None
    given_ids: bool = False
    renormalize: str | None = None
    epsilon: float | None = None
    p: float | None = None
    scale: float | None = None
    expert_scale: bool = False
    capacity: int | None = None

    activation: str = "swiglu"
    layout: str = "out_in"
    projections: str = "separate"  # Or gate and up as one matrix: "concatenated", "interleaved".
    bias: bool = False
    weighs: str = "output"  # Or "input".
    adapter_rank: int = 0  # Of a low-rank term added to the down projection.
    shared_width: int = 0
    shared_gate: bool = False
    residual: bool = False  # x + layer(rms_norm(x))
    norm_keeps_axis: bool = False  # Its sums are [T, 1] and not [T].
    stack: int = 1  # Tensors of the layers after the first end in their number.

    results: tuple = ("y",)

    @property
    def ir(self):
        return _Emitter(self).write()

    def random(self, tokens, seed=0, **given):
        """Every argument by name, scaled so that results stay near 1. `given` replaces some."""
        emitter = _Emitter(self)
        emitter.write()
        rng = np.random.default_rng(seed)
        tensors = {}
        for name, argument in emitter.arguments.items():
            shape = [tokens if size is None else size for size in argument.shape]
            if name in given:
                values = np.broadcast_to(given.pop(name), shape)
            elif argument.dtype.startswith("i"):
                values = rng.integers(-1, self.experts, shape)
            else:
                values = rng.standard_normal(shape, np.float32) * emitter.deviations[name]
            tensors[name] = np.ascontiguousarray(values.astype(DTYPES[argument.dtype]))
        assert not given, "not arguments of this layer"
        return tensors

    def grouped(self, sizes, empty=0):
        """Random arguments whose ids give each expert `sizes` rows, and leave routes `empty`."""
        ids = np.repeat(np.arange(-1, self.experts), [empty, *sizes])
        ids = np.random.default_rng(0).permutation(ids).reshape(-1, self.k)
        return self.random(len(ids), ids=ids)


def times_sigmoid(factor, x):
    return factor / ((-x).math("exp") + 1)


def unusual(g, u):
    size = g.math("absf") + 1
    return (
        g.math("sin") * u.math("atan")
        + size.math("log") * u.math("cos")
        + size.math("powf", u.math("tanh")) * (size * size).math("rsqrt")
        - (-size).math("expm1") * size.math("log1p").math("sqrt") * u.math("erf")
        + size.math("cbrt") * (-size).math("exp2")
    )


ACTIVATIONS = {
    "swiglu": lambda g, u: times_sigmoid(g, g) * u,
    "clamped": lambda g, u: (
        times_sigmoid(g.at_most(0.5), g.at_most(0.5) * 1.702) * (u.at_least(-0.5).at_most(0.5) + 1)
    ),
    "geglu": lambda g, u: g * ((g * 0.5**0.5).math("erf") + 1) * 0.5 * u,
    "unusual": unusual,
    "relu": lambda u: u.at_least(0),  # Has no gate projection.
}


class _Emitter(Function):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.deviations = {}
        self.values = {}
        self.suffix = ""

    def write(self):
        layer = self.layer
        x = self.input("x", (layer.tokens, layer.hidden), layer.dtype)
        for number in range(layer.stack):
            self.suffix = str(number or "")
            x = self.block(x)
        self.values["y"] = x
        return self.finish(**{name: self.values[name] for name in layer.results})

    def input(self, name, shape, dtype, deviation=1.0):
        self.deviations[name + self.suffix] = deviation
        return self.argument(name + self.suffix, shape, dtype)

    def matrix(self, name, stack, width, depth):
        shape = (width, depth) if self.layer.layout == "out_in" else (depth, width)
        dtype = self.layer.weights_dtype or self.layer.dtype
        return self.input(f"w_{name}", (*stack, *shape), dtype, depth**-0.5)

    def block(self, x):
        layer = self.layer
        terms = []
        if layer.residual:
            terms.append(x)
            x = self.map(
                lambda x, total, gain: x * (total / layer.hidden + 1e-6).math("rsqrt") * gain,
                layer.dtype,
                x,
                self.sum_rows(lambda x: x * x, x, layer.norm_keeps_axis),
                self.input("gain", (layer.hidden,), layer.dtype),
            )
        terms.append(self.routed(x))
        if layer.shared_width:
            terms.append(self.shared(x))
        if len(terms) == 1:
            return terms[0]
        return self.map(lambda first, *rest: sum(rest, first), layer.dtype, *terms)

    def route(self, x):
        layer = self.layer
        routes, experts = (layer.tokens, layer.k), layer.experts
        if layer.routing == "ids":
            return self.input("ids", routes, layer.ids_dtype), self.input("weights", routes, "f32")
        if layer.routing == "logits":
            logits = self.input("logits", (layer.tokens, experts), layer.router_dtype or "f32")
        else:
            dtype = layer.router_dtype or layer.dtype
            router = self.input("router", (experts, layer.hidden), dtype, layer.hidden**-0.5)
            logits = self.project(x, router)

        attributes = ["score", "groups", "keep", "group_score"]
        attributes += ["renormalize", "epsilon", "p", "scale", "capacity"]
        values = {name: getattr(layer, name) for name in attributes}
        options = [
            f"{name} {value:e}" if isinstance(value, float) else f"{name} {value}"
            for name, value in values.items()
            if value is not None
        ]
        for name, *description in [
            ("selection_bias", (experts,), "f32", 0.1),
            ("given_ids", routes, layer.ids_dtype),
            ("expert_scale", (experts,), layer.dtype),
        ]:
            if getattr(layer, name):
                operand = self.input(name, *description)
                options.append(f"{name}({operand} : {operand.type})")
        return self.gate(logits, layer.k, " ".join(options))

    def activate(self, rows, width, multiply):
        layer = self.layer
        if layer.activation == "relu":
            products = [multiply("up", rows, width)]
        elif layer.projections == "separate":
            products = [multiply(name, rows, width) for name in ("gate", "up")]
        else:
            both = multiply("gate_up", rows, 2 * width)
            up, step = (1, 2) if layer.projections == "interleaved" else (width, 1)
            products = [self.columns(both, first, width, step) for first in (0, up)]
        return self.map(ACTIVATIONS[layer.activation], layer.dtype, *products)

    def routed(self, x):
        layer = self.layer
        ids, weights = self.route(x)
        before, after = (weights, None) if layer.weighs == "input" else (None, weights)
        rows, counts, slots = self.dispatch(x, ids, layer.experts, before)

        def multiply(name, rows, width):
            matrix = self.matrix(name, [layer.experts], width, rows.shape[1])
            bias = layer.bias and self.input(f"b_{name}", (layer.experts, width), matrix.dtype, 0.3)
            return self.expert_matmul(rows, matrix, counts, bias, layer.layout)

        active = self.activate(rows, layer.width, multiply)
        down = multiply("down", active, layer.hidden)
        if layer.adapter_rank:
            low = multiply("adapter_in", active, layer.adapter_rank)
            term = multiply("adapter_out", low, layer.hidden)
            down = self.map(lambda down, term: down + term * 0.5, layer.dtype, down, term)
        self.values.update(ids=ids, weights=weights, counts=counts, slots=slots)
        self.values.update(rows=rows, active=active, down=down)
        return self.combine(down, slots, after)

    def shared(self, x):
        layer = self.layer

        def multiply(name, rows, width):
            matrix = self.matrix(f"shared_{name}", [], width, rows.shape[1])
            return self.project(rows, matrix, layer.layout)

        y = multiply("down", self.activate(x, layer.shared_width, multiply), layer.hidden)
        return (
            self.map(times_sigmoid, "f32", y, multiply("logit", x, 1)) if layer.shared_gate else y
        )


REAL_LAYERS = {
    "qwen3": Layer(2048, 768, 128, 8, dtype="bf16", renormalize="sum"),
    "granite": Layer(1024, 512, 32, 8, renormalize="sum", projections="concatenated"),
    "mixtral": Layer(4096, 14336, 8, 2, dtype="f16", renormalize="sum"),
    "gpt_oss": Layer(
        2880, 2880, 32, 4, dtype="bf16", renormalize="sum", activation="clamped",
        layout="in_out", projections="interleaved", bias=True,
    ),
    "llama4": Layer(
        5120, 8192, 16, 1, dtype="bf16", score="sigmoid", layout="in_out",
        projections="concatenated", weighs="input", shared_width=8192,
    ),
    "deepseek_v3": Layer(
        7168, 2048, 256, 8, dtype="bf16", router_dtype="f32", score="sigmoid",
        selection_bias=True, groups=8, keep=4, group_score="top2", renormalize="sum", scale=2.5,
        shared_width=2048,
    ),
}  # fmt: skip
