"""Layers on many ranks, forward and backward, against the same layers on one."""

import functools
import json
from dataclasses import replace

import numpy as np
import oracle
import pytest
from conftest import Runner
from gates import Writer, gumbel
from grids import Grid, assert_agree, shard_by_shard
from harness import assert_same_bits, compile_ir
from layers import Layer
from test_gradients import draw, with_gradient

LAYERS = {
    "plain": Layer(hidden=13, width=6, experts=24, k=4, activation="relu", routing="logits"),
    "full": Layer(
        hidden=13, width=12, experts=4, k=3, activation="relu", bias=True, adapter_rank=2,
        shared_width=18, shared_gate=True,
    ),
    "narrow": Layer(
        hidden=64, width=128, experts=8, dtype="bf16", routing="logits", projections="concatenated"
    ),
}  # fmt: skip
TOKENS = 19


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """Compiles each layer's training step once, and gives a function of its tensors."""

    @functools.cache
    def compile_step(ir):
        runner = Runner("cpu", tmp_path_factory.mktemp("one_rank"))
        return functools.partial(runner, compile_ir(runner, ir, "step.so", "--grad"))

    return compile_step


@pytest.mark.parametrize(
    ("name", "target", "grid"),
    [
        ("plain", "cpu", Grid(8)),
        ("plain", "cuda", Grid(1)),
        ("plain", "cuda", Grid(3, fixed=7)),
        ("plain", "cuda", Grid(4, 2, sequence=True)),
        ("full", "cpu", Grid(1, 3, sequence=True, fixed=7)),
    ],
    ids=str,
)
def test_ranks_match_one_rank(launcher, one_rank, name, grid):
    layer = LAYERS[name]
    tensors = draw(layer, TOKENS)
    results = grid.compile(launcher, layer.ir, "--grad")(tensors)
    assert_agree(results, one_rank(layer.ir)(tensors))
    oracle.assert_close(results["y"], oracle.evaluate(layer, tensors)["y"])


@pytest.mark.parametrize(
    ("name", "target", "grid", "chunks", "groups", "streams"),
    [
        ("full", "cpu", Grid(2, 2), 3, 2, 1),
        ("narrow", "cuda:sm_90a", Grid(4), 2, 2, 2),
    ],
    ids=str,
)
def test_pipelining_changes_no_bit(launcher, one_rank, name, grid, chunks, groups, streams):
    ir, tensors = LAYERS[name].ir, draw(LAYERS[name], TOKENS)
    parts = (
        "--pipeline-chunks",
        chunks,
        "--pipeline-groups",
        groups,
        "--pipeline-streams",
        streams,
    )
    whole = grid.compile(launcher, ir, "--grad")(tensors)
    assert_agree(whole, one_rank(ir)(tensors))
    assert_same_bits(grid.compile(launcher, ir, "--grad", *parts)(tensors), whole)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_ranks_without_tokens(launcher, one_rank):
    # Random ids have empty routes, and name some experts twice.
    layer = replace(LAYERS["plain"], experts=4, routing="ids", ids_dtype="i64", weighs="input")
    run = Grid(2).compile(launcher, layer.ir, "--grad")
    for sizes, given in [("0,7", {}), ("4,4", {"ids": [1, 0, 0, 1]}), ("0,0", {})]:
        tensors = draw(layer, sum(json.loads(f"[{sizes}]")), **given)
        assert_agree(run(tensors, "--shard-tokens", sizes), one_rank(layer.ir)(tensors))


@pytest.mark.parametrize("target", ["cpu"])
def test_more_than_the_fixed_tokens_is_an_error(launcher):
    layer = LAYERS["plain"]
    options = (*Grid(2, fixed=4).options, "--random", "--tokens", 9)
    error = launcher.on(2).command(layer.ir, *options, status=1).stderr
    assert "rank 1: argument 'x' has 5 rows, but the limit is 4" in error


