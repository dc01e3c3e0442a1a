"""The benchmark's floors, targets, selection of cases and tables."""

import json
from dataclasses import replace

import pytest
from bench.cases import HEADLINE_CASES, Case, Ceilings, Layer, Target, Timing
from bench.options import parse_options
from bench.ours import Measurement
from bench.report import Report, Result

ICE_LAKE = Ceilings("Ice Lake", False, f32_gflops=390, bf16_gflops=390, read_gbps=28)
WITH_BF16 = replace(ICE_LAKE, bf16_instructions=True, bf16_gflops=780)
BF16, F32 = Layer("qwen3", "bf16"), Layer("qwen3", "f32")
STEPS = [
    Case(Layer("granite", dtype, training=True), tokens)
    for dtype in ("bf16", "f32")
    for tokens in (512, 2048)
]
NO_KERNEL = Timing(reason="no kernel")


def result(case, packed_ms, in_place_ms, **peers):
    packed, in_place = (Measurement(Timing(ms), 40_000_000) for ms in (packed_ms, in_place_ms))
    return Result(case, (replace(ICE_LAKE, read_gbps=20), ICE_LAKE), packed, in_place, 1.5, peers)


def cells(markdown):
    lines = (line for line in markdown.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_floors_of_the_headline_cases():
    floors = [case.floor_ms(ICE_LAKE) for case in HEADLINE_CASES]
    assert floors == pytest.approx([2.7, 28, 99, 397, 99, 397], rel=0.01)


def test_bf16_instructions_lower_only_the_bf16_floor():
    assert Case(BF16, 2048).floor_ms(WITH_BF16) == pytest.approx(198.2, rel=1e-3)
    assert Case(F32, 2048).floor_ms(WITH_BF16) == pytest.approx(396.5, rel=1e-3)


def test_no_expert_is_read_twice():
    endless_arithmetic = replace(ICE_LAKE, f32_gflops=1e15)
    assert Case(F32, 10**6).floor_ms(endless_arithmetic) == pytest.approx(F32.weight_bytes / 28e6)


def test_each_ceiling_is_the_best_of_two_runs():
    best = replace(ICE_LAKE, read_gbps=30).best_with(replace(ICE_LAKE, f32_gflops=400))
    assert best == replace(ICE_LAKE, read_gbps=30, f32_gflops=400)


def test_five_times_becomes_twice_with_bf16_instructions():
    assert Case(BF16, 512).target(ICE_LAKE) == Target(over_peers=5)
    assert Case(BF16, 512).target(WITH_BF16) == Target(over_peers=2)
    assert Case(F32, 2048).target(WITH_BF16) == Target(over_peers=1.55)


@pytest.mark.parametrize(
    ("ms", "packed", "in_place"), [(100, True, True), (101, False, True), (126, False, False)]
)
def test_verdicts_use_the_best_peer(ms, packed, in_place):
    judged = result(Case(F32, 512), ms, ms, slow=Timing(900), fast=Timing(200), absent=NO_KERNEL)
    assert (judged.packed_meets_target, judged.in_place_meets_target) == (packed, in_place)


@pytest.mark.parametrize(
    ("ours", "peer", "met"), [(1.4, 2, True), (1.6, 2, False), (1.4, 1.3, False)]
)
def test_other_shapes_answer_to_both_floor_and_peers(ours, peer, met):
    case = Case(Layer("mixtral", "bf16"), 16)
    floor = case.floor_ms(ICE_LAKE)
    assert result(case, ours * floor, floor, ggml=Timing(peer * floor)).packed_meets_target is met


def test_no_verdict_without_the_times_that_it_needs():
    assert result(Case(F32, 512), 1, 1, ggml=NO_KERNEL).packed_meets_target is None
    assert result(Case(BF16, 1), None, 1).packed_meets_target is None
    assert result(Case(BF16, 1), 1, 1).packed_meets_target is True


def test_tables_and_json_give_times_ratios_and_reasons():
    results = [
        result(Case(BF16, 1), 2.9, 4.0, ggml=Timing(3.6), onnxruntime=NO_KERNEL),
        result(Case(BF16, 512), 150, 160, ggml=Timing(664), onnxruntime=NO_KERNEL),
    ]
    report = Report(results, 2, {"ggml": "1.2"})
    markdown, one, many = (
        report.markdown(),
        "Qwen3-30B-A3B, bf16, 1 token",
        "Qwen3-30B-A3B, bf16, 512 tokens",
    )
    assert markdown.startswith("Ice Lake; threads: 2; bf16 instructions: no; ggml 1.2.")
    assert markdown.count("- [1] onnxruntime: no kernel") == 1
    rows = cells(markdown)
    assert rows[0] == ["Case", "Floor", "Packed", "In place", "ggml", "onnxruntime"]
    assert [one, "2.70", "2.90", "4.00", "3.60", "[1]"] in rows
    assert [one, "1.08x", "1.24x", "1.38x", "within 1.1x of the floor", "yes", "no"] in rows
    assert [many, "1.51x", "4.43x", "1.07x", "5x the best peer", "no", "yes"] in rows
    assert [many, "390, 390", "20.0, 28.0", "1.50", "40", "40"] in rows

    first, second = json.loads(report.json())["results"]
    assert first["peers"]["onnxruntime"] == {"median_ms": None, "reason": "no kernel"}
    assert (first["packed_meets_target"], second["packed_meets_target"]) == (True, False)


def test_training_steps_have_tables_of_their_own_and_no_allowance():
    def step(case, ms):
        ours = Measurement(Timing(ms), backward_ms=80, saved_bytes=8_400_000)
        peers = {"grouped_mm": Timing(265), "eager": Timing(200)}
        return Result(case, (ICE_LAKE, ICE_LAKE), Measurement(Timing()), ours, 1.5, peers)

    rows = cells(Report([step(STEPS[2], 132), step(STEPS[2], 133)], 2, {}).markdown())
    title = "Granite 1B, f32, 512 tokens, training"
    assert rows[0] == ["Case", "Floor", "In place", "grouped_mm", "eager"]
    assert [title, "99.1", "132", "265", "200"] in rows
    assert [title, "80.0", "8", "1.33x", "2.01x", "2x", "yes"] in rows
    assert [title, "80.0", "8", "1.34x", "1.99x", "2x", "no"] in rows


def test_options_select_cases_and_peers():
    training = parse_options(["--training"])
    assert (training.cases, training.training_peers) == (STEPS, ["grouped_mm"])
    assert parse_options(["--peers", "ggml", "eager"]).training_peers == ["eager"]
    assert parse_options([]).cases == [*HEADLINE_CASES, *STEPS]
    assert len(parse_options(["--models", "all"]).cases) == 6 + 3 * 8
    assert parse_options(["--quick"]).cases == [Case(BF16, 1), Case(BF16, 512)]
    options = parse_options(["--dtypes", "f32", "--tokens", "7", "--peers"])
    assert (options.cases, options.peers) == ([Case(F32, 7)], [])


def test_zero_tokens_are_refused(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--tokens", "0"])
    assert "above 0, not '0'" in capsys.readouterr().err
