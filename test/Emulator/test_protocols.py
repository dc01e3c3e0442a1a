"""Hopper's ways to hand data over: within a block, between blocks and between kernels.

Each protocol is right as written, and is reported once any needed step is taken out.
"""

import numpy as np
import pytest
from emulation import EmulatorFault, run_kernel, run_script, wrap_body

# %p0 marks the first lane of a warp, %p1 the first warp and %p2 the first block. %d0 is the
# start of `out`, whose first word is a flag.
ROLES = """
setp.eq.u32 %p0, %laneid, 0; setp.lt.u32 %p1, %t, 32; setp.eq.u32 %p2, %ctaid.x, 0;
ld.param.u64 %d0, [out];
"""
INIT = """
setp.eq.u32 %p3, %t, 0; @%p3 mbarrier.init.shared.b64 [tile+1016], 1; bar.sync 0;
"""
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 %p3, [tile+1016], 0; @!%p3 bra again; }"
LOAD = """
@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [tile+1016], 128;
@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [tile], [%d0+128], 128, [tile+1016];
"""
STORE = """
@%p0 cp.async.bulk.global.shared::cta.bulk_group [%d0+128], [tile], 128;
cp.async.bulk.commit_group;
"""
FILL = "st.shared.b32 [%s], %t; fence.proxy.async.shared::cta; bar.warp.sync -1;"
SYNC = "bar.warp.sync -1;"
RAISE = "@%p0 red.release.gpu.global.add.u32 [%d0], 1;"
RELAXED = "@%p0 red.relaxed.gpu.global.add.u32 [%d0], 1;"
PRODUCE = "@!%p2 bra consume; st.global.b32 [%out+128], %t;"
CONSUME = "exit; consume:"
READ = "ld.global.b32 %r0, [%out+128];"
GLOBAL_RACE = "global-memory race"


def spin(semantics="acquire"):
    return f"""{{ again: ld.{semantics}.gpu.global.u32 %r1, [%d0]; nanosleep.u32 20;
                  setp.eq.u32 %p3, %r1, 0; @%p3 bra again; }}"""


def run(body, threads=32, blocks=1, options=()):
    """Returns the last value of %r0 in the first warp of the last block."""
    ending = "add.u32 %r1, %ctaid.x, 1; setp.ne.u32 %p3, %r1, %nctaid.x; @%p3 exit; @!%p1 exit;"
    ptx = wrap_body(ROLES + body + ending + "add.u64 %out, %out, 256;", "sm_90a")
    options = ["--arch", "sm_90a", *options]
    out = np.arange(96, dtype=np.uint32)
    return list(run_kernel(ptx, "test", [blocks], [threads], [out], options=options)[0][64:])


# The threads and blocks, the steps, and the first value of the result. A needed step comes with
# what is put in its place, and the report.
PROTOCOLS = {
    "one_lane_arrives_for_its_warp": (
        (64, 1),
        [
            INIT + "@%p1 bra consume; st.shared.b32 [%s], %t;",
            (SYNC, "", "shared-memory race"),
            "@%p0 mbarrier.arrive.shared.b64 _, [tile+1016];" + CONSUME + "@!%p0 bra rest;" + WAIT,
            "rest:",
            (SYNC, "", "shared-memory race"),
            "ld.shared.b32 %r0, [%s+128];",
        ],
        32,
    ),
    "bulk_load_over_a_read": (
        (32, 1),
        [
            (INIT, "", "no initialised mbarrier"),
            "ld.shared.b32 %r0, [%s];",
            ("fence.proxy.async;", "", "missing proxy fence"),
            SYNC + LOAD,
            (WAIT + "ld.shared.b32 %r0, [%s];", "", "the block exits while"),
        ],
        32,
    ),
    "staging_buffer_is_reused": (
        (32, 1),
        [
            FILL + STORE,
            ("cp.async.bulk.wait_group.read 0;", "", "write .* overlaps a bulk-copy read"),
            (SYNC, "", "write .* overlaps a bulk-copy read"),
            "st.shared.b32 [%s], 0; cp.async.bulk.wait_group 0;" + SYNC + READ,
        ],
        0,
    ),
    "flag_after_stores": (
        (32, 3),
        [
            PRODUCE,
            (SYNC, "", GLOBAL_RACE),
            (RAISE, RELAXED, GLOBAL_RACE),
            CONSUME,
            (spin(), spin("relaxed"), GLOBAL_RACE),
            READ,
        ],
        0,
    ),
    "relaxed_flag_between_fences": (
        (32, 2),
        [
            PRODUCE + SYNC,
            ("fence.acq_rel.gpu;", "fence.acq_rel.cta;", GLOBAL_RACE),
            RELAXED + CONSUME + spin("relaxed"),
            ("membar.gl;", "", GLOBAL_RACE),
            READ,
        ],
        0,
    ),
    "flag_after_bulk_store": (
        (32, 2),
        [
            "@!%p2 bra consume;" + FILL + STORE,
            ("cp.async.bulk.wait_group 0;", "cp.async.bulk.wait_group.read 0;", "without .read"),
            "fence.proxy.async;",
            (RAISE, "", r"(?s)deadlock.*spins at line"),
            CONSUME + spin() + READ,
        ],
        0,
    ),
    "bulk_load_after_flag": (
        (32, 2),
        [
            INIT + PRODUCE + SYNC + RAISE + CONSUME + spin(),
            ("fence.proxy.async.global;", "fence.proxy.async.shared::cta;", "missing proxy fence"),
            LOAD + WAIT + "ld.shared.b32 %r0, [%s];",
        ],
        0,
    ),
    "discard_after_readers": (
        (32, 2),
        [
            "@%p2 bra consume;" + READ + SYNC + RAISE + "bra done; consume:",
            (spin(), "", GLOBAL_RACE),
            "@%p0 discard.global.L2 [%d0+128], 128; done:",
        ],
        32,
    ),
}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_protocol(name):
    sizes, steps, first = PROTOCOLS[name]
    right = [step if isinstance(step, str) else step[0] for step in steps]
    for completion in ["early", "late"]:
        result = run("".join(right), *sizes, ["--completion", completion])
        assert result == list(range(first, first + 32))
    for index, step in enumerate(steps):
        if not isinstance(step, str):
            with pytest.raises(EmulatorFault, match=step[2]):
                run("".join([*right[:index], step[1], *right[index + 1 :]]), *sizes)


