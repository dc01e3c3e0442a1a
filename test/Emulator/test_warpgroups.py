"""Calibrates wgmma, TMA and mbarriers on PTX from Triton and Gluon, and plants mistakes in it.

A TMA and a wgmma that misread a swizzle alike would still agree. So each also meets shared
addresses that the PTX computes itself, for cp.async, stmatrix and ordinary loads.
"""

import re

import numpy as np
import pytest
import triton
import triton.language as tl
from emulation import EmulatorFault
from ml_dtypes import bfloat16
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton_launcher import compile_kernel, launch, replace

DTYPES = {"bf16": bfloat16, "fp16": np.float16}
COMPLETIONS = ["early", "late", "mixed"]


def make_operands(m, n, k):
    """Every partial sum of these is exact in f32, so the order of summation cannot matter."""
    random = np.random.default_rng(0)
    return (random.integers(-64, 64, shape) / 16 for shape in [(m, k), (k, n)])


def stored(matrix, transposed, dtype="bf16"):
    return np.ascontiguousarray((matrix.T if transposed else matrix).astype(DTYPES[dtype]))


@triton.jit
def tma_matmul(
    a,
    b,
    c,
    k,
    M: tl.constexpr,
    N: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
):
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, k, 64):
        left = a.load([start, row]).T if A_TRANSPOSED else a.load([row, start])
        right = b.load([column, start]).T if B_TRANSPOSED else b.load([start, column])
        total = tl.dot(left, right, total)
    c.store([row, column], total.to(c.dtype))


def run_tma_matmul(rows=64, columns=64, a_transposed=False, b_transposed=True, **options):
    """No size is a multiple of the tile's, so loads are filled and stores are clipped."""
    m, n, k = rows + 24, columns + 8, 296
    tiles = [
        [64, rows] if a_transposed else [rows, 64],
        [columns, 64] if b_transposed else [64, columns],
        [rows, columns],
    ]
    compiled = compile_kernel(
        tma_matmul,
        (*(f"tensordesc<bf16{tile}>" for tile in tiles), "i32"),
        arch=90,
        warps=rows // 16,
        M=rows,
        N=columns,
        A_TRANSPOSED=a_transposed,
        B_TRANSPOSED=b_transposed,
    )
    a, b = make_operands(m, n, k)
    arguments = [stored(a, a_transposed), stored(b, b_transposed), np.zeros((m, n), bfloat16)]
    c = launch(compiled, [2, 2], [*arguments, np.int32(k)], **options)[2]
    np.testing.assert_array_equal(c, (a @ b).astype(bfloat16))
    return compiled.asm["ptx"]


@pytest.mark.parametrize(
    "rows, columns, a_transposed, b_transposed",
    [
        (64, 64, False, True),
        (128, 256, True, False),
        (128, 256, False, True),
        (64, 32, True, False),
    ],
)
def test_tma_matmul(rows, columns, a_transposed, b_transposed):
    for completion in COMPLETIONS:
        options = ["--completion", completion]
        ptx = run_tma_matmul(rows, columns, a_transposed, b_transposed, options=options)
    transposes = f"{a_transposed:d}, {not b_transposed:d};"
    assert re.search(rf"wgmma.mma_async.sync.aligned.m64n{columns}k16.*{transposes}", ptx)
    assert "stmatrix" in ptx and "cp.async.bulk.tensor.2d.global.shared::cta" in ptx


@gluon.jit
def get_offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    return rows * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def stage(matrix, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SWIZZLE: gl.constexpr):
    """Copies a matrix to shared addresses that the PTX computes."""
    offsets = get_offsets(ROWS, COLUMNS, gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0]))
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, 16)
    values = gl.load(matrix + offsets)
    return gl.allocate_shared_memory(values.dtype, [ROWS, COLUMNS], layout, values)


