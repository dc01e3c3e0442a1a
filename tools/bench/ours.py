"""Drives the project's own tools, as a user would."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from bench.cases import Ceilings, Layer, Timing
from bench.process import CommandFailed, Finished, run


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    extra_bytes: int | None = None
    """moe-run's peak resident memory, less the experts' weights and their gradients."""
    backward_ms: float | None = None
    saved_bytes: int | None = None


def training_figures(report: dict[str, Any]) -> dict[str, Any]:
    """What moe-run's JSON says of a backward pass, if one ran."""
    later = report["functions"][1:]
    backward_ms = sum(function["median_ms"] for function in later)
    return {"backward_ms": backward_ms, "saved_bytes": report["saved_bytes"]} if later else {}


@dataclass(frozen=True)
class CompiledLayer:
    layer: Layer
    source: Path
    path: Path
    compile_seconds: float


@dataclass(frozen=True)
class Tools:
    folder: Path
    threads: int
    target: str = "cpu"

    def ceilings(self, *options: str) -> Ceilings:
        options = ("--json", "--target", self.target, "--threads", str(self.threads), *options)
        measured = json.loads(run(self.folder / "moe-ceilings", *options).stdout)
        return Ceilings(**{field.name: measured[field.name] for field in fields(Ceilings)})

    def import_layer(self, layer: Layer, scratch: Path) -> Path:
        source = scratch / "layer.mlir"
        (scratch / "config.json").write_text(json.dumps(layer.config()))
        run(self.folder / "moe-import", scratch, "--layer", "0", "-o", source)
        return source

    def compile(self, layer: Layer, scratch: Path, *more: str) -> CompiledLayer:
        source, module = self.import_layer(layer, scratch), scratch / "layer.so"
        options = ["--target", self.target, *layer.compile_options, *more]
        compiler = run(self.folder / "moe-compile", source, *options, "-o", module)
        return CompiledLayer(layer, source, module, compiler.seconds)

    def run_command(self, layer: Path, *options: str | Path) -> list[str | Path]:
        """For IR or a module, with random values for what `options` do not give."""
        return [self.folder / "moe-run", layer, "--random", f"--threads={self.threads}", *options]

    def run(self, layer: Path, *options: str | Path) -> Finished:
        return run(*self.run_command(layer, *options))

    def time(self, compiled: CompiledLayer, tokens: int, *options: str) -> Measurement:
        try:
            finished = self.run(
                compiled.path, f"--tokens={tokens}", "--benchmark", "--json", *options
            )
        except CommandFailed as error:
            return Measurement(Timing(reason=str(error)))
        report = json.loads(finished.stdout)
        extra_bytes = finished.peak_rss_bytes - compiled.layer.resident_bytes
        return Measurement(Timing(report["median_ms"]), extra_bytes, **training_figures(report))
