"""The order of the sections, and each one's share of the time."""

import argparse
import contextlib
import functools
from pathlib import Path

from gpu_bundle.benchmark import run_benchmark
from gpu_bundle.cases import MODEL_CASES, TARGET_CASES, select
from gpu_bundle.hardware import measure_ceilings
from gpu_bundle.jobs import in_background, run_job
from gpu_bundle.peers import compile_peers, measure_dense_matmul, plan_peers, time_peers
from gpu_bundle.ranks import run_rank_checks
from gpu_bundle.report import CEILINGS, DENSE_MATMUL
from gpu_bundle.session import Session
from gpu_bundle.tests import run_tests
from gpu_bundle.tune import run_tuning

# The share of the whole time that earlier sections leave to these.
RESERVES = {"ranks": 0.1, "tests": 0.1, "peers": 0.4}


def run_sections(session: Session, root: Path, options: argparse.Namespace) -> None:
    report, chosen = session.report, list(session.report.sections)
    targets, models = (
        select(cases, options.case or [""], session.rehearsal)
        for cases in (TARGET_CASES, MODEL_CASES)
    )
    report.cases = targets + models

    def before(*later: str) -> Session:
        return session.sparing(options.deadline * sum(RESERVES[s] for s in later if s in chosen))

    if set(chosen) - {"ranks", "tests"}:  # The others need floors.
        report.plan("hardware", [CEILINGS])
        job = functools.partial(measure_ceilings, session.tools, session.rehearsal)
        report.record("hardware", CEILINGS, run_job(job, session.limits))
    if "hardware" in chosen:
        report.record("hardware", DENSE_MATMUL, measure_dense_matmul(before(*RESERVES)))
    if "benchmark" in chosen:
        run_benchmark(before(*RESERVES), "benchmark", targets)
    if "ranks" in chosen:
        run_rank_checks(before("tests", "peers"))

    # Nothing is timed during the tests, so the peers compile beside them.
    with contextlib.ExitStack() as stack:
        if "peers" in chosen:
            plan_peers(session, options.peers, targets)
            job = functools.partial(compile_peers, session, options.peers, targets)
            finish_compiling = stack.enter_context(in_background(job))
        if "tests" in chosen:
            run_tests(root, options.match or [""], before("peers").limits, report)
        if "peers" in chosen:
            report.record("peers", "compiling", finish_compiling(session.patient_limits))
    if "peers" in chosen:
        time_peers(session, options.peers, targets)

    if "models" in chosen:
        run_benchmark(session, "models", models)
        plan_peers(session, options.peers, models)
        job = functools.partial(compile_peers, session, options.peers, models)
        report.record("peers", "compiling other models", run_job(job, session.patient_limits))
        time_peers(session, options.peers, models)
    if "tune" in chosen:
        run_tuning(session, targets)
