"""The general kernels: every tile is right, none spills, and the emulator would see them fail."""

import re
from dataclasses import replace

import numpy as np
import oracle
import pytest
from conftest import BIN
from harness import REAL_GPU, assemble, assert_same_bits, cases, compile_ir
from ir_builder import DTYPES, Function
from layers import REAL_LAYERS, Layer
from sabotage import Sabotage, read_launches
from safetensors.numpy import load_file

pytestmark = pytest.mark.parametrize("target", ["cuda:sm_80"])


def run_with_tile(tool, moe_run, module, tensors, height, matmuls):
    if REAL_GPU:
        return moe_run(module, tensors)
    trace, output = moe_run.folder / "trace", moe_run.folder / "output.safetensors"
    arguments = ["--inputs", moe_run.save("inputs", tensors), "--output", output]
    tool("moe-emulate", "--trace", trace, BIN / "moe-run", module, *arguments)
    launched = read_launches(trace)
    assert sum(f"_by{height}_" in name for name in launched) == matmuls, launched
    return load_file(output)


def assert_right_with_tile(tool, moe_run, module, layer, tensors, height, matmuls):
    results = run_with_tile(tool, moe_run, module, tensors, height, matmuls)
    oracle.assert_matches(layer, tensors, results)


# Both matmuls have six column tiles, the last one partial, and their ring of buffers wraps.
TILED = Layer(hidden=648, width=328, experts=3, routing="ids", bias=True)
# The host chooses a tile by the number of routes alone, so most can be empty, which is cheap to
# emulate. These numbers choose the same tiles with 108 multiprocessors and with 132.
ROUTES_FOR_TILE = {16: 40, 64: 1500, 128: 2900}
LAYOUTS = {
    "out_in": dict(layout="out_in"),
    "in_out": dict(layout="in_out"),
    "interleaved": dict(layout="in_out", projections="interleaved"),
}


