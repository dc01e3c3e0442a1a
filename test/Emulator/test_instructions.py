"""Checks instructions that neither Triton's kernels nor plain LLVM IR reach."""

import numpy as np
import pytest
from emulation import run_body, run_kernel, wrap_body

LANE = np.arange(32)
POISON = 0x7FF57FF5

# Statements that leave a value in %r0, and that value for each lane.
CASES = {
    "": POISON,
    "ld.shared.b32 %r0, [%s];": POISON,
    "mov.u32 %r0, %lanemask_lt;": (1 << LANE) - 1,
    "lop3.b32 %r0, %t, 12, 5, 0x6a;": (LANE & 12) ^ 5,
    "prmt.b32 %r0, 0x33228100, 0x77665544, 0x7941;": 0x77FF4481,
    "bfe.s32 %r0, 0x00000f00, 9, 3;": -1,
    "bfe.s32 %r0, 0x80000000, 30, 8;": -2,
    "bfi.b32 %r0, 0xff, 0, %t, 3;": 7 << LANE,
    "bfind.u32 %r0, %t;": [int(i).bit_length() - 1 for i in LANE],
    "shr.s32 %r0, -8, 40;": -1,
    "shl.b32 %r0, 1, 32;": 0,
    "cvt.sat.u8.s32 %r0, 300;": 255,
    "cvt.sat.s8.s32 %r0, -300;": -128,
    "cvt.rz.f32.u32 %r0, 0xffffffff;": 0x4F7FFFFF,
    "cvt.rzi.s32.f32 %r0, 0f7FC00000;": 0,
    "cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;": 0x3F803F82,
    "cvt.rz.f16x2.f32 %r0, 0f7F000000, 0f33C00000;": 0x7BFF0001,
    "cvt.rn.relu.f16x2.f32 %r0, 0fBF800000, 0f7F000000;": 0x00007C00,
    "add.rp.f32 %r0, 0f3F800000, 0f00000001;": 0x3F800001,
    "sub.rm.f32 %r0, 0f3F800000, 0f00000001;": 0x3F7FFFFF,
    "mul.ftz.f32 %r0, 0f80400000, 0f41000000;": 0x80000000,
    "add.sat.f32 %r0, 0f3F800000, 0f3F800000;": 0x3F800000,
    "sub.f32 %r0, 0f7F800000, 0f7F800000;": 0x7FFFFFFF,
    "div.approx.f32 %r0, 0f7F000000, 0f7F000000;": 0,
    "ex2.approx.ftz.f32 %r0, 0f40400000;": 0x41000000,
    "set.lt.u32.s32 %r0, %t, 3;": np.where(LANE < 3, -1, 0),
    "setp.gt.u32 %p0, %t, 9; setp.lt.and.u32 %p1|%p2, %t, 4, !%p0; selp.b32 %r0, 1, 0, %p2;": (
        (LANE >= 4) & (LANE <= 9)
    ),
    "shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;": np.where(LANE % 8 >= 3, LANE - 3, LANE),
    "shfl.sync.down.b32 %r1|%p0, %t, 5, 31, -1; selp.b32 %r0, %r1, 0, %p0;": (
        np.where(LANE < 27, LANE + 5, 0)
    ),
    "shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1;": 15 << (LANE & 28),
    "setp.lt.u32 %p0, %t, 5; vote.sync.ballot.b32 %r0, !%p0, -1;": ~31,
    "sub.s32 %r1, 7, %t; redux.sync.min.s32 %r0, %r1, -1;": -24,
    "and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; redux.sync.add.u32 %r0, %t, %r1;": (
        np.where(LANE < 16, 120, 376)
    ),
    "setp.lt.u32 %p0, %t, 5; @%p0 bra done; activemask.b32 %r0; done:": (
        np.where(LANE < 5, POISON, ~31)
    ),
    # Lanes that have exited are not waited for.
    "setp.ge.u32 %p0, %t, 4; @%p0 exit; redux.sync.add.u32 %r0, %t, -1;": (
        np.where(LANE < 4, 6, LANE)
    ),
    # Lanes reconverge although the side path lies after the place where they meet.
    "setp.lt.u32 %p0, %t, 9; mov.u32 %r1, 1; @%p0 bra side; meet: "
    "redux.sync.add.u32 %r0, %r1, -1; bra done; side: mov.u32 %r1, 2; bra meet; done:": 41,
    "st.shared.b32 [%s], %t; setp.lt.u32 %p0, %t, 9; @%p0 bra side; bar.warp.sync -1; bra done; "
    "side: bar.warp.sync -1; done: ld.shared.b32 %r0, [tile+80];": 20,
    "mov.u32 %r0, 0; "
    + "{ .reg .pred p; again: add.u32 %r0, %r0, 1; setp.lt.u32 p, %r0, %t; @p bra again; }"
    * 2: np.maximum(LANE, 1) + 1,
    "mov.u64 %d0, tile; cvta.shared.u64 %d0, %d0; st.b32 [%d0+8], 7; "
    "ld.shared.b32 %r0, [tile+8];": 7,
    "atom.global.cas.b32 %r1, [%out], 3, 99; ld.global.b32 %r0, [%out];": (
        np.where(LANE == 3, 99, LANE)
    ),
    "st.global.b32 [%out], 0x11223344; cp.async.ca.shared.global [%s], [%out], 4, 2; "
    "cp.async.wait_all; ld.shared.b32 %r0, [%s];": 0x3344,
}


