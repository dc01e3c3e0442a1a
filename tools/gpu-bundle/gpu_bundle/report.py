"""What a run has found so far. It is written whole, as Markdown and as JSON, as results arrive."""

import json
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from bench.report import ABSENT, format_ratio, format_table, write_whole

JSON_VERSION = 1
SECTIONS = ("hardware", "tests", "benchmark")
EMULATED_NOTICE = "**The device was emulated. Nothing here ran on a GPU, and there are no times.**"
TIMING_METHOD = (
    "Median times of the whole layer in ms, router included, on new random tokens each run. Ours "
    "are between two CUDA events, and the peers' on the host's clock, up to a synchronisation. "
    "The floor's bf16 rate is that of mma.sync, which wgmma exceeds on Hopper."
)


class Status(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    NOT_RUN = "not run"


@dataclass
class Outcome:
    status: Status = Status.NOT_RUN
    detail: str = "not reached"
    data: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None


def passed(detail: str = "", **data: Any) -> Outcome:
    return Outcome(Status.PASSED, detail, data)


@dataclass
class Report:
    folder: Path
    revision: str
    sections: dict[str, dict[str, Outcome]]
    """The chosen sections' checks by name. Until it lists them, a section has one placeholder."""
    device: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    peers: dict[str, dict[str, Outcome]] = field(default_factory=dict)
    """By peer, then by benchmark case. They have no say in the verdict."""
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def emulated(self) -> bool:
        return bool(self.device.get("emulated"))

    @property
    def verdict(self) -> str:
        statuses = {check.status for checks in self.sections.values() for check in checks.values()}
        if self.error or Status.FAILED in statuses:
            return "failed"
        return "incomplete" if Status.NOT_RUN in statuses else "passed"

    def plan(self, section: str, names: Iterable[str]) -> None:
        self.sections[section] = {name: Outcome() for name in names}
        self.write()

    def record(self, section: str, name: str, outcome: Outcome) -> None:
        self.sections[section][name] = outcome
        if outcome.status is not Status.NOT_RUN:
            print(f"{outcome.status.value}: {name}", file=sys.stderr, flush=True)
            self.write()

    def write(self) -> None:
        write_whole(self.folder / "report.json", self.json())
        write_whole(self.folder / "report.md", self.markdown())

    def json(self) -> str:
        report = {"version": JSON_VERSION, "verdict": self.verdict, "emulated": self.emulated}
        contents = {name: value for name, value in vars(self).items() if name != "folder"}
        return json.dumps(report | contents, indent=1, default=asdict) + "\n"

    def summary(self) -> str:
        """The report without its lists of checks."""
        hardware = self.device | self.sections.get("hardware", {}).get("ceilings", Outcome()).data
        facts = {"revision": self.revision} | hardware | self.versions
        parts = [
            f"# GPU report: {self.verdict}",
            EMULATED_NOTICE if self.emulated else "",
            f"Error: {self.error}" if self.error else "",
            "\n".join(f"- {name}: {value}" for name, value in facts.items()),
            format_table([self._counts(section) for section in SECTIONS]),
            self._times(),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def markdown(self) -> str:
        parts = [self.summary()]
        for title, outcomes in (self.sections | self.peers).items():
            if notes := [_note(*item) for item in outcomes.items() if item[1].detail]:
                parts.append(f"## Notes on {title}\n\n" + "\n".join(notes) + "\n")
        return "\n".join(parts)

    def _counts(self, section: str) -> dict[str, str]:
        if section not in self.sections:
            row = dict.fromkeys((status.value for status in Status), ABSENT)
            return {"Section": f"{section} (not chosen)"} | row
        counts = Counter(outcome.status for outcome in self.sections[section].values())
        return {"Section": section} | {status.value: str(counts[status]) for status in Status}

    def _times(self) -> str:
        cases = self.sections.get("benchmark", {})
        if not any("median_ms" in outcome.data for outcome in cases.values()):
            return ""
        rows = []
        for case, ours in cases.items():
            peers = {peer: outcomes[case] for peer, outcomes in self.peers.items()}
            peer_times = [peer.data["median_ms"] for peer in peers.values() if peer.data]
            ours_ms, floor_ms = ours.data.get("median_ms"), ours.data.get("floor_ms")
            rows.append(
                {"Case": case, "Floor": _milliseconds(floor_ms, ABSENT)}
                | {
                    name: _milliseconds(outcome.data.get("median_ms"), outcome.status.value)
                    for name, outcome in ({"Ours": ours} | peers).items()
                }
                | {
                    "Ours / floor": format_ratio(ours_ms, floor_ms),
                    "Best peer / ours": format_ratio(min(peer_times, default=None), ours_ms),
                }
            )
        return f"{TIMING_METHOD}\n\n{format_table(rows)}"


def _milliseconds(value: float | None, otherwise: str) -> str:
    return otherwise if value is None else f"{value:.3f}"


def _note(name: str, outcome: Outcome) -> str:
    heading = f"- `{name}` {outcome.status.value}:"
    if "\n" not in outcome.detail:
        return f"{heading} {outcome.detail}"
    return f"{heading}\n\n{textwrap.indent(outcome.detail, ' ' * 6)}\n"
