"""Times transformers and then moe-run on each layer, one process at a time."""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.cases import Case, Layer, Timing
from bench.in_transformers.report import BlockResult, TransformersReport
from bench.ours import Tools
from bench.peers import Settings, worker_environment
from bench.process import log, run


def run_worker(layer: Layer, token_counts: Sequence[int], options: argparse.Namespace) -> Any:
    """With no token counts, it times the whole model."""
    settings = Settings(options.threads, options.sampling_seconds)
    environment = worker_environment(settings)
    environment["PYTHONPATH"] += f"{os.pathsep}{options.build / 'python'}"
    request = {"layer": vars(layer), "tokens": token_counts, "settings": vars(settings)}
    variables = (f"{name}={value}" for name, value in environment.items())
    worker = (sys.executable, "-m", "bench.in_transformers.worker", json.dumps(request))
    return json.loads(run("env", *variables, *worker).stdout.splitlines()[-1])


def measure_transformers(options: argparse.Namespace) -> TransformersReport:
    tools = Tools(options.build / "bin", options.threads)
    report = TransformersReport()
    for layer, cases in itertools.groupby(options.cases, lambda case: case.layer):
        token_counts = [case.tokens for case in cases]
        log(f"{layer.model.title}, {layer.dtype}: the block")
        # The worker ends with `accelerate`, so moe-run then meets much the same bandwidth.
        timings = run_worker(layer, token_counts, options)
        with tempfile.TemporaryDirectory() as scratch:
            compiled = tools.compile(layer, Path(scratch))
            packed = [tools.time(compiled, tokens).timing for tokens in token_counts]
        for index, tokens in enumerate(token_counts):
            row = {name: Timing(**column[index]) for name, column in timings.items()}
            report.blocks.append(BlockResult(Case(layer, tokens), packed[index], row))
        if layer.name == "granite":
            log(f"{layer.model.title}, {layer.dtype}: the whole model")
            for name, rates in run_worker(layer, [], options).items():
                report.models[f"{layer.dtype}, {name}"] = rates
    return report
