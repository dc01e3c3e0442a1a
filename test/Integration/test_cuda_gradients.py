"""What is particular to CUDA in a backward pass's stages: tiles, parts, queues and fences."""

import re
from dataclasses import replace

import c_api
import numpy as np
import pytest
from conftest import REAL_GPU
from harness import assemble, assert_same_bits, cases, compile_ir, find_cuda_program
from layers import REAL_LAYERS
from sabotage import Sabotage, read_launches
from stages import Matmul, OuterProduct
from test_hopper_code import PROXY_FENCE

AMPERE, HOPPER = "cuda:sm_80", "cuda:sm_90a"
BF16, F16, TO_F32 = ("bf16",) * 3, ("f16",) * 3, ("bf16", "bf16", "f32")
on_both = pytest.mark.parametrize("target", [AMPERE, HOPPER])
on_ampere = pytest.mark.parametrize("target", [AMPERE])
on_hopper = pytest.mark.parametrize("target", [HOPPER])


def run_traced(moe_run, module, tensors, completion):
    """Gives the results and the launches. With three multiprocessors a block takes many tiles."""
    trace = moe_run.folder / "trace"
    options = ("--multiprocessors", 3, "--completion", completion, "--trace", trace)
    results = replace(moe_run, emulator_options=options)(module, tensors, "--in-place")
    return results, None if REAL_GPU else " ".join(read_launches(trace))


# Groups that wrap the ring, that end with a step or a run of 16, and that are tied for length.
RAGGED = [17, 0, 333, 64, 17, 48]
MANY = [0] * 597 + [70, 0, 3]


@on_both
@cases(
    "stage, sizes, is_split",
    {
        "gathers_lhs": (OuterProduct(6, 2, 136, 256, BF16, side="lhs"), RAGGED, False),
        "gathers_rhs": (OuterProduct(6, 3, 72, 328, F16, margin=8), RAGGED, False),
        "onto": (OuterProduct(6, None, 136, 200, TO_F32, onto="f32"), RAGGED, False),
        "two_panels": (OuterProduct(1, 1, 2184, 264, BF16, onto="bf16"), [5], False),
        "many_experts": (OuterProduct(600, 1, 8, 200, TO_F32), MANY, False),
        "parts": (OuterProduct(4, 2, 16, 72, BF16), [2000, 0, 70, 1], True),
        "dense_parts": (OuterProduct(None, None, 72, 24, TO_F32, onto="f32"), [1030], True),
    },
)
def test_outer_product_tiles(moe_run, stage, sizes, is_split):
    module, tensors = compile_ir(moe_run, stage.ir), stage.draw(sizes)
    early, launches = run_traced(moe_run, module, tensors, "early")
    late, _ = run_traced(moe_run, module, tensors, "late")
    stage.assert_matches(tensors, early)
    assert_same_bits(late, early)
    if launches:
        assert ("wgmma" in launches) == (moe_run.target == HOPPER), launches
        assert ("total" in launches) == is_split, launches


@on_both
def test_a_group_of_nan_stays_in_its_expert(moe_run):
    stage = OuterProduct(3, None, 8, 16, BF16)
    tensors = stage.draw([70, 9, 5])
    for name in ("lhs", "rhs"):
        tensors[name][70:79] = np.nan
    y = moe_run(stage.ir, tensors)["y"].astype(float)
    assert np.isnan(y[1]).all() and np.isfinite(y[[0, 2]]).all()


def run_on_overlapping_rows(module, tensors, stride):
    buffers = module.upload(tensors)
    return module.run(buffers | {"lhs": replace(buffers["lhs"], row_stride=stride)})


@on_hopper
def test_rows_that_no_tensor_map_can_describe(moe_run):
    stage = OuterProduct(None, None, 24, 16, TO_F32)
    module, tensors = compile_ir(moe_run, stage.ir), stage.draw([200])
    emulate = None if REAL_GPU else ("--arch", "sm_90a")
    results = c_api.isolate(module, run_on_overlapping_rows, tensors, 8, emulate=emulate)
    overlapping = tensors["lhs"].ravel()[np.arange(200)[:, None] * 8 + np.arange(24)]
    stage.assert_matches(tensors | {"lhs": overlapping}, results)


