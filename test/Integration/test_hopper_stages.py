"""The stage forms of a training step, on each plan of the sm_90a kernels."""

import re
from dataclasses import replace

import c_api
import hopper
import numpy as np
import pytest
from harness import assert_same_bits, cases
from hopper_stages import Stage, swiglu_and_its_operands, swiglu_gradient
from sabotage import Sabotage
from test_hopper import CHAINED, STYLES, compile_everywhere
from test_hopper_code import PROXY_FENCE, assert_multiplies_without_stalls, disassemble

pytestmark = pytest.mark.parametrize("target", [hopper.TARGET])

GROUPS = [([129, 0, 1, 65, 17], 4), ([0, 2, 0, 0, 400], 0), ([0] * 5, 6)]

UP = Stage(swiglu_and_its_operands, ("bf16",) * 3, products=2, gather=True, layout="out_in")
BACKWARD = Stage(
    swiglu_gradient,
    ("bf16", "bf16", "bf16", "sums"),
    (("g", "bf16"), ("u", "bf16"), ("w", "f32")),
    gather=True,
)
PAIRED = replace(
    BACKWARD,
    results=("bf16x2", "bf16", "sums"),
    ins=(("saved0", "bf16"), ("saved1", "bf16"), ("w", "bf16")),
)
PLUS = Stage(lambda total: [total], ("bf16",), plus=True)
# Its last result is exact, so the next stage has no other rounding to allow for.
FED = replace(UP, body=lambda g, u: (g, u, g + u), width=128, next_width=136)


def run_on_plans(moe_run, stage, plans, groups):
    """Checks each plan under early and late completion, and that all give the same bits."""
    candidates, first = hopper.list_plans(moe_run, stage.ir), {}
    for plan in plans or [p for p in next(iter(candidates.values())) if p != "general"]:
        chosen = hopper.put_everywhere(plan, candidates)
        module = hopper.compile_with(moe_run, stage.ir, chosen)
        for number, when in [(0, "early"), *((i, "late") for i in range(len(groups)))]:
            tensors = stage.random(*groups[number])
            results = hopper.run_traced(moe_run, module, tensors, chosen, "--completion", when)
            live = stage.check(tensors, results)
            assert_same_bits(live, first.setdefault(number, live))


def test_the_activations_gradient_on_every_plan(moe_run):
    run_on_plans(moe_run, BACKWARD, None, GROUPS[:1])


@cases("stage", {"up": UP, "backward": PAIRED, "plus": PLUS})
def test_empty_ragged_and_skewed_groups(moe_run, stage):
    run_on_plans(moe_run, stage, STYLES, GROUPS)


def mix(d, a, b, c, bias):
    return d * a + bias, d - b, d * c, d * b


VARIANTS = {
    "interleaved_inputs_and_results": replace(PAIRED, interleaved=True, layout="out_in"),
    "interleaved_weights": Stage(
        lambda g, u, a, b: (g + a, u * b, g * u, g * a),
        ("bf16x2", "bf16", "sums"),
        (("saved0", "bf16"), ("saved1", "bf16")),
        products=2,
        interleaved=True,
    ),
    "unaligned_rows_are_staged": replace(PAIRED, width=77, layout="out_in"),
    "staged_sums_of_two_products": replace(
        UP, body=lambda g, u: (g, g * u), results=("bf16", "sums"), width=77
    ),
    "only_row_sums": Stage(
        lambda d, a: (d * a, d), ("sums", "sums"), (("a", "f16"),), layout="out_in", width=72
    ),
}


@cases("stage", VARIANTS)
def test_variants(moe_run, stage):
    run_on_plans(moe_run, stage, ["pingpong 128x128"], GROUPS[:1])


def test_f32_matrices_and_more_inputs_than_are_fetched(moe_run):
    ins = (("a", "f32"), ("b", "f32"), ("c", "bf16"), ("bias", "f32"))
    stage = Stage(mix, ("f32x2", "f16", "sums"), ins, interleaved=True)
    assert hopper.list_stages(moe_run, stage.ir)[0].endswith("fetches=4")
    run_on_plans(moe_run, stage, ["cooperative 128x128"], GROUPS[:1])


