"""The bundle's command line, and the order and time of its sections."""

import argparse
import functools
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.options import positive
from bench.ours import Tools
from bench.process import CommandFailed

from gpu_bundle.benchmark import run_benchmark
from gpu_bundle.hardware import describe_device, measure_ceilings
from gpu_bundle.jobs import Limits, run_job
from gpu_bundle.report import SECTIONS, Outcome, Report, Status

# Leaves a margin within 8 minutes for stopping jobs and writing the report.
SECONDS = 465
TESTS_SHARE = 0.6
# Each holds a CUDA context of about 0.5 GB, and they take turns on the GPU.
MOST_PROCESSES = 16
CORES = len(os.sched_getaffinity(0))


def _parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run",
        description="Tests and times the MoE compiler on this machine's first GPU.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", default=SECTIONS, metavar="SECTION", help="the sections to run")
    add("--output", type=Path, default="report", metavar="DIR", help="the report's folder")
    add("--match", action="append", metavar="TEXT", help="run the tests with TEXT in their name")
    add("--jobs", type=positive, default=min(CORES, MOST_PROCESSES), help="tests to run at once")
    add("--timeout", type=positive, default=120, metavar="SECONDS", help="for one process")
    add("--deadline", type=positive, default=SECONDS, metavar="SECONDS", help="for the whole run")
    options = parser.parse_intermixed_args(arguments)
    for section in options.sections:
        if section not in SECTIONS:
            parser.error(f"unknown section '{section}'; the sections are {', '.join(SECTIONS)}")
    return options


def _add_missing_packages(root: Path) -> None:
    """The host's own come first, since they are sure to suit its Python."""
    for folder in sorted((root / "python").iterdir()):
        if not importlib.util.find_spec(folder.name):
            sys.path.append(str(folder))
            path = filter(None, [os.environ.get("PYTHONPATH"), str(folder)])
            os.environ["PYTHONPATH"] = os.pathsep.join(path)


def _run_sections(root: Path, options: argparse.Namespace, report: Report) -> None:
    limits = Limits(time.monotonic() + options.deadline, options.timeout, options.jobs)
    device = run_job(describe_device, limits)
    if device.status is not Status.PASSED:
        report.error = f"found no NVIDIA GPU to run on: {device.detail}"
        return
    report.device = device.data
    _add_missing_packages(root)
    tools = Tools(root / "bin", CORES, "cuda")

    if "hardware" in report.sections:
        report.plan("hardware", ["ceilings"])
        job = functools.partial(measure_ceilings, tools, report.emulated)
        report.record("hardware", "ceilings", run_job(job, limits))
    if "tests" in report.sections:
        from gpu_bundle.tests import run_tests  # It needs pytest, which may just have been added.

        spared = (1 - TESTS_SHARE) * options.deadline if "benchmark" in report.sections else 0
        test_limits = replace(limits, deadline=limits.deadline - spared)
        run_tests(root, options.match or [""], test_limits, report)
    if "benchmark" in report.sections:
        run_benchmark(tools, limits, report)


def main(root: Path, arguments: Sequence[str]) -> str | None:
    """Runs the bundle that is unpacked in `root`. Returns a message unless everything passed."""
    options = _parse_options(arguments)
    sections = {name: {name: Outcome()} for name in SECTIONS if name in options.sections}
    report = Report(options.output.absolute(), (root / "REVISION").read_text().strip(), sections)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report.folder.mkdir(parents=True, exist_ok=True)
        report.write()
        try:
            _run_sections(root, options, report)
        except KeyboardInterrupt:
            report.error = "the run was interrupted"
        except CommandFailed as error:
            report.error = str(error)
        report.write()
    except OSError as error:
        return f"error: {error}"
    print(f"\n{report.summary()}\nWrote report.md and report.json in {options.output}", flush=True)
    if report.verdict == "passed":
        return None
    return f"error: {report.error or 'some checks failed or did not run; report.md lists them'}"
