"""What the sections of a run share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.ours import Tools

from gpu_bundle.cases import GpuCase
from gpu_bundle.jobs import Limits
from gpu_bundle.outcome import Outcome, Status
from gpu_bundle.report import Report

# The weights and temporaries of the largest layer, with a CUDA context.
LAYER_MIB = 10 << 10
SLOW_SECONDS, MOST_SLOW_FAILURES = 5, 2


@dataclass(frozen=True)
class Session:
    tools: Tools
    limits: Limits
    report: Report
    scratch: Path

    @property
    def rehearsal(self) -> bool:
        return self.report.emulated

    @property
    def layers_at_once(self) -> int:
        """How many processes may each hold a full-sized layer, while nothing is timed."""
        return max(
            1, min(self.limits.processes, int(self.report.device["memory_mib"]) // LAYER_MIB)
        )

    @property
    def patient_limits(self) -> Limits:
        """For work that may have to load and compile much before it reaches the GPU."""
        return replace(self.limits, timeout=2 * self.limits.timeout)

    @property
    def repeat_options(self) -> list[str]:
        """For moe-run's timing."""
        return ["--repeat=1"] if self.rehearsal else []

    def sparing(self, seconds: float) -> "Session":
        """The same, but ending that much sooner."""
        return replace(self, limits=replace(self.limits, deadline=self.limits.deadline - seconds))

    def for_each(
        self, section: str, step: str, cases: Sequence[GpuCase], run: Callable[[GpuCase], Outcome]
    ) -> None:
        """Records one step of each case in turn, until its failures have wasted too much time."""
        slow_failures = 0
        for case in cases:
            if slow_failures < MOST_SLOW_FAILURES:
                outcome = run(case)
            else:
                outcome = Outcome(Status.NOT_RUN, "this step kept failing on other cases")
            if outcome.status is Status.FAILED and (outcome.seconds or 0) >= SLOW_SECONDS:
                slow_failures += 1
            self.report.record(section, case.step(step), outcome)
