"""The order between streams, pinned memory, captures that fork, and several GPUs."""

import pytest
from emulation import COPY_KERNEL, POISON, run_script

SETUP = f"""
cuda = Driver()
{COPY_KERNEL}
x, y, z = (cuda.upload(np.int32([value] * 2)) for value in (1, 2, 3))
pointer, pinned = cuda.pin(2)
main, side, size = cuda.stream(), cuda.stream(), c_size_t(8)
"""
CAPTURE = "cuda.cuStreamBeginCapture_v2(main, 0); "
FORK = CAPTURE + "cuda.order(main, side); "


def output(script):
    process = run_script(script, start=SETUP)
    assert (process.returncode, process.stderr.decode()) == (0, "")
    return [int(word) for word in process.stdout.split()]


@pytest.mark.parametrize(
    "between, value",
    [
        ("pass", POISON),
        ("cuda.order(main, side)", 1),
        ("cuda.cuStreamSynchronize(main)", 1),
        ("cuda.cuEventQuery(cuda.record(main))", 1),
        ("cuda.cuStreamWaitEvent(side, early, 0); cuda.cuEventRecord(early, main)", POISON),
        ("cuda.download(x, 2, np.int32)", POISON),
    ],
)
def test_kernel_sees_only_the_writes_that_it_follows(between, value):
    script = f"""
        early = cuda.record(main)
        copy(y, x, 1, main)
        {between}
        copy(z, y, 2, side)
        cuda.cuCtxSynchronize()
        print(*cuda.download(z, 2, np.int32))
    """
    assert output(script) == [value, 2]


def test_host_sees_pinned_memory_once_it_has_waited():
    script = """
        cuda.cuMemcpyDtoHAsync_v2(pointer, x, size, main)
        cuda.cuMemcpyHtoDAsync_v2(y, pointer, size, main)
        cuda.cuMemcpyDtoHAsync_v2(pointer, z, size, main)
        event = cuda.record(main)
        cuda.cuStreamSynchronize(side)
        print(pinned[0])
        cuda.cuEventSynchronize(event)
        print(pinned[0], cuda.download(y, 1, np.int32)[0])
        cuda.cuMemFreeHost(pointer)
    """
    assert output(script) == [POISON, 3, 1]


@pytest.mark.parametrize("joins_first, value", [(True, 1), (False, POISON)])
def test_branches_of_a_graph_are_concurrent(joins_first, value):
    script = f"""
        {FORK}copy(y, x, 1, side)
        if {joins_first}: cuda.order(side, main)
        copy(z, y, 1, main)
        cuda.order(side, main)
        cuda.cuGraphLaunch(cuda.end_capture(main), None)
        print(*cuda.download(z, 1, np.int32))
    """
    assert output(script) == [value]


@pytest.mark.parametrize(
    "script, report, status",
    [
        ("copy(y, x, 1, main); copy(y, z, 2, side)", "kernel 'copy' writes", "LAUNCH_FAILED"),
        ("copy(y, x, 1, main); cuda.download(y, 1, 'i')", "DtoH 4 reads", "LAUNCH_FAILED"),
        (
            "cuda.cuMemcpyHtoDAsync_v2(y, pointer, size, main); pinned[1] = 0",
            "the host changed pinned memory",
            "LAUNCH_FAILED",
        ),
        ("cuda.cuMemcpyHtoD_v2(y, at(pointer, 1), size)", "of a pinned alloc", "INVALID_VALUE"),
        (
            FORK + "copy(y, x, 1, side); cuda.end_capture(main)",
            "before it has joined",
            "STREAM_CAPTURE_UNJOINED",
        ),
        (FORK + "cuda.end_capture(side)", "did not begin it", "STREAM_CAPTURE_UNMATCHED"),
        (CAPTURE + "cuda.order(side, main)", "work outside it", "STREAM_CAPTURE_ISOLATION"),
        (
            CAPTURE + "cuda.cuStreamBeginCapture_v2(side, 0); cuda.order(side, main)",
            "waiting for another",
            "STREAM_CAPTURE_MERGE",
        ),
        (CAPTURE + "cuda.cuEventQuery(cuda.record(main))", "its event", "CAPTURED_EVENT"),
    ],
)
def test_misuse_is_reported(script, report, status):
    message = run_script(script + "\ncuda.cuCtxSynchronize()", start=SETUP).stderr.decode()
    assert report in message
    assert message.endswith(f"CUDA_ERROR_{status}\n")


def test_each_gpu_has_its_own_memory():
    script = """
        print(cuda.get(c_int, "cuDeviceGetCount").value)
        other = Driver(2).allocate(8)
        print(cuda.get(c_int, "cuCtxGetDevice").value)
        print(cuda.get(c_int, "cuPointerGetAttribute", 9, other).value)
        Driver(0)
        copy(y, other, 1, main)
    """
    process = run_script(script, "--gpus", 3, start=SETUP)
    assert process.stdout.split() == [b"3", b"2", b"2"]
    assert b"not memory of this device" in process.stderr
