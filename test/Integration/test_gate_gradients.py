"""Gradients at the edges of routing: faults, masks, ties, drops, losses and noise."""

from dataclasses import replace

import gates
import numpy as np
import oracle
from gates import Writer
from harness import assert_same_bits, compile_ir
from layers import Layer
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

SMALL = Layer(hidden=8, width=8, experts=4, k=2, activation="relu", routing="logits")
SMALL = replace(SMALL, renormalize="sum", results=("y", "ids"))


def step(moe_run, module, layer, logits, **given):
    """Gives the tensors of a step with random `grad.y`, and its results."""
    tensors = layer.random(len(logits), logits=logits, **given)
    tensors["grad.y"] = np.random.default_rng(1).standard_normal(tensors["x"].shape, np.float32)
    return tensors, moe_run(module, tensors)


def assert_router_gradient(layer, tensors, results):
    """Compares with differences of the oracle, while the ids stay as they are."""
    fixed = replace(layer, given_ids=True)

    def loss(logits):
        y = oracle.evaluate(fixed, tensors | {"logits": logits, "given_ids": results["ids"]})["y"]
        return (y * tensors["grad.y"]).sum()

    logits = tensors["logits"]
    directions = np.eye(logits.size).reshape(-1, *logits.shape)
    expected = [gates.slope(loss, logits, direction) for direction in directions]
    assert np.abs(expected).max() > 0.01
    assert_allclose(results["grad.logits"].ravel(), expected, atol=1e-5)


def test_gradients_with_faults_masked_experts_ties_and_extremes(moe_run):
    module = compile_ir(moe_run, SMALL.ir, "step.so", "--grad")
    logits = [[1, 5, 5, 5], [-0.0, 0, 0, 0], [1e4, 9999, 0, 0]]
    tensors, clean = step(moe_run, module, SMALL, logits)
    assert clean["ids"].tolist() == [[1, 2], [0, 1], [0, 1]]
    assert_router_gradient(SMALL, tensors, clean)

    for row in ([0, nan, 1, 2], [nan] * 4, [0, inf, 1, 2]):
        _, faulty = step(moe_run, module, SMALL, [logits[0], row, logits[2]])
        assert np.isnan(faulty["grad.x"][1]).all()
        assert np.isnan(faulty["grad.w_down"][0]).all()
        others = ({n: run[n][::2] for n in ("grad.x", "grad.logits")} for run in (faulty, clean))
        assert_same_bits(*others)

    _, masked = step(moe_run, module, SMALL, [[-inf] * 4, [-inf, 3, -inf, -inf]])
    assert not masked["grad.logits"].any()
    assert masked["grad.x"].any(axis=1).tolist() == [False, True]
    for name in ("grad.w_up", "grad.w_down"):
        assert np.isfinite(masked[name]).all()
        assert masked[name].any(axis=(1, 2)).tolist() == [False, True, False, False]


def test_gradients_of_tiny_sigmoids_in_groups_with_a_bias(moe_run):
    layer = replace(SMALL, score="sigmoid", groups=2, keep=1, selection_bias=True)
    module = compile_ir(moe_run, layer.ir, "step.so", "--grad")
    logits = [[-200, -201, -300, -300], [0, 0, 1, 1]]
    tensors, results = step(moe_run, module, layer, logits, selection_bias=-10)
    assert results["ids"].tolist() == [[0, 1], [2, 3]]
    assert_router_gradient(layer, tensors, results)
    assert not results["grad.selection_bias"].any()


def test_bf16_gradients_are_summed_in_f32(moe_run):
    layer = replace(SMALL, experts=2, k=1, dtype="bf16", bias=True, selection_bias=True)
    tensors = layer.random(257, logits=0, selection_bias=[1, 1.001])
    tensors |= {"grad.y": np.ones_like(tensors["x"]), "grad.b_down": np.zeros((2, 8), np.float32)}
    results = moe_run(layer.ir, tensors, "--grad=b_down", "--accumulate", "b_down")
    assert results["grad.b_down"].tolist() == [[0] * 8, [257] * 8]


