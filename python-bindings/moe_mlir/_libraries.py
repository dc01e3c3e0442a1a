"""Finds the shared libraries. It must be imported before the extensions."""

import ctypes
import functools
import importlib.util
import os
import struct
from pathlib import Path

FOLDER = Path(__file__).parent / "lib"
COMPILER = FOLDER / "libmoe-compiler.so.1"
OPENMP = "libgomp.so.1"


def _list_openmp_runtimes() -> list[str]:
    """PyTorch's comes first, as PyTorch will later take whichever has been loaded."""
    torch = importlib.util.find_spec("torch")
    folders = (torch and torch.submodule_search_locations) or []
    own = [str(path) for folder in folders for path in Path(folder, "lib").glob("libgomp*.so*")]
    return [*own, OPENMP, str(FOLDER / OPENMP)]


def load_openmp() -> None:
    attempts = [(OPENMP, os.RTLD_NOLOAD)]
    attempts += [(name, os.RTLD_GLOBAL) for name in _list_openmp_runtimes()]
    for name, mode in attempts:
        try:
            ctypes.CDLL(name, mode)
            return
        except OSError as error:
            cause = error
    raise ImportError(f"moe_mlir needs the OpenMP runtime {OPENMP}") from cause


@functools.cache
def identify_compiler() -> bytes:
    """The compiler's ELF notes, which hold a hash of its code. The library is not loaded."""
    note = 4
    with COMPILER.open("rb") as file:
        start, entry_size, count = struct.unpack("<32xQ14xHH", file.read(58))
        file.seek(start)
        segments = [struct.unpack_from("<I4xQ16xQ", file.read(entry_size)) for _ in range(count)]
        return b"".join(
            os.pread(file.fileno(), size, offset) for kind, offset, size in segments if kind == note
        )


load_openmp()
