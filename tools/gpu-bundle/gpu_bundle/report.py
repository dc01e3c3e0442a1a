"""What a run has found so far. It is written whole, as Markdown and as JSON, as results arrive."""

import json
import sys
import textwrap
from collections import ChainMap, Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from bench.cases import Ceilings
from bench.report import ABSENT, format_table, write_whole

from gpu_bundle.cases import GpuCase
from gpu_bundle.outcome import Outcome, Status
from gpu_bundle.results import Result
from gpu_bundle.tables import format_kernels, format_speeds

JSON_VERSION = 2
SECTIONS = ("hardware", "benchmark", "ranks", "tests", "peers", "models", "tune")
CEILINGS, DENSE_MATMUL = "ceilings", "dense matmul"
EMULATED_NOTICE = (
    "**The device was emulated. Nothing here ran on a GPU, and there are no times.** "
    "The layers were miniatures, and the peers ran on the CPU."
)
MOST_FAILURES_IN_SUMMARY = 12


def _without_speeds(data: dict[str, Any]) -> dict[str, Any]:
    """Keeps what an emulated run may report: names, and no number."""
    names = {key: value for key, value in data.items() if isinstance(value, str)}
    if kernels := data.get("kernels"):
        return names | {"kernels": [{"name": kernel["name"]} for kernel in kernels]}
    return names


@dataclass
class Report:
    folder: Path
    revision: str
    sections: dict[str, dict[str, Outcome]]
    """The chosen sections' checks by name. Until it lists them, a section has one placeholder."""
    cases: list[GpuCase] = field(default_factory=list)
    device: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def emulated(self) -> bool:
        return bool(self.device.get("emulated"))

    @property
    def verdict(self) -> str:
        """PyTorch's work has no say in it, and the other models need not be reached."""
        statuses = {
            outcome.status
            for section, outcomes in self.sections.items()
            for name, outcome in outcomes.items()
            if section != "peers" and name != DENSE_MATMUL
            if section != "models" or outcome.status is Status.FAILED
        }
        if self.error or Status.FAILED in statuses:
            return "failed"
        return "incomplete" if Status.NOT_RUN in statuses else "passed"

    def plan(self, section: str, names: Iterable[str]) -> None:
        outcomes = self.sections.setdefault(section, {})
        outcomes.pop(section, None)
        outcomes.update({name: Outcome() for name in names})
        self.write()

    def record(self, section: str, name: str, outcome: Outcome) -> None:
        if self.emulated:
            outcome.data = _without_speeds(outcome.data)
        self.sections[section][name] = outcome
        if outcome.status is not Status.NOT_RUN:
            print(f"{outcome.status.value}: {name}", file=sys.stderr, flush=True)
            self.write()

    def find(self, case: GpuCase, step: str) -> Outcome:
        return ChainMap(*self.sections.values()).get(case.step(step), Outcome())

    def write(self) -> None:
        write_whole(self.folder / "report.json", self.json())
        write_whole(self.folder / "report.md", self.markdown())

    def json(self) -> str:
        report = {"version": JSON_VERSION, "verdict": self.verdict, "emulated": self.emulated}
        contents = {name: value for name, value in vars(self).items() if name != "folder"}
        contents["cases"] = (
            {} if self.emulated else {r.case.title: r.json() for r in self._results()}
        )
        return json.dumps(report | contents, indent=1, default=asdict) + "\n"

    def summary(self) -> str:
        """The report without its kernels and notes."""
        facts = {"revision": self.revision} | self.device | self._rates() | self.versions
        failures = [
            f"- failed: `{name}`"
            for outcomes in self.sections.values()
            for name, outcome in outcomes.items()
            if outcome.status is Status.FAILED
        ]
        parts = [
            f"# GPU report: {self.verdict}",
            EMULATED_NOTICE if self.emulated else "",
            f"Error: {self.error}" if self.error else "",
            "\n".join(f"- {name}: {value}" for name, value in facts.items()),
            format_table([self._counts(section) for section in SECTIONS]),
            "\n".join(failures[:MOST_FAILURES_IN_SUMMARY]),
            format_speeds(self._results()),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def markdown(self) -> str:
        parts = [self.summary(), "" if self.emulated else format_kernels(self._results())]
        for section, outcomes in self.sections.items():
            if notes := [_note(*item) for item in outcomes.items() if item[1].detail]:
                parts.append(f"## Notes on {section}\n\n" + "\n".join(notes) + "\n")
        return "\n".join(filter(None, parts))

    def _rates(self) -> dict[str, Any]:
        return dict(ChainMap(*(each.data for each in self.sections.get("hardware", {}).values())))

    def _results(self) -> list[Result]:
        rates, ceilings = self._rates(), None
        if "read_gbps" in rates:
            rates["bf16_gflops"] = max(rates["bf16_gflops"], rates.get("dense_sustained_gflops", 0))
            ceilings = Ceilings(**{each.name: rates[each.name] for each in fields(Ceilings)})
        outcomes = ChainMap(*self.sections.values())
        return [Result(case, ceilings, outcomes) for case in self.cases]

    def _counts(self, section: str) -> dict[str, str]:
        if section not in self.sections:
            row = dict.fromkeys((status.value for status in Status), ABSENT)
            return {"Section": f"{section} (not chosen)"} | row
        counts = Counter(outcome.status for outcome in self.sections[section].values())
        return {"Section": section} | {status.value: str(counts[status]) for status in Status}


def _note(name: str, outcome: Outcome) -> str:
    heading = f"- `{name}` {outcome.status.value}:"
    if "\n" not in outcome.detail:
        return f"{heading} {outcome.detail}"
    return f"{heading}\n\n{textwrap.indent(outcome.detail, ' ' * 6)}\n"
