"""The contracts of the stand-in driver, and the moe-emulate command."""

import signal

import pytest
from emulation import run_script, wrap_body

SETUP = f"""
ptx = {wrap_body("")!r}
kernel, out = cuda.load(ptx, "test"), cuda.allocate(128)
"""
CAPTURE = "s = cuda.get(c_void_p, 'cuStreamCreate', 0); cuda.cuStreamBeginCapture_v2(s, 0)\n"


@pytest.mark.parametrize(
    "script, report, status",
    [
        ("cuda.cuCtxSetCurrent(None); cuda.allocate(4)", "no live current", "INVALID_CONTEXT"),
        (
            "from concurrent.futures import *\n"
            "ThreadPoolExecutor().submit(cuda.allocate, 4).result()",
            "no live current",
            "INVALID_CONTEXT",
        ),
        ("cuda.launch(kernel, [0], [32], [out])", "grid (0,1,1)", "INVALID_VALUE"),
        ("cuda.launch(kernel, [1, 65536], [32], [out])", "grid (1,65536,1)", "INVALID_VALUE"),
        ("cuda.launch(kernel, [1], [64, 32], [out])", "block (64,32,1)", "INVALID_VALUE"),
        ("cuda.launch(kernel, [1], [32], [out], 49152)", "limit of 48128", "INVALID_VALUE"),
        ("cuda.load(ptx.replace('sm_80', 'sm_86'), 'test')", "cannot run on sm_80", "INVALID_PTX"),
        ("cuda.load(ptx.replace('sm_80', 'sm_90a'), 'test')", "sm_90a cannot run", "INVALID_PTX"),
        ("cuda.encode(out, Tiled(np.zeros(8, 'f'), [8]))", "need sm_90", "NOT_SUPPORTED"),
        (
            "cuda.launch(kernel, [217], [1024], [out], attributes=[COOPERATIVE])",
            "only 216 can be resident",
            "COOPERATIVE_LAUNCH_TOO_LARGE",
        ),
        (CAPTURE + "cuda.allocate(4)", "invalidates", "STREAM_CAPTURE_UNSUPPORTED"),
        (CAPTURE + "cuda.cuStreamSynchronize(s)", "invalidates", "STREAM_CAPTURE_UNSUPPORTED"),
        (CAPTURE + "cuda.launch(kernel, [1], [1], [out])", "default", "STREAM_CAPTURE_IMPLICIT"),
        ("cuda.download(out, 129, np.uint8)", "out-of-bounds", "INVALID_VALUE"),
        ("cuda.cuMemcpyDtoH_v2(out, out, c_size_t(4))", "not a host pointer", "INVALID_VALUE"),
        ("cuda.cuMemFree_v2(out); cuda.cuMemFree_v2(out)", "double free", "INVALID_VALUE"),
        (
            "cuda.cuMemFree_v2(out); cuda.allocate(128)\n"
            "cuda.launch(kernel, [1], [32], [out]); cuda.cuCtxSynchronize()",
            "use after free",
            "ILLEGAL_ADDRESS",
        ),
        (
            "s = cuda.get(c_void_p, 'cuStreamCreate', 0)\n"
            "cuda.cuStreamDestroy_v2(s); cuda.cuStreamSynchronize(s)",
            "invalid stream handle",
            "INVALID_HANDLE",
        ),
    ],
)
def test_misuse_is_reported(script, report, status):
    message = run_script(SETUP + script).stderr.decode()
    assert report in message
    assert message.endswith(f"CUDA_ERROR_{status}\n")


@pytest.mark.parametrize(
    "arch, shared", [("sm_80", 166912), ("sm_86", 101376), ("sm_89", 101376), ("sm_90a", 232448)]
)
def test_device_has_the_limits_of_its_architecture(arch, shared):
    script = f"""
print(cuda.get(c_char * 64, "cuDeviceGetName", 64, 0).value.decode())
print(*(cuda.get(c_int, "cuDeviceGetAttribute", a, 0).value for a in (75, 76, 97)))
cuda.cuFuncSetAttribute(kernel, 8, {shared - 1024})
cuda.launch(kernel, [1], [32], [out], {shared - 1024})
print(cuda.library.cuFuncSetAttribute(kernel, 8, {shared - 1023}))
"""
    lines = run_script(SETUP + script, "--arch", arch).stdout.decode().splitlines()
    assert lines == [f"emulated {arch}", f"{arch[3]} {arch[4]} {shared}", "1"]