def test_discard_poisons():
    assert run("@%p0 discard.global.L2 [%d0+128], 128;" + SYNC + READ) == [0x7FF57FF5] * 32


def test_blocks_may_all_write_one_flag_or_one_table():
    body = RELAXED + "st.global.b32 [%d0+8], %ctaid.x; st.global.b32 [%out+128], %t;" + READ
    assert run(body, blocks=5) == list(range(32))


def test_only_resident_blocks_can_wait_for_each_other():
    barrier = RAISE + "again: ld.acquire.gpu.u32 %r0, [%d0]; setp.lt.u32 %p3, %r0, %nctaid.x;"
    body = f"@!%p1 bra rest; {barrier} @%p3 bra again; rest: bar.sync 0;"
    assert run(body, 1024, 6, ["--multiprocessors", 3]) == [6] * 32
    with pytest.raises(EmulatorFault, match="6 blocks resident and no room for the other 1"):
        run(body, 1024, 7, ["--multiprocessors", 3])


GRID_WAIT, TRIGGER = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"
WRITER, READER = "st.global.b32 [%out+128], %t;", READ
# Only the first warp waits, and a barrier passes that on.
RELAYED_WAIT = f"@%p1 {GRID_WAIT} bar.sync 0;"


@pytest.mark.parametrize(
    "bodies, report",
    [
        ([WRITER, GRID_WAIT + READER], None),
        ([WRITER, RELAYED_WAIT + READER], None),
        ([WRITER, READER + GRID_WAIT], "'k0' may still be running, and writes"),
        ([READER, WRITER], "'k0' may still be running, and reads"),
        ([READER, READER], None),
        ([WRITER, "st.global.b32 [%out+384], %t;"], None),
        ([WRITER, GRID_WAIT + TRIGGER, READER], None),
        ([WRITER, f"@%p1 {GRID_WAIT}", READER], None),
        ([WRITER, TRIGGER + GRID_WAIT, READER], "'k0' may still be running"),
        ([WRITER, f"@%p2 {GRID_WAIT}", READER], "'k0' may still be running"),
    ],
)
def test_dependent_launch(bodies, report):
    modules = [wrap_body(ROLES + body + "exit;", "sm_90a") for body in bodies]
    script = f"""
        out = cuda.allocate(640)
        for index, ptx in enumerate({modules!r}):
            kernel = cuda.load(ptx.replace("test", f"k{{index}}"), f"k{{index}}")
            cuda.launch(kernel, [2], [64], [out], attributes=[DEPENDENT])
    """
    process = run_script(script, "--arch", "sm_90a")
    assert process.returncode == bool(report)
    assert not report or f"missing griddepcontrol.wait: kernel {report}" in process.stderr.decode()
