"""`make bench`: times each layer and its peers, one process at a time, and reports."""

import argparse
import itertools
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.cases import Case, Layer, Timing
from bench.in_transformers.measure import measure_transformers
from bench.options import parse_options
from bench.ours import Measurement, Tools
from bench.peers import Settings, run_peer
from bench.peers.ggml_build import build_ggml
from bench.process import CommandFailed, log
from bench.ranks.measure import measure_ranks
from bench.report import Report, Result, write_whole

# A peer may hold a second, repacked copy of the weights, and temporaries too.
MEMORY_PER_WEIGHT_BYTE = 2.5


def fits_in_memory(layer: Layer) -> bool:
    (kilobytes,) = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    return MEMORY_PER_WEIGHT_BYTE * layer.resident_bytes < 1024 * int(kilobytes)


def time_ours(tools: Tools, layer: Layer, token_counts: Sequence[int]) -> list[Result]:
    """Results with no peers yet."""
    cases = [Case(layer, tokens) for tokens in token_counts]
    before = tools.ceilings()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            compiled = tools.compile(layer, Path(scratch))
        except CommandFailed as error:
            failed = Measurement(Timing(reason=str(error)))
            return [Result(case, (before, before), failed, failed, None, {}) for case in cases]
        results = []
        for case in cases:
            # Weights that are being trained cannot be packed.
            packed = Measurement(Timing()) if layer.training else tools.time(compiled, case.tokens)
            in_place = tools.time(compiled, case.tokens, "--in-place")
            after = tools.ceilings()
            readings = (before, after)
            results.append(Result(case, readings, packed, in_place, compiled.compile_seconds, {}))
            before = after
        return results


def measure(options: argparse.Namespace) -> Report:
    ggml_libraries = ""
    if "ggml" in options.peers and not options.training:
        log("Building ggml for this CPU")
        ggml_libraries = str(build_ggml(options.build / "peers"))
    settings = Settings(
        options.threads,
        sampling_seconds=options.sampling_seconds,
        limit_seconds=options.limit,
        ggml_libraries=ggml_libraries,
    )
    tools = Tools(options.build / "bin", options.threads)
    report = Report([], options.threads, {})
    for layer, cases in itertools.groupby(options.cases, lambda case: case.layer):
        title = f"{layer.model.title}, {layer.dtype}" + ", training" * layer.training
        if not fits_in_memory(layer):
            log(f"{title}: left out, for lack of memory")
            continue
        token_counts = [case.tokens for case in cases]
        log(f"{title}: moe-run")
        results = time_ours(tools, layer, token_counts)
        for peer in options.training_peers if layer.training else options.peers:
            log(f"{title}: {peer}")
            run = run_peer(peer, layer, token_counts, settings)
            report.versions.update(run.versions)
            for result in results:
                result.peers[peer] = run.timings[result.case.tokens]
        report.results.extend(results)
    return report


def write_report(folder: Path, name: str, markdown: str, json: str) -> None:
    print(f"\n{markdown}")
    write_whole(folder / f"{name}.md", markdown)
    write_whole(folder / f"{name}.json", json)
    log(f"Wrote {name}.md and {name}.json in {folder}")


def main() -> str | None:
    """Returns an error message if one of our own cases did not run. A missed target is no error."""
    options = parse_options()
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        if options.ranks:
            ranks = measure_ranks(options)
            write_report(options.output, "ranks", ranks.markdown(), ranks.json())
            return None
        if options.transformers:
            blocks = measure_transformers(options)
            write_report(options.output, "transformers", blocks.markdown(), blocks.json())
            return None
        report = measure(options)
        if not report.results:
            return "error: no selected layer fits in memory"
        write_report(options.output, "report", report.markdown(), report.json())
    except (CommandFailed, OSError) as error:
        return f"error: {error}"
    ours = (run for result in report.results for run in (result.packed, result.in_place))
    return next((f"error: {run.timing.reason}" for run in ours if run.timing.reason), None)


if __name__ == "__main__":
    sys.exit(main())
