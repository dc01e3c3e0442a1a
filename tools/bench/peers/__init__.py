"""Runs the implementations that the compiler is compared with, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.cases import Layer, Timing
from bench.process import failure_reason

PYTORCH_PEERS = ("eager", "grouped_mm", "torch.compile")
PEERS = (*PYTORCH_PEERS, "onnxruntime", "ggml")


@dataclass(frozen=True)
class Settings:
    threads: int
    sampling_seconds: float = 1.0
    """How long to go on sampling a case, once it has the fewest samples that will do."""
    limit_seconds: int = 120
    """When a case is given up, warm-up and compilation included."""
    ggml_libraries: str = ""


@dataclass(frozen=True)
class PeerRun:
    timings: dict[int, Timing]
    """By token count."""
    versions: dict[str, str]


def run_peer(peer: str, layer: Layer, token_counts: Sequence[int], settings: Settings) -> PeerRun:
    """Times and checks `peer`. If it stops early, the finished cases count."""
    token_counts = sorted(token_counts)
    request = {
        "peer": peer,
        "layer": vars(layer),
        "tokens": token_counts,
        "settings": vars(settings),
    }
    worker = subprocess.run(
        [sys.executable, "-m", "bench.peers.worker", json.dumps(request)],
        env=os.environ | worker_environment(settings),
        capture_output=True,
    )
    reason = failure_reason(worker.returncode, worker.stderr.decode(errors="replace"))
    if worker.returncode == -signal.SIGALRM:
        reason = f"stopped after {settings.limit_seconds} s"
    run = PeerRun(dict.fromkeys(token_counts, Timing(reason=reason)), {})
    for record in map(json.loads, worker.stdout.splitlines()):
        run.timings[record["tokens"]] = Timing(**record["timing"])
        run.versions.update(record["versions"])
    return run


def worker_environment(settings: Settings) -> dict[str, str]:
    path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    return {
        "PYTHONPATH": os.pathsep.join(path),
        "OMP_NUM_THREADS": str(settings.threads),
        # NumPy only checks results. Its idle threads would spin on the peer's cores.
        "OPENBLAS_NUM_THREADS": "1",
        # Reuse freed temporaries, as the allocators that PyTorch recommends do. By default glibc
        # returns them to the kernel, and each call pays for their page faults again.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    }
