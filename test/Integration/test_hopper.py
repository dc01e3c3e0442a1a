"""Every plan of the sm_90a kernels gives the right result."""

import os
from dataclasses import replace

import hopper
import numpy as np
import oracle
import pytest
from harness import assert_same_bits, cases
from ir_builder import Function
from layers import ACTIVATIONS, Layer

pytestmark = pytest.mark.parametrize("target", [hopper.TARGET])

# Waves this small give a test's few rows several of them.
SUMMED = "pingpong 128x128 summed=200"
PLANS = [
    *(f"decode {tile}" for tile in ("8x64", "16x64", "32x64", "16x128", "32x128")),
    *(f"pingpong {tile}" for tile in ("64x128", "64x256", "128x128", "128x192")),
    *(f"cooperative 128x{n}{chained}" for n in (128, 256) for chained in ("", " chained")),
    SUMMED,
]
STYLES = ["decode 16x128", "pingpong 128x128", "cooperative 128x256"]
CHAINED = "cooperative 128x256 chained"

# Depths end within a slab, and every plan's last tile of columns is partial in some stage.
TILED = Layer(hidden=328, width=192, experts=7, dtype="bf16", routing="ids", bias=True)
GROUPS = {
    "empty": dict(sizes=[0] * 7, empty=6),
    "ragged": dict(sizes=[129, 0, 1, 64, 65, 17, 0], empty=4),
    "skewed": dict(sizes=[0, 2, 0, 0, 0, 0, 450]),
}
LAYOUTS = {
    "out_in": dict(layout="out_in"),
    "in_out": dict(layout="in_out", projections="concatenated"),
    "interleaved": dict(layout="in_out", projections="interleaved"),
}


def compile_everywhere(moe_run, ir, plan):
    plans = hopper.put_everywhere(plan, hopper.list_plans(moe_run, ir))
    return hopper.compile_with(moe_run, ir, plans), plans


def check(moe_run, layer, plan, tensors):
    module, plans = compile_everywhere(moe_run, layer.ir, plan)
    oracle.assert_matches(layer, tensors, hopper.run_traced(moe_run, module, tensors, plans))


def test_the_plans_here_are_all_that_there_are(moe_run):
    offered = {plan for plans in hopper.list_plans(moe_run, TILED.ir).values() for plan in plans}
    tested = {*PLANS, "general"}
    assert {plan.partition("=")[0] for plan in offered} == {p.partition("=")[0] for p in tested}


@cases("layout", LAYOUTS)
@pytest.mark.parametrize("plan", PLANS)
def test_each_plan_under_early_and_late_completion(moe_run, plan, layout):
    layer = replace(TILED, **layout)
    module, plans = compile_everywhere(moe_run, layer.ir, plan)
    for groups in GROUPS.values():
        tensors = layer.grouped(**groups)
        early, late = (
            hopper.run_traced(moe_run, module, tensors, plans, "--completion", when)
            for when in ("early", "late")
        )
        oracle.assert_matches(layer, tensors, early)
        assert_same_bits(late, early)


SMALL = Layer(hidden=136, width=64, experts=4, k=3, dtype="bf16")
EPILOGUES = {
    "f16_weight_on_input": dict(dtype="f16", weighs="input", bias=True, activation="clamped"),
    "one_product": dict(activation="relu", layout="in_out"),
    "geglu_of_strided_rows": dict(activation="geglu", projections="interleaved"),
    "two_residual_layers": dict(stack=2, residual=True, routing="ids", hidden=128),
    "static_tokens_with_drops": dict(tokens=150, capacity=70),
}
STAGED_EPILOGUES = {
    "long": dict(activation="unusual"),
    "long_interleaved": dict(activation="unusual", layout="in_out", projections="interleaved"),
    "odd_width": dict(width=51),
    "shared_expert": dict(shared_width=72, shared_gate=True),
    "adapter": dict(adapter_rank=8),
    "results_returned": dict(results=("y", "counts"), experts=1024),
}


@cases("options", EPILOGUES)
@pytest.mark.parametrize("plan", [*STYLES, CHAINED, SUMMED])
def test_epilogues_in_registers(moe_run, plan, options):
    layer = replace(SMALL, **options)
    if plan == SUMMED and layer.residual:
        layer = replace(layer, residual=False)  # The residual's own stage holds the combine.
    check(moe_run, layer, plan, layer.random(150))


@cases("options", STAGED_EPILOGUES)
@pytest.mark.parametrize("plan", STYLES)
def test_other_structures(moe_run, plan, options):
    layer = replace(SMALL, **options)
    check(moe_run, layer, plan, layer.random(90))


def test_a_shared_expert_chains_into_the_combine(moe_run):
    layer = replace(SMALL, shared_width=128)
    check(moe_run, layer, CHAINED, layer.random(150))


