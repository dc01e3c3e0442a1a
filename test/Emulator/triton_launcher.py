"""Compiles Triton and Gluon kernels with no GPU, and runs their PTX on the emulator."""

import functools
import re

import numpy as np
import triton
from cuda_driver import Tiled
from emulation import run_kernel
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource


@functools.cache
def compile_kernel(kernel, types, multiples_of_16=(), arch=80, warps=4, **constants):
    """`types` is a tuple of Triton's type names, or a string of them."""
    types = types.split() if isinstance(types, str) else list(types)
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name in multiples_of_16
    }
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel, signature, constants, hints
    )
    options = {"num_warps": warps, "num_stages": 3}
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def launch(compiled, grid, arguments, edit=str, options=()):
    """An array whose parameter is a descriptor gets the box and swizzle that Triton chose."""
    metadata = compiled.metadata
    maps = iter(metadata.tensordesc_meta or ())
    values, dtypes = [], [argument.dtype for argument in arguments if argument.ndim]
    # As plain bits, since bfloat16 is slow to pickle.
    arguments = [argument.view(f"u{argument.itemsize}") for argument in arguments]
    for kind, argument in zip(compiled.src.signature.values(), arguments, strict=False):
        if not kind.startswith("tensordesc"):
            values.append(argument)
            continue
        chosen = next(maps)
        values.append(Tiled(argument, chosen["block_size"], chosen["swizzle"]))
        values += [*np.int32(argument.shape), *np.int64(argument.strides) // argument.itemsize]
    values += [np.uint64(0)] * 2  # Triton appends two pointers that these kernels do not use.
    options = ["--arch", "sm_90a" if metadata.target.arch == 90 else "sm_80", *options]
    ptx, threads = edit(compiled.asm["ptx"]), 32 * metadata.num_warps
    results = run_kernel(ptx, compiled.name, grid, [threads], values, metadata.shared, options)
    return [result.view(dtype) for result, dtype in zip(results, dtypes, strict=True)]


def replace(pattern, replacement, count=0):
    def edit(ptx):
        edited, matches = re.subn(pattern, replacement, ptx, count=count)
        assert matches
        return edited

    return edit
