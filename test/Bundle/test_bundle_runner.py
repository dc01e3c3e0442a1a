"""The GPU bundle's runner, on the emulator's driver and in a bundle of scripted tools."""

import os
import signal
import subprocess
import time

import pytest
from bundles import assemble, run, statuses
from gpu_bundle.jobs import Limits, in_background, run_job, run_jobs, shorter_timeout
from gpu_bundle.outcome import Status, passed

SCRIPTS = {
    "moe-emulate": "",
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
@pytest.mark.parametrize("n", [1, 2, 3])
def test_spins(target, n): time.sleep(600)
"""


@pytest.fixture
def bundle(tmp_path):
    root = assemble(tmp_path, SCRIPTS)
    (root / "test/Integration/test_it.py").write_text(TESTS)
    return root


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


def test_part_of_a_job_can_have_a_shorter_timeout():
    def hang():
        with shorter_timeout(0.1):
            subprocess.run(["sleep", "infinity"])

    assert run_job(hang, limits()).detail == "timed out after 0.1 s"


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


def test_background_job_gives_its_outcome_or_is_stopped():
    with in_background(lambda: passed("done")) as finish:
        assert finish(limits()).detail == "done"
    with in_background(signal.pause) as finish:
        assert finish(limits(seconds=0.1)).status is Status.NOT_RUN


def test_each_gpu_test_has_a_process_of_its_own(bundle):
    _, report, markdown = run(bundle, "tests", "--match", "good", "--match", "Runs", status=0)
    assert (report["verdict"], report["emulated"]) == ("passed", True)
    names = ["Cuda.Runs", "test_good[cuda]", "test_good_again[cuda]", "test_good_on_emulator[cuda]"]
    assert statuses(report, "tests") == dict.fromkeys(names, "passed")
    assert markdown.count("uses the emulator") == 1


@pytest.mark.parametrize(
    ("arch", "runnable"),
    [("sm_86", {"cuda:sm_80"}), ("sm_90a", {"cuda:sm_80", "cuda:sm_90", "cuda:sm_90a"})],
)
def test_every_target_that_the_gpu_can_run_is_tested(bundle, arch, runnable):
    targets = ["cuda:sm_80", "cuda:sm_90", "cuda:sm_90a", "cuda:sm_100"]
    source = (
        f"import pytest\n@pytest.mark.parametrize('target', {targets})\ndef test_x(target): pass"
    )
    (bundle / "test/Integration/test_targets.py").write_text(source)
    _, report, _ = run(bundle, "tests", "--match=test_x", status=0, arch=arch)
    assert statuses(report, "tests") == {
        f"test_x[{target}]": "passed" if target in runnable else "skipped" for target in targets
    }


def test_a_test_that_keeps_hanging_is_dropped(bundle):
    _, report, _ = run(bundle, "tests", "--match=test_spins", "--jobs=1", "--timeout=1", status=1)
    assert statuses(report, "tests") == {
        "test_spins[1-cuda]": "failed",
        "test_spins[2-cuda]": "failed",
        "test_spins[3-cuda]": "not run",
    }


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
    errors, report, _ = run(bundle, "tests", "--match=hangs", "--match=Runs", "--jobs=1", status=1)
    assert "error: the run was interrupted" in errors
    assert statuses(report, "tests") == {"Cuda.Runs": "passed", "test_hangs[cuda]": "not run"}


def test_no_gpu_is_an_error(bundle):
    errors, report, _ = run(bundle, status=1, arch=None)
    assert errors.startswith("error: found no NVIDIA GPU to run on: ")
    assert report["verdict"] == "failed"
