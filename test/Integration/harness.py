"""Steps and facts about the host that the integration tests share."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
from conftest import REAL_GPU

CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())


def cases(argument, table):
    """Parametrises a test by the values of a dictionary, named by its keys."""
    return pytest.mark.parametrize(argument, table.values(), ids=table.keys())


def find_program(name, *folders):
    """Only a GPU host, which gets the tests without a toolchain, may lack a program."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    if not path and REAL_GPU:
        pytest.skip(f"this host has no {name}")
    assert path, f"{name} is not installed"
    return path


def find_cuda_program(name):
    triton = importlib.util.find_spec("triton")
    wheel = [Path(triton.origin).parent / "backends" / "nvidia" / "bin"] if triton else []
    return find_program(name, *wheel)


def assemble(tool, ptx, arch):
    """Writes a cubin beside `ptx`, whose kernels must not spill, and gives ptxas's log."""
    options = ["-v", f"-arch={arch}", "-o", ptx.with_suffix(".cubin")]
    log = tool(find_cuda_program("ptxas"), ptx, *options).stderr
    # These are not errors to ptxas, but each means that wgmma or setmaxnreg has lost its speed.
    assert not re.search(r"C75\d\d", log), log
    usage = dict(re.findall(r"Function properties for (\w+)\s+(.*)", log))
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert usage == dict.fromkeys(re.findall(r"\.entry (\w+)", ptx.read_text()), clean), log
    return log


def compile_ir(moe_run, ir, name="layer.so", *options):
    source, output = moe_run.folder / "source.mlir", moe_run.folder / name
    source.write_text(ir)
    moe_run.tool("moe-compile", source, "--target", moe_run.target, "-o", output, *options)
    return output


def run_both_ways(moe_run, module, tensors, *options):
    """Gives the results on packed weights, with `options`, and then on weights in place."""
    return moe_run(module, tensors, *options), moe_run(module, tensors, "--in-place")


def verify(moe_run, layer, tensors, *options):
    """Runs `layer` both ways, and compares it with the oracle."""
    module = compile_ir(moe_run, layer.ir)
    oracle.assert_matches(layer, tensors, *run_both_ways(moe_run, module, tensors, *options))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        bits = f"u{array.itemsize}"
        np.testing.assert_array_equal(array.view(bits), expected[name].view(bits), name)
