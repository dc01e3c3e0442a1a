"""The section `tune`: `moe-run --tune` on each case, and then the layer with the plans it chose."""

import functools
import json
import math
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.process import CommandFailed, failure_reason

from gpu_bundle.benchmark import case_folder, time_both_ways
from gpu_bundle.cases import TUNED, TUNING, GpuCase, graphed
from gpu_bundle.jobs import STOP_SECONDS, run_job
from gpu_bundle.outcome import Outcome, Status
from gpu_bundle.session import Session

TUNING_FILE = "tuning.json"
POLL_SECONDS = 0.5


class _Hang(Exception):
    """Holds the name of the plan."""


def _run_tuner(command: Sequence[str | Path], patience: float) -> dict[str, Any]:
    """Gives its report. It has hung if it is silent for `patience` seconds after a plan's name."""
    tuner = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    progress, heard = b"", time.monotonic()
    while time.monotonic() < heard + patience:
        try:
            report, progress = tuner.communicate(timeout=POLL_SECONDS)
        except subprocess.TimeoutExpired as so_far:
            if (so_far.stderr or b"") != progress:
                progress, heard = so_far.stderr or b"", time.monotonic()
            continue
        if not report:
            raise CommandFailed(failure_reason(tuner.returncode, progress.decode()))
        return dict(json.loads(report))
    tuner.kill()
    tuner.wait(STOP_SECONDS)
    if plan := progress.decode().rpartition("\n")[2].strip():
        raise _Hang(plan)
    raise CommandFailed(f"the tuner was silent for {patience:g} s after:\n{progress.decode()}")


def _tune(session: Session, case: GpuCase, excluded: Sequence[str]) -> Outcome:
    """Starts again without any plan that faults or hangs. Such a plan fails the step."""
    folder = case_folder(session, case)
    source = session.tools.import_layer(case.layer, folder)
    options = [f"--target={session.tools.target}", f"--tokens={case.tokens}", "--json"]
    options += [f"--tune={session.report.folder / TUNING_FILE}", *session.repeat_options]
    options += case.layer.compile_options
    excluded = list(excluded)
    faults: list[str] = []
    while True:
        exclusions = [f"--exclude-plan={plan}" for plan in excluded]
        try:
            command = session.tools.run_command(source, *options, *exclusions)
            report = _run_tuner(command, patience=session.limits.timeout / 2)
        except _Hang as hang:
            fatal, faults = [str(hang)], [*faults, f"{hang} hung"]
        else:
            trials = [trial for stage in report["stages"] for trial in stage["plans"]]
            fatal = [trial["plan"] for trial in trials if trial["status"] == "faulted"]
            faults += [
                f"{t['plan']} {t['status']}: {t['reason']}" for t in trials if t.get("reason")
            ]
        if not fatal:
            break
        if set(fatal) & {"general", *excluded}:
            raise CommandFailed("\n".join(faults))
        excluded += fatal
    faults += filter(None, [report["error"]])
    choices = [f"{stage['default']} -> {stage['best']}" for stage in report["stages"]]
    data = {"median_ms": report["tuned_ms"], "choices": ", ".join(choices), "excluded": excluded}
    data |= {key: report[key] for key in ("default_ms", "stages")}
    detail = "\n".join([f"default -> best: {data['choices']}", *dict.fromkeys(faults)])
    return Outcome(Status.FAILED if faults else Status.PASSED, detail, data)


def run_tuning(session: Session, cases: Sequence[GpuCase]) -> None:
    report = session.report
    report.plan("tune", [c.step(step) for step in (TUNING, TUNED, graphed(TUNED)) for c in cases])
    excluded: list[str] = []
    tuned = []
    for case in cases:
        # The tuner's progress is watched, so it needs no timeout of its own.
        limits = replace(session.limits, timeout=math.inf)
        outcome = run_job(functools.partial(_tune, session, case, excluded), limits)
        excluded = outcome.data.get("excluded", excluded)
        if outcome.data.get("median_ms"):
            tuned.append(case)
        report.record("tune", case.step(TUNING), outcome)
    options = [f"--target={session.tools.target}", f"--tuning={report.folder / TUNING_FILE}"]
    time_both_ways(session, "tune", TUNED, tuned, "layer.mlir", *options)
