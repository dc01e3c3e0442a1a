"""Each kind of mistake in a kernel is reported, and its corrected form is not."""

import pytest
from emulation import EmulatorFault, run_body, run_script, wrap_body

STORE = "st.shared.b32 [%s], %t;"
READ_OTHER_WARP = "xor.b32 %r1, %s, 128; ld.shared.b32 %r0, [%r1];"
READ_OTHER_LANE = "xor.b32 %r1, %s, 4; ld.shared.b32 %r0, [%r1];"
COPY = "cp.async.ca.shared.global [%s], [%out], 4;"
COMMIT = "cp.async.commit_group;"
BARRIER = "bar.sync 0;"
FIRST_WARP = "setp.lt.u32 %p0, %t, 32;"
PAIR_SYNC = "and.b32 %r2, %t, 30; shl.b32 %r2, 3, %r2; bar.warp.sync %r2;"
COUNT = "red.shared.add.u32 [tile], 1;"
RACE = "shared-memory race"

# What comes before, the part whose absence is a mistake, what comes after, and the report.
ORDERINGS = {
    "read_after_write": (STORE, BARRIER, READ_OTHER_WARP, RACE),
    "write_after_read": (READ_OTHER_WARP, BARRIER, STORE, RACE),
    "write_after_write": (STORE, BARRIER, "xor.b32 %r1, %s, 128; st.shared.b32 [%r1], %t;", RACE),
    "warp_sync_is_not_enough": (STORE + "bar.warp.sync -1;", BARRIER, READ_OTHER_WARP, RACE),
    "between_lanes": (STORE, "bar.warp.sync -1;", READ_OTHER_LANE, RACE),
    "between_some_lanes": (STORE, PAIR_SYNC, READ_OTHER_LANE, RACE),
    "outside_the_mask": (STORE + PAIR_SYNC, BARRIER, "ld.shared.b32 %r0, [tile];", RACE),
    "table_that_each_warp_fills": (
        "and.b32 %r1, %s, -129; st.shared.b32 [%r1], %laneid;",
        "bar.warp.sync -1;",
        "ld.shared.b32 %r0, [tile+20];",
        RACE,
    ),
    "one_byte": (STORE, BARRIER, "xor.b32 %r1, %s, 131; ld.shared.u8 %r0, [%r1];", RACE),
    "read_after_atomic": (COUNT, BARRIER, "ld.shared.b32 %r0, [tile];", RACE),
    "atomic_after_write": (STORE, BARRIER, COUNT, RACE),
    "named_barrier": (
        FIRST_WARP + "@%p0 " + STORE,
        "@%p0 bar.arrive 1, 64; @!%p0 bar.sync 1, 64;",
        "@%p0 exit;" + READ_OTHER_WARP,
        RACE,
    ),
    "own_copy": (COPY, "cp.async.wait_all;", "ld.shared.b32 %r0, [%s];", "missing wait"),
    "barrier_is_no_wait": (COPY, "cp.async.wait_all;", BARRIER + READ_OTHER_WARP, "missing wait"),
    "uncommitted_copy": (COPY, COMMIT, "cp.async.wait_group 0;" + STORE, "missing wait"),
    "newest_group": (COPY + COMMIT, COMMIT, "cp.async.wait_group 1;" + STORE, "missing wait"),
    "copy_over_read": (READ_OTHER_WARP, BARRIER, COPY, "race|missing wait or barrier"),
}


@pytest.mark.parametrize("name", ORDERINGS)
def test_missing_synchronisation(name):
    before, needed, after, report = ORDERINGS[name]
    run_body(before + needed + after, threads=64, blocks=3)
    for seed in range(2):
        with pytest.raises(EmulatorFault, match=report):
            run_body(before + after, threads=64, options=["--seed", seed])


def test_neighbouring_bytes_and_equal_values_do_not_race():
    out = run_body(
        "mov.u32 %r1, tile; add.u32 %r1, %r1, %t; st.shared.u8 [%r1], %t;"
        "st.shared.b32 [tile+512], 5; ld.shared.b32 %r0, [tile+512];",
        threads=64,
    )
    assert list(out) == [5] * 64


