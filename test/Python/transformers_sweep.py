"""Compares a tiny model of every MoE type with itself, through the hook and through accelerate.

As a command, it writes the table in docs/transformers.md. With names, it prints those cases alone.
"""

import copy
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from moe_mlir.transformers import NotCompiledWarning, accelerate, report
from torch.utils._python_dispatch import TorchDispatchMode
from transformers_models import CASES, build, find_moe_types, run_step

DOCUMENT = Path(__file__).parents[2] / "docs" / "transformers.md"
TOLERANCE = 2e-4
BROKEN = {"doge": "its MoE layers fail in transformers itself"}


class CompiledCalls(TorchDispatchMode):
    """Counts forward calls of compiled code, since a fallback would match too."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "moe_mlir" and "backward" not in op.name()
        return op(*args, **(kwargs or {}))


class Comparison(NamedTuple):
    calls: int
    error: float


class Result(NamedTuple):
    hook: Comparison
    accelerated: Comparison
    outcomes: list


def largest_error(actual, expected):
    """Each tensor's error counts against its largest magnitude, unless that is mere rounding."""
    assert {name: t.shape for name, t in actual.items()} == {
        n: t.shape for n, t in expected.items()
    }
    floor = 1e-3 * max(tensor.abs().max() for tensor in expected.values() if tensor.numel())
    errors = [
        (actual[name] - tensor).abs().max() / tensor.abs().max().clamp(min=floor)
        for name, tensor in expected.items()
        if tensor.numel()
    ]
    return torch.stack(errors).max().item()


def compare(model, expected):
    with CompiledCalls() as calls:
        actual = run_step(model, output_router_logits=True)
    return Comparison(calls.count, largest_error(actual, expected))


def sweep(name):
    model = build(name)
    expected = run_step(model, output_router_logits=True)
    hooked = copy.deepcopy(model)
    hooked.set_experts_implementation("moe_mlir")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotCompiledWarning)
        accelerate(model)
    outcomes = list(report(model).values())
    with warnings.catch_warnings():
        warnings.simplefilter("error", NotCompiledWarning)
        return Result(compare(hooked, expected), compare(model, expected), outcomes)


def check(result):
    assert result.hook.error < TOLERANCE and result.accelerated.error < TOLERANCE
    whole = sum(outcome.compiled == "block" for outcome in result.outcomes)
    hooked = sum(outcome.compiled == "experts" for outcome in result.outcomes)
    assert result.accelerated.calls >= whole
    assert bool(result.accelerated.calls) == bool(whole + hooked)
    assert result.hook.calls <= result.accelerated.calls


def model_type(name):
    return getattr(transformers, CASES[name].model_class).__module__.split(".")[2]


def format_row(name, results):
    def cell(comparisons, otherwise):
        used = any(comparison.calls for comparison in comparisons)
        return f"{max(comparison.error for comparison in comparisons):.0e}" if used else otherwise

    outcomes = sorted({outcome for result in results for outcome in result.outcomes})
    words = {"block": "Whole blocks", "experts": "Experts", "nothing": "Nothing"}
    particulars = re.compile(r"model type .* is |(?<=layer) \d+|; the MoE layers .*")
    compiled = dict.fromkeys(
        words[kind] + (reason and f": {particulars.sub('', reason)}") for kind, reason in outcomes
    )
    hook = cell([result.hook for result in results], "not called")
    accelerated = cell([result.accelerated for result in results], "-")
    return f"| `{name}` | {hook} | {accelerated} | {'. '.join(compiled)} |"


def main(names):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    by_type = defaultdict(list)
    for name in names or CASES:
        result = sweep(name)
        print(format_row(name, [result]), flush=True)
        check(result)
        by_type[model_type(name)].append(result)
    if names:
        return
    assert by_type.keys() | BROKEN.keys() >= find_moe_types()
    rows = [format_row(name, results) for name, results in by_type.items()]
    rows += [f"| `{name}` | - | - | Not run: {reason} |" for name, reason in BROKEN.items()]
    table = "".join(f"{row}\n" for row in sorted(rows))
    pattern = re.compile(r"^(\| Model type .*\n.*\n)(\|.*\n)*", re.MULTILINE)
    DOCUMENT.write_text(pattern.sub(lambda old: old[1] + table, DOCUMENT.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
