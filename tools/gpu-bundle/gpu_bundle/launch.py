"""Starts the processes of several ranks on this host, with no launcher."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Rank:
    status: int
    output: str


def find_master_port() -> int:
    """Gives a MASTER_PORT for which the runtime's own port, 10000 lower, is free."""
    for offset in range(10000):
        port = 10000 + (os.getpid() + offset) % 10000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port + 10000
    raise OSError("no port is free")


def as_torchrun(ranks: int) -> list[dict[str, str]]:
    common = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_master_port()),
    }
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def run_ranks(
    command: Sequence[str | Path], variables: Sequence[Variables], folder: Path | None = None
) -> list[Rank]:
    """Runs `command` once with each of `variables`, all at once."""
    with contextlib.ExitStack() as stack:
        started = []
        for own in variables:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                command, cwd=folder, env={**os.environ, **own}, stdout=log, stderr=log
            )
            stack.callback(process.kill)
            started.append((process, log))
        ranks = []
        for process, log in started:
            status = process.wait()
            log.seek(0)
            ranks.append(Rank(status, log.read()))
        return ranks
