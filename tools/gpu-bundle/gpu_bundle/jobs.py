"""Runs functions in processes of their own, each with a timeout and all within a deadline.

The processes are forked, so they share the seconds that importing PyTorch takes. CUDA does not
survive a fork, so the runner itself never touches the driver.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from bench.peers import OUT_OF_TIME
from bench.process import failure_reason

from gpu_bundle.report import Outcome, Status

Job = Callable[[], Outcome]


def _serve(job: Job, scratch: str, results: Connection) -> None:
    os.setpgid(0, 0)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    try:
        outcome = job()
    except Exception as error:
        outcome = Outcome(Status.FAILED, str(error) or repr(error))
    results.send(outcome)


class _Running:
    """A job's process, with whatever that starts and a temporary folder."""

    def __init__(self, name: str, job: Job, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self.start = time.monotonic()
        self._scratch = tempfile.TemporaryDirectory(prefix="moe-", ignore_cleanup_errors=True)
        self.results, sender = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(job, self._scratch.name, sender)
        )
        self._process.start()
        sender.close()

    def outcome(self, deadline: float) -> Outcome | None:
        """None while the job may go on."""
        if self.results.poll():
            try:
                outcome: Outcome = self.results.recv()
            except EOFError:
                self._process.join(1)
                return Outcome(Status.FAILED, failure_reason(self._process.exitcode or 0, ""))
            return outcome
        if time.monotonic() >= self.start + self.timeout:
            return Outcome(Status.FAILED, f"timed out after {self.timeout:g} s")
        if time.monotonic() >= deadline:
            return Outcome(Status.NOT_RUN, f"{OUT_OF_TIME} while it ran")
        return None

    def stop(self) -> None:
        self._process.kill()  # It may not have made its group yet.
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join(1)  # A process that is stuck in the driver may never end.
        self.results.close()
        self._scratch.cleanup()


@dataclass(frozen=True)
class Limits:
    deadline: float
    """On the clock of time.monotonic."""
    timeout: float
    processes: int = 1

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


def run_jobs(
    jobs: Mapping[str, Job], limits: Limits, finished: Callable[[str, Outcome], None]
) -> None:
    """Calls `finished` once for each job, even one that the deadline kept from starting."""
    waiting = deque(jobs.items())
    running: list[_Running] = []
    try:
        while running or (waiting and limits.seconds_left > 0):
            while waiting and len(running) < limits.processes and limits.seconds_left > 0:
                running.append(_Running(*waiting.popleft(), limits.timeout))
            wake = min([limits.deadline, *(job.start + job.timeout for job in running)])
            wait([job.results for job in running], wake - time.monotonic())
            for job in list(running):
                if outcome := job.outcome(limits.deadline):
                    outcome.seconds = round(time.monotonic() - job.start, 2)
                    running.remove(job)
                    job.stop()
                    finished(job.name, outcome)
    finally:
        for job in running:
            job.stop()
    for name, _ in waiting:
        finished(name, Outcome(Status.NOT_RUN, OUT_OF_TIME))


def run_job(job: Job, limits: Limits) -> Outcome:
    outcomes: dict[str, Outcome] = {}
    run_jobs({"": job}, limits, outcomes.__setitem__)
    return outcomes[""]
