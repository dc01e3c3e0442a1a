"""Results that take the memory of an argument."""

import numpy as np
import pytest
from c_api import INVALID_ARGUMENT, Buffer, isolate, status_of
from harness import REAL_GPU, compile_ir
from ml_dtypes import bfloat16

FUNCTIONS = """
!rows = tensor<?x72xf32>
!square = tensor<72x72xf32>
func.func @update(%w: !rows {moe.name = "w"}, %g: !rows {moe.name = "g"})
    -> (!rows {moe.name = "new"}) {
  %square = arith.mulf %g, %g : !rows
  %new = arith.subf %w, %square : !rows
  return %new : !rows
}
func.func @residual(%x: !rows {moe.name = "x"}, %w: !square {moe.name = "w"},
                    %r: !rows {moe.name = "r"}) -> (!rows {moe.name = "y"}) {
  %y = linalg.matmul ins(%x, %w : !rows, !square) outs(%r : !rows) -> !rows
  return %y : !rows
}
func.func @self_residual(%x: !rows, %w: !square) -> !rows {
  %y = linalg.matmul ins(%x, %w : !rows, !square) outs(%x : !rows) -> !rows
  return %y : !rows
}
func.func @transposed(%a: !square {moe.name = "a"}, %b: !square {moe.name = "b"})
    -> (!square {moe.name = "sum"}) {
  %empty = tensor.empty() : !square
  %t = linalg.transpose ins(%a : !square) outs(%empty : !square) permutation = [1, 0]
  %sum = arith.addf %t, %b : !square
  return %sum : !square
}
func.func @read_later(%a: !square) -> (!square, !square) {
  %negated = arith.negf %a : !square
  %product = linalg.matmul ins(%negated, %a : !square, !square) outs(%negated : !square) -> !square
  return %negated, %product : !square, !square
}
func.func @accumulate(%a: !rows {moe.name = "a"}, %old: !square {moe.name = "old"})
    -> (!square {moe.name = "sum"}) {
  %sum = moe.outer_product %a, %a : !rows, !rows onto(%old : !square) -> !square
  return %sum : !square
}
func.func @narrowed(%x: !rows) -> tensor<?x72xbf16> {
  %y = arith.truncf %x : !rows to tensor<?x72xbf16>
  return %y : tensor<?x72xbf16>
}
"""
OVERWRITES = {
    "update": {("new", "w"), ("new", "g")},
    "residual": {("y", "r")},
    "self_residual": set(),
    "transposed": {("sum", "b")},
    "read_later": set(),
    "accumulate": {("sum", "old")},
    "narrowed": set(),
}


def draw(*shape):
    """Small integers, so that sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def overwrite_all(module):
    assert {name: module[name].list_overwrites() for name in OVERWRITES} == OVERWRITES
    x, w = draw(37, 72), draw(72, 72)
    for name, arrays, result, argument, expected in [
        ("update", {"w": x, "g": x[::-1]}, "new", "w", x - x[::-1] ** 2),
        ("update", {"w": x, "g": x[::-1]}, "new", "g", x - x[::-1] ** 2),
        ("residual", {"x": x, "w": w, "r": -x}, "y", "r", x @ w - x),
        ("accumulate", {"a": x, "old": w}, "sum", "old", x.T @ x + w),
        ("transposed", {"a": w, "b": 2 * w}, "sum", "b", w.T + 2 * w),
    ]:
        buffers = module.upload(arrays)
        results = module[name].run(buffers, into={result: buffers[argument]}, threads=3)
        np.testing.assert_array_equal(results[result], expected, name)

    def refuse(name, buffers, **into):
        status = status_of(module[name].run, buffers, into=into)
        assert status.code == INVALID_ARGUMENT
        return status.message

    tall, other, square = module.upload({0: draw(8, 72), 1: draw(4, 72), 2: w}).values()
    top = Buffer(tall.address, (4, 72), tall.dtype)
    shifted = Buffer(tall[1].address, (4, 72), tall.dtype)
    strided = Buffer(tall.address, (4, 72), tall.dtype, row_stride=144)
    return [
        refuse("update", {"w": top, "g": other}, new=shifted),
        refuse("update", {"w": strided, "g": other}, new=top),
        refuse("residual", {"x": top, "w": square, "r": top}, y=top),
    ]


def test_only_what_is_safe_may_be_overwritten(moe_run):
    assert isolate(compile_ir(moe_run, FUNCTIONS), overwrite_all) == [
        "result 'new' overlaps argument 'w' by 864 bytes",
        "result 'new' overlaps argument 'w' by 1152 bytes",
        "result 'y' overlaps argument 'x' by 1152 bytes",
    ]


LAYER = """
func.func @f(%x: tensor<?x64xbf16> {moe.name = "x"}, %ids: tensor<?x2xi32> {moe.name = "ids"},
             %w: tensor<3x64x64xbf16> {moe.name = "w"}) -> (tensor<?x64xbf16> {moe.name = "y"}) {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 3 : tensor<?x64xbf16>, tensor<?x2xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x64xbf16>, tensor<3x64x64xbf16>
  %y = moe.combine %out at %slots : tensor<?x64xbf16>, tensor<?x2xi32>
  return %y : tensor<?x64xbf16>
}
"""


def accumulate_twice(module, arrays):
    forward, backward = module["f_forward"], module["f_backward"]
    assert (forward.follows, backward.follows) == (None, forward.function.value)
    buffers = module.upload(arrays)
    call, results = forward.prepare(buffers)
    forward.complete(call)
    sums = {name: buffers[name] for name in ("grad.x", "grad.w")}
    backward.run(buffers | results, into=sums)
    return backward.run(buffers | results, into=sums)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "cuda:sm_90a"])
def test_derived_gradients_accumulate_in_place(moe_run):
    x, dy, w = draw(70, 64), draw(71, 64)[1:], draw(3, 64, 64)
    ids = np.tile(np.int32([2, 0]), (70, 1))  # Expert 1 gets no row.
    arrays = {name: a.astype(bfloat16) for name, a in {"x": x, "w": w, "grad.y": dy}.items()}
    arrays |= {"ids": ids, "grad.x": x, "grad.w": w}
    module = compile_ir(moe_run, LAYER, "step.so", "--grad", "--accumulate=x,w")
    emulate = ("--arch", moe_run.target.partition(":")[2]) if ":" in moe_run.target else None
    sums = isolate(module, accumulate_twice, arrays, emulate=None if REAL_GPU else emulate)
    np.testing.assert_array_equal(sums["grad.w"], w + 2 * np.multiply.outer([1, 0, 1], dy.T @ x))
    # Each row's gradient is rounded to bf16 on its way.
    np.testing.assert_allclose(sums["grad.x"], x + 2 * dy @ (w[0] + w[2]), rtol=2**-7, atol=4)
