"""The GPU bundle's runner, on the emulator's driver and in a bundle of scripted tools."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import BIN

sys.path.insert(0, str(Path(__file__).parents[2] / "tools" / "gpu-bundle"))

from bench.cases import Layer, Timing
from bench.ours import Tools
from bench.peers import OUT_OF_TIME, PeerRun, Settings, run_peer
from gpu_bundle import benchmark
from gpu_bundle.jobs import Limits, run_job, run_jobs
from gpu_bundle.report import Outcome, Report, Status, passed

TOOLS = Path(__file__).parents[2] / "tools"
CEILINGS = dict(device="G", bf16_instructions=True, f32_gflops=6e4, bf16_gflops=6e5, read_gbps=3e3)
SCRIPTS = {
    "moe-ceilings": f"echo '{json.dumps(CEILINGS)}'",
    "moe-import": "",
    "moe-compile": "",
    "moe-run": """case "$*" in *32768*) echo 'out of memory' >&2; exit 1;; esac
        echo '{"median_ms": 0.125}'""",
    "moe-runtime-tests": """case $1 in
        --gtest_list_tests) printf 'Running main()\\nCuda.\\n  Runs\\n  Breaks\\n';;
        *Runs) echo '[  PASSED  ] 1 test.';;
        *) echo 'wrong ids'; exit 1;;
        esac""",
}
TESTS = """
import os, signal, subprocess, time, pytest
pytestmark = pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_good(target, tmp_path):
    assert os.environ["MOE_REAL_GPU"] == "1" and "SEEN" not in os.environ
    os.environ["SEEN"] = str(tmp_path)
test_good_again = test_good
def test_good_on_emulator(target): subprocess.run([os.environ["MOE_BIN"] + "/moe-emulate"])
def test_bad_sum(target): assert 1 + 1 == 3
def test_bad_crash(target): os.kill(os.getpid(), signal.SIGKILL)
@pytest.fixture
def leak():
    yield
    raise OSError("leaked")
