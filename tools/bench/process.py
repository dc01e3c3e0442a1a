"""Runs child processes and says why they failed."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Finished:
    stdout: str
    seconds: float
    peak_rss_bytes: int


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def failure_reason(status: int, stderr: str) -> str:
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    lines = stderr.strip().splitlines()
    return lines[-1] if lines else f"exit status {status}"


def run(*command: str | Path) -> Finished:
    """Runs a command to its end, or raises CommandFailed."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        try:
            child = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        except OSError as error:
            raise CommandFailed(f"{command[0]}: {error.strerror}") from error
        # Unlike Popen.wait, this gives the child's own peak memory.
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode:
            raise CommandFailed(failure_reason(child.returncode, stderr.read()))
        return Finished(stdout.read(), seconds, usage.ru_maxrss * 1024)
