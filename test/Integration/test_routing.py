"""Routing at its edges: NaN, masks, ties, extreme scores, and ids that are odd or wrong."""

from dataclasses import replace

import c_api
import numpy as np
import oracle
import pytest
from harness import assert_same_bits, cases, compile_ir, run_both_ways, verify
from ir_builder import DTYPES, Function, Tensor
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


@pytest.mark.parametrize(
    "size, k", [(3, 3), (60, 4), (160, 32), (200, 33), (512, 10), (1001, 1), (1024, 8), (1025, 3)]
)
def test_top_k_on_ties_zeros_and_keys_that_are_never_chosen(moe_run, size, k):
    f, rng = Function(), np.random.default_rng(0)
    argument = f.argument("keys", (None, size), "f32")
    ids = Tensor(f.emit(f"moe.top_k {argument} k {k} : {argument.type}"), (None, k), "i32")
    pools = [
        [0.0, -0.0],
        [nan, -nan, -inf],
        [-inf] * size + [nan] * size + [1e-45, -1e-45, -3.4e38, inf],
        range(-size // 4, size // 4 + 1),
        rng.standard_normal(10 * size),
    ]
    rows = [rng.choice(pool, size) for pool in pools for _ in range(3)]
    keys = np.float32([*rows, *np.sort(rows), *np.sort(rows)[:, ::-1]])
    best = np.argsort(-keys, kind="stable")[:, :k]
    expected = np.where(np.take_along_axis(keys, best, 1) > -inf, best, -1)
    assert_array_equal(moe_run(f.finish(ids=ids), {"keys": keys})["ids"], expected)


def emit_route(f, ids, experts, by_choice=False):
    order = "by_choice" if by_choice else ""
    name = f.emit(f"moe.route {ids} experts {experts} {order} : {ids.type}", 3)
    shapes = {"counts": (experts,), "slots": ids.shape, "sources": (None,)}
    return {n: Tensor(f"{name}#{i}", shape, "i32") for i, (n, shape) in enumerate(shapes.items())}


def assert_sorted_stably(results, ids, by_choice=False):
    routes = np.arange(ids.size).reshape(ids.shape).ravel("F" if by_choice else "C")
    live = routes[ids.flat[routes] >= 0]
    sources, slots = np.full(ids.size, -1), np.full(ids.shape, -1)
    sources[: len(live)] = live[np.argsort(ids.flat[live], kind="stable")]
    slots.flat[sources[: len(live)]] = range(len(live))
    assert_array_equal(results["counts"], np.bincount(ids[ids >= 0], None, len(results["counts"])))
    assert_array_equal(results["slots"], slots)
    assert_array_equal(results["sources"], sources)


@pytest.mark.parametrize(
    "experts, k, by_choice, batches",
    [
        (512, 8, False, [0, 1, 64, 65, 9001]),
        (7, 3, True, [0, 5, 3001]),
        (1100, 45, True, [2, 100]),
        (65536, 2, False, [3, 70]),
    ],
)
def test_route_is_a_stable_sort(moe_run, experts, k, by_choice, batches):
    f, rng = Function(), np.random.default_rng(0)
    results = emit_route(f, f.argument("ids", (None, k), "i32"), experts, by_choice)
    module = compile_ir(moe_run, f.finish(**results))
    for tokens in batches:
        ids = rng.integers(-1, experts, (tokens, k), np.int32)
        skewed = rng.random(ids.shape) < 0.6
        ids[skewed] = rng.choice([-1, 0, 5, 5, 5, 5, experts - 1], skewed.sum())
        assert_sorted_stably(moe_run(module, {"ids": ids}), ids, by_choice)


@pytest.mark.parametrize("experts, batches", [(512, [1, 40, 2500]), (4000, [3, 40])])
def test_gate_and_route_on_skewed_logits(moe_run, experts, batches):
    layer, f = Layer(experts=experts, k=8, renormalize="sum"), Function()
    ids, weights = f.gate(f.argument("logits", (None, experts), "f32"), layer.k, "renormalize sum")
    module = compile_ir(moe_run, f.finish(ids=ids, weights=weights, **emit_route(f, ids, experts)))
    rng = np.random.default_rng(0)
    for tokens in batches:
        logits = np.round(rng.standard_normal((tokens, experts)) + rng.exponential(1, experts), 1)
        results = moe_run(module, {"logits": np.float32(logits)})
        expected_ids, expected_weights = oracle.gate(layer, {}, logits)
        assert_array_equal(results["ids"], expected_ids)
        oracle.assert_close(results["weights"], expected_weights)
        assert_sorted_stably(results, expected_ids)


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


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_dispatchs_counts_are_checked_against_other_rows(moe_run, dtype):
    f = Function()
    x, w = f.argument("x", (None, 8), dtype), f.argument("w", (3, 8, 8), dtype)
    _, counts, _ = f.dispatch(x, f.argument("ids", (None, 2), "i32"), 3)
    module = compile_ir(moe_run, f.finish(y=f.expert_matmul(x, w, counts)))
    tensors = {"x": np.ones((70, 8), DTYPES[dtype]), "w": np.ones(w.shape, DTYPES[dtype])}
    runs = (tensors | {"ids": np.tile(np.int32([0, e]), (70, 1))} for e in (2, -1))
    assert_fault_is_an_empty_route(moe_run, module, *runs, "a group's count of 70 is out of range")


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
