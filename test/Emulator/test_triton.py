"""Calibrates the emulator on PTX from Triton, which is known to be right on hardware.

Then plants mistakes in that PTX, and checks that each is reported.
"""

import numpy as np
import pytest
import triton
import triton.language as tl
from emulation import EmulatorFault
from ml_dtypes import bfloat16
from triton_launcher import compile_kernel, launch, replace

DTYPES = {"bf16": bfloat16, "fp16": np.float16}


@triton.jit
def matmul(a, b, c, m, n, k, TRANSPOSED: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 32):
        across = start + tl.arange(0, 32)[None, :]
        down = start + tl.arange(0, 32)[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        offsets = columns * k + down if TRANSPOSED else down * n + columns
        right = tl.load(b + offsets, (columns < n) & (down < k), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def softmax(x, y, width):
    columns = tl.arange(0, 1024)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(x + offsets, columns < width, -float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, powers / tl.sum(powers, 0), columns < width)


@triton.jit
def integer_statistics(x, sums, ordered, counts, largest):
    offsets = tl.arange(0, 512)
    values = tl.load(x + offsets)
    tl.store(sums + offsets, tl.cumsum(values, 0))
    tl.store(ordered + offsets, tl.sort(values))
    tl.atomic_add(counts + (values & 15), 1)
    tl.store(largest, tl.argmax(values, 0))


def compile_matmul(dtype="bf16", transposed=True, result="fp32", arch=80):
    types = f"*{dtype} *{dtype} *{result} i32 i32 i32"
    return compile_kernel(matmul, types, ("n", "k"), arch, TRANSPOSED=transposed)


def run_matmul(dtype="bf16", transposed=True, result="fp32", arch=80, **options):
    """Returns the product and its expected value. No size is a multiple of the tile's."""
    m, n, k = 75, 112, 176
    random = np.random.default_rng(0)
    # Every partial sum of these is exact in f32, so the order of summation cannot matter.
    a, b = (random.integers(-64, 64, shape) / 16 for shape in [(m, k), (k, n)])
    c = np.full((m, n), np.nan, DTYPES.get(result, np.float32))
    inputs = [x.astype(DTYPES[dtype]) for x in (a, b.T if transposed else b)]
    arguments = [*inputs, c, *np.int32([m, n, k])]
    outputs = launch(compile_matmul(dtype, transposed, result, arch), [2, 2], arguments, **options)
    return outputs[2], (a @ b).astype(c.dtype)


@pytest.mark.parametrize(
    "dtype, transposed, result",
    [
        ("bf16", True, "fp32"),
        ("bf16", False, "bf16"),
        ("fp16", True, "fp16"),
        ("fp16", False, "fp32"),
    ],
)
def test_pipelined_matmul(dtype, transposed, result):
    ptx = compile_matmul(dtype, transposed, result).asm["ptx"]
    for opcode in ["cp.async.cg", "cp.async.wait_group", "ldmatrix", "mma.sync.aligned.m16n8k16"]:
        assert opcode in ptx
    assert (".trans" in ptx) != transposed
    for seed in range(2):
        actual, expected = run_matmul(dtype, transposed, result, options=["--seed", seed])
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("transposed", [True, False])
def test_cp_async_feeds_wgmma(transposed):
    ptx = compile_matmul("bf16", transposed, "fp32", 90).asm["ptx"]
    assert "cp.async.cg" in ptx and "wgmma.mma_async" in ptx
    np.testing.assert_array_equal(*run_matmul(transposed=transposed, arch=90))


def run_softmax(**options):
    x = np.random.default_rng(0).normal(0, 3, (5, 777)).astype(np.float32)
    compiled = compile_kernel(softmax, "*fp32 *fp32 i32")
    return launch(compiled, [5], [x, np.zeros_like(x), np.int32(777)], **options)


def test_softmax():
    x, y = run_softmax()
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)


def test_scan_sort_histogram_and_argmax():
    x = np.random.default_rng(0).integers(-99, 99, 512, np.int32)
    outputs = [np.zeros(size, np.int32) for size in (512, 512, 16, 1)]
    compiled = compile_kernel(integer_statistics, "*i32 " * 5)
    _, sums, ordered, counts, largest = launch(compiled, [1], [x, *outputs])
    np.testing.assert_array_equal(sums, np.cumsum(x))
    np.testing.assert_array_equal(ordered, np.sort(x))
    np.testing.assert_array_equal(counts, np.bincount(x & 15))
    assert largest == np.argmax(x)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "edit, report",
    [
        # The reader may run before or after the other thread's wait.
        (replace(r"(wait_group\s+\d+;\s+)bar.sync\s+0;", r"\1"), "barrier.* this read .* cp.async"),
        (replace(r"cp.async.wait_group\s+[1-9];", ""), "missing wait"),
        (replace(r"wait_group\s+2;", "wait_group 3;"), "missing wait"),
        (replace(r"(cp.async.cg.*0x10), %r\d+;", r"\1;"), "out-of-bounds .* global allocation"),
        (replace(r"@%p\d+ st.global", "st.global"), "out-of-bounds .* global allocation"),
        (replace(r"(ldmatrix.*\[%r\d+)\]", r"\1+65536]", 1), "out-of-bounds .* shared array"),
    ],
    ids=["barrier", "wait", "short_wait", "load_mask", "store_mask", "shared_offset"],
)
def test_mistake_planted_in_matmul(edit, report, seed):
    place = r"kernel 'matmul', block \(\d,\d,0\), thread \(\d+,0,0\), PTX line \d+: .*"
    with pytest.raises(EmulatorFault, match=place + report):
        run_matmul(edit=edit, options=["--seed", seed])


def test_barrier_removed_from_softmax():
    with pytest.raises(EmulatorFault, match="shared-memory race"):
        run_softmax(edit=replace(r"bar.sync\s+0;", "", 1))


@triton.jit
def grid_sum(x, partial_sums, counter, totals):
    """Each block publishes a sum, waits for all the others, and adds theirs up."""
    block = tl.program_id(0)
    tl.store(partial_sums + block, tl.sum(tl.load(x + block * 256 + tl.arange(0, 256))))
    tl.atomic_add(counter, 1, sem="release")
    while tl.atomic_add(counter, 0, sem="acquire") < 8:
        pass
    tl.store(totals + block, tl.sum(tl.load(partial_sums + tl.arange(0, 8))))


def run_grid_sum(**options):
    arguments = [np.arange(2048, dtype=np.int32), *(np.zeros(n, np.int32) for n in (8, 1, 8))]
    return launch(compile_kernel(grid_sum, "*i32 " * 4), [8], arguments, **options)[3]


def test_blocks_wait_for_each_other():
    assert list(run_grid_sum()) == [2048 * 2047 // 2] * 8


@pytest.mark.parametrize(
    "edit, report",
    [
        (replace(r"\.release", ".relaxed"), "global-memory race"),
        (replace(r"\.acquire", ".relaxed"), "global-memory race"),
        (replace(r"\.gpu", ".cta"), "global-memory race"),
        (replace(r"(atom.*), %r\d+;", r"\1, 0;"), "deadlock"),
    ],
    ids=["release", "acquire", "scope", "count"],
)
def test_mistake_planted_in_grid_sum(edit, report):
    with pytest.raises(EmulatorFault, match=report):
        run_grid_sum(edit=edit)
