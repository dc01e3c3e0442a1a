"""Each op alone, so that nothing fuses and dead rows are returned."""

import numpy as np
import oracle
import pytest
from harness import compile_ir, run_both_ways
from ir_builder import DTYPES, Function
from layers import Layer
from numpy.testing import assert_array_equal

TOKENS, HIDDEN, EXPERTS, K = 45, 19, 6, 3


def draw(function, rows):
    """Normal values for the float arguments, and the same as f64."""
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.standard_normal([size or rows for size in a.shape]).astype(DTYPES[a.dtype])
        for name, a in function.arguments.items()
    }
    return tensors, {name: tensor.astype(float) for name, tensor in tensors.items()}


def test_gate(moe_run):
    f = Function()
    ids, weights = f.gate(f.argument("logits", (None, 70), "f16"), K, "renormalize sum")
    tensors, exact = draw(f, TOKENS)
    results = moe_run(f.finish(ids=ids, weights=weights), tensors, "--check")
    expected = oracle.gate(Layer(experts=70, k=K, renormalize="sum"), {}, exact["logits"])
    oracle.assert_close(results["ids"], expected[0])
    oracle.assert_close(results["weights"], expected[1])


@pytest.mark.parametrize("dtype, weighted", [("f32", True), ("bf16", False)])
def test_dispatch_is_stable_and_zeroes_dead_rows(moe_run, dtype, weighted):
    tokens, f = 1500, Function()
    x, ids = f.argument("x", (None, HIDDEN), dtype), f.argument("ids", (None, K), "i64")
    weights = f.argument("weights", (None, K), "f32") if weighted else None
    rows, counts, slots = f.dispatch(x, ids, EXPERTS, weights)
    tensors, exact = draw(f, tokens)
    tensors["ids"] = ids = np.random.default_rng(1).integers(-1, EXPERTS, (tokens, K))
    results = moe_run(f.finish(rows=rows, counts=counts, slots=slots), tensors, "--check")

    routes = [route for expert in range(EXPERTS) for route in np.argwhere(ids == expert)]
    rows, slots = np.zeros((tokens * K, HIDDEN)), np.full(ids.shape, -1)
    for row, (t, j) in enumerate(routes):
        rows[row], slots[t, j] = exact["x"][t] * (exact["weights"][t, j] if weighted else 1), row
    assert_array_equal(results["rows"], rows.astype(DTYPES[dtype]))
    assert_array_equal(results["slots"], slots)
    assert_array_equal(results["counts"], np.bincount(ids[ids >= 0]))


@pytest.mark.parametrize("dtype, layout", [("f32", "in_out"), ("bf16", "out_in")])
def test_expert_matmul_zeroes_dead_rows_whatever_they_hold(moe_run, dtype, layout):
    counts, f = np.int32([3, 0, 20, 1, 0, 9]), Function()
    rows = f.argument("rows", (None, HIDDEN), dtype)
    shape = (EXPERTS, 33, HIDDEN) if layout == "out_in" else (EXPERTS, HIDDEN, 33)
    w, bias = f.argument("w_y", shape, dtype), f.argument("b_y", (EXPERTS, 33), dtype)
    y = f.expert_matmul(rows, w, f.argument("counts", [EXPERTS], "i32"), bias, layout)
    tensors, exact = draw(f, TOKENS)
    tensors["counts"], tensors["rows"][counts.sum() :] = counts, np.nan

    expected = np.zeros((TOKENS, 33))
    for row, expert in enumerate(np.repeat(range(EXPERTS), counts)):
        expected[row] = oracle.linear(Layer(layout=layout), exact, "y", expert, exact["rows"][row])
    for results in run_both_ways(moe_run, compile_ir(moe_run, f.finish(y=y)), tensors, "--check"):
        oracle.assert_close(results["y"], expected)
        assert not results["y"][counts.sum() :].any()


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_combine_skips_empty_slots_whatever_their_weight(moe_run, dtype):
    f = Function()
    rows, slots = f.argument("rows", (None, HIDDEN), dtype), f.argument("slots", (None, K), "i32")
    y = f.combine(rows, slots, f.argument("weights", (None, K), dtype))
    tensors, exact = draw(f, TOKENS)
    tensors["slots"] = slots = np.random.default_rng(1).integers(-1, 6, (TOKENS, K), np.int32)
    tensors["weights"][slots < 0] = tensors["rows"][6:] = np.nan
    expected = (exact["rows"][slots] * (exact["weights"] * (slots >= 0))[..., None]).sum(axis=1)
    oracle.assert_close(moe_run(f.finish(y=y), tensors, "--check")["y"], expected)
