"""What the package does to the process that hosts it."""

import itertools
import re
import subprocess
from pathlib import Path

import moe_mlir
import pytest
from small_layer import run_script

PACKAGE = Path(moe_mlir.__file__).parent


def test_importing_loads_no_framework_and_no_compiler():
    run_script("""
        import sys, moe_mlir
        assert not {"numpy", "torch"} & set(sys.modules)
        maps = open("/proc/self/maps").read()
        assert "libmoe-compiler" not in maps and "LLVM" not in maps
    """)


def test_compiling_leaves_the_signal_handlers_alone():
    run_script("""
        import re, moe_mlir
        from small_layer import make_adder

        def list_caught():
            "Of the first 28. glibc takes a later one with its first thread."
            return re.findall("Sig(?:Cgt|Ign).*(.{7})", open("/proc/self/status").read())

        before = list_caught()
        moe_mlir.compile(make_adder(0.25))
        assert list_caught() == before
    """)


def test_a_missing_driver_is_named():
    script = """
        import moe_mlir
        from small_layer import *
        try:
            moe_mlir.compile(make_adder(1), "cuda").prepare()
        except moe_mlir.Error as error:
            print(error)
    """
    assert re.search("libcuda|NO_DEVICE|no GPU", run_script(script, CUDA_VISIBLE_DEVICES=""))


def list_exports(library):
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return {line.split()[-1].partition("@")[0] for line in symbols.splitlines()} - {"MOE_1"}


def test_libraries_export_only_our_api():
    for name in ("libmoe-compiler.so.1", "libmoe-runtime.so.1"):
        assert {symbol[:3] for symbol in list_exports(PACKAGE / "lib" / name)} == {"moe"}
    for name in ("_compiler", "_runtime"):
        [extension] = PACKAGE.glob(f"{name}.*.so")
        assert list_exports(extension) == {f"PyInit_{name}"}


STEPS = {
    "ours": "import moe_mlir; check(moe_mlir.compile(LAYER)(*inputs, threads=2), inputs)",
    "torch": "import torch; assert (torch.ones(1 << 17) + 1).sum() == 1 << 18",
    "triton": "from triton._C.libtriton import ir, llvm; llvm.init_targets(); "
    "ir.load_dialects(ir.context())",
}


@pytest.mark.parametrize("order", list(itertools.permutations(STEPS)), ids="-".join)
def test_any_order_beside_torch_and_triton(order):
    script = [
        "import re; from small_layer import *; inputs = make_inputs(200)",
        *(STEPS[name] for name in order),
        "assert find_addend(moe_mlir.compile(make_adder(3))) == 3",
        "[openmp] = [name for name in read_libraries() if re.search('/lib[gi]?omp', name)]",
        "assert '/torch/lib/' in openmp, openmp",
        "torch.set_num_threads(3); assert moe_mlir.get_default_threads() == 3",
        "import os; os._exit(0)",
    ]
    run_script("\n".join(script), MOE_CACHE_MEGABYTES="0")


def test_the_thread_limit_holds_and_a_forked_child_compiles_and_runs():
    run_script(
        """
        import os, signal, moe_mlir
        from small_layer import *
        inputs = make_inputs(500)
        layer = moe_mlir.compile(LAYER)
        check(layer(*inputs), inputs)
        check_threads(1)
        check(layer(*inputs, threads=3), inputs)
        check_threads(3)
        if not os.fork():
            signal.alarm(120)
            check(layer(*inputs, threads=3), inputs)
            assert find_addend(moe_mlir.compile(make_adder(5))) == 5
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        OMP_NUM_THREADS="1",
        MOE_CACHE_MEGABYTES="0",
    )


def test_memory_threads_and_descriptors_level_off():
    run_script(
        """
        import ctypes, gc, os, moe_mlir
        from small_layer import *

        class Heap(ctypes.Structure):
            _fields_ = [("fields", ctypes.c_size_t * 10)]

        describe_heap = ctypes.CDLL(None).mallinfo2
        describe_heap.restype = Heap

        def measure():
            gc.collect()
            fields = describe_heap().fields
            check_threads(moe_mlir.get_default_threads())
            modules = open("/proc/self/maps").read().count("memfd")
            return fields[4] + fields[7], (len(os.listdir("/proc/self/fd")), modules)

        layer = moe_mlir.compile(LAYER)
        cases = [make_inputs(tokens) for tokens in range(0, 300, 30)]

        def cycle(count):
            for number in range(count):
                assert find_addend(moe_mlir.compile(make_adder(number))) == number
                moe_mlir.clear_memory_cache()
                for inputs in cases:
                    np.from_dlpack(layer(*inputs))
                layer(*inputs).__dlpack__()

        cycle(5)
        heap, counts = measure()
        cycle(100)
        later_heap, later_counts = measure()
        assert later_counts == counts, (counts, later_counts)
        assert later_heap - heap < 20_000, later_heap - heap
        """,
        OMP_NUM_THREADS="2",
        OMP_WAIT_POLICY="passive",
        # glibc counts what a thread's cache holds as in use.
        GLIBC_TUNABLES="glibc.malloc.tcache_count=0",
        MOE_CACHE_MEGABYTES="0",
    )
