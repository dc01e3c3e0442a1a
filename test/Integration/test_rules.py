"""Each rule of differentiation, alone and in random graphs, against differences."""

import math
import os

import numpy as np
import pytest
from differences import assert_gradients
from graphs import Graph
from ir_builder import DTYPES, Function, Scalar

# $MOE_RANDOM_GRAPHS asks for a longer run.
SEEDS = range(int(os.environ.get("MOE_RANDOM_GRAPHS", "10")))


@pytest.mark.parametrize(("target", "seed"), [("cpu", seed) for seed in SEEDS] + [("cuda", 100)])
def test_random_graph(moe_run, seed):
    graph = Graph(seed, steps=12)
    tensors = graph.random(tokens=[19, 1, 45][seed % 3])
    policy = ["elementwise", "none", "activation"][seed // 3 % 3]
    options = ["--defer-weight-gradients"] * (seed % 2)
    results = moe_run(graph.ir, tensors, "--grad", f"--recompute={policy}", *options)
    assert_gradients(graph.evaluate, tensors, results)


UNARY = {
    "absf": np.abs, "acos": np.arccos, "asin": np.arcsin, "atan": np.arctan, "atanh": np.arctanh,
    "cbrt": np.cbrt, "ceil": np.ceil, "cos": np.cos, "cosh": np.cosh, "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc), "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1,
    "floor": np.floor, "log": np.log, "log10": np.log10, "log1p": np.log1p, "log2": np.log2,
    "rsqrt": lambda x: x**-0.5, "sin": np.sin, "sinh": np.sinh, "sqrt": np.sqrt, "tan": np.tan,
    "tanh": np.tanh,
}  # fmt: skip
BINARY = {
    "arith.maximumf": np.maximum, "arith.minimumf": np.minimum, "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin, "math.atan2": np.arctan2, "math.copysign": np.copysign,
    "math.powf": np.power,
}  # fmt: skip


def raw(a, text):
    return Scalar(a.function, a.function.emit(text))


def branch(a, b):
    test = a.function.emit(f"arith.cmpf olt, {a.name}, {b.name} : f32")
    then = f"%t = arith.mulf {a.name}, {b.name} : f32 scf.yield %t : f32"
    return raw(a, f"scf.if {test} -> f32 {{ {then} }} else {{ scf.yield {b.name} : f32 }}")


def cube(a, b):
    three = a.function.emit("arith.constant 3 : i32")
    return raw(a, f"math.fpowi {a.name}, {three} : f32, i32") * b


def clamp(a, b):
    return raw(a, f"math.clampf {b.name} to [{(-a).name}, {a.name}] : f32")


SCALAR_CASES = {
    **{n: (lambda a, b, n=n: a.math(n) * b, lambda a, b, f=f: f(a) * b) for n, f in UNARY.items()},
    **{n: (lambda a, b, n=n: a.apply(n, b), f) for n, f in BINARY.items()},
    "acosh": (lambda a, b: (a + 1).math("acosh") * b, lambda a, b: np.arccosh(a + 1) * b),
    "fma": (lambda a, b: a.math("fma", b, a), lambda a, b: a * b + a),
    "fpowi": (cube, lambda a, b: a**3 * b),
    "clampf": (clamp, lambda a, b: np.clip(b, -a, a)),
    "branch": (branch, lambda a, b: np.where(a < b, a * b, b)),
}


@pytest.mark.parametrize("target", ["cpu"])
def test_scalar_rules(moe_run):
    function, rng, tensors, results = Function(), np.random.default_rng(0), {}, {}
    for name, (emit, _) in SCALAR_CASES.items():
        a, b = (function.argument(f"{name}.{side}", (4, 8), "f32") for side in "ab")
        results[name] = function.map(emit, "f32", a, b)
        for tensor, least in [(f"{name}.a", 0.1), (f"{name}.b", -0.9), (f"grad.{name}", -1)]:
            tensors[tensor] = rng.uniform(least, 0.9, (4, 8)).astype(np.float32)

    def evaluate(point):
        return {n: f(point[f"{n}.a"], point[f"{n}.b"]) for n, (_, f) in SCALAR_CASES.items()}

    results = moe_run(function.finish(**results), tensors, "--grad", "--check")
    for name, expected in evaluate(tensors).items():
        np.testing.assert_allclose(results[name], expected, atol=1e-5, err_msg=name)
    assert_gradients(evaluate, tensors, results)


@pytest.mark.parametrize("target", ["cpu"])
def test_ties_share_a_gradient_and_relu_has_none_at_zero(moe_run):
    function = Function()
    a, b, c = (function.argument(name, (1, 3), "f32") for name in "abc")
    y = function.map(lambda a, b, c: a.at_least(b) + c.at_least(0), "f32", a, b, c)
    values = np.array([[-1, 0, 1]], np.float32)
    tensors = {"a": values, "b": -values, "c": values, "grad.y": np.ones_like(values)}
    results = moe_run(function.finish(y=y), tensors, "--grad")
    gradients = [results[f"grad.{name}"].ravel().tolist() for name in "abc"]
    assert gradients == [[0, 0.5, 1], [1, 0.5, 0], [0, 0, 1]]
    alone = moe_run(function.finish(y=y), tensors, "--grad=a")
    np.testing.assert_array_equal(alone["grad.a"], results["grad.a"])


REDUCTIONS = """
!t = tensor<64x37xbf16>
!r = tensor<64xf32>
#all = affine_map<(r, c) -> (r, c)>
#row = affine_map<(r, c) -> (r)>
func.func @f(%x: !t {moe.name = "x"}, %w: !t {moe.name = "w"},
    %ids: tensor<64xi32> {moe.name = "ids"})
    -> (!r {moe.name = "most"}, !r {moe.name = "positive"}, !t {moe.name = "found"}) {
  %zeros = arith.constant dense<0.0> : !r
  %reduced:2 = linalg.generic {indexing_maps = [#all, #all, #row, #row],
      iterator_types = ["parallel", "reduction"]}
      ins(%x, %w : !t, !t) outs(%zeros, %zeros : !r, !r) {
  ^bb0(%a: bf16, %b: bf16, %most: f32, %total: f32):
    %zero = arith.constant 0.0 : f32
    %wide_a = arith.extf %a : bf16 to f32
    %wide_b = arith.extf %b : bf16 to f32
    %exp = math.exp %wide_a : f32
    %ratio = arith.divf %wide_b, %exp : f32
    %greater = arith.maximumf %ratio, %most : f32
    %counts = arith.cmpf ogt, %wide_a, %zero : f32
    %sum = arith.addf %wide_a, %total : f32
    %next = arith.select %counts, %sum, %total : f32
    linalg.yield %greater, %next : f32, f32
  } -> (!r, !r)
  %found = linalg.generic {indexing_maps = [#row, #all], iterator_types = ["parallel", "parallel"]}
      ins(%ids : tensor<64xi32>) outs(%x : !t) {
  ^bb0(%id: i32, %out: bf16):
    %row = arith.index_cast %id : i32 to index
    %column = linalg.index 1 : index
    %element = tensor.extract %w[%row, %column] : !t
    linalg.yield %element : bf16
  } -> !t
  return %reduced#0, %reduced#1, %found : !r, !r, !t
}
"""


def test_computed_maximum_masked_sum_and_lookup_in_bf16(moe_run):
    def evaluate(point):
        x, w = point["x"], point["w"]
        most = (w / np.exp(x)).max(1, initial=0)
        return {"most": most, "positive": np.maximum(x, 0).sum(1), "found": w[point["ids"]]}

    rng = np.random.default_rng(0)
    tensors = {"ids": rng.integers(1, 64, 64, np.int32)}
    for name in ("x", "w", "grad.found"):
        tensors[name] = rng.standard_normal((64, 37)).astype(DTYPES["bf16"])
    for name in ("grad.most", "grad.positive"):
        tensors[name] = rng.standard_normal(64, np.float32) * 9
    assert_gradients(evaluate, tensors, moe_run(REDUCTIONS, tensors, "--grad", "--check"))

    tensors["w"][0] = 0
    results = moe_run(REDUCTIONS, tensors, "--grad", "--grad-of=most")
    assert not results["grad.w"][0].any(), "it ties with the constant that it starts from"
    assert (np.count_nonzero(results["grad.w"][1:], axis=1) == 1).all()


TENSOR_OPS = """
!w = tensor<3x8x6xf32>
!half = tensor<3x4x6xf32>
func.func @f(%w: !w {moe.name = "w"}, %x: tensor<5x6xf32> {moe.name = "x"},
    %z: tensor<5x4xf32> {moe.name = "z"}, %scale: tensor<f32> {moe.name = "scale"},
    %counts: tensor<3xi32> {moe.name = "counts"})
    -> (!half {moe.name = "grouped"}, tensor<4x6xf32> {moe.name = "dense"},
        tensor<5x12xf32> {moe.name = "joined"}, tensor<6xf32> {moe.name = "row"}) {
  %top = tensor.extract_slice %w[0, 0, 0] [3, 4, 6] [1, 1, 1] : !w to !half
  %bottom = tensor.extract_slice %w[0, 4, 0] [3, 4, 6] [1, 1, 1] : !w to !half
  %outer = moe.outer_product %z, %x : tensor<5x4xf32>, tensor<5x6xf32>
      groups(%counts : tensor<3xi32>) -> !half
  %product = arith.mulf %top, %outer : !half
  %grouped = arith.subf %product, %bottom : !half
  %dense = moe.outer_product %z, %x : tensor<5x4xf32>, tensor<5x6xf32> -> tensor<4x6xf32>

  %factor = tensor.extract %scale[] : tensor<f32>
  %factors = tensor.splat %factor : tensor<5x6xf32>
  %scaled = arith.mulf %x, %factors : tensor<5x6xf32>
  %soft = linalg.softmax dimension(1) ins(%scaled : tensor<5x6xf32>)
      outs(%x : tensor<5x6xf32>) -> tensor<5x6xf32>
  %live = moe.zero_dead_rows %x groups %counts : tensor<5x6xf32>, tensor<3xi32>
  %joined = moe.join interleaved %soft, %live : tensor<5x6xf32>

  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<5x6xf32> into tensor<30xf32>
  %tall = tensor.expand_shape %flat [[0, 1]] output_shape [15, 2]
      : tensor<30xf32> into tensor<15x2xf32>
  %row = tensor.extract_slice %tall[2, 1] [6, 1] [2, 1] : tensor<15x2xf32> to tensor<6xf32>
  return %grouped, %dense, %joined, %row : !half, tensor<4x6xf32>, tensor<5x12xf32>, tensor<6xf32>
}
"""


def evaluate_tensor_ops(point):
    w, x, z = point["w"], point["x"], point["z"]
    outer = np.stack([z[rows].T @ x[rows] for rows in (slice(0, 3), slice(0), slice(3, 4))])
    soft = np.exp(x * point["scale"])
    soft /= soft.sum(1, keepdims=True)
    return {
        "grouped": w[:, :4] * outer - w[:, 4:],
        "dense": z.T @ x,
        "joined": np.stack([soft, x * (np.arange(5) < 4)[:, None]], 2).reshape(5, 12),
        "row": x.reshape(15, 2)[2:14:2, 1],
    }


def test_tensor_rules(moe_run):
    rng = np.random.default_rng(0)
    shapes = {"w": (3, 8, 6), "x": (5, 6), "z": (5, 4), "scale": ()}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for name, value in evaluate_tensor_ops(tensors).items():
        tensors[f"grad.{name}"] = rng.standard_normal(value.shape, np.float32)
    tensors["counts"] = np.array([3, 0, 1], np.int32)
    results = moe_run(TENSOR_OPS, tensors, "--grad", "--check")
    assert_gradients(evaluate_tensor_ops, tensors, results)


@pytest.mark.parametrize(("target", "rows"), [("cpu", 2**22 + 9), ("cuda", 2100)])
def test_combine_by_a_callers_slots(moe_run, rows):
    """They repeat, skip rows, and differ in each of the digits by which they are sorted."""
    function = Function()
    arguments = [("rows", 1, "f32"), ("slots", 3, "i32"), ("weights", 3, "f32")]
    y = function.combine(*(function.argument(n, (None, w), t) for n, w, t in arguments))
    rng = np.random.default_rng(0)
    slots = rng.choice([-1, 0, 1, 2048, 2049, rows - 9, rows - 1], (50, 3)).astype(np.int32)
    shapes = {"rows": (rows, 1), "weights": (50, 3), "grad.y": (50, 1)}
    tensors = {name: rng.integers(-9, 9, shape).astype("f4") for name, shape in shapes.items()}
    results = moe_run(function.finish(y=y), tensors | {"slots": slots}, "--grad")
    factors = tensors["grad.y"] * (slots >= 0)
    expected = np.zeros(rows)
    np.add.at(expected, slots, factors * tensors["weights"])
    np.testing.assert_array_equal(results["grad.rows"][:, 0], expected)
    np.testing.assert_array_equal(results["grad.weights"], factors * tensors["rows"][slots, 0])


def test_dead_rows_stay_out_of_the_gradients_of_what_experts_share(moe_run):
    """A dead row is zero, so a norm with no epsilon makes it NaN."""
    function = Function()
    x, ids = function.argument("x", (None, 6), "f32"), function.argument("ids", (None, 2), "i32")
    rows, counts, slots = function.dispatch(x, ids, 3)
    up = function.expert_matmul(rows, function.argument("w", (3, 8, 6), "f32"), counts)
    squares = function.sum_rows(lambda v: v * v, up, keep_axis=True)
    gain = function.argument("gain", (8,), "f32")
    normed = function.map(lambda v, s, g: v * s.math("rsqrt") * g, "f32", up, squares, gain)
    down = function.project(normed, function.argument("down", (5, 8), "f32"))
    ir = function.finish(y=function.combine(down, slots))

    def evaluate(t):
        up = np.einsum("th,tkfh->tkf", t["x"], t["w"][t["ids"]])
        normed = up / np.linalg.norm(up, axis=2, keepdims=True) * t["gain"]
        return {"y": np.einsum("tkf,nf,tk->tn", normed, t["down"], t["ids"] >= 0)}

    rng = np.random.default_rng(0)
    shapes = {"x": (9, 6), "w": (3, 8, 6), "gain": (8,), "down": (5, 8), "grad.y": (9, 5)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tensors["ids"] = rng.integers(-1, 3, (9, 2), np.int32)
    assert (tensors["ids"] < 0).any()
    assert_gradients(evaluate, tensors, moe_run(ir, tensors, "--grad"))