@gluon.jit
def one_product(a, b, c, N: gl.constexpr, A: gl.constexpr, B: gl.constexpr, SWIZZLE: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    if A == "registers":
        left = gl.load(a + get_offsets(128, 64, gl.DotOperandLayout(0, layout, 2)))
    elif A == "mn":
        left = stage(a, 64, 128, SWIZZLE).permute([1, 0])
    else:
        left = stage(a, 128, 64, SWIZZLE)
    right = stage(b, 64, N, SWIZZLE) if B == "mn" else stage(b, N, 64, SWIZZLE).permute([1, 0])
    hopper.fence_async_shared()
    garbage = gl.full([128, N], float("nan"), gl.float32, layout)
    total = hopper.warpgroup_mma(left, right, garbage, use_acc=gl.program_id(0) > 0)
    gl.store(c + get_offsets(128, N, layout), total)


def run_product(n=16, a_form="k", b_form="k", swizzle=128, dtype="bf16", **options):
    """Returns the product, its expected value and the PTX."""
    constants = {"N": n, "A": a_form, "B": b_form, "SWIZZLE": swizzle}
    compiled = compile_kernel(one_product, f"*{dtype} *{dtype} *fp32", arch=90, **constants)
    a, b = make_operands(128, n, 64)
    inputs = [stored(a, a_form == "mn", dtype), stored(b, b_form == "k", dtype)]
    c = launch(compiled, [1], [*inputs, np.zeros((128, n), np.float32)], **options)[2]
    return c, a @ b, compiled.asm["ptx"]


@pytest.mark.parametrize(
    "n, a_form, b_form, swizzle, dtype",
    [
        (8, "k", "k", 128, "bf16"),
        (16, "mn", "k", 128, "fp16"),
        (32, "registers", "k", 128, "bf16"),
        (128, "registers", "mn", 128, "fp16"),
        (256, "mn", "mn", 128, "bf16"),
        (64, "k", "mn", 64, "bf16"),
        (32, "mn", "k", 64, "bf16"),
        (32, "k", "mn", 32, "bf16"),
        (32, "mn", "k", 32, "bf16"),
    ],
)
def test_wgmma_reads_what_the_ptx_placed(n, a_form, b_form, swizzle, dtype):
    actual, expected, ptx = run_product(n, a_form, b_form, swizzle, dtype)
    np.testing.assert_array_equal(actual, expected)
    transposes = {"registers": r"\}, [^,]+, [^,]+, 1, 1", "k": "1, 1, 0", "mn": "1, 1, 1"}[a_form]
    assert re.search(rf"m64n{n}k16.*{transposes}, {b_form == 'mn':d};", ptx)


def test_rows_that_nobody_wrote_give_nan():
    actual, expected, _ = run_product(edit=replace(r"st.shared.*", "", 1))
    is_dead = np.isnan(actual).all(axis=1)
    assert 0 < is_dead.sum() < len(actual)
    np.testing.assert_array_equal(actual[~is_dead], expected[~is_dead])


@gluon.jit
def through_tma(source, loaded, values, target):
    """Reads a box that TMA loaded, and has TMA store a box that stmatrix wrote."""
    rows: gl.constexpr = source.block_shape[1]
    columns: gl.constexpr = source.block_shape[2]
    box = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    barrier = mbarrier.allocate_mbarrier()
    mbarrier.init(barrier, 1)
    hopper.fence_async_shared()
    mbarrier.expect(barrier, source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [1, -3, 8], barrier, box)
    mbarrier.wait(barrier, 0)
    offsets = get_offsets(rows, columns, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
    matrix = box.reshape([rows, columns])
    gl.store(loaded + offsets, matrix.load(offsets.type.layout))
    matrix.store(gl.load(values + offsets))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(target, [1, 3, 8], box)
    tma.store_wait(0)


def run_through_tma(swizzle=128, **options):
    columns = max(swizzle, 32)  # Two boxes.
    layout = gl.NVMMASharedLayout(swizzle, 16, rank=3)
    descriptor = f"tensordesc<fp16[1, 64, {columns}],{layout!r}>"
    compiled = compile_kernel(through_tma, (descriptor, "*fp16", "*fp16", descriptor), arch=90)
    random = np.random.default_rng(0)
    source, values = (
        random.random(s).astype(np.float16) for s in [(3, 50, columns), (64, columns)]
    )
    arguments = [source, np.zeros_like(values), values, source]
    _, loaded, _, target = launch(compiled, [1], arguments, **options)
    np.testing.assert_array_equal(loaded, np.pad(source[1, :, 8:], [(3, 11), (0, 8)]))
    source[1, 3:, 8:] = values[:47, :-8]
    np.testing.assert_array_equal(target, source)
    return compiled.asm["ptx"]


@pytest.mark.parametrize("swizzle", [128, 64, 32, 0])
def test_tma_agrees_with_the_addresses_in_the_ptx(swizzle):
    ptx = run_through_tma(swizzle)
    assert "cp.async.bulk.tensor.3d" in ptx and "stmatrix" in ptx


@gluon.jit
def produce(a, b, ring, steps):
    lefts, rights, full, empty = ring
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for step in range(steps):
        slot = step % 3
        mbarrier.wait(empty.index(slot), step // 3 & 1 ^ 1)
        mbarrier.expect(full.index(slot), b.block_type.nbytes)
        tma.async_copy_global_to_shared(b, [step * 64, 0], full.index(slot), rights.index(slot))
        pointers = a + step * 4096 + get_offsets(64, 64, layout)
        async_copy.async_copy_global_to_shared(lefts.index(slot), pointers)
        async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon.jit
def consume(c, ring, steps):
    lefts, rights, full, empty = ring
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = hopper.warpgroup_mma_init(gl.zeros([64, 64], gl.float32, layout))
    for step in range(steps):
        slot = step % 3
        mbarrier.wait(full.index(slot), step // 3 & 1)
        hopper.fence_async_shared()
        total = hopper.warpgroup_mma(lefts.index(slot), rights.index(slot), total, is_async=True)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [total]))
        mbarrier.arrive(empty.index((step + 2) % 3), pred=step > 0)
    gl.store(c + get_offsets(64, 64, layout), hopper.warpgroup_mma_wait(0, [total]))


@gluon.jit
def specialized(a, b, c, steps):
    """One warpgroup fills a ring by TMA and cp.async, and another multiplies from it."""
    lefts = gl.allocate_shared_memory(b.dtype, [3, 64, 64], b.layout)
    rights = gl.allocate_shared_memory(b.dtype, [3, 64, 64], b.layout)
    full, empty = mbarrier.allocate_mbarrier(3), mbarrier.allocate_mbarrier(3)
    for slot in gl.static_range(3):
        mbarrier.init(full.index(slot), 129)
        mbarrier.init(empty.index(slot), 1)
    ring = lefts, rights, full, empty
    gl.warp_specialize([(consume, (c, ring, steps)), (produce, (a, b, ring, steps))], [4], [56])


def run_specialized(**options):
    steps = 8
    descriptor = f"tensordesc<bf16[64, 64],{gl.NVMMASharedLayout(128, 16)!r}>"
    compiled = compile_kernel(specialized, ("*bf16", descriptor, "*fp32", "i32"), arch=90)
    a, b = make_operands(64, 64, 64 * steps)
    slabs = stored(np.stack(np.hsplit(a, steps)), False)
    arguments = [slabs, stored(b, False), np.zeros((64, 64), np.float32), np.int32(steps)]
    np.testing.assert_array_equal(launch(compiled, [1], arguments, **options)[2], a @ b)
    return compiled.asm["ptx"]


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_warp_specialized_matmul(completion):
    ptx = run_specialized(options=["--completion", completion])
    for opcode in ["setmaxnreg.inc", "setmaxnreg.dec", "cp.async.mbarrier.arrive.noinc"]:
        assert opcode in ptx


FENCE = r"fence.proxy.async.shared::cta;"
TRY_WAIT = r"mbarrier.try_wait\S* complete, .*;"
PASS = "setp.eq.u32 complete, 0, 0;"

# The kernel, a pattern in its PTX, what replaces it, and the report.
MISTAKES = {
    "fence_after_st_shared": (run_product, FENCE, "", "proxy fence.*wgmma read.* the write"),
    "fence_after_stmatrix": (run_tma_matmul, FENCE, "", "proxy fence.*bulk-copy read.*stmatrix"),
    "fence_after_cp_async": (run_specialized, FENCE, "", "proxy fence.*wgmma read.*cp.async"),
    "barrier_after_fence": (run_product, r"bar.sync\s+0;", "", "race.*wgmma read"),
    "wait_for_load": (run_tma_matmul, TRY_WAIT, PASS, "missing wait.*wgmma read.*bulk-copy write"),
    "wgmma_fence": (run_tma_matmul, r"wgmma.fence.*", "", "missing wgmma.fence before the first"),
    "register_after_fence": (
        run_tma_matmul,
        r"(wgmma.fence.*;)(?=[^{]*\{(%r\d+))",
        r"\1 add.f32 \2, \2, 0f00000000;",
        r"missing wgmma.fence: line \d+ has touched",
    ),
    "last_wait": (run_tma_matmul, r"wgmma.wait_group.* 0;", "", "touches an accumulator"),
    "early_refill": (
        run_tma_matmul,
        r"(wgmma.wait_group.*) 1;",
        r"\1 2;",
        "bulk-copy write.*overlaps a wgmma read",
    ),
    "early_release": (
        run_specialized,
        r"(wgmma.wait_group.*) 1;",
        r"\1 2;",
        "overlaps a wgmma read",
    ),
    "wait_for_store": (run_tma_matmul, r"cp.async.bulk.wait_group.*", "", "the block exits while"),
    "too_many_bytes": (
        run_tma_matmul,
        r"(expect_tx.*) 16384",
        r"\1 16400",
        r"(?s)deadlock.*16 bytes",
    ),
    "too_many_arrivals": (
        run_specialized,
        r"\], 129;",
        "], 130;",
        r"(?s)deadlock.*1 of 130 arrivals",
    ),
    "oversubscribed": (
        run_specialized,
        r"maxnreg 256",
        "maxnreg 248",
        r"(?s)deadlock.*for registers",
    ),
    "lower_target": (run_product, "sm_90a", "sm_90", "sm_90a is needed"),
}


@pytest.mark.parametrize("completion", ["early", "late"])
@pytest.mark.parametrize("name", MISTAKES)
def test_planted_mistake(name, completion):
    run, pattern, replacement, report = MISTAKES[name]
    with pytest.raises(EmulatorFault, match=report):
        run(edit=replace(pattern, replacement), options=["--completion", completion])
