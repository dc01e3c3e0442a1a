"""What ptxas makes of the sm_90a kernels, and that the emulator would see them go wrong."""

import re
from dataclasses import replace

import hopper
import pytest
from harness import assemble, cases, find_cuda_program
from layers import REAL_LAYERS, Layer
from sabotage import Sabotage
from test_hopper import CHAINED, PLANS, SUMMED, compile_everywhere

pytestmark = pytest.mark.parametrize("target", [hopper.TARGET])

NARROW = Layer(1536, 256, 128, 8, dtype="bf16", routing="ids")
LAYERS = {name: layer for name, layer in REAL_LAYERS.items() if layer.dtype != "f32"} | {
    "narrow": NARROW,
    "geglu": replace(NARROW, activation="geglu", experts=512, width=512),
    "unusual": replace(NARROW, activation="unusual", shared_width=512, shared_gate=True),
}


def disassemble(tool, ptx):
    """Gives the SASS of each wgmma kernel."""
    log = assemble(tool, ptx, "sm_90a")
    # Each role's share assumes that the block starts with all the registers.
    for name, registers in re.findall(r"properties for (\w+)\s+.*\s+.*Used (\d+) registers", log):
        if re.search("pingpong|cooperative", name):
            assert int(registers) == (128 if "summed" in name else 168), name

    text = tool(find_cuda_program("nvdisasm"), "--print-code", ptx.with_suffix(".cubin")).stdout
    sections = re.split(r"^\.text\.(\w+):$", text, flags=re.M)[1:]
    kernels = dict(zip(sections[::2], sections[1::2], strict=True))
    return {n: code for n, code in kernels.items() if re.search("decode|pingpong|cooperative", n)}


def assert_multiplies_without_stalls(tool, moe_run, layer, plans):
    ptx = hopper.compile_with(moe_run, layer.ir, plans, "layer.ptx", "--emit=ptx")
    kernels = disassemble(tool, ptx)
    assert kernels
    for name, code in kernels.items():
        assert not re.search(r"\b(LDL|STL)\b", code), name
        # Each step is a run of HGMMA of which only the last is ever waited for.
        steps = re.findall(r"WARPGROUP\.ARRIVE.*?gsb0", code, re.S)
        assert steps, name
        for step in steps:
            assert step.count("HGMMA") >= 4 and "WARPGROUP.DEPBAR" not in step, (name, step)


@cases("layer", LAYERS)
def test_default_kernels_assemble_cleanly(tool, moe_run, layer):
    assert_multiplies_without_stalls(tool, moe_run, layer, {})


@cases(
    "layer",
    {
        "swiglu": NARROW,
        "gpt_oss": replace(REAL_LAYERS["gpt_oss"], width=192, routing="ids"),
    },
)
@pytest.mark.parametrize("plan", PLANS)
def test_each_plan_assembles_cleanly(tool, moe_run, plan, layer):
    plans = hopper.put_everywhere(plan, hopper.list_plans(moe_run, layer.ir))
    assert_multiplies_without_stalls(tool, moe_run, layer, plans)


def test_a_summed_combine_has_all_its_rows_in_flight(tool, moe_run):
    plans = hopper.put_everywhere(SUMMED, hopper.list_plans(moe_run, NARROW.ir))
    ptx = hopper.compile_with(moe_run, NARROW.ir, plans, "layer.ptx", "--emit=ptx")
    (code,) = disassemble(tool, ptx).values()
    before_arithmetic = re.search(r"LDG\.E\.128.*?FFMA", code, re.S)[0]
    assert before_arithmetic.count("LDG.E.128") == NARROW.k


def prepare(tool, moe_run, plan):
    """Gives a module to break, and the names of its wgmma kernels in order of launch."""
    layer = Layer(hidden=448, width=128, experts=2, dtype="bf16", routing="ids")
    module, _ = compile_everywhere(moe_run, layer.ir, plan)
    options = ("--arch", "sm_90a", "--multiprocessors", 3)
    sabotage = Sabotage(tool, module, moe_run.save("inputs", layer.grouped([300, 150])), options)
    return sabotage, [name for name in sabotage.launched if plan.split()[0] in name]


PROXY_FENCE = rb"fence\.proxy\.async\.shared::cta;"


MISTAKES = {
    "proxy_fence": (CHAINED, PROXY_FENCE, b"", "proxy"),
    "wait_for_products": (CHAINED, rb"(wgmma\.wait_group\S*\s+)1;", rb"\g<1>2;", "wgmma"),
    "wait_for_stores": (CHAINED, rb"cp\.async\.bulk\.wait_group\.read[^;]*;", b"", "wait"),
    "relaxed_flag": (SUMMED, rb"red\.release", b"red.relaxed", "race"),
    "relaxed_wait": (SUMMED, rb"ld\.acquire", b"ld.relaxed", "race"),
    "unfinished_store": (SUMMED, rb"cp\.async\.bulk\.wait_group\s+0;", b"", "wait"),
    "early_start": ("decode 16x64", rb"griddepcontrol\.wait;", b"", "griddepcontrol"),
}


@pytest.mark.parametrize("plan, pattern, replacement, report", MISTAKES.values(), ids=MISTAKES)
def test_emulator_catches(tool, moe_run, plan, pattern, replacement, report):
    sabotage, kernels = prepare(tool, moe_run, plan)
    errors = sabotage.replace(sabotage.find(kernels[-1], pattern), replacement)
    assert re.search(f"kernel '{kernels[-1]}'.*{report}", errors), errors