def test_a_summed_combine_has_the_bits_of_its_own_kernel(moe_run):
    layer = replace(SMALL, hidden=320, experts=3, k=2, routing="ids")
    tensors = layer.random(900)
    module, plans = compile_everywhere(moe_run, layer.ir, SUMMED)
    runs = [hopper.run_traced(moe_run, module, tensors, plans, "--seed", s) for s in (1, 2)]
    apart = {stage: plan.removesuffix(" summed=200") for stage, plan in plans.items()}
    expected = moe_run(hopper.compile_with(moe_run, layer.ir, apart), tensors)
    for results in runs:
        assert_same_bits(results, expected)


def multiply_alone(result):
    f = Function()
    rows, w = f.argument("rows", (None, 72), "bf16"), f.argument("w", (5, 104, 72), "bf16")
    y = f.expert_matmul(rows, w, f.argument("counts", [5], "i32"))
    return f, f.finish(y=f.map(lambda y: y, result, y))


@pytest.mark.parametrize("plan", STYLES)
def test_a_callers_counts_and_an_f32_result(moe_run, plan):
    f, ir = multiply_alone("f32")
    module, plans = compile_everywhere(moe_run, ir, plan)
    rng, counts = np.random.default_rng(0), np.int32([3, 0, 140, 16, 0])
    rows, w = (rng.integers(-2, 3, shape).astype("bfloat16") for shape in [(170, 72), (5, 104, 72)])
    rows[counts.sum() :] = np.nan
    expected = np.zeros((170, 104))
    for row, expert in enumerate(np.repeat(range(5), counts)):
        expected[row] = w[expert].astype(float) @ rows[row].astype(float)
    tensors = {"rows": rows, "w": w, "counts": counts}
    np.testing.assert_array_equal(hopper.run_traced(moe_run, module, tensors, plans)["y"], expected)

    for wrong in (-4, 168, 2**31 - 1):
        inputs = moe_run.save("inputs", tensors | {"counts": np.int32([3, wrong, 140, 16, 0])})
        errors = moe_run.command(module, "--inputs", inputs, status=1).stderr
        assert f"a group's count of {wrong} is out of range" in errors


def test_the_cost_models_plans_serve_every_token_count(moe_run):
    layer = Layer(hidden=64, width=64, experts=2, k=1, dtype="bf16")
    module = hopper.compile_with(moe_run, layer.ir, {})
    for tokens in (0, 1, 33, 1025, 40000):
        moe_run.command(module, "--random", "--tokens", tokens, "--check")


def test_a_tuned_plan_holds_for_its_rows_alone(moe_run):
    layer = replace(SMALL, k=2)
    _, up, down = hopper.list_stages(moe_run, layer.ir)
    tuning = hopper.write_tuning(moe_run, {up: CHAINED, down: SUMMED})
    text = tuning.read_text().replace('chained"', 'chained", "rows": 100')
    tuning.write_text(text.replace('=200"', '=200", "rows": 200'))
    module = hopper.compile_ir(moe_run, layer.ir, "layer.so", "--tuning", tuning)
    for tokens, plans in {32: {}, 33: {up: CHAINED}, 64: {up: CHAINED}, 65: {down: SUMMED}}.items():
        tensors = layer.random(tokens)
        oracle.assert_matches(layer, tensors, hopper.run_traced(moe_run, module, tensors, plans))


@pytest.mark.parametrize("seed", range(int(os.environ.get("MOE_RANDOM_LAYERS", 6))))
def test_random_layers_on_random_plans(moe_run, seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def pick_size():
        return int(pick(8 * rng.integers(1, 50), 64 * rng.integers(1, 6)))

    experts = pick(1, 2, 7, 33, 70)
    layer = Layer(
        hidden=pick_size(),
        width=pick_size(),
        experts=experts,
        k=min(experts, pick(1, 2, 3, 9)),
        dtype=pick("bf16", "f16"),
        routing=pick("logits", "ids"),
        activation=pick(*ACTIVATIONS),
        layout=pick("out_in", "in_out"),
        projections=pick("separate", "concatenated", "interleaved"),
        bias=pick(False, True),
        weighs=pick("output", "input"),
        shared_width=pick(0, 0, pick_size()),
    )
    candidates = hopper.list_plans(moe_run, layer.ir)
    plans = {stage: pick(*plans).replace("=16384", "=150") for stage, plans in candidates.items()}
    tensors = layer.random(pick(1, 5, 70, 200), seed)
    module = hopper.compile_with(moe_run, layer.ir, plans)
    results = hopper.run_traced(moe_run, module, tensors, {}, "--seed", seed)
    oracle.assert_matches(layer, tensors, results)
