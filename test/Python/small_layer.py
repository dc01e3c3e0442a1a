"""A small layer with its values in numpy, and a way to run scripts in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
import time

import numpy as np

EXPERTS, HIDDEN, WIDTH = 4, 16, 24

LAYER = """
!x = tensor<?x16xf32>
!y = tensor<?x24xf32>
func.func @layer(%x: !x {moe.name = "x"}, %ids: tensor<?x2xi32> {moe.name = "ids"},
    %scales: tensor<?x2xf32> {moe.name = "scales"}, %w: tensor<4x24x16xf32> {moe.name = "w"})
    -> (!y {moe.name = "y"}) {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !x, tensor<?x2xi32>
  %up = moe.expert_matmul %rows, %w groups %counts : !x, tensor<4x24x16xf32>
  %y = moe.combine %up at %slots weights %scales : !y, tensor<?x2xi32>, tensor<?x2xf32>
  return %y : !y
}
"""
TWO_RANKS = "moe-partition{expert-parallel=2}"


def make_inputs(tokens, seed=0):
    """Small whole numbers, so that every sum is exact. The weights are always the same."""
    random = np.random.default_rng(seed)
    x = random.integers(-4, 5, (tokens, HIDDEN)).astype(np.float32)
    ids = random.random((tokens, EXPERTS)).argsort()[:, :2].astype(np.int32, order="C")
    scales = random.integers(1, 4, (tokens, 2)).astype(np.float32)
    w = np.random.default_rng(0).integers(-4, 5, (EXPERTS, WIDTH, HIDDEN)).astype(np.float32)
    return x, ids, scales, w


def make_shards(rank):
    """What one of two ranks passes, and the same with all experts."""
    *routed, w = inputs = make_inputs(5 + 4 * rank, rank)
    return [*routed, w[2 * rank : 2 * rank + 2]], inputs


def expect(x, ids, scales, w):
    return np.einsum("tk,tknh,th->tn", scales, w[ids], x)


def check(y, inputs):
    np.testing.assert_array_equal(np.from_dlpack(y), expect(*inputs))


def make_adder(number):
    """The quickest IR to compile: it adds a number to four floats."""
    return f"""
        func.func @add(%x: tensor<1x4xf32>) -> tensor<1x4xf32> {{
          %number = arith.constant dense<{float(number)}> : tensor<1x4xf32>
          %y = arith.addf %x, %number : tensor<1x4xf32>
          return %y : tensor<1x4xf32>
        }}"""


def find_addend(module):
    return np.from_dlpack(module(np.zeros((1, 4), np.float32)))[0, 0]


def read_libraries():
    with open("/proc/self/maps") as lines:
        return {line.split()[-1] for line in lines if ".so" in line}


def check_threads(count):
    """Linux lists a thread for a moment after it has been joined."""
    for _ in range(1000):
        if len(os.listdir("/proc/self/task")) == count:
            return
        time.sleep(0.01)
    raise AssertionError(os.listdir("/proc/self/task"))


def start_script(script, *launcher, **environment):
    return subprocess.Popen(
        [*map(str, launcher), sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Checks that a script ends well, and gives its output."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output


def run_script(script, *launcher, **environment):
    return finish(start_script(script, *launcher, **environment))
