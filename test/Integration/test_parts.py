"""A stage that runs a part at a time, or on rows that are mostly dead, keeps its bits."""

import re
from dataclasses import replace

import hopper
import numpy as np
import oracle
import pytest
from harness import REAL_GPU, assemble, assert_same_bits, cases, compile_ir
from ir_builder import Function, Tensor
from layers import REAL_LAYERS, Layer
from test_hopper import CHAINED, PLANS, SUMMED

RANKS = ("--expert-parallel", 2)
PIPELINED = (*RANKS, "--pipeline-chunks", 3, "--pipeline-groups", 2)

LAYER = Layer(hidden=72, width=64, experts=10, k=3, dtype="bf16", routing="ids", bias=True)
# A chunk has several tiles of the first group, and a short piece of each one with 5 to 9 rows.
# Some tokens choose one expert twice. The second rank has chunks and groups with no rows.
GROUPS = dict(sizes=[420, 0, 5, 9, 4, 0, 0, 1, 0, 1], empty=4)


@pytest.fixture
def two(launcher):
    """Two ranks. Each emulated block takes many tiles."""
    return replace(launcher.on(2), emulator_options=("--multiprocessors", 3))


def compile_both(runner, ir, *options):
    return [
        compile_ir(runner, ir, name, *grid, *options)
        for name, grid in {"whole.so": RANKS, "parts.so": PIPELINED}.items()
    ]


def compile_with_plan(runner, grid, plan, stages):
    module = hopper.compile_with(runner, LAYER.ir, dict.fromkeys(stages, plan), "layer.so", *grid)
    entry = rb"\.entry matmul_stage_%b_\d+" % re.sub(r"\W", "_", plan).encode()
    assert len(re.findall(entry, module.read_bytes())) >= len(stages), plan
    return module


@cases(
    "options",
    # Rounding to bf16 would hide a change in the order of a sum.
    {"f32": dict(dtype="f32"), "bf16_in_out": dict(layout="in_out", projections="interleaved")},
)
def test_parts_have_the_bits_of_the_whole(two, options):
    layer = replace(LAYER, **options)
    tensors = layer.grouped(**GROUPS)
    whole, parts = compile_both(two, layer.ir)
    # Only the CPU packs its weights.
    for way in [(), ("--in-place",)] if two.target == "cpu" else [()]:
        results = two(parts, tensors, *way)
        oracle.assert_matches(layer, tensors, results)
        assert_same_bits(results, two(whole, tensors, *way))


@pytest.mark.parametrize("target", ["cpu", "cuda", hopper.TARGET])
def test_gradients_have_the_bits_of_the_whole(two):
    layer = replace(LAYER, dtype="f32") if two.target == "cpu" else LAYER
    tensors = layer.grouped(**GROUPS)
    tensors["grad.y"] = tensors["x"][::-1]
    whole, parts = compile_both(two, layer.ir, "--grad")
    assert_same_bits(two(parts, tensors), two(whole, tensors))


@pytest.mark.parametrize("target", [hopper.TARGET])
def test_each_plan_has_the_bits_of_a_chained_whole(two):
    # No plan that takes in the next stage is left when that stage is deferred.
    plans = [plan for plan in PLANS if "chained" not in plan and plan != SUMMED]
    tensors = LAYER.grouped(**GROUPS)
    up = "bf16*bf16->bf16 out_in experts=5 depth=72 width=64 products=2 copied"
    down = "bf16*bf16->bf16 out_in experts=5 depth=64 width=72 products=1"
    expected = two(compile_with_plan(two, RANKS, CHAINED, [f"{up} then ({down})"]), tensors)
    oracle.assert_matches(LAYER, tensors, expected)
    for plan in plans:
        # Gathered rows leave too few registers for the largest ping-pong tile.
        stages = [down] if plan == "pingpong 128x192" else [up, down]
        module = compile_with_plan(two, PIPELINED, plan, stages)
        assert_same_bits(two(module, tensors), expected)


@pytest.mark.parametrize("target", ["cuda:sm_80", hopper.TARGET])
def test_kernels_for_parts_assemble_cleanly(tool, moe_run):
    ptx = compile_ir(moe_run, REAL_LAYERS["qwen3"].ir, "layer.ptx", "--emit=ptx", *PIPELINED)
    assert "matmul_stage_part" in assemble(tool, ptx, moe_run.get_arch())


