"""Routing at its edges: NaN, masks, ties, extreme scores, and ids that are odd or wrong."""

from dataclasses import replace

import c_api
import numpy as np
import oracle
import pytest
from harness import assert_same_bits, cases, compile_ir, run_both_ways, verify
from ir_builder import DTYPES, Function
from layers import Layer
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

GATED = Layer(experts=4, k=2, routing="logits", results=("y", "ids", "weights", "counts"))
CALLER_ROUTED = Layer(experts=4, k=2, routing="ids", results=("y", "counts"))


def route(moe_run, layer, logits, **given):
    return moe_run(layer.ir, layer.random(len(logits), logits=logits, **given))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_nan_logits_show_in_their_own_token_only(moe_run, score):
    layer = replace(GATED, score=score, results=("y", "ids", "weights"))
    module, tensors = compile_ir(moe_run, layer.ir), layer.random(3)
    clean = moe_run(module, tensors)
    oracle.assert_matches(layer, tensors, clean)
    for row in ([0, nan, 1, 2], [nan] * 4, [0, inf, 1, 2]):
        tensors["logits"][1] = row
        results = moe_run(module, tensors)
        assert results["ids"][1].tolist() == [0, 1]
        assert np.isnan(results["weights"][1]).all()
        assert np.isnan(results["y"][1]).all()
        assert_same_bits(*({name: run[name][::2] for name in run} for run in (results, clean)))


@pytest.mark.parametrize("renormalize", [None, "sum"])
def test_masked_experts_leave_empty_routes(moe_run, renormalize):
    layer = replace(GATED, renormalize=renormalize, capacity=1)
    results = route(moe_run, layer, [[-inf] * 4, [-inf, 3, -inf, -inf]])
    assert results["ids"].tolist() == [[-1, -1], [1, -1]]
    assert results["weights"].tolist() == [[0, 0], [1, 0]]
    assert results["counts"].tolist() == [0, 1, 0, 0]
    routes = {"ids": results["ids"], "weights": results["weights"]}
    expected = oracle.evaluate(CALLER_ROUTED, layer.random(2, logits=0) | routes)
    oracle.assert_close(results["y"], expected["y"])
    assert not results["y"][0].any()


def test_lower_id_wins_a_tie(moe_run):
    results = route(moe_run, GATED, [[1, 5, 5, 5], [-0.0, 0, 0, 0], [1, 2, 2, 3]])
    assert results["ids"].tolist() == [[1, 2], [0, 1], [3, 1]]


def test_lower_id_wins_a_tie_across_vectors_and_warps(moe_run):
    logits = np.zeros((2, 200))
    logits[1, [199, 131, 67, 33]] = 1
    results = route(moe_run, replace(GATED, experts=200, k=5), logits)
    assert results["ids"].tolist() == [[0, 1, 2, 3, 4], [33, 67, 131, 199, 0]]


@pytest.mark.parametrize("group_score", ["max", "top2"])
def test_lower_group_wins_a_tie(moe_run, group_score):
    layer = replace(GATED, experts=6, groups=3, keep=1, group_score=group_score)
    results = route(moe_run, layer, [[0, 0, 1, 5, 5, 1], [2] * 6])
    assert results["ids"].tolist() == [[3, 2], [0, 1]]


@pytest.mark.parametrize(
    "score, logits", [("softmax", [1e4, 9999, 0]), ("sigmoid", [-200, -201, -300])]
)
def test_extreme_scores_keep_their_ratio(moe_run, score, logits):
    results = route(moe_run, replace(GATED, experts=3, score=score, renormalize="sum"), [logits])
    assert results["ids"].tolist() == [[0, 1]]
    assert_allclose(results["weights"], [oracle.sigmoid(np.array([1, -1]))], rtol=1e-5)
    assert np.isfinite(results["y"]).all()


def test_excluded_group_loses_to_any_score_and_bias_leaves_weights_alone(moe_run):
    layer = replace(GATED, score="sigmoid", groups=2, keep=1, selection_bias=True)
    results = route(moe_run, layer, [[0, 0, 1, 1]], selection_bias=-10)
    assert results["ids"].tolist() == [[2, 3]]
    assert_allclose(results["weights"], np.full((1, 2), oracle.sigmoid(1)), rtol=1e-6)


def test_bf16_layer_counts_in_integers_and_keeps_its_bias_in_f32(moe_run):
    layer = Layer(experts=2, k=1, dtype="bf16", selection_bias=True, results=("y", "counts"))
    tensors = layer.random(257, router=0, selection_bias=[1, 1.001])
    results = moe_run(layer.ir, tensors)
    assert results["counts"].tolist() == [0, 257]
    oracle.assert_matches(layer, tensors, results)


def test_bf16_layer_has_f32_logits_and_scores(moe_run):
    layer = Layer(hidden=2, experts=2, dtype="bf16", results=("ids", "weights"))
    tensors = layer.random(1, x=1, router=[[256, 0], [256, 1]])  # In bf16, 257 rounds to 256.
    results = moe_run(layer.ir, tensors)
    assert results["ids"].tolist() == [[1, 0]]
    oracle.assert_matches(layer, tensors, results)


