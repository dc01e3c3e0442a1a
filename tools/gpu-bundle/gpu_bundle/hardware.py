"""Finds out what the GPU is, and measures its ceilings. Each function is a job."""

import ctypes
from dataclasses import asdict
from typing import Any

from bench.ours import Tools
from bench.process import CommandFailed, run

from gpu_bundle.outcome import Outcome, passed

MULTIPROCESSORS, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76


def describe_device() -> Outcome:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(driver, function)(*arguments):
            meaning = ctypes.c_char_p(b"unknown error")
            driver.cuGetErrorString(status, ctypes.byref(meaning))
            raise OSError(f"{function} gave error {status}, {(meaning.value or b'').decode()}")

    def query(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        result = kind()
        call(function, ctypes.byref(result), *arguments)
        return int(result.value)

    call("cuInit", 0)
    device = query("cuDeviceGet", 0)
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    major, minor, multiprocessors = (
        query("cuDeviceGetAttribute", attribute, device)
        for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR, MULTIPROCESSORS)
    )
    version = query("cuDriverGetVersion")
    emulated = name.value.startswith(b"emulated")
    return passed(
        name=name.value.decode(),
        emulated=emulated,
        gpus=query("cuDeviceGetCount"),
        compute_capability=f"{major}.{minor}",
        multiprocessors=multiprocessors,
        memory_mib=query("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t) >> 20,
        driver="moe-emulate" if emulated else _driver_release(),
        driver_cuda_version=f"{version // 1000}.{version % 1000 // 10}",
    )


def _driver_release() -> str:
    try:
        releases = run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").stdout
    except CommandFailed:
        return "unknown"
    return releases.partition("\n")[0]


def measure_ceilings(tools: Tools, emulated: bool) -> Outcome:
    return passed(**asdict(tools.ceilings(*["--smoke-test"] * emulated)))
