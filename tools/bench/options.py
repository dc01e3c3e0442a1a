"""The command line of `make bench`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from bench.cases import (
    ELEMENT_BYTES,
    HEADLINE_CASES,
    MODELS,
    TOKEN_COUNTS,
    TRAINING_TOKEN_COUNTS,
    Case,
    Layer,
)
from bench.peers import PEERS, PYTORCH_PEERS, Settings

QUICK_TOKEN_COUNTS = (1, 512)
RANKS_TOKEN_COUNTS = (2048,)
QUICK_PEERS = ("eager", "ggml")
QUICK_SECONDS = 0.3
# The others take minutes over a training step.
TRAINING_PEERS = ("grouped_mm",)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Adds `cases` and `training_peers` to the options: those that they select."""
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=...",
        description="Times MoE layers on the CPU, beside their peers and their floors. "
        "By default, the six headline cases of Qwen3-30B-A3B, and then those of --training.",
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=[*MODELS, "all"], help="default: qwen3")
    add(
        "--training",
        action="store_true",
        help="time forward plus backward; by default, of granite at "
        f"{TRAINING_TOKEN_COUNTS} tokens beside {TRAINING_PEERS[0]}",
    )
    add(
        "--ranks", action="store_true", help="measure two ranks of qwen3, by default at 2048 tokens"
    )
    add(
        "--transformers",
        action="store_true",
        help="time blocks and a whole model in transformers; by default, granite and qwen3 in bf16",
    )
    add("--dtypes", nargs="+", choices=list(ELEMENT_BYTES), help="default: both")
    add("--tokens", nargs="+", type=positive, metavar="N", help=f"default: {TOKEN_COUNTS}")
    add("--peers", nargs="*", choices=PEERS, help="default: all; with no name, none")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--quick", action="store_true", help="default to bf16, two token counts and two peers")
    add(
        "--limit",
        type=positive,
        default=Settings.limit_seconds,
        metavar="SECONDS",
        help="give up on a peer's case after this long (default: %(default)s)",
    )
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="the build folder")
    add("--output", type=Path, metavar="DIR", help="for the reports (default: BUILD/bench)")
    options = parser.parse_args(arguments)

    options.output = options.output or options.build / "bench"
    options.sampling_seconds = QUICK_SECONDS if options.quick else Settings.sampling_seconds
    asked = TRAINING_PEERS if options.peers is None else options.peers
    options.training_peers = [peer for peer in asked if peer in PYTORCH_PEERS]
    if options.peers is None:
        options.peers = QUICK_PEERS if options.quick else PEERS
    if options.quick:
        options.dtypes = options.dtypes or ["bf16"]
    if options.transformers:
        if options.ranks or options.training:
            parser.error("--transformers goes with neither --ranks nor --training")
        models, dtypes = options.models or ["granite", "qwen3"], options.dtypes or ["bf16"]
        options.cases = _select_cases(models, dtypes, options.tokens or TOKEN_COUNTS, False)
        return options
    if options.ranks:
        if options.models or options.training:
            parser.error("--ranks goes with neither --models nor --training")
        token_counts = options.tokens or RANKS_TOKEN_COUNTS
        options.cases = _select_cases(["qwen3"], options.dtypes, token_counts, training=False)
        return options
    if options.quick:
        options.tokens = options.tokens or QUICK_TOKEN_COUNTS
    is_default = not (options.models or options.dtypes or options.tokens)
    options.cases = [] if options.training else _select_forward_cases(options)
    if options.training or is_default:
        models, token_counts = (
            options.models or ["granite"],
            options.tokens or TRAINING_TOKEN_COUNTS,
        )
        options.cases += _select_cases(models, options.dtypes, token_counts, training=True)
    return options


def _select_cases(
    models: Sequence[str], dtypes: Sequence[str] | None, token_counts: Sequence[int], training: bool
) -> list[Case]:
    return [
        Case(Layer(name, dtype, training=training), tokens)
        for name in MODELS
        for dtype in ELEMENT_BYTES
        for tokens in sorted(set(token_counts))
        if (name in models or "all" in models) and dtype in (dtypes or ELEMENT_BYTES)
    ]


def _select_forward_cases(options: argparse.Namespace) -> list[Case]:
    models, token_counts = options.models or ["qwen3"], options.tokens or TOKEN_COUNTS
    cases = _select_cases(models, options.dtypes, token_counts, training=False)
    if options.tokens:
        return cases
    return [case for case in cases if case.layer.name != "qwen3" or case in HEADLINE_CASES]