def test_bf16_sums_are_rounded_once(moe_run):
    """Above 256, bf16 holds even numbers only, so each 1 would be lost if added in it."""
    depth, f = 2100, Function()
    rows, counts = f.argument("rows", (None, depth), "bf16"), f.argument("counts", [1], "i32")
    w, bias = f.argument("w", (1, 1, depth), "bf16"), f.argument("bias", (1, 1), "bf16")
    terms, slots = f.argument("terms", (None, 1), "bf16"), f.argument("slots", (None, 3), "i32")
    ir = f.finish(product=f.expert_matmul(rows, w, counts, bias), total=f.combine(terms, slots))
    row = np.zeros(depth)
    row[[0, 700, 1400, -1]] = 256, 1, 1, 3
    given = {"rows": [row], "counts": [1], "w": np.ones(w.shape), "bias": [[1]]}
    given |= {"terms": [[256], [1]], "slots": [[0, 1, 1]]}
    tensors = {name: np.array(given[name], DTYPES[f.arguments[name].dtype]) for name in given}
    for results in run_both_ways(moe_run, compile_ir(moe_run, ir), tensors):
        assert (results["product"].item(), results["total"].item()) == (262, 258)


def run_faulty_then_clean(module, faulty, clean):
    call, results = module.prepare(module.upload(faulty))
    status = c_api.status_of(module.complete, call)
    return status, module.download(results), module.run(module.upload(clean))


def assert_fault_is_an_empty_route(moe_run, module, faulty, clean, message):
    """`clean` has nothing where `faulty` has its fault, and runs after it in one process."""
    process = moe_run.command(module, "--inputs", moe_run.save("faulty", faulty), status=1)
    assert message in process.stderr
    status, *runs = c_api.isolate(module, run_faulty_then_clean, faulty, clean)
    assert status == c_api.Status(c_api.DATA_FAULT, message)
    assert_same_bits(*runs)


@cases(
    "layer, name",
    {
        "dispatch": (CALLER_ROUTED, "ids"),
        "gate": (replace(GATED, given_ids=True, renormalize="sum"), "given_ids"),
    },
)
@pytest.mark.parametrize("dtype, wrong_ids", [("i32", [4, -2]), ("i64", [2**32 + 1])])
def test_id_out_of_range_is_reported(moe_run, layer, name, dtype, wrong_ids):
    layer = replace(layer, ids_dtype=dtype)
    module = compile_ir(moe_run, layer.ir)
    for wrong in wrong_ids:
        faulty, clean = (layer.random(3, **{name: [[0, 1], [2, i], [3, 0]]}) for i in (wrong, -1))
        message = f"an expert id of {wrong} is out of range"
        assert_fault_is_an_empty_route(moe_run, module, faulty, clean, message)


def test_count_that_is_negative_or_passes_the_last_row_is_reported(moe_run):
    f = Function()
    rows, w = f.argument("rows", (None, 8), "f32"), f.argument("w", (3, 5, 8), "f32")
    y = f.expert_matmul(rows, w, f.argument("counts", [3], "i32"))
    module = compile_ir(moe_run, f.finish(y=y))
    tensors = {"rows": np.ones((6, 8), np.float32), "w": np.ones(w.shape, np.float32)}
    for counts, place in [([2, -1, 3], 1), ([2, 3, 2], 2), ([1, 1, 2**31 - 1], 2)]:
        faulty = np.array(counts, np.int32)
        clean = faulty * (np.arange(3) != place)
        runs = (tensors | {"counts": faulty}, tensors | {"counts": clean})
        message = f"a group's count of {counts[place]} is out of range"
        assert_fault_is_an_empty_route(moe_run, module, *runs, message)


def test_slot_out_of_range_is_reported(moe_run):
    f = Function()
    y = f.combine(f.argument("rows", (None, 8), "f32"), f.argument("slots", (None, 2), "i32"))
    module, rows = compile_ir(moe_run, f.finish(y=y)), np.ones((4, 8), np.float32)
    for wrong in (4, -2):
        runs = ({"rows": rows, "slots": np.array([[3, s]], np.int32)} for s in (wrong, -1))
        assert_fault_is_an_empty_route(moe_run, module, *runs, f"a slot of {wrong} is out of range")


def test_token_may_name_an_expert_twice(moe_run):
    tensors = CALLER_ROUTED.random(37, ids=[3, 3], weights=[0.25, 0.5])
    once = tensors | {"ids": np.tile([3, -1], (37, 1)), "weights": np.ones((37, 2))}
    results = moe_run(CALLER_ROUTED.ir, tensors)
    oracle.assert_close(results["y"], 0.75 * oracle.evaluate(CALLER_ROUTED, once)["y"])
    assert_array_equal(results["counts"], [0, 0, 0, 2 * 37])


def test_weights_of_empty_experts_enter_no_result(moe_run):
    tensors = CALLER_ROUTED.random(6, ids=[0, 3])
    for name in ("w_gate", "w_up", "w_down"):
        tensors[name][1:3] = nan
    verify(moe_run, CALLER_ROUTED, tensors)


@cases(
    "layer",
    {
        "plain": replace(GATED, routing="router"),
        "capacity_and_shared": replace(GATED, dtype="bf16", capacity=2, shared_width=16),
    },
)
def test_empty_batch_gives_no_rows_and_zero_counts(moe_run, layer):
    verify(moe_run, layer, layer.random(0), "--check")
