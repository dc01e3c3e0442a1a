"""The section `tests`: pytest's cases for a CUDA target, and the runtime's own CUDA tests."""

import contextlib
import functools
import io
import itertools
import os
import re
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
from bench.process import run

from gpu_bundle.jobs import TIMED_OUT, Job, Limits, run_jobs
from gpu_bundle.outcome import OUT_OF_TIME, Outcome, Status, failed, passed
from gpu_bundle.report import Report

# A function's other cases are dropped after this many time out, lest they fill every process.
MOST_HANGS = 2
ENVIRONMENT = {
    "MOE_REAL_GPU": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # Lets an import ask whether there is a GPU without starting CUDA before the forks.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def _run_runtime_test(root: Path, name: str, emulated: bool) -> Outcome:
    if emulated and name.endswith("DriverRefusals"):
        return Outcome(Status.SKIPPED, "the emulator counts a refused request as a fault")
    command = [str(root / "bin" / "moe-runtime-tests"), f"--gtest_filter={name}"]
    test = subprocess.run(command, cwd=root / "lib", capture_output=True, text=True)
    if test.returncode or "[  PASSED  ] 1 test" not in test.stdout:
        return failed(f"{test.stdout}{test.stderr}exit status {test.returncode}")
    return passed()


def _list_runtime_tests(root: Path, emulated: bool) -> dict[str, Job]:
    names, suite = [], ""
    for line in run(root / "bin" / "moe-runtime-tests", "--gtest_list_tests").stdout.splitlines():
        if line.startswith(" "):
            names.append(suite + line.strip())
        else:
            suite = line
    return {name: functools.partial(_run_runtime_test, root, name, emulated) for name in names}


def _target(item: Any) -> str:
    return str(item.callspec.params.get("target")) if hasattr(item, "callspec") else ""


def _can_run(target: str, compute_capability: str) -> bool:
    """Code for `sm_90` also runs on later GPUs, but code for `sm_90a` does not."""
    present = int(compute_capability.replace(".", ""))
    if arch := re.fullmatch(r"cuda:sm_(\d+)(a?)", target):
        return present == int(arch[1]) if arch[2] else present >= int(arch[1])
    return True


def _function(name: str) -> str:
    return name.partition("[")[0]


def _gpu_items(items: Sequence[Any]) -> list[Any]:
    """The test functions take turns, so that a run that is cut short has tried each of them.

    After the first turn, those for a named architecture come first: few hosts can run them.
    """
    by_function = defaultdict(list)
    for item in items:
        if _target(item).startswith("cuda"):
            by_function[item.function].append(item)
    turns = [item for turn in itertools.zip_longest(*by_function.values()) for item in turn if item]
    first, later = turns[: len(by_function)], turns[len(by_function) :]
    return first + sorted(later, key=lambda item: _target(item) == "cuda")


class _Plugin:
    """Takes over pytest's loop, to run each collected test as a job."""

    def __init__(
        self, jobs: dict[str, Job], patterns: Sequence[str], limits: Limits, report: Report
    ) -> None:
        self._jobs, self._patterns, self._limits, self._report = jobs, patterns, limits, report
        self._uncollected: dict[str, Outcome] = {}
        self._phases: list[Any] = []
        self._hangs: Counter[str] = Counter()
        self.finished = False

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._uncollected[report.nodeid] = failed(report.longreprtext)
        elif report.skipped:
            self._uncollected[report.nodeid] = Outcome(Status.SKIPPED, report.longrepr[2])

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._phases.append(report)

    def pytest_runtestloop(self, session: Any) -> bool:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for item in _gpu_items(session.items):
            self._jobs[item.nodeid] = functools.partial(self._run, item)
        jobs = {
            name: job
            for name, job in self._jobs.items()
            if any(pattern in name for pattern in self._patterns)
        }
        self._report.plan("tests", [*self._uncollected, *jobs] or ["selection"])
        for name, outcome in self._uncollected.items():
            self._record(name, outcome)
        if not jobs:
            self._record("selection", failed("no GPU test was selected"))
        run_jobs(jobs, self._limits, self._record)
        self.finished = True
        return True

    def _record(self, name: str, outcome: Outcome) -> None:
        self._hangs[_function(name)] += outcome.detail.startswith(TIMED_OUT)
        self._report.record("tests", name, outcome)

    def _run(self, item: Any) -> Outcome:
        if not _can_run(_target(item), self._report.device["compute_capability"]):
            return Outcome(Status.SKIPPED, f"this GPU cannot run {_target(item)}")
        if self._hangs[_function(item.nodeid)] >= MOST_HANGS:
            return Outcome(Status.NOT_RUN, "other cases of this test timed out")
        programs = set()

        def note_programs(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "subprocess.Popen":
                programs.add(Path(arguments[0]).name)

        sys.addaudithook(note_programs)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        for phase in self._phases:
            if phase.failed:
                return failed(phase.longreprtext)
            if phase.skipped:
                expected_to_fail = hasattr(phase, "wasxfail")
                reason = "expected to fail" if expected_to_fail else phase.longrepr[2]
                return Outcome(Status.SKIPPED, reason)
        if not any(phase.when == "call" for phase in self._phases):
            return Outcome(Status.NOT_RUN, "pytest never called it")
        return passed("it uses the emulator, not the GPU" if "moe-emulate" in programs else "")


def run_tests(root: Path, patterns: Sequence[str], limits: Limits, report: Report) -> None:
    """Runs the tests that have one of `patterns` in their name."""
    os.environ.update(ENVIRONMENT, MOE_BIN=str(root / "bin"))
    plugin = _Plugin(_list_runtime_tests(root, report.emulated), patterns, limits, report)
    # Collection happens in this process, so it takes a timer to hold it to the deadline.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, max(limits.seconds_left, 1e-3))
    options = ["--capture=no", "--tb=short", "-p", "no:cacheprovider", f"--rootdir={root}"]
    with contextlib.redirect_stdout(io.StringIO()) as log:
        status = pytest.main([*options, str(root / "test")], [plugin])
    signal.setitimer(signal.ITIMER_REAL, 0)
    if plugin.finished:
        return
    if limits.seconds_left <= 0:
        report.record("tests", "tests", Outcome(Status.NOT_RUN, OUT_OF_TIME))
    elif status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    else:
        report.record("tests", "tests", failed(f"{log.getvalue()}pytest ended with {status!r}"))