@on_hopper
@cases(
    "stage, cause",
    {
        "mixed": (OuterProduct(2, None, 8, 8, ("f32", "bf16", "f32")), "they are f32 and bf16"),
        "odd": (OuterProduct(2, None, 8, 12, BF16), r"rows of tensor<\?x12xbf16> are not whole"),
        "experts": (OuterProduct(1025, None, 8, 8, BF16), "1025 experts, and the limit is 1024"),
    },
)
def test_a_remark_says_why_wgmma_is_not_used(moe_run, stage, cause):
    inputs = moe_run.save("inputs", stage.draw([0] * stage.experts))
    errors = moe_run.command(stage.ir, "--inputs", inputs).stderr
    assert re.search(f"remark: this outer product runs on the general kernel: .*{cause}", errors)


@on_hopper
def test_wgmma_kernel_reports_a_bad_count(moe_run):
    stage = OuterProduct(3, None, 8, 16, BF16)
    tensors = stage.draw([70, 3, 1], dead=0) | {"counts": np.int32([70, 5, 4])}
    errors = moe_run.command(stage.ir, "--inputs", moe_run.save("inputs", tensors), status=1).stderr
    assert "a group's count of 5 is out of range" in errors


@on_hopper
def test_emulator_catches_each_missing_fence(tool, moe_run):
    stage = OuterProduct(2, 1, 8, 192, BF16)
    inputs = moe_run.save("inputs", stage.draw([400, 9]))
    sabotage = Sabotage(tool, compile_ir(moe_run, stage.ir), inputs, ("--arch", "sm_90a"))
    kernel = sabotage.launched[-1]
    # The first follows the setup of barriers, where the emulator asks for none.
    for fence in sabotage.find(kernel, PROXY_FENCE)[1:]:
        assert re.search(f"kernel '{kernel}'.*proxy", sabotage.replace([fence], b""))


@on_ampere
def test_row_sums_have_the_same_bits_in_every_tile(moe_run):
    results = (("sums", "f32"), ("pair", "bf16"))
    stage = Matmul(2, None, 40, 168, "bf16", results, products="plus", zero_dead_rows=True)
    module, tensors = compile_ir(moe_run, stage.ir), stage.draw([9, 7], dead=400)
    runs = []
    for height, rows in {16: 19, 64: 130, 128: 416}.items():
        some = {name: t[:rows] if len(t) == 416 else t for name, t in tensors.items()}
        results, launches = run_traced(moe_run, module, some, "mixed")
        assert not launches or f"_by{height}_" in launches
        stage.assert_matches(some, results)
        runs.append({name: y[:16] for name, y in results.items()})
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


def compile_step(moe_run, name, *options):
    return compile_ir(moe_run, REAL_LAYERS[name].ir, "step.ptx", "--grad", "--emit=ptx", *options)


@on_ampere
def test_general_kernels_of_a_training_step_assemble_cleanly(tool, moe_run):
    ptx = compile_step(moe_run, "qwen3")
    assert ptx.read_text().count(".entry outer_product_by128") == 4
    assemble(tool, ptx, "sm_80")


@on_hopper
def test_outer_products_of_a_training_step_multiply_without_stalls(tool, moe_run):
    ptx = compile_step(moe_run, "qwen3", "--accumulate=w_down")
    log = assemble(tool, ptx, "sm_90a")
    # Each role's share assumes that the block starts with all the registers.
    usage = re.findall(r"properties for outer_product_wgmma\w+\s+.*\s+.*Used (\d+)", log)
    assert usage == ["168"] * 4
    sass = tool(find_cuda_program("nvdisasm"), "--print-code", ptx.with_suffix(".cubin")).stdout
    kernels = re.findall(r"^\.text\.outer_product_wgmma.*?(?=^//-|\Z)", sass, re.S | re.M)
    assert len(kernels) == 4
    for code in kernels:
        steps = re.findall(r"WARPGROUP\.ARRIVE.*?gsb0", code, re.S)
        assert [step.count("HGMMA.64x256x16") for step in steps] == [4, 1]
        assert not any("DEPBAR" in step for step in steps)