@cases("layout", LAYOUTS)
@cases(
    "options, heights",
    {
        "bf16": (dict(dtype="bf16"), (16, 64, 128)),
        "f16": (dict(dtype="f16"), (16, 64, 128)),
        "f32": (dict(dtype="f32"), (16, 64)),
        "bf16_odd": (dict(dtype="bf16", hidden=645, width=323), (16, 64)),
    },
)
def test_each_tile_of_expert_matmuls(tool, moe_run, layout, options, heights):
    layer = replace(TILED, **layout, **options)
    module = compile_ir(moe_run, layer.ir)
    for height in heights:
        sizes = [height + 3, 0, height // 2 + 1]
        tensors = layer.grouped(sizes, empty=ROUTES_FOR_TILE[height] - sum(sizes))
        assert_right_with_tile(tool, moe_run, module, layer, tensors, height, matmuls=2)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_tall_tiles_of_dense_matmuls(tool, moe_run, layout):
    layer = Layer(8, 8, 2, 1, dtype="bf16", routing="ids", layout=layout, shared_width=8)
    module = compile_ir(moe_run, layer.ir)
    for height in (64, 128):
        tensors = layer.random(132 * height + 5)
        assert_right_with_tile(tool, moe_run, module, layer, tensors, height, matmuls=4)


@pytest.mark.parametrize(
    "x_dtype, dtype, layout, depth, width, tokens_for_tile",
    [
        ("bf16", "bf16", "out_in", 584, 520, {8: 19, 32: 45, 128: 1000}),
        ("f16", "f16", "in_out", 515, 515, {8: 19, 32: 45, 128: 1000}),
        ("bf16", "f32", "out_in", 515, 257, {4: 19, 16: 210, 64: 1700}),
        ("f32", "bf16", "in_out", 520, 264, {2: 19, 16: 210, 64: 1700}),
        ("bf16", "bf16", "in_out", 3072, 8, {8: 3}),
        ("f32", "f32", "out_in", 3072, 1, {4: 3}),
    ],
)
def test_each_tile_of_a_deep_router_gives_the_same_bits(
    tool, moe_run, x_dtype, dtype, layout, depth, width, tokens_for_tile
):
    f, rng = Function(), np.random.default_rng(0)
    w = f.argument("w", (width, depth) if layout == "out_in" else (depth, width), dtype)
    logits = f.project(f.argument("x", (None, depth), x_dtype), w, layout)
    module = compile_ir(moe_run, f.finish(logits=logits, ids=f.gate(logits, 1)[0]))
    w = rng.standard_normal(w.shape).astype(DTYPES[dtype])
    x = rng.standard_normal((max(tokens_for_tile.values()), depth)).astype(DTYPES[x_dtype])
    expected = x.astype(float) @ (w.T if layout == "out_in" else w).astype(float)
    runs = []
    for height, tokens in tokens_for_tile.items():
        runs.append(run_with_tile(tool, moe_run, module, {"x": x[:tokens], "w": w}, height, 1))
        oracle.assert_close(runs[-1]["logits"], expected[:tokens])
    for run in runs[:-1]:
        assert_same_bits(run, {name: runs[-1][name][: len(run[name])] for name in run})


ODD = Layer(hidden=645, width=323, experts=60, k=7, bias=True, shared_width=77, shared_gate=True)
ODD_LAYERS = {
    "odd_f32": replace(ODD, layout="in_out", activation="unusual", capacity=9),
    "odd_bf16": replace(ODD, dtype="bf16", projections="interleaved", residual=True),
    "odd_wide_router": replace(ODD, dtype="bf16", experts=1001, k=32, shared_width=0),
    "odd_mixed": replace(ODD, dtype="f16", weights_dtype="f32", experts=1025, adapter_rank=3),
}


@cases("layer", REAL_LAYERS | ODD_LAYERS)
def test_kernels_assemble_without_spills_or_stack(tool, moe_run, layer):
    ptx = compile_ir(moe_run, layer.ir, "layer.ptx", "--emit=ptx")
    assert ptx.read_text().count(".entry ") >= 6
    for arch in ("sm_80", "sm_90a"):
        assemble(tool, ptx, arch)


def test_refused_launch_fails_the_run(moe_run):
    module = compile_ir(moe_run, Layer().ir)
    # The manifest now asks for more threads than the kernels were compiled for.
    module.write_bytes(module.read_bytes().replace(b'"threads":128', b'"threads":992'))
    errors = moe_run.command(module, "--random", "--tokens", 3, status=1).stderr
    assert re.search("moe-run: error: .*matmul_stage", errors), errors


@pytest.fixture
def sabotage(tool, moe_run):
    # Deep enough to wrap the ring of buffers, and every expert has rows.
    layer = Layer(hidden=640, width=32, experts=2, dtype="bf16")
    return Sabotage(tool, compile_ir(moe_run, layer.ir), moe_run.save("inputs", layer.random(5)))


def test_emulator_catches_each_missing_barrier(sabotage):
    _, route, up, _, _ = sabotage.launched
    for kernel in (route, up):
        for barrier in sabotage.find(kernel, rb"\bbar(rier)?\.sync[^;]*;"):
            report = sabotage.replace([barrier], b"")
            assert re.search(f"kernel '{kernel}'.*barrier", report), report


def test_emulator_catches_a_missing_wait(sabotage):
    up = sabotage.launched[2]
    wait = sabotage.find(up, rb"cp\.async\.wait_group[^;]*;")[0]
    report = sabotage.replace([wait], b"")
    assert re.search(f"kernel '{up}'.*missing wait", report), report


def test_emulator_catches_a_store_just_past_the_result(sabotage):
    combine = sabotage.launched[-1]
    store = sabotage.find(combine, rb"(st\.global[^\[]*\[%rd\d+)\]")[-1]
    report = sabotage.replace([store], rb"\1+16]")
    assert re.search(f"kernel '{combine}'.*out-of-bounds access.* at offset 6400 ", report), report
