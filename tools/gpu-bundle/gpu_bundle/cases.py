"""The layers that the bundle times, in order of interest, and the speed each is meant to reach."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bench.cases import Case, Layer
from bench.report import format_title

# The steps of a case, as the report names them. A peer's name is that of its direct calls.
CHECK, OURS, TUNING, TUNED = "check", "ours", "tuning", "tuned"
# Whether a CUDA graph can hold each peer. Liger's experts wait for a count from the GPU.
PEERS = {"grouped_mm": True, "bmm": True, "liger": False, "compiled": True}
# Their steps take milliseconds, so they are only called directly.
TRAINING_PEERS = ("grouped_mm", "liger")


def graphed(step: str) -> str:
    return f"{step} graph"


def profiled(step: str) -> str:
    return f"{step} kernels"


@dataclass(frozen=True)
class Goal:
    """On an H100. Each part that is given must hold."""

    tflops: float | None = None
    microseconds: float | None = None
    over_floor: float | None = None
    over_grouped_mm: float | None = None
    backward: bool = False
    """It is for the backward pass alone."""

    def __str__(self) -> str:
        parts = [
            self.tflops and f"{self.tflops:g} TFLOP/s",
            self.microseconds and f"{self.microseconds:g} us",
            self.over_floor and f"{self.over_floor:g}x floor",
            self.over_grouped_mm and f"{self.over_grouped_mm:g}x grouped_mm",
        ]
        return ", ".join(part for part in parts if part) + " backward" * self.backward

    def is_met(
        self, ms: float, flop: int, floor_ms: float | None, grouped_mm_ms: float | None
    ) -> bool | None:
        """None if that depends on a time that is missing."""
        limits_ms: list[float | None] = []
        if self.tflops:
            limits_ms.append(flop / self.tflops / 1e9)
        if self.microseconds:
            limits_ms.append(self.microseconds / 1e3)
        if self.over_floor:
            limits_ms.append(floor_ms and floor_ms * self.over_floor)
        if self.over_grouped_mm:
            limits_ms.append(grouped_mm_ms and grouped_mm_ms / self.over_grouped_mm)
        if any(limit and ms > limit for limit in limits_ms):
            return False
        return None if None in limits_ms else True


@dataclass(frozen=True)
class GpuCase(Case):
    goal: Goal | None = None

    @property
    def title(self) -> str:
        return format_title(self)

    def step(self, name: str) -> str:
        """What the report calls one piece of work on this case."""
        return f"{self.title}: {name}"

    def is_run_by(self, peer: str) -> bool:
        return peer in TRAINING_PEERS or not self.layer.training

    def in_miniature(self) -> "GpuCase":
        tokens = min(self.tokens, 8 * self.tokens.bit_length())
        return replace(self, layer=replace(self.layer, miniature=True), tokens=tokens)


def _case(name: str, tokens: int, goal: Goal | None = None, training: bool = False) -> GpuCase:
    return GpuCase(Layer(name, "bf16", training=training), tokens, goal)


TARGET_CASES = (
    _case("qwen3", 32768, Goal(tflops=550, over_grouped_mm=2)),
    _case("qwen3", 1, Goal(microseconds=35)),
    *(_case("qwen3", tokens, Goal(over_floor=1.15)) for tokens in (8, 64, 256)),
    _case("qwen3", 2048, Goal(over_floor=1.4)),
    _case("qwen3", 8192, Goal(microseconds=4700), training=True),
    _case("narrow", 24576, Goal(tflops=460, backward=True), training=True),
    _case("narrow", 24576, Goal(tflops=450)),
    _case("wide", 32768, Goal(tflops=600)),
    _case("many", 32768),  # For the time that its routing takes.
)
MODEL_CASES = tuple(
    _case(name, tokens) for name in ("gpt-oss", "mixtral", "granite") for tokens in (1, 8192)
)


def select(cases: Iterable[GpuCase], patterns: Sequence[str], miniature: bool) -> list[GpuCase]:
    chosen = [case for case in cases if any(pattern in case.title for pattern in patterns)]
    return [case.in_miniature() if miniature else case for case in chosen]


def by_layer(cases: Sequence[GpuCase]) -> dict[Layer, list[GpuCase]]:
    return {case.layer: [other for other in cases if other.layer == case.layer] for case in cases}
