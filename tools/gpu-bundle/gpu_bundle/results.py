"""Judges a case by the outcomes of its steps."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bench.cases import Ceilings

from gpu_bundle.cases import OURS, PEERS, TUNED, TUNING, GpuCase, graphed
from gpu_bundle.outcome import Outcome


@dataclass(frozen=True)
class Result:
    """Whatever needs a time that is missing is None."""

    case: GpuCase
    ceilings: Ceilings | None
    outcomes: Mapping[str, Outcome]

    def outcome(self, step: str) -> Outcome | None:
        return self.outcomes.get(self.case.step(step))

    def get(self, step: str, key: str) -> Any:
        outcome = self.outcome(step)
        return outcome and outcome.data.get(key)

    def best_ms(self, *steps: str, key: str = "median_ms") -> float | None:
        """The shortest of their times, called directly or as a graph."""
        times = (self.get(way, key) for step in steps for way in (step, graphed(step)))
        return min(filter(None, times), default=None)

    def backward_ms(self, step: str) -> float | None:
        return self.best_ms(step, key="backward_ms")

    def backward_tflops(self, step: str) -> float | None:
        ms = self.backward_ms(step)
        return ms and self.case.backward_flop / ms / 1e9

    def kernels_by_function(self, step: str) -> dict[str, list[dict[str, Any]]]:
        """A peer's all have the name ""."""
        functions = defaultdict(list)
        for kernel in self.get(step, "kernels") or []:
            functions[kernel.get("function", "")].append(kernel)
        return functions

    @property
    def floor_ms(self) -> float | None:
        return self.case.floor_ms(self.ceilings) if self.ceilings else None

    @property
    def best_peer_ms(self) -> float | None:
        """bmm is a bound, and no layer."""
        return self.best_ms(*(peer for peer in PEERS if peer != "bmm"))

    @property
    def routing_ms(self) -> float | None:
        """Our kernels from the router's product to the last one that sorts the routes."""
        kernels = next(iter(self.kernels_by_function(OURS).values()), [])
        end = max((n for n, each in enumerate(kernels, 1) if "route" in each["name"]), default=0)
        return sum(kernel.get("median_ms", 0) for kernel in kernels[:end]) or None

    @property
    def tuned_step(self) -> str:
        """The tuner's own time stands in until the layer has run with its file."""
        return TUNED if self.best_ms(TUNED) else TUNING

    def tflops(self, step: str) -> float | None:
        ms = self.best_ms(step)
        return ms and self.case.flop / ms / 1e9

    def meets_goal(self, step: str) -> bool | None:
        ms, goal = self.best_ms(step), self.case.goal
        if not ms or not goal:
            return None
        if goal.backward:
            ms = self.backward_ms(step)
            return goal.is_met(ms, self.case.backward_flop, None, None) if ms else None
        return goal.is_met(ms, self.case.flop, self.floor_ms, self.best_ms("grouped_mm"))

    def json(self) -> dict[str, Any]:
        ours = {
            name: {
                "ms": self.best_ms(step),
                "tflops": self.tflops(step),
                "backward_ms": self.backward_ms(step),
                "backward_tflops": self.backward_tflops(step),
                "met": self.meets_goal(step),
            }
            for name, step in ((OURS, OURS), (TUNED, self.tuned_step))
        }
        bounds = {"floor_ms": self.floor_ms, "target": self.case.goal}
        return bounds | ours | {"routing_ms": self.routing_ms, "best_peer_ms": self.best_peer_ms}
