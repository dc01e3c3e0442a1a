"""Checks our layers at their full size, several at once, and then times them one at a time."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bench.ours import training_figures

from gpu_bundle.cases import CHECK, OURS, GpuCase, graphed
from gpu_bundle.check import check_case
from gpu_bundle.jobs import run_job, run_jobs
from gpu_bundle.outcome import Outcome, Status, passed
from gpu_bundle.session import Session


def case_folder(session: Session, case: GpuCase) -> Path:
    folder = session.scratch / case.title
    folder.mkdir(exist_ok=True)
    return folder


def _check(session: Session, case: GpuCase) -> Outcome:
    """Leaves the compiled layer in its folder."""
    return check_case(session, case, session.tools.compile(case.layer, case_folder(session, case)))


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
        if file.endswith(".mlir"):
            timing += case.layer.compile_options
        finished = session.tools.run(case_folder(session, case) / file, *timing, *options, *way)
        result = json.loads(finished.stdout)
        kept = {key: result[key] for key in ("median_ms", "runs", "target", "kernels")}
        return passed(**kept, **training_figures(result))

    def as_job(*way: str) -> Callable[[GpuCase], Outcome]:
        return lambda case: run_job(functools.partial(benchmark, case, way), session.limits)

    session.for_each(section, step, cases, as_job())
    session.for_each(section, graphed(step), cases, as_job("--graph"))


def run_benchmark(session: Session, section: str, cases: Sequence[GpuCase]) -> None:
    steps = (CHECK, OURS, graphed(OURS))
    session.report.plan(section, [case.step(step) for step in steps for case in cases])
    time_both_ways(session, section, OURS, _check_cases(session, section, cases), "layer.so")