def write_unusual_layer(tensors):
    """Two passes over one route. The first has two inputs, a norm and a matrix for all experts."""
    f = Writer()
    x, used = (f.take(name, tensors[name]) for name in ("x", "used"))
    router, first, second, common, gain = (
        f.take(name, tensors[name], dynamic=False)
        for name in ("router", "first", "second", "common", "gain")
    )
    x = f.mask(x, used)
    options = {"mask": used, "capacity_factor": 0.75, "drop": "probability"}
    gate = f.gate_with(f.project(x, router), 3, options, ["counts", "all_choices_loss"])
    rows, counts, slots = f.dispatch(x, gate["ids"], 6)
    squares, _, _ = f.dispatch(f.map(lambda x: x * x, "f32", x), gate["ids"], 6, gate["weights"])
    hidden = f.map(lambda a, b: a + b, "f32", f.expert_matmul(rows, first, counts), squares)
    total = f.sum_rows(lambda a: a * a, hidden, keep_axis=False)
    hidden = f.map(lambda a, s, g: a * (s + 0.1).math("rsqrt") * g, "f32", hidden, total, gain)
    middle = f.combine(f.project(hidden, common), slots)
    rows, _, _ = f.dispatch(middle, gate["ids"], 6)
    y = f.combine(f.expert_matmul(rows, second, counts), slots, gate["weights"])
    return f.finish(y=y, ids=gate["ids"], counts=gate["counts"], loss=gate["all_choices_loss"])


def draw_normal(**shapes):
    rng = np.random.default_rng(2)
    return {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}


@pytest.mark.parametrize("target", ["cpu"])
def test_capacities_and_losses_belong_to_a_shard(launcher, one_rank):
    sizes = (9, 3, 7)
    tensors = draw_normal(
        x=(TOKENS, 10),
        router=(6, 10),
        first=(6, 10, 10),
        second=(6, 10, 5),
        common=(5, 10),
        gain=10,
    )
    tensors |= {"used": np.int32(np.arange(TOKENS) % 5), "grad.loss": np.float32(0.5)}
    ir, tensors = write_unusual_layer(tensors), with_gradient(tensors)
    results = Grid(3).compile(launcher, ir, "--grad")(tensors, "--shard-tokens", "9,3,7")
    per_token = {"x", "used", "y", "ids", "grad.x", "grad.y"}
    expected = shard_by_shard(one_rank(ir), tensors, sizes, per_token, {"counts", "loss"})
    assert (expected["ids"] >= 0).sum() < expected["counts"].sum()
    assert_agree(results, expected)


@pytest.mark.parametrize("target", ["cpu"])
def test_static_tokens_are_those_of_a_shard(launcher):
    layer = Layer(tokens=5, capacity=2, projections="interleaved", shared_width=8, residual=True)
    tensors = replace(layer, tokens=None).random(10)
    y = Grid(1, 2, sequence=True).compile(launcher, layer.ir)(tensors)["y"]
    shards = [oracle.evaluate(layer, tensors | {"x": x})["y"] for x in np.split(tensors["x"], 2)]
    oracle.assert_close(y, np.concatenate(shards))


def write_noisy_layer():
    f = Writer()
    x, seed = f.argument("x", (None, 10), "f32"), f.argument("seed", (2,), "i64")
    logits = f.project(x, f.argument("router", (6, 10), "f32"))
    gate = f.gate_with(logits, 2, {"sample": "all_choices", "seed": seed})
    rows, counts, slots = f.dispatch(x, gate["ids"], 6)
    rows = f.expert_matmul(rows, f.argument("w", (6, 10, 10), "f32"), counts)
    return f.finish(y=f.combine(rows, slots, gate["weights"]), ids=gate["ids"])


@pytest.mark.parametrize("target", ["cpu"])
def test_results_do_not_depend_on_the_number_of_ranks(launcher):
    ir, seed = write_noisy_layer(), np.int64([7, 100])
    runs = {ranks: Grid(ranks).compile(launcher, ir, "--grad") for ranks in (1, 2, 3, 6)}
    batch = with_gradient(draw_normal(x=(TOKENS, 10), router=(6, 10)) | {"seed": seed})
    # The experts' weights are drawn on their ranks.
    results = {ranks: run(batch, "--random", "--seed", 5) for ranks, run in runs.items()}
    keys = batch["x"] @ batch["router"].T + gumbel(seed, (TOKENS, 6), stream=1)
    np.testing.assert_array_equal(results[1]["ids"], np.argsort(-keys)[:, :2])
    for ranks in (2, 3, 6):
        assert_agree(results[ranks], results[1])

    saved = {"w": results[3]["grad.w"]}
    assert_agree(runs[2](batch, weights=saved), runs[1](batch, weights={"w": results[1]["grad.w"]}))

    source, output = launcher.folder / "source.mlir", launcher.folder / "four.so"
    error = launcher.tool("moe-compile", source, *Grid(4).options, "-o", output, status=1).stderr
    assert "cannot spread 6 experts evenly over 4 ranks" in error
