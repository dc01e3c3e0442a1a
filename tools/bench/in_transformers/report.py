"""Judges blocks in transformers against moe-run and the built-in implementations."""

import json
from dataclasses import asdict, dataclass, field

from bench.cases import IN_PLACE_ALLOWANCE, Case, Timing
from bench.report import (
    ABSENT,
    format_milliseconds,
    format_ratio,
    format_section,
    format_title,
    format_verdict,
)

BUILT_IN = ("eager", "grouped_mm", "batched_mm")
HOOK, ACCELERATE = "hook", "accelerate"
PROMPT_TOKENS, GENERATED_TOKENS = 512, 16


def _format(timing: Timing) -> str:
    return format_milliseconds(timing.median_ms) if timing.median_ms else timing.reason or ABSENT


@dataclass(frozen=True)
class BlockResult:
    case: Case
    packed: Timing
    """Of moe-run."""
    timings: dict[str, Timing]

    def row(self) -> dict[str, str]:
        packed, ours = self.packed.median_ms, self.timings[ACCELERATE].median_ms
        rivals = [(time, name) for name in BUILT_IN if (time := self.timings[name].median_ms)]
        best, name = min(rivals) if rivals else (None, "")
        met = (
            ours <= IN_PLACE_ALLOWANCE * packed and ours < best
            if ours and packed and best
            else None
        )
        return {
            "Case": format_title(self.case),
            "moe-run": _format(self.packed),
            "Best built-in": f"{format_milliseconds(best)}, `{name}`" if best else ABSENT,
            "Hook": _format(self.timings[HOOK]),
            "`accelerate`": _format(self.timings[ACCELERATE]),
            "Over moe-run": format_ratio(ours, packed),
            "Speed-up": format_ratio(best, ours),
            "Met": format_verdict(met),
        }


@dataclass
class TransformersReport:
    blocks: list[BlockResult] = field(default_factory=list)
    models: dict[str, list[float]] = field(default_factory=dict)
    """Tokens per second of the prompt and of generation, by dtype and implementation."""

    def markdown(self) -> str:
        caption = (
            f"Median ms of a block. `accelerate` is to be within {IN_PLACE_ALLOWANCE}x of moe-run "
            "on packed weights, and ahead of the best built-in implementation."
        )
        models = [
            {
                "Whole Granite 1B": name,
                f"Prompt of {PROMPT_TOKENS}": f"{prompt:.0f}",
                f"Next {GENERATED_TOKENS}": f"{generation:.1f}",
            }
            for name, (prompt, generation) in self.models.items()
        ]
        sections = [
            "# In transformers",
            *format_section(caption, [block.row() for block in self.blocks]),
            *format_section("Tokens per second in `generate`.", models),
        ]
        return "\n\n".join(sections) + "\n"

    def json(self) -> str:
        return json.dumps(asdict(self), indent=1)
