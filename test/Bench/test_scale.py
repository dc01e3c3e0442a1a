"""The formulas of docs/scale.md give what moe-run counts."""

import json
from pathlib import Path

import numpy as np
import pytest
from bench.cases import MODELS, Case, Layer, Model
from bench.ours import Tools
from bench.ranks.measure import save_inputs
from bench.ranks.scale import format_projection
from bench.ranks.traffic import Formulas, Grid, count_rows
from conftest import BIN, Launcher

# On three ranks, each has fewer experts than a token has choices.
MODEL = Model("", "qwen3_moe", hidden=256, width=96, experts=12, top_k=5)
TOKENS = 52
# Large enough to dwarf the threads' scratch memory.
FIXED_TOKENS, RECEIVE_ROWS = 1500, 20000
CHUNKS, GROUPS = 3, 2
BENCHMARK = ("--benchmark", "--json", "--repeat=1")

VARIANTS = {
    "ragged": (Grid(3), ()),
    "fixed": (Grid(2), ("--fixed-tokens", FIXED_TOKENS)),
    "tensor": (Grid(2, 2), ()),
    "sequence": (Grid(2, 2, sequence=True), ("--sequence-parallel",)),
    "pipelined": (Grid(3), ("--pipeline-chunks", CHUNKS, "--pipeline-groups", GROUPS)),
}


@pytest.mark.parametrize("training", [False, True], ids=["forward", "step"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_formulas_give_the_counted_traffic_and_memory(monkeypatch, tmp_path, variant, training):
    monkeypatch.setitem(MODELS, "qwen3", MODEL)
    layer, (grid, options) = Layer("qwen3", "bf16", training=training), VARIANTS[variant]
    options = ("--expert-parallel", grid.expert, "--tensor-parallel", grid.tensor, *options)
    module = Tools(BIN, threads=1).compile(layer, tmp_path, *map(str, options)).path
    inputs = tmp_path / "inputs.safetensors"
    rows = count_rows(MODEL, grid, save_inputs(Case(layer, TOKENS), inputs))
    bound = ("--receive-rows", RECEIVE_ROWS)
    receive_rows = RECEIVE_ROWS
    if variant == "fixed":
        rows, bound, receive_rows = FIXED_TOKENS * (rows > 0), (), grid.ranks * FIXED_TOKENS
    process = Launcher("cpu", tmp_path, ranks=grid.ranks).command(
        module, "--inputs", inputs, "--random", *bound, "--threads=1", *BENCHMARK
    )
    report = json.loads(process.stdout)

    formulas, passes = Formulas(MODEL, grid, element_bytes=2), [False, True][: 1 + training]
    tokens = TOKENS // grid.shards
    for rank, counted in enumerate(report["traffic"]):
        sent, received = rows[rank].sum(), rows[:, rank].sum()
        payload = sum(formulas.payload(tokens, sent, received, backward) for backward in passes)
        assert counted["payload_bytes"] == payload
        messages = sum(map(formulas.messages, passes))
        if variant == "pipelined":
            assert messages < counted["payload_messages"] <= (CHUNKS + GROUPS - 1) * messages
        else:
            assert counted["payload_messages"] == messages
        assert counted["control_messages"] == len(passes) * (grid.ranks - 1)
        assert 0.9 < counted["control_bytes"] / (len(passes) * formulas.control()) <= 1

    workspace = formulas.workspace(tokens, receive_rows, backward=training)
    assert 0.8 < report["workspace_bytes"] / workspace < 1.1
    if training:
        assert 1 <= report["saved_bytes"] / formulas.saved(receive_rows) < 1.1


def test_expected_share_is_that_of_random_choices():
    ids = np.random.default_rng(0).random((30000, MODEL.experts)).argsort()[:, : MODEL.top_k]
    rows = count_rows(MODEL, Grid(6), ids)
    assert rows.sum() / (5 * len(ids)) == pytest.approx(
        Formulas(MODEL, Grid(6), element_bytes=2).share_of_tokens(), rel=0.01
    )


def test_the_page_has_the_table_that_the_formulas_give():
    assert format_projection() in (Path(__file__).parents[2] / "docs/scale.md").read_text()
