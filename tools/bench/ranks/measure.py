"""Takes the four figures of two ranks. Rivals run in turns, as the machine's speed drifts."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from safetensors.numpy import save_file

from bench.cases import ELEMENT_BYTES, Case, Timing
from bench.ours import Tools
from bench.peers import Settings, worker_environment
from bench.peers.weights import Array, Weights
from bench.process import CommandFailed, log, run
from bench.ranks.launch import Command, Network, pin, with_environment
from bench.ranks.link import Link, open_link
from bench.ranks.report import Overlap, Payload, Report, Speed
from bench.ranks.traffic import Grid, choose_experts, count_rows
from bench.report import format_title

ROUNDS, RUNS = 3, 5
PIPELINES = ("--pipeline-chunks=4", "--pipeline-chunks=8")
COUNTED_RANKS = (2, 8)
ROUTER = "model.layers.0.mlp.gate.weight"


def save_inputs(case: Case, path: Path) -> Array:
    """Writes tokens and a router, and returns the experts that each token chooses."""
    weights = Weights(case.layer)
    x = weights.random((case.tokens, weights.model.hidden))
    save_file({"x": x, ROUTER: weights.router}, path)
    return choose_experts(weights.model, x, weights.router)


@dataclass
class Bench:
    """Measures one case, and keeps its modules in `scratch`."""

    case: Case
    folder: Path
    scratch: Path
    rounds: int = ROUNDS
    runs: int = RUNS

    def command(self, threads: int, *options: str) -> Command:
        """Runs the layer as `options` compile it."""
        tools = Tools(self.folder, threads)
        folder = self.scratch / "".join(["layer", *self.case.layer.compile_options, *options])
        if not folder.exists():
            folder.mkdir()
            tools.compile(self.case.layer, folder, *options)
        timing = [f"--tokens={self.case.tokens}", "--benchmark", "--json", f"--repeat={self.runs}"]
        return tools.run_command(folder / "layer.so", *timing)

    def run_ranks(self, network: Network, *options: str) -> Any:
        command = self.command(1, "--expert-parallel=2", *options)
        return json.loads(run(*network.launch(command)).stdout)

    def run_gloo(self, forms: list[str], limit_seconds: int) -> Any:
        """With no `forms`, it times all."""
        with tempfile.TemporaryDirectory() as store:
            request = {
                "layer": vars(self.case.layer),
                "tokens": self.case.tokens,
                "runs": self.runs,
                "forms": forms,
                "store": f"{store}/store",
                "limit_seconds": limit_seconds,
            }
            command = [sys.executable, "-m", "bench.ranks.gloo", json.dumps(request)]
            worker = with_environment(worker_environment(Settings(threads=1)), command)
            return json.loads(run(*Network().launch(worker)).stdout.splitlines()[-1])

    def speed(self, limit_seconds: int, versions: dict[str, str]) -> Speed:
        """PyTorch's best form is chosen beforehand, so that a lucky run does not count."""
        trial = self.run_gloo([], limit_seconds)
        versions["torch"] = trial["torch"]
        forms = {form: Timing(**timing) for form, timing in trial["timings"].items()}
        times = {form: timing.median_ms for form, timing in forms.items() if timing.median_ms}
        if not times:
            raise CommandFailed(f"PyTorch: {next(iter(forms.values())).reason}")
        best = min(times, key=times.__getitem__)
        threads, ranks, gloo = [], [], []
        for _ in range(self.rounds):
            threads.append(json.loads(run(*pin(self.command(2), 0, 1)).stdout)["median_ms"])
            ranks.append(self.run_ranks(Network())["median_ms"])
            timing = Timing(**self.run_gloo([best], limit_seconds)["timings"][best])
            if timing.median_ms is None:
                raise CommandFailed(f"PyTorch: {timing.reason}")
            gloo.append(timing.median_ms)
        return Speed(self.case, median(threads), median(ranks), median(gloo), best, forms)

    def overlap(self, link: Link) -> Overlap:
        """Each round sets the rate at which the payload takes as long as that round's compute."""
        compute, plain = [], []
        pipelined: dict[str, list[float]] = defaultdict(list)
        rates = []
        for _ in range(self.rounds):
            fast = self.run_ranks(Network())
            compute.append(fast["median_ms"])
            payload = max(rank["payload_bytes"] for rank in fast["traffic"])
            rates.append(1e3 * payload / fast["median_ms"])
            link.set_rate(rates[-1])
            plain.append(self.run_ranks(link.network)["median_ms"])
            for option in PIPELINES:
                pipelined[option].append(self.run_ranks(link.network, option)["median_ms"])
        times = {option: median(each) for option, each in pipelined.items()}
        return Overlap(self.case, median(rates), median(compute), median(plain), times)

    def payloads(self) -> Iterator[Payload]:
        layer, inputs = self.case.layer, self.scratch / "inputs.safetensors"
        ids = save_inputs(self.case, inputs)
        for ranks in COUNTED_RANKS:
            command = replace(self, runs=1).command(1, f"--expert-parallel={ranks}")
            finished = run(*Network().launch([*command, "--inputs", inputs], ranks))
            traffic = json.loads(finished.stdout)["traffic"]
            rows = int(count_rows(layer.model, Grid(ranks), ids).sum())
            least = 2 * rows * layer.model.hidden * ELEMENT_BYTES[layer.dtype]
            sent = [
                sum(rank[key] for rank in traffic) for key in ("payload_bytes", "control_bytes")
            ]
            yield Payload(self.case, ranks, least, *sent)


def measure_ranks(options: argparse.Namespace) -> Report:
    report = Report([], [], [], {})
    with ExitStack() as stack:
        link = None
        try:
            link = open_link(stack)
        except CommandFailed as error:
            report.no_link = str(error)
        for case in options.cases:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            bench = Bench(case, options.build / "bin", scratch, 1 if options.quick else ROUNDS)
            log(f"{format_title(case)}: threads, ranks and Gloo")
            report.speeds.append(bench.speed(options.limit, report.versions))
            log(f"{format_title(case)}: payload")
            report.payloads.extend(bench.payloads())
            step = replace(case, layer=replace(case.layer, training=True))
            if link:
                for each in (case, step):
                    log(f"{format_title(each)}: a slow link")
                    report.overlaps.append(replace(bench, case=each).overlap(link))
    return report
