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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from bench.process import failure_reason

from gpu_bundle.outcome import OUT_OF_TIME, Outcome, Status, failed

Job = Callable[[], Outcome]
TIMED_OUT = "timed out"
# A process that is stuck in the driver may never end.
STOP_SECONDS = 3


@dataclass(frozen=True)
class Limits:
    deadline: float
    """On the clock of time.monotonic."""
    timeout: float
    processes: int = 1

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def end(self, start: float) -> float:
        """When work that began at `start` is stopped."""
        return min(start + self.timeout, self.deadline)

    def overrun(self, start: float) -> Outcome | None:
        """None while that work may go on."""
        if time.monotonic() >= start + self.timeout:
            return Outcome(Status.FAILED, f"{TIMED_OUT} after {self.timeout:g} s", {}, self.timeout)
        if self.seconds_left <= 0:
            return Outcome(Status.NOT_RUN, f"{OUT_OF_TIME} while it ran")
        return None


def receive(source: Connection, sender: BaseProcess, limits: Limits, start: float) -> Outcome:
    """Waits for the outcome of work that began at `start`."""
    while not source.poll(max(limits.end(start) - time.monotonic(), 0)):
        if overrun := limits.overrun(start):
            return overrun
    try:
        outcome: Outcome = source.recv()
    except (EOFError, ConnectionError):
        sender.join(STOP_SECONDS)
        outcome = failed(failure_reason(sender.exitcode or 0, ""))
    outcome.seconds = round(time.monotonic() - start, 2)
    return outcome


def _serve(job: Job, scratch: str, results: Connection) -> None:
    os.setpgid(0, 0)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    try:
        outcome = job()
    except Exception as error:
        outcome = failed(str(error) or repr(error))
    results.send(outcome)


class _Running:
    """A job's process, with whatever that starts and a temporary folder."""

    def __init__(self, name: str, job: Job) -> None:
        self.name = name
        self.start = time.monotonic()
        self._scratch = tempfile.TemporaryDirectory(prefix="moe-", ignore_cleanup_errors=True)
        self.results, sender = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(job, self._scratch.name, sender)
        )
        self.process.start()
        sender.close()

    def outcome(self, limits: Limits) -> Outcome | None:
        """None while the job may go on."""
        if self.results.poll():
            return receive(self.results, self.process, limits, self.start)
        return limits.overrun(self.start)

    def stop(self) -> None:
        self.process.kill()  # It may not have made its group yet.
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join(STOP_SECONDS)
        self.results.close()
        self._scratch.cleanup()


def run_jobs(
    jobs: Mapping[str, Job], limits: Limits, finished: Callable[[str, Outcome], None]
) -> None:
    """Calls `finished` once for each job, even one that the deadline kept from starting."""
    waiting = deque(jobs.items())
    running: list[_Running] = []
    try:
        while running or (waiting and limits.seconds_left > 0):
            while waiting and len(running) < limits.processes and limits.seconds_left > 0:
                running.append(_Running(*waiting.popleft()))
            wake = min((limits.end(job.start) for job in running), default=limits.deadline)
            wait([job.results for job in running], wake - time.monotonic())
            for job in list(running):
                if outcome := job.outcome(limits):
                    running.remove(job)
                    job.stop()
                    finished(job.name, outcome)
    finally:
        for job in running:
            job.stop()
    for name, _ in waiting:
        finished(name, Outcome(Status.NOT_RUN, OUT_OF_TIME))


@contextlib.contextmanager
def shorter_timeout(seconds: float) -> Iterator[None]:
    """Fails the job that it is used in, if the block takes longer."""

    def expire(*_: object) -> None:
        raise TimeoutError(f"{TIMED_OUT} after {seconds:g} s")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def run_job(job: Job, limits: Limits) -> Outcome:
    outcomes: dict[str, Outcome] = {}
    run_jobs({"": job}, limits, outcomes.__setitem__)
    return outcomes[""]


@contextlib.contextmanager
def in_background(job: Job) -> Iterator[Callable[[Limits], Outcome]]:
    """Gives a function that waits for the job. Leaving the block stops it."""
    running = _Running("", job)

    try:
        yield lambda limits: receive(running.results, running.process, limits, time.monotonic())
    finally:
        running.stop()
