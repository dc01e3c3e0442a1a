"""Checks our layers at their full size, several at once, and then times them one at a time."""

import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from bench.peers.check import TOLERANCES, row_errors
from bench.peers.weights import Array, Weights
from safetensors.numpy import load_file, save_file

from gpu_bundle.cases import CHECK, OURS, GpuCase, graphed
from gpu_bundle.jobs import run_job, run_jobs, shorter_timeout
from gpu_bundle.outcome import Outcome, Status, failed, passed
from gpu_bundle.session import Session

COMPARED_TOKENS = 256
# Another target's router sums in another order, so at a near-tie it may choose another expert.
TOKENS_PER_TIE = 64


def case_folder(session: Session, case: GpuCase) -> Path:
    folder = session.scratch / f"{case.layer.name}-{case.tokens}"
    folder.mkdir(exist_ok=True)
    return folder


def _check(session: Session, case: GpuCase) -> Outcome:
    """Compiles the layer into its folder, and compares some of its rows with the CPU's.

    The reference would take hours at these sizes. The CPU's kernels are tested against it, and
    moe-run draws the same weights for every target.
    """

    def run(layer: Path, x: Array) -> Array:
        inputs, output = (Path(tempfile.gettempdir(), f"{name}.safetensors") for name in "xy")
        save_file({"x": x}, inputs)
        session.tools.run(layer, "--inputs", inputs, "--output", output)
        return load_file(output)["y"]

    compiled = session.tools.compile(case.layer, case_folder(session, case))
    x = Weights(case.layer).draw_tokens(case.tokens)
    with shorter_timeout(session.limits.timeout):
        y = run(compiled.path, x)
    if broken := np.count_nonzero(~np.isfinite(y).all(axis=1)):
        return failed(f"{broken} of {case.tokens} rows are not finite")
    rows = np.linspace(0, case.tokens - 1, min(case.tokens, COMPARED_TOKENS), dtype=int)
    errors = row_errors(y[rows], run(compiled.source, x[rows]))
    wrong = rows[~(errors <= TOLERANCES[case.layer.dtype])]
    detail = f"{len(wrong)} of {len(rows)} rows differ from the CPU's, from {wrong[:8].tolist()} on"
    if len(wrong) > len(rows) // TOKENS_PER_TIE:
        return failed(f"{detail}, with relative errors up to {errors.max():.2g}")
    return passed(detail if len(wrong) else "")


def _check_cases(session: Session, section: str, cases: Sequence[GpuCase]) -> list[GpuCase]:
    """Gives the cases that are fit to time. A kernel that hangs costs one timeout for them all."""
    report, limits = (
        session.report,
        replace(session.patient_limits, processes=session.layers_at_once),
    )
    jobs = {case.step(CHECK): functools.partial(_check, session, case) for case in cases}
    run_jobs(jobs, limits, functools.partial(report.record, section))
    return [case for case in cases if report.find(case, CHECK).status is Status.PASSED]


def time_both_ways(
    session: Session, section: str, step: str, cases: Sequence[GpuCase], file: str, *options: str
) -> None:
    """Times the file in each case's folder, called directly and then as a graph."""

    def benchmark(case: GpuCase, way: Sequence[str]) -> Outcome:
        timing = [f"--tokens={case.tokens}", "--benchmark", "--json", *session.repeat_options]
        finished = session.tools.run(case_folder(session, case) / file, *timing, *options, *way)
        result = json.loads(finished.stdout)
        return passed(**{key: result[key] for key in ("median_ms", "runs", "target", "kernels")})

    def as_job(*way: str) -> Callable[[GpuCase], Outcome]:
        return lambda case: run_job(functools.partial(benchmark, case, way), session.limits)

    session.for_each(section, step, cases, as_job())
    session.for_each(section, graphed(step), cases, as_job("--graph"))


def run_benchmark(session: Session, section: str, cases: Sequence[GpuCase]) -> None:
    steps = (CHECK, OURS, graphed(OURS))
    session.report.plan(section, [case.step(step) for step in steps for case in cases])
    time_both_ways(session, section, OURS, _check_cases(session, section, cases), "layer.so")