def test_a_chained_stage_stores_its_other_results(moe_run):
    run_on_plans(moe_run, FED, [CHAINED], GROUPS)


def run_with_stride(module, tensors, strided, step):
    buffers = module.upload(tensors)
    for name in strided:
        rows, width = buffers[name].shape
        buffers[name] = replace(buffers[name], shape=(rows // 2, width), row_stride=step(width))
    return module.run(buffers)


def apart(width):
    return 2 * width


def overlapping(width):
    return 8


def broadcast(width):
    return 0


def test_a_callers_rows_may_have_any_stride(moe_run):
    stage = replace(PLUS, body=lambda d, a: [d * a], ins=(("saved1", "bf16"),))
    assert "copied" not in hopper.list_stages(moe_run, stage.ir)[0]
    module, _ = compile_everywhere(moe_run, stage.ir, "pingpong 128x128")
    tensors = stage.random([140, 0, 0, 0, 40], 0) | {"counts": np.int32([70, 0, 3, 0, 17])}
    strided = ("lhs", "second", "saved")
    for step in (apart, overlapping, broadcast):
        views = {
            name: np.lib.stride_tricks.as_strided(
                tensors[name].view(np.uint16), strides=(2 * step(width), 2), shape=(90, width)
            ).view(tensors[name].dtype)
            for name in strided
            for width in tensors[name].shape[1:]
        }
        arguments = (module, run_with_stride, tensors, strided, step)
        results = c_api.isolate(
            *arguments, emulate=None if hopper.REAL_GPU else ("--arch", "sm_90a")
        )
        stage.check(tensors | views, results)


def test_emulator_catches_inputs_that_are_overwritten_early(tool, moe_run):
    stage = replace(PLUS, body=lambda d, a: [d * a], ins=(("a", "bf16"),))
    module, _ = compile_everywhere(moe_run, stage.ir, "pingpong 128x128")
    inputs = moe_run.save("inputs", stage.random(*GROUPS[0]))
    sabotage = Sabotage(tool, module, inputs, ("--arch", "sm_90a"))
    (kernel,) = sabotage.launched
    after_reading = rb"(?s)(ldmatrix(?:(?!ldmatrix).)*?)" + PROXY_FENCE
    errors = sabotage.replace(sabotage.find(kernel, after_reading), rb"\1")
    assert re.search(f"kernel '{kernel}'.*proxy", errors), errors


NARROW = dict(experts=128, depth=1536, width=256)


@cases(
    "stage, plan",
    {
        "up": (replace(UP, **NARROW), "cooperative 128x256"),
        "chained": (replace(FED, **NARROW, next_width=1536), CHAINED),
        "backward_wide": (replace(PAIRED, **NARROW, interleaved=True), "cooperative 128x256"),
        "plus": (replace(PLUS, experts=128, depth=256, width=1536), "pingpong 128x192"),
    },
)
def test_kernels_assemble_cleanly(tool, moe_run, stage, plan):
    plans = hopper.put_everywhere(plan, hopper.list_plans(moe_run, stage.ir))
    assert_multiplies_without_stalls(tool, moe_run, stage, plans)


@pytest.mark.parametrize("plan", ["pingpong 64x128", "pingpong 128x128"])
def test_the_next_inputs_are_requested_before_the_arithmetic(tool, moe_run, plan):
    ir = replace(BACKWARD, **NARROW).ir
    plans = hopper.put_everywhere(plan, hopper.list_plans(moe_run, ir))
    ptx = hopper.compile_with(moe_run, ir, plans, "layer.ptx", "--emit=ptx")
    (code,) = disassemble(tool, ptx).values()
    assert "FMUL" not in re.search("LDSM.*?UTMALDG", code, re.S)[0]
    assert code.count("STSM") == 3 * 4  # One copy of the epilogue, which fills three boxes.