@pytest.mark.parametrize(
    "body, report, status",
    [
        (
            "ld.global.u8 %r0, [%out+4];",
            "thread (63,0,0), PTX line 9: out-of-bounds access of 1 bytes at offset 256 of a "
            "global allocation of 256 bytes",
            "ILLEGAL_ADDRESS",
        ),
        ("st.global.b32 [%out+-4], 0;", "at offset -4", "ILLEGAL_ADDRESS"),
        ("ld.global.u8 %r0, [%d1];", "not memory of this device", "ILLEGAL_ADDRESS"),
        ("ld.shared.b32 %r0, [tile+1024];", "shared array of 1024 bytes", "ILLEGAL_ADDRESS"),
        ("ld.param.b32 %r0, [out+8];", "8 bytes of parameters", "ILLEGAL_ADDRESS"),
        (".local .b32 a[2]; st.local.b32 [a+8], 0;", "of local memory", "ILLEGAL_ADDRESS"),
        ("ld.global.v2.b32 {%r0, %r1}, [%out];", "misaligned", "MISALIGNED_ADDRESS"),
        ("trap;", "trap", "LAUNCH_FAILED"),
        (
            FIRST_WARP + "@%p0 bar.sync 1; @!%p0 bar.sync 2;",
            "warp 1 waits at line 9 for barrier 2",
            "LAUNCH_TIMEOUT",
        ),
        (
            "setp.eq.u32 %p0, %t, 3; @%p0 bar.warp.sync -1; bar.sync 0;",
            "deadlock",
            "LAUNCH_TIMEOUT",
        ),
        ("again: bra again;", "still running after 100000 instructions", "LAUNCH_TIMEOUT"),
        ("bar.warp.sync 1;", "not in its member mask", "ILLEGAL_INSTRUCTION"),
        (
            "setp.eq.u32 %p0, %t, 3; @%p0 exit;"
            "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];",
            "needs all 32 lanes",
            "ILLEGAL_INSTRUCTION",
        ),
    ],
)
def test_fault_is_sticky_and_fails_the_command(body, report, status):
    script = f"""
        kernel = cuda.load({wrap_body(body)!r}, "test")
        cuda.launch(kernel, [1], [64], [cuda.allocate(256)])
        for call in [cuda.cuCtxSynchronize, lambda: cuda.allocate(4)]:
            try:
                call()
            except CudaError as error:
                print(error)
    """
    process = run_script(script, "--step-limit", 100000)
    assert process.stdout.decode().split() == [f"CUDA_ERROR_{status}"] * 2
    assert report in process.stderr.decode()
    assert process.returncode == 1


@pytest.mark.parametrize(
    "body, report",
    [
        ("frobnicate.b32 %r0;", "unknown instruction 'frobnicate.b32'"),
        ("add.fast.u32 %r0, %r1, 1;", "unknown modifier '.fast'"),
        ("add %r0, %r1, 1;", "expected one of the modifiers"),
        ("add.u32 %r0, %r1;", "expected ',' but found ';'"),
        ("add.u32 %r0, %r1, 1, 2;", "expected ';' but found ','"),
        ("add.u32 %r0, %r16, 1;", "unknown register '%r16'"),
        ("add.u32 %r0, %d0, 1;", "'%d0' has 64 bits where 32 are needed"),
        ("add.u32 %r0, %r1, 0x;", "malformed number"),
        ("add.bf16 %h0, %h1, %h2;", "sm_90 is needed"),
        ("fence.proxy.async;", "sm_90 is needed"),
        ("cp.async.bulk.commit_group;", "sm_90 is needed"),
        ("wgmma.fence.sync.aligned;", "sm_90a is needed"),
        ("@%r0 ret;", "not a predicate"),
        ("{ inner: } bra inner;", "unknown label 'inner'"),
        ("twice: twice:", "defined twice"),
        (".reg .b32 %r1;", "declared twice"),
        ("cp.async.cg.shared.global [%s], [%out], 8;", "cannot copy 8 bytes"),
        (".shared .b8 big[49152]; mov.u32 %r0, big;", "static shared memory exceeds"),
        ("/* open", "unterminated comment"),
    ],
)
def test_malformed_ptx_is_refused_at_load(body, report):
    process = run_script(f"cuda.load({wrap_body(body)!r}, 'test')")
    message = process.stderr.decode()
    assert "PTX line 9: " in message and report in message
    assert message.endswith("CUDA_ERROR_INVALID_PTX\n")


def test_every_truncation_of_a_module_is_refused():
    script = f"""
        ptx = {wrap_body(COPY + "mov.b32 {%h0, %h1}, 0f3F800000; x: @!%p0 bra x;")!r}
        errors = set()
        for end in range(ptx.index(".entry") + 1, ptx.rindex("}}")):
            errors.add(cuda.library.cuModuleLoadData(byref(c_void_p()), ptx[:end].encode()))
        print(errors)
    """
    assert run_script(script).stdout == b"{218}\n"
