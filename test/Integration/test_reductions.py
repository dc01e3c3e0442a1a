"""Reductions over the tokens, which run in parts."""

import numpy as np
import oracle
import pytest
from gates import Writer
from harness import assert_same_bits, compile_ir
from ir_builder import DTYPES, Tensor, maps, names, types


def reduce(f, loops, operands, shape, body, initial=("0.0", "f32")):
    """`operands` pairs tensors with their axes, and ends in the result's axes."""
    *inputs, axes = operands
    tensors, (start, dtype) = [tensor for tensor, _ in inputs], initial
    out = Tensor("", shape, dtype)
    init = f.emit(f"arith.constant dense<{start}> : {out.type}")
    kinds = ", ".join('"parallel"' if loop in axes else '"reduction"' for loop in loops)
    indexing = maps(", ".join(loops), *(", ".join(own) for _, own in [*inputs, (out, axes)]))
    elements = "".join(f"%in{i}: {tensor.dtype}, " for i, tensor in enumerate(tensors))
    name = f.emit(
        f"linalg.generic {{indexing_maps = {indexing}, iterator_types = [{kinds}]}}"
        f" ins({names(*tensors)} : {types(*tensors)}) outs({init} : {out.type}) {{\n"
        f"^bb0({elements}%total: {dtype}):\n{body}\nlinalg.yield %next : {dtype}\n}} -> {out.type}"
    )
    return Tensor(name, shape, dtype)


def write_reductions(tokens):
    f = Writer()
    x, g = f.argument("x", (tokens, 70), "bf16"), f.argument("g", (tokens, 70), "f32")
    cube, ids = f.argument("cube", (tokens, 3, 5), "f32"), f.argument("ids", (tokens, 2), "i32")
    add = "%next = arith.addf %total, %in0 : f32"
    gain = """%wide = arith.extf %in0 : bf16 to f32
        %term = arith.mulf %wide, %in1 : f32
        %next = arith.addf %term, %total : f32"""
    histogram = """%e = linalg.index 2 : index
        %expert = arith.index_cast %e : index to i32
        %same = arith.cmpi eq, %expert, %in0 : i32
        %one = arith.extui %same : i1 to i32
        %next = arith.addi %total, %one : i32"""
    peak = "%next = arith.maximumf %total, %in0 : f32"
    return f.finish(
        bias=reduce(f, "tc", [(x, "tc"), "c"], (70,), add.replace("f32", "bf16"), ("0.0", "bf16")),
        gain=reduce(f, "ct", [(x, "tc"), (g, "tc"), "0c"], (1, 70), gain, ("2.0", "f32")),
        total=reduce(f, "tab", [(cube, "tab"), ""], (), add, ("3.0", "f32")),
        peaks=reduce(f, "tab", [(cube, "tab"), "ba"], (5, 3), peak, ("-9.0", "f32")),
        counts=reduce(f, "tje", [(ids, "tj"), "e"], (9,), histogram, ("0", "i32")),
    )


@pytest.mark.parametrize("static, batches", [(None, [0, 3, 777]), (100, [100])])
def test_reductions_over_tokens(moe_run, static, batches):
    module, rng = compile_ir(moe_run, write_reductions(static)), np.random.default_rng(0)
    for tokens in batches:
        inputs = {
            "x": rng.random((tokens, 70)).astype(DTYPES["bf16"]),
            "g": rng.standard_normal((tokens, 70), np.float32),
            "cube": rng.random((tokens, 3, 5), np.float32) - 2,
            "ids": rng.integers(0, 9, (tokens, 2), np.int32),
        }
        x, g, cube = (np.float64(inputs[name]) for name in ("x", "g", "cube"))
        results = moe_run(module, inputs, "--threads", 1)
        oracle.assert_close(results["bias"], x.sum(axis=0))
        oracle.assert_close(results["gain"], 2 + (x * g).sum(axis=0, keepdims=True))
        oracle.assert_close(results["total"], 3 + cube.sum())
        oracle.assert_close(results["peaks"], cube.max(axis=0, initial=-9).T)
        oracle.assert_close(results["counts"], np.bincount(inputs["ids"].ravel(), minlength=9))
    if moe_run.target == "cpu":
        assert_same_bits(moe_run(module, inputs, "--threads", 5), results)
