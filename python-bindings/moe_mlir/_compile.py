"""Compiles through the caches in memory and on disk."""

import functools
import hashlib
import os
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path

from . import _disk_cache, _libraries, _runtime
from ._compiled import CompiledModule
from ._errors import Error, InvalidModuleError, UnavailableError
from ._ir import FilePath, Module, encode, parse

# A module is found for as long as anything holds it, and the latest few are held here.
_alive: weakref.WeakValueDictionary[str, CompiledModule] = weakref.WeakValueDictionary()
_latest: deque[CompiledModule] = deque(maxlen=16)


@functools.cache
def _read_cpu_features() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""


def _describe_device(target: str, gpu: int) -> str:
    """What decides the code for a target that stands for the device at hand."""
    if target == "cuda":
        with suppress(Error):
            return str(_runtime.get_compute_capability(gpu))
    return _read_cpu_features() if target == "cpu" else ""


def _make_key(source: bytes, target: str, passes: str, gpu: int, tuning: FilePath | None) -> str:
    parts = (
        _libraries.identify_compiler(),
        os.uname().machine,
        target,
        _describe_device(target, gpu),
        passes,
        tuning and Path(tuning).read_bytes(),
    )
    return hashlib.sha256(repr(parts).encode() + source).hexdigest()


def _load_cached(key: str) -> CompiledModule | None:
    code = _disk_cache.read(key)
    # A kernel or an emulator may withhold features that /proc/cpuinfo lists.
    with suppress(InvalidModuleError, UnavailableError):
        return CompiledModule(code) if code else None
    return None


def compile(
    ir: Module | str | bytes,
    target: str = "cpu",
    passes: str = "",
    *,
    gpu: int = 0,
    tuning: FilePath | None = None,
) -> CompiledModule:
    """Runs `passes` on a copy of the IR, and compiles its public functions.

    `target` is as for moe-compile; "cuda" stands for GPU number `gpu`. `tuning` is a file from
    moe-run --tune.
    """
    source = encode(ir)
    key = _make_key(source, target, passes, gpu, tuning)
    if module := _alive.get(key):
        return module
    module = _load_cached(key)
    if not module:
        code = parse(source).run_passes(passes)._compile(target, gpu, tuning)
        _disk_cache.write(key, code)
        module = CompiledModule(code)
    _alive[key] = module
    _latest.append(module)
    return module


def clear_memory_cache() -> None:
    """Forgets the modules that `compile` has returned. Those in use stay valid."""
    _alive.clear()
    _latest.clear()
