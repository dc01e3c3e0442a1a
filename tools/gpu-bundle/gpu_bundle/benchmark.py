"""The section `benchmark`: real layers beside their floors and PyTorch, one process at a time."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.cases import Case, Ceilings, Layer, Timing
from bench.ours import Tools
from bench.peers import OUT_OF_TIME, Settings, run_peer
from bench.report import format_title

from gpu_bundle.hardware import measure_ceilings
from gpu_bundle.jobs import Limits, run_job, run_jobs
from gpu_bundle.report import Outcome, Report, Status, passed

# Layers and peers are in order of interest, since the deadline cuts off the last.
TOKEN_COUNTS = {
    Layer("qwen3", "bf16"): (1, 16, 512, 8192, 32768),
    Layer("gpt-oss", "bf16"): (1, 8192),
    Layer("mixtral", "bf16"): (1, 8192),
    Layer("granite", "bf16"): (1, 8192),
}
PEERS = ("grouped_mm", "torch.compile", "eager")
EMULATED_TOKEN_COUNTS = {Layer("granite", "bf16"): (1,)}
# The reference is a plain loop on one core, so only small cases can afford it.
MOST_CHECKED_PRODUCTS = 10**9
PEER_SAMPLING_SECONDS = 0.5
# Lets a peer's job hand over its finished cases before it is stopped itself.
HANDOVER_SECONDS = 1


def _outcome(timing: Timing) -> Outcome:
    if timing.reason is None:
        return passed(median_ms=timing.median_ms)
    return Outcome(Status.NOT_RUN if timing.reason == OUT_OF_TIME else Status.FAILED, timing.reason)


def _time_ours(tools: Tools, case: Case, ceilings: Ceilings | None, emulated: bool) -> Outcome:
    model = case.layer.model
    checked = case.tokens * model.top_k * model.expert_parameters <= MOST_CHECKED_PRODUCTS
    options = ["--check"] * checked + ["--repeat=1"] * emulated
    compiled = tools.compile(case.layer, Path(tempfile.gettempdir()))
    outcome = _outcome(tools.time(compiled, case.tokens, *options).timing)
    if outcome.status is not Status.PASSED:
        return outcome
    if emulated:
        return passed("it ran on the emulator, so it has no time and no peers", checked=checked)
    floor_ms = case.floor_ms(ceilings) if ceilings else None
    return passed(**outcome.data, floor_ms=floor_ms, checked=checked)


def _time_peer(
    peer: str, layer: Layer, token_counts: Sequence[int], settings: Settings, limits: Limits
) -> Outcome:
    seconds = min(limits.timeout, limits.seconds_left) - HANDOVER_SECONDS
    return passed(run=run_peer(peer, layer, token_counts, settings, max(seconds, 0)))


def _run_peers(tools: Tools, limits: Limits, report: Report) -> None:
    settings = Settings(tools.threads, tools.target, PEER_SAMPLING_SECONDS)
    headline, *others = TOKEN_COUNTS
    order = [(peer, headline) for peer in PEERS] + [(p, layer) for p in PEERS for layer in others]
    for peer, layer in order:
        token_counts = TOKEN_COUNTS[layer]
        job = functools.partial(_time_peer, peer, layer, token_counts, settings, limits)
        outcome = run_job(job, limits)
        run = outcome.data.get("run")
        for tokens in token_counts:
            title = format_title(Case(layer, tokens))
            report.peers[peer][title] = _outcome(run.timings[tokens]) if run else outcome
        report.versions.update(run.versions if run else {})
        report.write()


def run_benchmark(tools: Tools, limits: Limits, report: Report) -> None:
    limits = replace(limits, processes=1)
    emulated = report.emulated
    cases = {
        format_title(case := Case(layer, tokens)): case
        for layer, token_counts in (EMULATED_TOKEN_COUNTS if emulated else TOKEN_COUNTS).items()
        for tokens in token_counts
    }
    if not emulated:
        report.peers = {peer: {title: Outcome() for title in cases} for peer in PEERS}
    report.plan("benchmark", cases)

    # Measured afresh, since a GPU's clocks depend on what it has just done.
    measured = run_job(functools.partial(measure_ceilings, tools, emulated), limits).data
    ceilings = Ceilings(**measured) if measured else None
    jobs = {
        title: functools.partial(_time_ours, tools, case, ceilings, emulated)
        for title, case in cases.items()
    }
    run_jobs(jobs, limits, functools.partial(report.record, "benchmark"))
    if not emulated:
        _run_peers(tools, limits, report)
