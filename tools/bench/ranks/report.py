"""Judges the figures of two ranks against their targets."""

import json
from dataclasses import asdict, dataclass

from bench.cases import Case, Timing
from bench.report import (
    JSON_VERSION,
    format_milliseconds,
    format_ratio,
    format_section,
    format_title,
    format_verdict,
)

LEAST_SHARE_OF_THREADS = 0.9
LEAST_OVER_GLOO = 2
LEAST_HIDDEN = 0.7
MOST_EXCESS = 0.05


@dataclass(frozen=True)
class Speed:
    case: Case
    threads_ms: float
    ranks_ms: float
    gloo_ms: float
    gloo_form: str
    gloo_trials: dict[str, Timing]

    def row(self) -> dict[str, str]:
        share = self.threads_ms / self.ranks_ms
        return {
            "Case": format_title(self.case),
            "Two threads": format_milliseconds(self.threads_ms),
            "Two ranks": format_milliseconds(self.ranks_ms),
            "Throughput": f"{share:.0%}",
            f"{LEAST_SHARE_OF_THREADS:.0%} met": format_verdict(share >= LEAST_SHARE_OF_THREADS),
            "Gloo": format_milliseconds(self.gloo_ms),
            "Its best form": self.gloo_form,
            "Gloo / ranks": format_ratio(self.gloo_ms, self.ranks_ms),
            f"{LEAST_OVER_GLOO}x met": format_verdict(
                self.gloo_ms >= LEAST_OVER_GLOO * self.ranks_ms
            ),
        }


@dataclass(frozen=True)
class Overlap:
    case: Case
    bytes_per_second: float
    compute_ms: float
    """Over shared memory. It is also the payload's time on the link."""
    plain_ms: float
    pipelined_ms: dict[str, float]

    def hidden(self, milliseconds: float) -> float:
        """The share of the exchange that a run of this time has hidden."""
        return 1 - (milliseconds - self.compute_ms) / self.compute_ms

    def row(self) -> dict[str, str]:
        def describe(milliseconds: float) -> str:
            return f"{format_milliseconds(milliseconds)} ({self.hidden(milliseconds):.0%})"

        best = self.hidden(min(self.pipelined_ms.values()))
        return {
            "Case": format_title(self.case),
            "Mbit/s": f"{8e-6 * self.bytes_per_second:.0f}",
            "Compute": format_milliseconds(self.compute_ms),
            "No pipeline": describe(self.plain_ms),
            **{option: describe(time) for option, time in self.pipelined_ms.items()},
            f"{LEAST_HIDDEN:.0%} met": format_verdict(best >= LEAST_HIDDEN),
        }


@dataclass(frozen=True)
class Payload:
    case: Case
    ranks: int
    least_bytes: int
    payload_bytes: int
    control_bytes: int

    def row(self) -> dict[str, str]:
        excess = self.payload_bytes / self.least_bytes - 1
        return {
            "Case": format_title(self.case),
            "Ranks": str(self.ranks),
            "Least": str(self.least_bytes),
            "Payload": str(self.payload_bytes),
            "Control": str(self.control_bytes),
            "Excess": f"{excess:.2%}",
            f"{MOST_EXCESS:.0%} met": format_verdict(excess <= MOST_EXCESS),
        }


@dataclass
class Report:
    speeds: list[Speed]
    overlaps: list[Overlap]
    payloads: list[Payload]
    versions: dict[str, str]
    no_link: str | None = None
    """Why the slow link was skipped."""

    def json(self) -> str:
        return json.dumps({"version": JSON_VERSION} | asdict(self), indent=2) + "\n"

    def markdown(self) -> str:
        sections = [
            *(f"{name} {version}." for name, version in self.versions.items()),
            *format_section(
                "Two ranks of one thread, against one process and against PyTorch, in ms:",
                [speed.row() for speed in self.speeds],
            ),
            *(
                f"- Gloo, {form}, {format_title(speed.case)}: {timing.reason}"
                for speed in self.speeds
                for form, timing in speed.gloo_trials.items()
                if timing.reason
            ),
            *format_section(
                "On a link where the exchange takes as long as the compute, in ms, with the share "
                "of the exchange that is hidden:",
                [overlap.row() for overlap in self.overlaps],
            ),
            self.no_link
            and "Skipped the slow link, which needs root, network namespaces, ip and tc: "
            + self.no_link,
            *format_section(
                "Bytes that all ranks send in a forward pass:",
                [payload.row() for payload in self.payloads],
            ),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"
