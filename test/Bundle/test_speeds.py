"""The bundle's targets and tables on made-up times, and what it does when a step goes wrong."""

import json
import time
from contextlib import closing

import pytest
from bench.ours import Tools
from bundles import assemble
from gpu_bundle.cases import TARGET_CASES, Goal
from gpu_bundle.jobs import Limits
from gpu_bundle.outcome import Outcome, Status, failed, passed
from gpu_bundle.peers.process import PeerProcess
from gpu_bundle.report import Report
from gpu_bundle.session import Session
from gpu_bundle.tune import run_tuning

PREFILL, DECODE, EIGHT, *_ = TARGET_CASES
CEILINGS = dict(device="G", bf16_instructions=True, f32_gflops=6e4, bf16_gflops=6e5, read_gbps=3e3)


def make_report(folder, **steps):
    """`steps` has the outcomes of each section."""
    hardware = {
        "ceilings": passed(**CEILINGS, bf16_method="wgmma"),
        "dense matmul": passed(dense_sustained_gflops=8e5),
    }
    return Report(folder, "abc123", {"hardware": hardware} | steps, list(TARGET_CASES))


def times(case, **milliseconds):
    return {case.step(s.replace("__", " ")): passed(median_ms=ms) for s, ms in milliseconds.items()}


def rows(report):
    lines = (line for line in report.markdown().splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def limits(timeout=600):
    return Limits(time.monotonic() + 600, timeout)


@pytest.mark.parametrize(
    ("goal", "ms", "floor_ms", "grouped_mm_ms", "met"),
    [
        (Goal(tflops=500), 2.0, None, None, True),
        (Goal(tflops=500), 2.1, None, None, False),
        (Goal(microseconds=35), 0.036, None, None, False),
        (Goal(over_floor=1.15), 1.1, 1, None, True),
        (Goal(over_floor=1.15), 1.2, 1, None, False),
        (Goal(over_floor=1.15), 1.1, None, None, None),
        (Goal(tflops=500, over_grouped_mm=2), 2.0, None, 3.9, False),
        (Goal(tflops=500, over_grouped_mm=2), 2.0, None, None, None),
        (Goal(tflops=500, over_grouped_mm=2), 2.1, None, None, False),
    ],
)
def test_every_part_of_a_goal_must_hold(goal, ms, floor_ms, grouped_mm_ms, met):
    assert goal.is_met(ms, 10**12, floor_ms, grouped_mm_ms) is met


def test_tables_set_times_beside_floors_peers_and_targets(tmp_path):
    ours = times(PREFILL, ours=4.4, ours__graph=4) | times(DECODE, ours=0.05)
    peers = times(PREFILL, grouped_mm=10, grouped_mm__graph=9, bmm=3.5, liger=6)
    peers[PREFILL.step("compiled")] = failed("no compiler")
    kernels = [("router", 0.004), ("route_2", 0.002), ("up", 0.03)]
    ours[DECODE.step("ours")].data["kernels"] = [dict(name=n, median_ms=ms) for n, ms in kernels]
    many = [dict(name=f"k{n}", median_ms=n) for n in range(12, 0, -1)]
    peers[PREFILL.step("liger kernels")] = passed(kernels=many)
    report = make_report(tmp_path, benchmark=ours, peers=peers)

    # 2.47 TFLOP at the higher ceiling; and 8 experts of 9.4 MB at 3 TB/s.
    prefill = ["3.092", "4.000", "618.5", "1.29x", "2.25x", "1.50x", "-"]
    decode = ["0.0252", "0.0500", "1.5", "1.99x", "-", "-", "0.0060"]
    each = ["4.400", "4.000", "10.000", "9.000", "3.500", "-", "6.000", "failed", "-"]
    for row in (
        [PREFILL.title, *prefill, "550 TFLOP/s, 2x grouped_mm", "yes"],
        [DECODE.title, *decode, "35 us", "no"],
        [PREFILL.title, *each],
        ["ours: `up`", "30.0"],
        ["liger: `2 others`", "3000.0"],
        ["liger: `all`", "78000.0"],
    ):
        assert row in rows(report)
    cases = json.loads(report.json())["cases"]
    assert [cases[case.title]["ours"]["met"] for case in (PREFILL, DECODE, EIGHT)] == [
        True,
        False,
        None,
    ]
    assert report.verdict == "passed"


def test_training_is_judged_by_its_step_or_by_its_backward_pass(tmp_path):
    step, backward = (case for case in TARGET_CASES if case.layer.training)
    launches = [("f_forward", "route"), ("f_forward", "up"), ("f_backward", "route_dot")]
    kernels = [dict(function=function, name=name, median_ms=0.1) for function, name in launches]
    ours = {
        step.step("ours"): passed(median_ms=4.8, backward_ms=1),
        backward.step("ours"): passed(
            median_ms=9, backward_ms=2.1, saved_bytes=203e6, kernels=kernels
        ),
        backward.step("ours graph"): passed(median_ms=9, backward_ms=2),
    }
    peers = {backward.step("liger"): passed(median_ms=5, backward_ms=4)}
    report = make_report(tmp_path, benchmark=ours, peers=peers)

    # The backward pass has 12 x 24576 x 8 x 1536 x 256 = 0.928 TFLOP.
    assert [backward.title, "203", "2.000", "463.9", "-", "-", "4.000", "231.9"] in rows(report)
    assert ["ours f_forward: `all`", "200.0"] in rows(report)
    cases = json.loads(report.json())["cases"]
    assert [cases[case.title]["ours"]["met"] for case in (step, backward)] == [False, True]
    assert cases[backward.title]["routing_ms"] == 0.1


def test_other_models_count_only_if_they_fail(tmp_path):
    assert make_report(tmp_path, models={"a": Outcome()}).verdict == "passed"
    assert make_report(tmp_path, models={"a": failed("")}).verdict == "failed"
    assert make_report(tmp_path, benchmark={"a": Outcome()}).verdict == "incomplete"


def test_a_step_is_given_up_after_slow_failures(tmp_path):
    report = make_report(tmp_path, peers={})
    seconds = iter([0.1, 60, 60])
    session = Session(None, limits(), report, tmp_path)
    session.for_each(
        "peers", "x", TARGET_CASES[:4], lambda _: Outcome(Status.FAILED, "", {}, next(seconds))
    )
    assert [o.status for o in report.sections["peers"].values()] == [Status.FAILED] * 3 + [
        Status.NOT_RUN
    ]


def test_a_peer_that_hangs_or_raises_is_a_result_and_starts_anew():
    with closing(PeerProcess("absent", rehearsal=True)) as process:
        assert "timed out" in process.ask(limits(timeout=0.01), "direct", DECODE).detail
        assert "KeyError: 'absent'" in process.ask(limits(), "direct", DECODE).detail
        assert process.ask(Limits(0, 1), "direct", DECODE).status is Status.NOT_RUN


def test_tuning_goes_on_without_plans_that_hang_or_fault(tmp_path):
    def tuner_report(status, error, **more):
        trial = {"plan": "wild", "status": status} | ({"reason": "bad address"} if error else {})
        stage = {"default": "tall", "best": "wide", "plans": [trial]}
        return json.dumps({"error": error, "stages": [stage]} | more)

    tuner = f"""case "$*" in
        *--tuning=*) echo '{{"median_ms": 0.031, "runs": 5, "target": "t", "kernels": [],
            "functions": []}}';;
        *=stuck*=wild*) echo '{tuner_report("excluded", None, tuned_ms=0.03, default_ms=0.036)}';;
        *=stuck*) echo '{tuner_report("faulted", "a fault")}'; exit 1;;
        *) printf 'stage\\n  stuck  ' >&2; exec sleep 600;;
        esac"""
    root = assemble(tmp_path, {"moe-import": "", "moe-run": tuner})
    report = make_report(tmp_path)
    run_tuning(
        Session(Tools(root / "bin", 1, "cuda"), limits(4), report, tmp_path), [DECODE, EIGHT]
    )
    first, second = (report.find(case, "tuning") for case in (DECODE, EIGHT))
    assert first.status is Status.FAILED and second.status is Status.PASSED
    assert first.detail.splitlines()[1:] == ["stuck hung", "wild faulted: bad address"]
    tuned = ["0.0310", "2.4", "1.23x", "35 us", "yes"]
    assert [DECODE.title, "0.0360", "0.0300", "1.20x", "no", *tuned] in rows(report)
