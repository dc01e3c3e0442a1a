"""Starts a command on several ranks, each pinned to a core."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

Command = Sequence[str | Path]

MPIRUN = ("mpirun", "--quiet", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
# One host, so Open MPI need not look for others.
LOCAL = {"OMPI_MCA_plm": "isolated", "OMPI_MCA_pml": "ob1", "OMPI_MCA_oob_tcp_if_include": "lo"}


def with_environment(variables: dict[str, str], command: Command) -> Command:
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *command]


def pin(command: Command, *positions: int) -> Command:
    """Positions count among the cores that this process may use."""
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "-c", ",".join(str(cores[i % len(cores)]) for i in positions), *command]


@dataclass(frozen=True)
class Network:
    """How ranks reach each other. The default is shared memory."""

    settings: dict[str, str] = field(default_factory=lambda: {"OMPI_MCA_btl": "self,vader"})
    entries: Sequence[Command] = ((),)
    """The prefixes that put a command in each rank's place. The launcher is in the first."""

    def launch(self, command: Command, ranks: int = 2) -> Command:
        words = [*self.entries[0], *MPIRUN]
        for rank in range(ranks):
            entry = self.entries[rank % len(self.entries)]
            words += [*[":"] * (rank > 0), "-n", "1", *entry, *pin(command, rank)]
        return with_environment(LOCAL | self.settings, words)