def write_layer(tensors, k, options, returns):
    """A linear expert for each row of `router`, whose copy of x is masked and jittered."""
    f = Writer()
    given = {n: f.take(n, a, n in ("x", "mask")) for n, a in tensors.items() if "grad." not in n}
    x, router, w = (given.pop(name) for name in ("x", "router", "w"))
    seen = f.mask(x, given["mask"]) if "mask" in given else x
    if "seed" in given:
        jitter = f.random(given["seed"], x, "from 0.9 to 1.1")
        seen = f.map(lambda x, jitter: x * jitter, "f32", seen, jitter)
    gate = f.gate_with(f.project(seen, router), k, options | given, returns)
    rows, counts, slots = f.dispatch(x, gate["ids"], len(tensors["router"]))
    y = f.combine(f.expert_matmul(rows, w, counts), slots, gate.pop("weights"))
    return f.finish(y=y, kept=counts, **gate)


def random_layer(tokens, losses=()):
    rng = np.random.default_rng(0)
    shapes = {"router": (4, 8), "w": (4, 8, 8), "x": (tokens, 8), "grad.y": (tokens, 8)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return tensors | {f"grad.{name}": np.float32(0.5) for name in losses}


def test_dropped_tokens_give_no_output_and_no_gradient(moe_run):
    tensors = random_layer(5)
    tensors["router"][:] = 0
    weights = tensors["w"][0] / 4
    for factor, kept in [(1.0, 2), (100.0, 5)]:
        ir = write_layer(tensors, 1, {"capacity_factor": factor}, ["counts"])
        results = moe_run(ir, tensors, "--grad=x,w")
        assert (results["counts"] - results["kept"]).tolist() == [5 - kept, 0, 0, 0]
        x, dy = tensors["x"][:kept], tensors["grad.y"][:kept]
        oracle.assert_close(results["y"][:kept], x @ weights.T)
        oracle.assert_close(results["grad.x"][:kept], dy @ weights)
        oracle.assert_close(results["grad.w"][0], dy.T @ x / 4)
        assert not results["y"][kept:].any()
        assert not results["grad.x"][kept:].any()


def test_losses_ignore_masked_nan_tokens_and_drops(moe_run):
    losses = ["all_choices_loss", "z_loss"]
    real = random_layer(4, losses) | {"mask": np.ones(4, np.int32)}
    module = compile_ir(moe_run, write_layer(real, 2, {}, losses), "step.so", "--grad")
    plain = moe_run(module, real)

    padding = {"x": nan, "grad.y": nan, "mask": 0}
    padded = real | {n: np.insert(real[n], [0, 1, 1, 4], v, axis=0) for n, v in padding.items()}
    results, used = moe_run(module, padded), padded["mask"] == 1
    assert (results["ids"][~used] == -1).all()
    for name, expected in plain.items():
        if name in ("y", "grad.x"):
            assert not results[name][~used].any()
        actual = results[name][used] if name in ("y", "grad.x", "ids") else results[name]
        oracle.assert_close(actual, expected)

    results = moe_run(write_layer(real, 2, {"capacity": 1}, losses), real)
    assert results["kept"].sum() == 4
    assert [results[name] for name in losses] == [plain[name] for name in losses]

    for name, result in moe_run(module, real | {n: real[n][:0] for n in padding}).items():
        assert not result.any(), name


def test_noisy_routing_has_the_same_bits_whatever_is_recomputed(moe_run):
    tensors = random_layer(64, ["first_choice_loss"]) | {"seed": np.int64([7, 640])}
    tensors["router"] = np.eye(4, 8, dtype=np.float32)
    tensors["x"][:, :4] = 1  # Every logit ties, but for the jitter.
    options = {"capacity_factor": 0.9, "drop": "random"}
    ir = write_layer(tensors, 2, options, ["chosen_ids", "counts", "first_choice_loss"])
    module = compile_ir(moe_run, ir, "step.so", "--grad")
    first = moe_run(module, tensors, "--threads", 1)
    assert_same_bits(moe_run(module, tensors, "--threads", 3), first)
    for policy in ("none", "activation"):
        assert_same_bits(moe_run(ir, tensors, "--grad", "--recompute", policy), first)

    jitter = 0.9 + 0.2 * gates.uniform(tensors["seed"], (64, 4))
    expected = gates.evaluate(jitter, 2, options | {"seed": tensors["seed"]})
    for name in ("ids", "chosen_ids", "counts"):
        assert_array_equal(first[name], expected[name])
    outputs = np.einsum("tjoh,th->tjo", tensors["w"][expected["ids"]], tensors["x"])
    oracle.assert_close(first["y"], np.einsum("tj,tjo->to", expected["weights"], outputs))
