"""Training steps of whole layers, against differences of the oracle and against each other."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import oracle
import pytest
from differences import assert_gradients
from harness import assert_same_bits, cases, compile_ir
from ir_builder import Function
from layers import REAL_LAYERS, Layer, times_sigmoid

INPUTS = Path(__file__).parent / "Inputs"
ODD = Layer(hidden=37, width=51)
ALIGNED = Layer(hidden=128, width=64, dtype="bf16", renormalize="sum")
EVERYWHERE = {
    "f32_odd": replace(ODD, bias=True),
    "bf16_separate": ALIGNED,
    "bf16_concatenated": replace(ALIGNED, projections="concatenated", shared_width=32),
    "f16_interleaved": replace(
        ODD, dtype="f16", projections="interleaved", layout="in_out", bias=True
    ),
    "weight_on_input": replace(ALIGNED, weighs="input", score="sigmoid", renormalize=None),
    "low_rank_adapter": replace(ODD, adapter_rank=4),
}
# These differ from the cases above in ops that all targets share.
ON_THE_CPU = {
    "clamped": replace(ODD, activation="clamped", projections="concatenated", layout="in_out"),
    "geglu": replace(ODD, activation="geglu", weights_dtype="bf16", router_dtype="bf16"),
    "ungated": replace(ODD, activation="relu", bias=True, k=1),
    "gated_shared_expert": replace(ODD, shared_width=70, shared_gate=True),
    "two_residual_layers": Layer(stack=2, residual=True, norm_keeps_axis=True),
    "static_tokens": replace(ODD, tokens=23, residual=True, capacity=7),
    "epsilon": Layer(renormalize="sum", epsilon=0.25, scale=2.5, expert_scale=True),
    "clamped_sum": Layer(renormalize="clamped_sum", epsilon=0.6, routing="logits"),
    "p_norm": Layer(score="sqrt_softplus", renormalize="p_norm", p=3.0),
    "groups": Layer(experts=12, score="sigmoid", selection_bias=True, groups=3, keep=2),
    "replayed": Layer(given_ids=True, ids_dtype="i64", renormalize="sum"),
    "callers_routes": Layer(routing="ids"),
}


def draw(layer, tokens=23, **given):
    return with_gradient(layer.random(tokens, **given))


def with_gradient(tensors):
    x = tensors["x"]
    return tensors | {"grad.y": np.random.default_rng(1).standard_normal(x.shape).astype(x.dtype)}


def check(moe_run, layer, tensors, *options):
    results = moe_run(layer.ir, tensors, "--grad", *options)
    oracle.assert_close(results["y"], oracle.evaluate(layer, tensors)["y"])
    assert_gradients(lambda point: oracle.evaluate(layer, point), tensors, results)
    return results


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, target) for name in EVERYWHERE for target in ("cpu", "cuda")]
    + [("bf16_concatenated", "cuda:sm_90a")],
)
def test_gradients_match_differences_and_the_reference(moe_run, name):
    check(moe_run, EVERYWHERE[name], draw(EVERYWHERE[name]), "--check")


@pytest.mark.parametrize("target", ["cpu"])
@cases("layer", ON_THE_CPU)
def test_gradients_of_other_structures(moe_run, layer):
    check(moe_run, layer, draw(layer))


@pytest.mark.parametrize(
    ("target", "layer"),
    [
        ("cpu", replace(ALIGNED, shared_width=32, bias=True, residual=True)),
        ("cpu", replace(ODD, adapter_rank=4, projections="interleaved", dtype="f16")),
        ("cuda", replace(ALIGNED, projections="concatenated")),
    ],
    ids=["cpu-bf16", "cpu-f16", "cuda-bf16"],
)
def test_no_policy_changes_a_bit(moe_run, layer):
    tensors = draw(layer, 70)
    expected = moe_run(layer.ir, tensors, "--grad")
    for options in [("--recompute=none", "--defer-weight-gradients"), ("--recompute=activation",)]:
        assert_same_bits(moe_run(layer.ir, tensors, "--grad", *options), expected)


def test_no_policy_changes_a_bit_of_an_activation_in_many_ops(tool, moe_run):
    ir = (INPUTS / "silu_in_many_ops.mlir").read_text()
    options = ("--random", "--tokens", 40)
    expected = moe_run(ir, {}, "--grad", "--check", *options)
    step = tool("moe-opt", moe_run.folder / "layer.mlir", "--moe-differentiate",
                "--moe-recompute=policy=none").stdout  # fmt: skip
    assert_same_bits(moe_run(step, {}, *options), expected)


@pytest.mark.parametrize("target", ["cuda"])
def test_no_policy_changes_which_arithmetic_is_approximate(moe_run):
    """The activation is f32, and is either saved or only rounded."""
    f = Function()
    x, w = f.argument("x", (None, 32), "bf16"), f.argument("w", (32, 32), "bf16")
    active = f.map(lambda a: times_sigmoid(a, a), "f32", f.project(x, w))
    scaled = f.map(lambda a, gain: a * gain, "bf16", active, f.argument("gain", (32,), "f32"))
    ir, options = f.finish(y=f.project(scaled, w)), ("--grad", "--random", "--tokens", 2000)
    assert_same_bits(moe_run(ir, {}, *options, "--recompute=none"), moe_run(ir, {}, *options))


@pytest.mark.parametrize("target", ["cpu"])
def test_a_fused_step_compiles(tool, moe_run):
    layer = Layer()
    tensors = draw(layer)
    expected = moe_run(layer.ir, tensors, "--grad")
    step = tool("moe-opt", moe_run.folder / "layer.mlir", "--moe-differentiate", "--moe-fuse")
    assert_same_bits(moe_run(step.stdout, tensors), expected)


def test_every_run_and_thread_count_gives_the_same_gradients(moe_run):
    layer = replace(ALIGNED, experts=8, k=4, hidden=64, residual=True)
    module, tensors = compile_ir(moe_run, layer.ir, "step.so", "--grad"), draw(layer, 512)
    expected = moe_run(module, tensors, "--threads", 1)
    for threads in (2, 3, 8) if moe_run.target == "cpu" else (1,):
        # `--check` starts from a workspace and results that are full of NaN.
        assert_same_bits(moe_run(module, tensors, "--threads", threads, "--check"), expected)


def test_empty_experts_repeated_ids_and_an_empty_batch(moe_run):
    layer = Layer(experts=4, routing="ids", bias=True)
    module = compile_ir(moe_run, layer.ir, "step.so", "--grad")
    tensors = draw(layer, 6, ids=[[0, 3], [3, 3], [-1, 0], [3, 0], [-1, -1], [3, 3]])
    for name in tensors:
        if name[:2] in ("w_", "b_"):
            tensors[name][1:3] = np.nan
    results = moe_run(module, tensors)
    assert_gradients(lambda point: oracle.evaluate(layer, point), tensors, results)
    for name, gradient in results.items():
        if name[:7] in ("grad.w_", "grad.b_"):
            assert not gradient[1:3].any() and gradient[0].any(), name
    assert not results["grad.x"][4].any() and not results["grad.weights"][4].any()

    results = moe_run(module, draw(layer, 0), "--check")
    assert results["grad.x"].shape == (0, layer.hidden)
    assert not any(gradient.any() for gradient in results.values())

    wrong = draw(layer, 2, ids=[[0, 4], [1, 2]])
    error = moe_run.command(module, "--inputs", moe_run.save("wrong", wrong), status=1).stderr
    assert "expert id" in error


@pytest.mark.parametrize(
    ("target", "tokens", "layer"),
    [
        ("cpu", 70001, Layer(hidden=7, width=13, experts=3, k=3)),
        ("cpu", 5, Layer(hidden=8200, width=13, experts=1, k=1)),
        ("cpu", 65, Layer(hidden=1, width=13, experts=1025, k=3)),
        ("cuda", 63, Layer(hidden=7, width=13, experts=1025, k=3, dtype="bf16")),
    ],
    ids=["tokens", "hidden", "experts", "experts-cuda"],
)
def test_sizes_past_any_tile(moe_run, tokens, layer):
    process = moe_run.command(layer.ir, "--grad", "--random", "--tokens", tokens, "--check")
    assert "grad.w_down: " in process.stdout + process.stderr


@pytest.mark.parametrize("target", ["cpu"])
def test_an_adapter_trains_through_frozen_experts(moe_run):
    layer = replace(ODD, adapter_rank=4)
    tensors = draw(layer)
    results = moe_run(layer.ir, tensors, "--grad=*adapter*")
    assert set(results) == {"y", "grad.w_adapter_in", "grad.w_adapter_out"}
    assert_gradients(lambda point: oracle.evaluate(layer, point), tensors, results)


def test_gradients_accumulate_in_f32(moe_run):
    layer = replace(ALIGNED, bias=True)
    tensors = draw(layer)
    names = [name for name in tensors if name not in ("x", "grad.y")]
    module = compile_ir(moe_run, layer.ir, "step.so", "--grad", f"--accumulate={','.join(names)}")
    zeros = {f"grad.{name}": np.zeros(tensors[name].shape, np.float32) for name in names}
    once = moe_run(module, tensors | zeros)
    assert_gradients(lambda point: oracle.evaluate(layer, point), tensors, once)
    twice = moe_run(module, tensors | {name: once[name] for name in zeros})
    for name in zeros:
        assert once[name].dtype == np.float32
        assert (once[name] != once[name].astype(tensors["x"].dtype)).any(), "was rounded"
        np.testing.assert_array_equal(twice[name], 2 * once[name], name)


@pytest.mark.parametrize("target", ["cpu"])
def test_activation_that_overflows_has_a_finite_gradient(moe_run):
    layer = Layer(bias=True)
    check(moe_run, layer, draw(layer, b_gate=np.resize([-200.0, 0.0, -90.0], layer.width)))


@pytest.mark.parametrize("target", ["cpu"])
@cases("layer", {name: REAL_LAYERS[name] for name in ("qwen3", "gpt_oss")})
def test_saves_only_the_preactivations_and_the_routing(moe_run, layer):
    layer = replace(layer, hidden=256, width=96)
    process = moe_run.command(
        layer.ir, "--grad", "--random", "--tokens", 100, "--benchmark", "--repeat", 1, "--json"
    )
    routing = 4 * (layer.experts + layer.k + 4)
    assert json.loads(process.stdout)["saved_bytes"] <= 100 * (4 * layer.k * layer.width + routing)


@pytest.mark.parametrize("target", ["cpu"])
def test_saved_ids_are_not_trusted(moe_run):
    layer = Layer(capacity=3)
    module, tensors = compile_ir(moe_run, layer.ir, "step.so", "--grad"), draw(layer)
    saved = moe_run(module, tensors, "--function", "layer_forward", "--in-place")
    names = [name for name, array in saved.items() if array.dtype == np.int32]
    assert names
    for name in names:
        inputs = moe_run.save("inputs", tensors | saved | {name: saved[name] + 2**30})
        process = moe_run.command(
            module, "--function", "layer_backward", "--inputs", inputs, status=1
        )
        assert "expert id" in process.stderr
