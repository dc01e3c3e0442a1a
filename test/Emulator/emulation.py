"""Runs kernels and driver scripts in a child process under moe-emulate."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

BIN = Path(os.environ.get("MOE_BIN") or Path(__file__).parents[2] / "build" / "bin")
EMULATE = BIN.resolve() / "moe-emulate"
POISON = 0x7FF57FF5

PRELUDE = """
import pickle, sys
from ctypes import *
import numpy as np
from cuda_driver import *
"""


class EmulatorFault(Exception):
    """moe-emulate failed. The message is what it printed."""


def run_script(script, *options, stdin=b"", start="cuda = Driver()\n"):
    """Runs Python code in which `cuda` is a Driver, and returns the finished process."""
    program = PRELUDE + start + textwrap.dedent(script)
    return subprocess.run(
        [EMULATE, *map(str, options), sys.executable, "-c", program],
        input=stdin,
        capture_output=True,
        timeout=600,
        cwd=Path(__file__).parent,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )


def run_kernel(ptx, name, grid, block, arguments, shared=0, options=()):
    """`Driver.run` on the emulator."""
    process = run_script(
        "pickle.dump(cuda.run(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)",
        *options,
        stdin=pickle.dumps((ptx, name, grid, block, arguments, shared)),
    )
    if process.returncode:
        raise EmulatorFault(process.stderr.decode())
    return pickle.loads(process.stdout)


def wrap_body(body, target="sm_80"):
    """Makes a kernel `test(out)` of some statements.

    They find the thread's index in %t, its word of `out` at [%out], and its word of the 1 KiB
    shared array `tile` at [%s]. What they leave in %r0 is stored to [%out].
    """
    return f""".version 8.7
.target {target}
.address_size 64
.visible .entry test(.param .u64 out) {{
  .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %t, %s, %r<16>; .reg .b64 %out, %d<4>;
  .shared .align 128 .b8 tile[1024];
  mov.u32 %t, %tid.x; ld.param.u64 %out, [out]; mad.wide.u32 %out, %t, 4, %out;
  mov.u32 %s, tile; mad.lo.u32 %s, %t, 4, %s;
  {body}
  st.global.b32 [%out], %r0;
}}
"""


def run_body(body, threads=32, blocks=1, options=()):
    """Runs `wrap_body(body)` on an `out` that holds 0, 1, 2..., and returns `out`."""
    out = np.arange(threads, dtype=np.uint32)
    return run_kernel(wrap_body(body), "test", [blocks], [threads], [out], options=options)[0]


_COPY = """.version 8.7
.target sm_80
.address_size 64
.visible .entry copy(.param .u64 to, .param .u64 from) {
  .reg .b32 %t, %v; .reg .b64 %to, %from;
  mov.u32 %t, %tid.x; ld.param.u64 %to, [to]; ld.param.u64 %from, [from];
  mad.wide.u32 %to, %t, 4, %to; mad.wide.u32 %from, %t, 4, %from;
  ld.global.b32 %v, [%from]; st.global.b32 [%to], %v;
}
"""

# Gives a script `copy`, which launches a kernel, and `at`. Both count in 32-bit words.
COPY_KERNEL = f"""
copy_kernel = cuda.load({_COPY!r}, "copy")
def copy(target, source, count, stream):
    cuda.launch(copy_kernel, [1], [count], [target, source], stream=stream)
def at(pointer, index):
    return c_uint64(pointer.value + 4 * index)
"""
