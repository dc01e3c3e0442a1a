"""The benchmark of two ranks: its verdicts, its peer and its link."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import pytest
from bench.cases import Case, Layer
from bench.options import parse_options
from bench.process import CommandFailed, run
from bench.ranks.link import open_link
from bench.ranks.measure import Bench, measure_ranks
from bench.ranks.report import Overlap, Payload, Speed
from conftest import BIN

CASE = Case(Layer("qwen3", "f32", miniature=True), 9)


def test_default_cases():
    cases = parse_options(["--ranks"]).cases
    assert cases == [Case(Layer("qwen3", dtype), 2048) for dtype in ("bf16", "f32")]


@pytest.mark.parametrize("ranks_ms, verdict", [(100, "yes"), (102, "no")])
def test_speed_verdicts(ranks_ms, verdict):
    row = Speed(CASE, threads_ms=91, ranks_ms=ranks_ms, gloo_ms=202, gloo_form="", gloo_trials={})
    assert (row.row()["90% met"], row.row()["2x met"]) == (verdict, verdict)


@pytest.mark.parametrize(
    "time, cell, verdict", [(250, "250 (75%)", "yes"), (270, "270 (65%)", "no")]
)
def test_hidden_share_counts_what_exceeds_the_compute(time, cell, verdict):
    row = Overlap(CASE, 1e6, compute_ms=200, plain_ms=400, pipelined_ms={"a": 300, "b": time}).row()
    assert (row["No pipeline"], row["b"], row["70% met"]) == ("400 (0%)", cell, verdict)


@pytest.mark.parametrize("payload, verdict", [(1049, "yes"), (1051, "no")])
def test_payload_verdict(payload, verdict):
    assert Payload(CASE, 2, 1000, payload, control_bytes=0).row()["5% met"] == verdict


def test_every_form_of_the_pytorch_layer_matches_the_plain_loop(tmp_path):
    timings = Bench(CASE, BIN, tmp_path, runs=1).run_gloo([], limit_seconds=300)["timings"]
    assert [timing["reason"] for timing in timings.values()] == [None] * 4


def test_report_says_that_it_skipped_a_link_that_it_may_not_make(monkeypatch, tmp_path):
    refusal = tmp_path / "unshare"
    refusal.write_text("#!/bin/sh\necho 'Operation not permitted' >&2; exit 1\n")
    refusal.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    text = measure_ranks(Namespace(cases=[])).markdown()
    assert text.startswith("Skipped the slow link")
    assert text.endswith("Operation not permitted\n")


def test_payload_crosses_the_link_which_then_goes(tmp_path):
    with ExitStack() as stack:
        try:
            link = open_link(stack)
        except CommandFailed as error:
            pytest.skip(f"cannot make the link: {error}")
        report = Bench(CASE, BIN, tmp_path, runs=200).run_ranks(link.network)
        for entry, traffic in zip(link.network.entries, report["traffic"], strict=True):
            sent = run(*entry, "tc", "-s", "qdisc", "show", "dev", "link0").stdout.split("Sent")[1]
            assert int(sent.split()[0]) > 100 * traffic["payload_bytes"] > 0
    for entry in link.network.entries:
        assert not Path("/proc", entry[1].removeprefix("--target=")).exists()