def test_failed_queries_are_not_faults():
    process = run_script("""
        call, result = cuda.library, byref(c_uint64())
        print(call.cuDeviceGet(result, 1), call.cuMemAlloc_v2(result, c_size_t(1 << 40)))
        print(call.cuPointerGetAttribute(result, 2, result))
        print(call.cuModuleLoadData(result, b"\\x7fELF"))
    """)
    assert process.stdout.split() == [b"101", b"2", b"1", b"209"]
    assert (process.returncode, process.stderr) == (0, b"")


def test_large_allocations_are_lazy_and_poisoned():
    process = run_script("""
        import resource
        for size in (64, 40 << 30):
            last = c_uint64(cuda.allocate(size).value + size - 8)
            cuda.cuMemsetD32_v2(last, 0, c_size_t(1))
            print(*cuda.download(last, 2, np.float32))
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 4 << 20  # KiB
    """)
    assert (process.returncode, process.stdout) == (0, b"0.0 nan\n" * 2)


def test_host_cannot_read_device_memory():
    process = run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        string_at(cuda.allocate(4).value, 4)
    """)
    assert process.returncode == 128 + signal.SIGSEGV


def test_trace_has_a_line_for_each_operation(tmp_path):
    trace = tmp_path / "trace"
    trace.write_text("stale\n")
    script = """
cuda.cuMemsetD8Async(out, 0, c_size_t(128), None)
cuda.launch(kernel, [2, 3], [32], [out], 16)
cuda.cuStreamSynchronize(None)
cuda.download(out, 8, np.uint8)
"""
    assert run_script(SETUP + script, "--trace", trace).returncode == 0
    assert trace.read_text().splitlines() == [
        "alloc 128",
        "memset 128 async",
        "launch test grid=(2,3,1) block=(32,1,1) shared=16",
        "sync stream",
        "copy DtoH 8",
    ]


def test_graph_replays_work_with_the_arguments_of_its_capture():
    increment = wrap_body("ld.global.b32 %r0, [%out]; add.u32 %r0, %r0, 1;")
    script = f"""
kernel, out = cuda.load({increment!r}, "test"), cuda.upload(np.int32([0, 0]))
{CAPTURE}
pointer = c_uint64(out.value)
cuda.cuMemsetD32Async(out, 7, c_size_t(1), s)
cuda.launch(kernel, [1], [2], [pointer], stream=s)
pointer.value = 0
executable = cuda.end_capture(s)
for _ in range(3):
    print(*cuda.download(out, 2, np.int32))
    cuda.cuGraphLaunch(executable, s)
cuda.cuGraphExecDestroy(executable)
"""
    process = run_script(script)
    assert (process.returncode, process.stdout) == (0, b"0 0\n8 1\n8 2\n")


def test_bad_tensor_maps_are_refused():
    cases = {
        "offset=8": "the tensor's address is",
        "shape=(4, 12)": "the stride of axis 1 is 24, but must be a multiple of 16",
        "shape=(0, 64)": "size 1 is 0",
        "box=(257, 64)": "box size 1 is 257",
        "box=(4, 4)": "inner size in bytes is 8",
        "box=(4, 128)": "inner size in bytes is 256, but must be from 16 to 128",
        "box=(4, 32)": "narrower than their swizzle",
        "swizzle=4": "the swizzle is 4",
    }
    script = """
def encode(offset=0, shape=(4, 64), box=(4, 64), swizzle=3):
    try:
        cuda.encode(c_uint64(out.value + offset), Tiled(np.zeros(shape, "e"), box, swizzle))
    except CudaError:
        pass
encode()
"""
    script += "".join(f"encode({case})\n" for case in cases)
    reports = run_script(SETUP + script, "--arch", "sm_90a").stderr.decode().splitlines()
    for expected, report in zip(cases.values(), reports[:-1], strict=True):
        assert expected in report


def test_exit_status_is_passed_on(tool):
    tool("moe-emulate", "--seed=3", "sh", "-c", "exit 7", status=7)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "no command given"),
        (["--arch"], "--arch needs a value"),
        (["--arch", "sm_70", "true"], "unknown architecture 'sm_70'"),
        (["--seed", "-1", "true"], "non-negative integer"),
        (["--multiprocessors", "0", "true"], "must be from 1 to 1024"),
        (["--gpus", "0", "true"], "must be from 1 to 64"),
        (["--completion", "soon", "true"], "early, late or mixed"),
        (["--fast", "true"], "unknown option '--fast'"),
        (["--trace", ".", "true"], "cannot write '.'"),
        (["./no-such-command"], "cannot run './no-such-command'"),
    ],
)
def test_bad_command_line(tool, arguments, message):
    assert message in tool("moe-emulate", *arguments, status=1).stderr