def test_bad_teardown(target, leak): pass
def test_declines(target): pytest.skip("no such unit")
def test_hangs(target): os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)
"""


@pytest.fixture
def bundle(tmp_path):
    root = tmp_path / "a bundle"
    for folder in ("bin", "lib", "python", "tools", "test/Integration"):
        (root / folder).mkdir(parents=True)
    for name, script in (SCRIPTS | {"moe-emulate": ""}).items():
        (root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / "bin" / name).chmod(0o755)
    for package in ("bench", "gpu-bundle/gpu_bundle"):
        (root / "tools" / Path(package).name).symlink_to(TOOLS / package)
    shutil.copy(TOOLS / "gpu-bundle" / "run", root)
    (root / "REVISION").write_text("abc123\n")
    (root / "test/Integration/test_it.py").write_text(TESTS)
    return root


def run(bundle, *arguments, status, launcher=(BIN / "moe-emulate",)):
    """Gives standard error, and the report as JSON and as Markdown."""
    command = [*launcher, sys.executable, bundle / "run", *arguments]
    process = subprocess.run(command, cwd=bundle, capture_output=True, text=True, timeout=600)
    assert process.returncode == status, process.stderr
    data, markdown = ((bundle / f"report/report.{kind}").read_text() for kind in ("json", "md"))
    return process.stderr, json.loads(data), markdown


def statuses(report, section):
    checks = report["sections"][section]
    return {name.split("::")[-1]: check["status"] for name, check in checks.items()}


def limits(seconds=600, timeout=600, processes=1):
    return Limits(time.monotonic() + seconds, timeout, processes)


def test_timeout_fails_a_job_and_ends_what_it_started():
    reader, writer = os.pipe()

    def hang():
        subprocess.run(["sleep", "infinity"], stdout=writer)

    outcome = run_job(hang, limits(timeout=0.3))
    assert (outcome.status, outcome.detail) == (Status.FAILED, "timed out after 0.3 s")
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == ""  # This returns only once `sleep` has gone.


def test_deadline_leaves_jobs_not_run():
    outcomes = {}
    run_jobs({"first": signal.pause, "second": passed}, limits(seconds=0.3), outcomes.__setitem__)
    assert [outcome.status for outcome in outcomes.values()] == [Status.NOT_RUN] * 2


def test_jobs_run_at_once(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    jobs = {
        "read": lambda: passed(fifo.read_text()),
        "write": lambda: passed(n=fifo.write_text("x")),
    }
    outcomes = {}
    run_jobs(jobs, limits(processes=2), outcomes.__setitem__)
    assert (outcomes["read"].detail, outcomes["write"].data) == ("x", {"n": 1})


def test_emulated_run_says_so_and_has_no_times(bundle):
    _, report, markdown = run(bundle, "--match", "good", "--match", "Runs", status=0)
    assert (report["verdict"], report["emulated"]) == ("passed", True)
    names = ["Cuda.Runs", "test_good[cuda]", "test_good_again[cuda]", "test_good_on_emulator[cuda]"]
    assert statuses(report, "tests") == dict.fromkeys(names, "passed")
    assert list(statuses(report, "benchmark").values()) == ["passed"]
    assert "The device was emulated" in markdown and "compute_capability: 8.0" in markdown
    assert markdown.count("uses the emulator") == 1
    for word in ("0.125", "_ms", "gflops"):
        assert word not in markdown + json.dumps(report)


def test_each_failure_is_reported_and_stops_no_other_test(bundle):
    (bundle / "test/Integration/test_broken.py").write_text("import absent_package")
    patterns = [f"--match={text}" for text in ("bad", "Breaks", "declines", "again")]
    _, report, markdown = run(bundle, "tests", *patterns, status=1)
    assert report["verdict"] == "failed" and list(report["sections"]) == ["tests"]
    assert statuses(report, "tests") == {
        "test/Integration/test_broken.py": "failed",
        "Cuda.Breaks": "failed",
        "test_good_again[cuda]": "passed",
        "test_bad_sum[cuda]": "failed",
        "test_bad_crash[cuda]": "failed",
        "test_bad_teardown[cuda]": "failed",
        "test_declines[cuda]": "skipped",
    }
    for cause in ("absent_package", "wrong ids", "== 3", "SIGKILL", "leaked", "no such unit"):
        assert cause in markdown


def test_selecting_nothing_fails(bundle):
    _, _, markdown = run(bundle, "tests", "--match=nothing", status=1)
    assert "no GPU test was selected" in markdown


def test_deadline_also_ends_collection(bundle):
    (bundle / "test/Integration/test_slow.py").write_text("import time; time.sleep(600)")
    _, report, _ = run(bundle, "tests", "--deadline=2", status=1)
    assert report["verdict"] == "incomplete"
    assert statuses(report, "tests") == {"tests": "not run"}


def test_interrupted_run_keeps_what_it_had(bundle):
    errors, report, _ = run(bundle, "--match=hangs", "--match=Runs", "--jobs=1", status=1)
    assert "error: the run was interrupted" in errors
    assert statuses(report, "tests") == {"Cuda.Runs": "passed", "test_hangs[cuda]": "not run"}
    assert statuses(report, "benchmark") == {"benchmark": "not run"}


def test_no_gpu_is_an_error(bundle):
    errors, report, _ = run(bundle, status=1, launcher=("env", "CUDA_VISIBLE_DEVICES="))
    assert errors.startswith("error: found no NVIDIA GPU to run on: ")
    assert report["verdict"] == "failed"


def test_benchmark_sets_times_beside_floors_and_peers(bundle, monkeypatch):
    def scripted_peer(peer, layer, token_counts, settings, seconds):
        assert settings.device == "cuda"
        timing = {"grouped_mm": Timing(0.5), "eager": Timing(reason="no kernel")}.get(peer)
        return PeerRun(dict.fromkeys(token_counts, timing or Timing(reason=OUT_OF_TIME)), {})

    monkeypatch.setattr(benchmark, "run_peer", scripted_peer)
    report = Report(bundle, "abc123", {"benchmark": {"benchmark": Outcome()}})
    benchmark.run_benchmark(Tools(bundle / "bin", 1, "cuda"), limits(), report)
    lines = (bundle / "report.md").read_text().replace(" ", "").splitlines()
    # One token reads 8 experts of 9.4 MB, at 3 TB/s.
    assert "|Qwen3-30B-A3B,bf16,1token|0.025|0.125|0.500|notrun|failed|4.97x|4.00x|" in lines
    assert "|Qwen3-30B-A3B,bf16,32768tokens|-|failed|0.500|notrun|failed|-|-|" in lines
    assert report.verdict == "failed"
    del report.sections["benchmark"]["Qwen3-30B-A3B, bf16, 32768 tokens"]
    assert report.verdict == "passed"


def test_peer_without_time_has_no_result():
    run = run_peer("eager", Layer("granite", "bf16"), [1], Settings(1), seconds=0)
    assert run.timings == {1: Timing(reason=OUT_OF_TIME)}
