"""Hand-written IR that mixes upstream ops in less usual ways."""

from dataclasses import replace
from pathlib import Path

import c_api
import numpy as np
import pytest
from harness import compile_ir
from numpy.testing import assert_allclose, assert_array_equal

INPUTS = sorted((Path(__file__).parent / "Inputs").glob("*.mlir"))


@pytest.mark.parametrize("path", INPUTS, ids=lambda path: path.stem)
def test_matches_the_reference(moe_run, path):
    moe_run.command(path, "--random", "--tokens", 300, "--check")


def test_size_that_is_a_multiple_of_another_is_checked(moe_run):
    ir = """
    !x = tensor<?x4xf32>
    func.func @f(%x: !x, %rows: !x) -> !x {
      %c0 = arith.constant 0 : index
      %c8 = arith.constant 8 : index
      %tokens = tensor.dim %x, %c0 : !x
      %same = arith.addi %tokens, %c0 : index
      %routes = arith.muli %c8, %same : index
      %empty = tensor.empty(%routes) : !x
      %y = linalg.exp ins(%rows : !x) outs(%empty : !x) -> !x
      return %y : !x
    }"""
    error = moe_run.command(ir, "--random", "--tokens", 7, status=1).stderr
    assert "'arg0'" in error and "'arg1'" in error


def test_power_keeps_signs_and_special_cases(moe_run):
    ir = """
    func.func @f(%x: tensor<9xf32>, %y: tensor<9xf32>) -> tensor<9xf32> {
      %power = math.powf %x, %y : tensor<9xf32>
      return %power : tensor<9xf32>
    }"""
    x = np.float32([-2, -2, -2, 1, 1, 0, 0, np.nan, 9])
    y = np.float32([4, 5, 0.5, np.inf, np.nan, 0, 3, 0, 0.5])
    expected = [16, -32, np.nan, 1, 1, 1, 0, 1, 3]
    assert_allclose(moe_run(ir, {"arg0": x, "arg1": y})["result0"], expected, rtol=1e-6)


def run_on_every_other_row(module, tensors):
    buffers = module.upload(tensors)
    rows, width = buffers["arg1"].shape
    buffers["arg1"] = replace(buffers["arg1"], shape=(rows // 2, width), row_stride=2 * width)
    return module.run(buffers)


def test_weights_with_a_dynamic_size_may_have_a_row_stride(moe_run):
    ir = """
    !y = tensor<?x40xf32>
    func.func @f(%x: tensor<?x24xf32>, %w: !y, %add: !y) -> !y {
      %y = linalg.matmul ins(%x, %w : tensor<?x24xf32>, !y) outs(%add : !y) -> !y
      return %y : !y
    }"""
    random = np.random.default_rng(0)
    x, w, add = (np.float32(random.integers(-4, 5, s)) for s in [(9, 24), (48, 40), (9, 40)])
    tensors = {"arg0": x, "arg1": w, "arg2": add}
    results = c_api.isolate(compile_ir(moe_run, ir), run_on_every_other_row, tensors)
    assert_array_equal(results["result0"], x @ w[::2] + add)