def multiply_routed(f, x, ids, w, sparsity=1):
    """Gives each route's row times its expert's matrix, and the routes' slots."""
    (tokens, k), experts = ids.shape, w.shape[0]
    route = f.emit(f"moe.route {ids} experts {experts} sparsity {sparsity} : {ids.type}", 3)
    counts, slots = Tensor(f"{route}#0", (experts,), "i32"), Tensor(f"{route}#1", ids.shape, "i32")
    sources = Tensor(f"{route}#2", (tokens and tokens * k,), "i32")
    name = f.emit(f"moe.gather {x} at {sources} k {k} : {x.type}, {sources.type}")
    rows = Tensor(name, (sources.shape[0], x.shape[1]), x.dtype)
    return f.expert_matmul(rows, w, counts), slots


def draw_exact(**shapes):
    """Integers so small that no product or sum of them is rounded."""
    rng = np.random.default_rng(0)
    return {name: rng.integers(-1, 2, shape).astype("bfloat16") for name, shape in shapes.items()}


def test_dead_rows_are_zero_after_the_last_part(two):
    f = Function()
    x, ids = f.argument("x", (12, 16), "bf16"), f.argument("ids", (12, 2), "i32")
    received = replace(x, name=f.emit(f"moe.all_to_all {x} ranks 2 tokens : {x.type}"))
    rows, _ = multiply_routed(f, received, ids, f.argument("w", (3, 24, 16), "bf16"))
    module = compile_ir(two, f.finish(rows=rows), "layer.so", "--pipeline-chunks", 3)

    tensors = draw_exact(x=(12, 16), w=(3, 24, 16))
    tensors["x"] = np.tile(tensors["x"][:3], (4, 1))  # So each rank receives what it sent.
    tensors["ids"] = np.int32(np.arange(24).reshape(12, 2) % 4 - 1)
    expected = np.zeros((24, 24))
    routes = [route for expert in range(3) for route in np.argwhere(tensors["ids"] == expert)]
    for row, (token, choice) in enumerate(routes):
        matrix = tensors["w"][tensors["ids"][token, choice]]
        expected[row] = matrix.astype(float) @ tensors["x"][token].astype(float)
    np.testing.assert_array_equal(two(module, tensors)["rows"], [expected, expected])


def write_sparse_layer(sparsity):
    f = Function()
    x, ids = f.argument("x", (None, 32), "bf16"), f.argument("ids", (None, 2), "i32")
    rows, slots = multiply_routed(f, x, ids, f.argument("w", (3, 136, 32), "bf16"), sparsity)
    return f.finish(y=f.combine(rows, slots))


@pytest.mark.parametrize("target", ["cpu", "cuda", hopper.TARGET])
def test_a_wrong_sparsity_costs_only_time(moe_run):
    tensors = draw_exact(x=(200, 32), w=(3, 136, 32))
    tensors["ids"] = np.random.default_rng(0).integers(0, 3, (200, 2), np.int32)
    matrices = tensors["w"].astype(float)[tensors["ids"]]
    expected = np.einsum("tkod,td->to", matrices, tensors["x"].astype(float))
    runner = replace(moe_run, emulator_options=("--multiprocessors", 1))
    np.testing.assert_array_equal(runner(write_sparse_layer(64), tensors)["y"], expected)


@pytest.mark.skipif(REAL_GPU, reason="reads the emulator's trace")
@pytest.mark.parametrize("target", ["cuda:sm_80", hopper.TARGET])
def test_dead_rows_change_neither_the_kernel_nor_its_grid(moe_run):
    def launch(live, sparsity):
        tensors = draw_exact(x=(live * sparsity, 32), w=(3, 136, 32))
        tensors["ids"] = np.full((live * sparsity, 2), -1, np.int32)
        tensors["ids"][:live] = [0, 2]
        trace = moe_run.folder / "trace"
        options = ("--multiprocessors", 2, "--trace", trace)
        replace(moe_run, emulator_options=options)(write_sparse_layer(sparsity), tensors)
        return re.search(r"launch (matmul_stage\w+)_\d+ (grid=\S+)", trace.read_text()).groups()

    assert launch(20, sparsity=16) == launch(20, sparsity=1) != launch(320, sparsity=1)


@pytest.mark.skipif(REAL_GPU, reason="changes the emulated device")
@pytest.mark.parametrize("target", ["cuda:sm_80", hopper.TARGET])
def test_a_step_has_the_same_bits_on_any_number_of_multiprocessors(moe_run):
    """The runtime holds some back while transfers are in flight."""
    layer = replace(LAYER, experts=3, routing="router", hidden=512, k=2)
    tensors = layer.random(100)
    tensors["grad.y"] = tensors["x"][::-1]
    module = compile_ir(moe_run, layer.ir, "step.so", "--grad")
    few, many = (
        replace(moe_run, emulator_options=("--multiprocessors", count))(module, tensors)
        for count in (1, 116)
    )
    assert_same_bits(few, many)
