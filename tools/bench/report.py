"""Judges the results against their targets, and writes them as Markdown and as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.cases import IN_PLACE_ALLOWANCE, Case, Ceilings, Target, Timing
from bench.ours import Measurement

JSON_VERSION = 1
ABSENT = "-"


@dataclass(frozen=True)
class Result:
    case: Case
    readings: tuple[Ceilings, Ceilings]
    """The ceilings just before and just after our runs."""
    packed: Measurement
    in_place: Measurement
    compile_seconds: float | None
    peers: dict[str, Timing]

    @property
    def ceilings(self) -> Ceilings:
        return Ceilings.best_with(*self.readings)

    @property
    def floor_ms(self) -> float:
        return self.case.floor_ms(self.ceilings)

    @property
    def target(self) -> Target:
        return self.case.target(self.ceilings)

    @property
    def best_peer_ms(self) -> float | None:
        return min((peer.median_ms for peer in self.peers.values() if peer.median_ms), default=None)

    @property
    def rival_ms(self) -> float | None:
        """The time that the target sets ours against."""
        peer = self.target.peer
        return self.peers.get(peer, Timing()).median_ms if peer else self.best_peer_ms

    @property
    def packed_meets_target(self) -> bool | None:
        return self._meets_target(self.packed, 1)

    @property
    def in_place_meets_target(self) -> bool | None:
        allowance = 1 if self.case.layer.training else IN_PLACE_ALLOWANCE
        return self._meets_target(self.in_place, allowance)

    def _meets_target(self, measurement: Measurement, allowance: float) -> bool | None:
        """None if a time that the verdict needs is missing."""
        allowed_ms = self.target.allowed_ms(self.floor_ms, self.rival_ms)
        if allowed_ms is None or measurement.timing.median_ms is None:
            return None
        return measurement.timing.median_ms <= allowance * allowed_ms


@dataclass(frozen=True)
class Report:
    results: list[Result]
    threads: int
    versions: dict[str, str]

    def json(self) -> str:
        def describe(result: Result) -> dict[str, Any]:
            return asdict(result) | {
                "floor_ms": result.floor_ms,
                "target": asdict(result.target),
                "packed_meets_target": result.packed_meets_target,
                "in_place_meets_target": result.in_place_meets_target,
            }

        report = {
            "version": JSON_VERSION,
            "threads": self.threads,
            "versions": self.versions,
            "results": [describe(result) for result in self.results],
        }
        return json.dumps(report, indent=2) + "\n"

    def markdown(self) -> str:
        ceilings = self.results[0].ceilings
        facts = [
            ceilings.device,
            f"threads: {self.threads}",
            f"bf16 instructions: {format_verdict(ceilings.bf16_instructions)}",
            *(f"{name} {version}" for name, version in self.versions.items()),
        ]
        steps = [result for result in self.results if result.case.layer.training]
        layers = [result for result in self.results if not result.case.layer.training]
        sections = [
            "; ".join(facts) + ".",
            *_time_sections("Median times of the whole layer, in ms:", layers),
            *format_section(
                f"Against the targets. In place may take {IN_PLACE_ALLOWANCE}x the target's time:",
                [_ratios(result) for result in layers],
            ),
            *_time_sections("Median times of forward plus backward, in ms:", steps),
            *format_section("Against the targets:", [_step_ratios(result) for result in steps]),
            *format_section(
                "Ceilings before and after each case (the floor uses the higher), compile time, "
                "and moe-run's peak memory beyond the weights and any gradients of them:",
                [_costs(result) for result in self.results],
            ),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text)
    partial.replace(path)


def format_title(case: Case) -> str:
    tokens = "1 token" if case.tokens == 1 else f"{case.tokens} tokens"
    kind = ", training" if case.layer.training else ""
    return f"{case.layer.model.title}, {case.layer.dtype}, {tokens}{kind}"


def format_milliseconds(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def format_ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if numerator and denominator else ABSENT


def format_verdict(holds: bool | None) -> str:
    return ABSENT if holds is None else "yes" if holds else "no"


def format_section(caption: str, rows: Sequence[dict[str, str]]) -> list[str]:
    return [caption, format_table(rows)] if rows else []


def _time_sections(caption: str, results: Sequence[Result]) -> list[str]:
    reasons: list[str] = []
    table = format_section(caption, [_times(result, reasons) for result in results])
    return [*table, "\n".join(f"- [{number}] {text}" for number, text in enumerate(reasons, 1))]


def _times(result: Result, reasons: list[str]) -> dict[str, str]:
    """A missing time becomes the number of its reason in `reasons`, which this extends."""
    timings = {"Packed": result.packed.timing, "In place": result.in_place.timing} | result.peers
    if result.case.layer.training:
        del timings["Packed"]
    row = {"Case": format_title(result.case), "Floor": format_milliseconds(result.floor_ms)}
    for name, timing in timings.items():
        if timing.median_ms is not None:
            row[name] = format_milliseconds(timing.median_ms)
            continue
        reason = f"{name}: {timing.reason}"
        if reason not in reasons:
            reasons.append(reason)
        row[name] = f"[{reasons.index(reason) + 1}]"
    return row


def _ratios(result: Result) -> dict[str, str]:
    packed_ms, target = result.packed.timing.median_ms, result.target
    goals = [
        target.over_floor and f"within {target.over_floor:g}x of the floor",
        target.over_peers and f"{target.over_peers:g}x the best peer",
    ]
    return {
        "Case": format_title(result.case),
        "Packed / floor": format_ratio(packed_ms, result.floor_ms),
        "Best peer / packed": format_ratio(result.best_peer_ms, packed_ms),
        "In place / packed": format_ratio(result.in_place.timing.median_ms, packed_ms),
        "Target": ", ".join(goal for goal in goals if goal),
        "Met": format_verdict(result.packed_meets_target),
        "Met in place": format_verdict(result.in_place_meets_target),
    }


def format_megabytes(count: int | None) -> str:
    return ABSENT if count is None else f"{count / 1e6:.0f}"


def _step_ratios(result: Result) -> dict[str, str]:
    ours, target = result.in_place, result.target
    return {
        "Case": format_title(result.case),
        "Backward, ms": format_milliseconds(ours.backward_ms) if ours.backward_ms else ABSENT,
        "Saved, MB": format_megabytes(ours.saved_bytes),
        "Ours / floor": format_ratio(ours.timing.median_ms, result.floor_ms),
        f"{target.peer} / ours": format_ratio(result.rival_ms, ours.timing.median_ms),
        "Target": f"{target.over_peers:g}x",
        "Met": format_verdict(result.in_place_meets_target),
    }


def _costs(result: Result) -> dict[str, str]:
    seconds, dtype = result.compile_seconds, result.case.layer.dtype
    return {
        "Case": format_title(result.case),
        "GFLOP/s": ", ".join(f"{reading.gflops(dtype):.0f}" for reading in result.readings),
        "GB/s": ", ".join(f"{reading.read_gbps:.1f}" for reading in result.readings),
        "Compile, s": ABSENT if seconds is None else f"{seconds:.2f}",
        "Packed, MB": format_megabytes(result.packed.extra_bytes),
        "In place, MB": format_megabytes(result.in_place.extra_bytes),
    }


def format_table(rows: Sequence[dict[str, str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    widths = [max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]]

    def line(cells: Iterable[str]) -> str:
        first, *rest = cells
        return f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join([line(rows[0]), line(rule), *(line(row.values()) for row in rows)])
