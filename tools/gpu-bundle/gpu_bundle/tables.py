"""The report's tables of times. Each is empty until it has a time to show."""

from collections.abc import Callable, Sequence
from typing import Any

from bench.report import ABSENT, format_megabytes, format_ratio, format_table, format_verdict

from gpu_bundle.cases import OURS, PEERS, TRAINING_PEERS, TUNED, TUNING, graphed, profiled
from gpu_bundle.results import Result

# How much slower than the best plans the cost model's may be.
DEFAULT_ALLOWANCE = 1.15
MOST_KERNELS, NAME_CHARACTERS = 10, 70


def _number(value: float | None, decimals: int) -> str:
    return ABSENT if value is None else f"{value:.{decimals}f}"


def _milliseconds(value: float | None) -> str:
    return _number(value, 4 if value and value < 1 else 3)


def _against_targets(result: Result) -> dict[str, str]:
    ms = result.best_ms(OURS)
    return {
        "Floor": _milliseconds(result.floor_ms),
        "Ours": _milliseconds(ms),
        "TFLOP/s": _number(result.tflops(OURS), 1),
        "Ours / floor": format_ratio(ms, result.floor_ms),
        "grouped_mm / ours": format_ratio(result.best_ms("grouped_mm"), ms),
        "Best peer / ours": format_ratio(result.best_peer_ms, ms),
        "Routing": _milliseconds(result.routing_ms),
        "Target": str(result.case.goal or ABSENT),
        "Met": format_verdict(result.meets_goal(OURS)),
    }


def _times(result: Result) -> dict[str, str]:
    def cell(step: str) -> str:
        if not (outcome := result.outcome(step)):
            return ABSENT
        ms = outcome.data.get("median_ms")
        return _milliseconds(ms) if ms else outcome.status.value

    row: dict[str, str] = {}
    for name, has_graph in ({OURS: True} | PEERS).items():
        row |= {step: cell(step) for step in [name, *[graphed(name)] * has_graph]}
    return row


def _backward(result: Result) -> dict[str, str]:
    row = {"Saved, MB": format_megabytes(result.get(OURS, "saved_bytes"))}
    for who in (OURS, *TRAINING_PEERS):
        row[who] = _milliseconds(result.backward_ms(who))
        row[f"{who}, TFLOP/s"] = _number(result.backward_tflops(who), 1)
    return row


def _tuning(result: Result) -> dict[str, str]:
    default_ms, best_ms = result.get(TUNING, "default_ms"), result.get(TUNING, "median_ms")
    tuned = result.tuned_step
    close = default_ms <= DEFAULT_ALLOWANCE * best_ms if default_ms and best_ms else None
    return {
        "Default": _milliseconds(default_ms),
        "Best": _milliseconds(best_ms),
        "Default / best": format_ratio(default_ms, best_ms),
        f"Within {DEFAULT_ALLOWANCE}x": format_verdict(close),
        "Tuned": _milliseconds(result.best_ms(tuned)),
        "TFLOP/s": _number(result.tflops(tuned), 1),
        "Tuned / floor": format_ratio(result.best_ms(tuned), result.floor_ms),
        "Target": str(result.case.goal or ABSENT),
        "Met": format_verdict(result.meets_goal(tuned)),
    }


def format_speeds(results: Sequence[Result]) -> str:
    def table(
        caption: str, row: Callable[[Result], dict[str, str]], *steps: str, key: str = "median_ms"
    ) -> str:
        timed = [each for each in results if each.best_ms(*steps, key=key)]
        rows = [{"Case": each.case.title} | row(each) for each in timed]
        return f"{caption}\n\n{format_table(rows)}" if rows else ""

    tables = [
        table(
            "Against the targets, which are for an H100. Times are in ms, and each is the better "
            "of a direct call and a graph. Routing is our kernels up to the sorted routes:",
            _against_targets,
            OURS,
        ),
        table(
            "Median times of the whole layer in ms, between two events and after a flush of L2. "
            "bmm is a bound: the two matmuls alone, on even groups:",
            _times,
            OURS,
            *PEERS,
        ),
        table(
            "The backward pass alone, in ms, and what our forward pass saves for it:",
            _backward,
            OURS,
            *TRAINING_PEERS,
            key="backward_ms",
        ),
        table(
            "Tuning, in ms. Default and best are the tuner's own times, and tuned is a new run "
            "with its file, if there was time for one:",
            _tuning,
            TUNING,
        ),
    ]
    return "\n\n".join(filter(None, tables))


def _kernel_rows(who: str, kernels: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """The longest kernels in their order of launch, and the sum of the rest."""
    longest = sorted(range(len(kernels)), key=lambda n: -kernels[n]["median_ms"])[:MOST_KERNELS]
    shown = [(kernels[n]["name"], kernels[n]["median_ms"]) for n in sorted(longest)]
    total_ms = sum(kernel["median_ms"] for kernel in kernels)
    if others := len(kernels) - len(shown):
        shown.append((f"{others} others", total_ms - sum(ms for _, ms in shown)))
    return [
        {"Kernel": f"{who}: `{name[:NAME_CHARACTERS]}`", "us": f"{1e3 * ms:.1f}"}
        for name, ms in [*shown, ("all", total_ms)]
    ]


def format_kernels(results: Sequence[Result]) -> str:
    steps = {OURS: OURS, TUNED: TUNED} | {peer: profiled(peer) for peer in PEERS}
    parts = []
    for result in results:
        rows = [
            row
            for who, step in steps.items()
            for function, kernels in result.kernels_by_function(step).items()
            for row in _kernel_rows(
                f"{who} {function}".strip() if result.case.layer.training else who, kernels
            )
        ]
        if rows:
            parts.append(f"## Kernels of {result.case.title}\n\n{format_table(rows)}\n")
    return "\n".join(parts)
