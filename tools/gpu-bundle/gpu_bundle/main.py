"""The bundle's command line, and the start and end of a run."""

import argparse
import importlib.metadata
import importlib.util
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.options import positive
from bench.ours import Tools
from bench.process import CommandFailed

from gpu_bundle.cases import MODEL_CASES, PEERS, TARGET_CASES, select
from gpu_bundle.hardware import describe_device
from gpu_bundle.jobs import Limits, run_job
from gpu_bundle.outcome import Outcome, Status
from gpu_bundle.report import SECTIONS, Report
from gpu_bundle.session import Session

# Leaves a margin within 8 minutes for stopping jobs and writing the report.
SECONDS = 465
# Each holds a CUDA context of about 0.5 GB, and they take turns on the GPU.
MOST_PROCESSES = 16
CORES = len(os.sched_getaffinity(0))
DEFAULT_SECTIONS = [section for section in SECTIONS if section != "tune"]
PEER_PACKAGES = ("torch", "transformers", "triton", "liger_kernel")


def _parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run",
        description="Tests and times the MoE compiler on this machine's first GPU.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", default=DEFAULT_SECTIONS, metavar="SECTION", help="those, or tune")
    add("--output", type=Path, default="report", metavar="DIR", help="the report's folder")
    add("--match", action="append", metavar="TEXT", help="run the tests with TEXT in their name")
    add("--case", action="append", metavar="TEXT", help="time the cases with TEXT in their title")
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="the peers to time")
    add("--target", default="cuda", help="what the timed layers are compiled for")
    add("--jobs", type=positive, default=min(CORES, MOST_PROCESSES), help="tests to run at once")
    add("--timeout", type=positive, default=60, metavar="SECONDS", help="for one process")
    add("--deadline", type=positive, default=SECONDS, metavar="SECONDS", help="for the whole run")
    options = parser.parse_intermixed_args(arguments)
    for section in options.sections:
        if section not in SECTIONS:
            parser.error(f"unknown section '{section}'; the sections are {', '.join(SECTIONS)}")
    for text in options.case or []:
        if not select(TARGET_CASES + MODEL_CASES, [text], miniature=False):
            titles = "\n".join(case.title for case in TARGET_CASES + MODEL_CASES)
            parser.error(f"no case has '{text}' in its title; the cases are\n{titles}")
    if not options.target.startswith("cuda"):
        parser.error(f"--target must be cuda or cuda:sm_NN, not '{options.target}'")
    return options


def _add_missing_packages(root: Path) -> None:
    """The host's own come first, since they are sure to suit its Python."""
    for folder in sorted((root / "python").iterdir()):
        if not importlib.util.find_spec(folder.name):
            sys.path.append(str(folder))
            path = filter(None, [os.environ.get("PYTHONPATH"), str(folder)])
            os.environ["PYTHONPATH"] = os.pathsep.join(path)


def _set_environment(cache: Path) -> None:
    # The cores are shared among processes instead, and idle threads spin.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    # Peers are killed when they are done, which multiprocessing would complain of.
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    # Their defaults follow TMPDIR, which each job has to itself.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    # Most runs then skip compiling PTX, even if the home folder is read-only.
    os.environ["CUDA_CACHE_PATH"] = str(cache / "driver")
    os.environ["MOE_CACHE_DIR"] = str(cache / "moe-mlir")
    # Without bytecode, every process would spend most of its time importing PyTorch.
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(cache / "python")


def _run(root: Path, options: argparse.Namespace, report: Report) -> None:
    limits = Limits(time.monotonic() + options.deadline, options.timeout, options.jobs)
    device = run_job(describe_device, limits)
    if device.status is not Status.PASSED:
        report.error = f"found no NVIDIA GPU to run on: {device.detail}"
        return
    report.device = device.data
    _add_missing_packages(root)
    _set_environment(root / "cache")
    for name in PEER_PACKAGES:
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        report.versions[name] = found.version if found else "missing"

    from gpu_bundle.sections import run_sections  # It needs what may just have been added.

    with tempfile.TemporaryDirectory(prefix="moe-") as scratch:
        tools = Tools(root / "bin", CORES, options.target)
        run_sections(Session(tools, limits, report, Path(scratch)), root, options)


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
            _run(root, options, report)
        except KeyboardInterrupt:
            report.error = "the run was interrupted"
        except (CommandFailed, ImportError) as error:
            report.error = str(error)
        report.write()
    except OSError as error:
        return f"error: {error}"
    print(f"\n{report.summary()}\nWrote report.md and report.json in {options.output}", flush=True)
    if report.verdict == "passed":
        return None
    return f"error: {report.error or 'some checks failed or did not run; report.md lists them'}"