@pytest.mark.parametrize("body", CASES)
def test_instruction(body):
    expected = np.broadcast_to(CASES[body], 32).astype(np.uint32)
    np.testing.assert_array_equal(run_body(body), expected)


def test_barrier_counts_votes_and_not_exited_threads():
    out = run_body(
        "setp.ge.u32 %p0, %t, 40; @%p0 exit; setp.gt.u32 %p1, %t, 9;bar.red.popc.u32 %r0, 0, %p1;",
        threads=100,
    )
    np.testing.assert_array_equal(out, [30] * 40 + list(range(40, 100)))


def test_m16n8k8_is_half_of_m16n8k16():
    """The deeper shape is calibrated on Triton's matmul."""
    mma = "mma.sync.aligned.{}.row.col.f32.bf16.bf16.f32 {{{c}}}, {{{}}}, {{{}}}, {{{c}}};".format
    setup = "".join(
        f"mad.lo.u32 %r{i}, %t, {0x10003 + i}, 0x40004000; mov.b32 %r{i + 6}, 0;"
        for i in range(1, 7)
    )
    total = "%r7, %r8, %r9, %r10"
    whole = mma("m16n8k16", "%r1, %r2, %r3, %r4", "%r5, %r6", c=total)
    halves = mma("m16n8k8", "%r1, %r2", "%r5", c=total) + mma("m16n8k8", "%r3, %r4", "%r6", c=total)
    digest = "lop3.b32 %r0, %r7, %r8, %r9, 0x96; add.u32 %r0, %r0, %r10;"
    expected = run_body(setup + whole + digest)
    assert len(set(expected)) == 32
    np.testing.assert_array_equal(run_body(setup + halves + digest), expected)


def test_seed_decides_the_order_of_blocks_and_warps():
    ptx = wrap_body(
        "ld.param.u64 %d0, [out]; atom.global.add.u32 %r0, [%d0+4096], 1; mov.u32 %r1, %ctaid.x;"
        "mad.wide.u32 %out, %r1, 512, %out;"
    )

    def get_order(seed):
        arguments = [np.zeros(1025, np.uint32)]
        (out,) = run_kernel(ptx, "test", [8], [128], arguments, options=["--seed", seed])
        assert sorted(out) == list(range(1025))
        return list(out[:1024:32] // 32)

    assert get_order(1) == get_order(1) != get_order(2)


def test_async_copy_reads_its_source_early_or_late():
    body = (
        "cp.async.ca.shared.global [%s], [%out], 4; st.global.b32 [%out], 1000;"
        "cp.async.wait_all; ld.shared.b32 %r0, [%s];"
    )
    is_late = run_body(body, threads=256) == 1000
    assert is_late.any() and not is_late.all()
