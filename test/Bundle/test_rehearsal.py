"""The bundle's timed sections with the real tools and peers, on the emulator and the CPU."""

import json
import re

import numpy as np
import pytest
from bundles import assemble, run, statuses
from conftest import BIN
from gpu_bundle.check import find_gradient_fault

CASE = "--case=A3B, bf16, 8 tokens"
TRAINING = "--case=24576 tokens, training"
TITLE = "Qwen3-30B-A3B in miniature, bf16, 8 tokens"


def test_a_case_goes_through_every_step_and_gets_no_time(tmp_path):
    bundle = assemble(tmp_path, {})
    # Inductor would take a minute to compile for the CPU.
    options = [CASE, "--peers", "grouped_mm", "bmm", "liger", "--jobs=1", "--timeout=300"]
    _, report, markdown = run(
        bundle, "benchmark", "peers", "tune", *options, status=0, arch="sm_90a"
    )
    steps = {
        "hardware": ["ceilings"],
        "benchmark": ["check", "ours", "ours graph"],
        "peers": ["compiling", "liger", "liger kernels"]
        + [peer + way for peer in ("grouped_mm", "bmm") for way in ("", " graph", " kernels")],
        "tune": ["tuning", "tuned", "tuned graph"],
    }
    for section, names in steps.items():
        assert statuses(report, section) == dict.fromkeys(names, "passed"), markdown
    ours = report["sections"]["benchmark"][f"{TITLE}: ours"]["data"]
    assert ours["target"] == "cuda:sm_90a"
    assert any("route" in kernel["name"] for kernel in ours["kernels"])
    assert json.loads((bundle / "report/tuning.json").read_text())["choices"]
    assert "The device was emulated" in markdown
    assert not re.search("_ms|flop|gbps| ms", markdown + json.dumps(report), re.I)


def test_a_training_step_is_checked_and_run_beside_its_peers(tmp_path):
    # Triton's interpreter would take a minute over Liger's backward pass.
    options = [TRAINING, "--peers", "grouped_mm", "bmm", "--jobs=1", "--timeout=300"]
    _, report, markdown = run(assemble(tmp_path, {}), "benchmark", "peers", *options, status=0)
    steps = ["compiling", "grouped_mm", "grouped_mm kernels"]
    assert statuses(report, "peers") == dict.fromkeys(steps, "passed"), markdown
    assert set(statuses(report, "benchmark").values()) == {"passed"}


@pytest.mark.parametrize(
    ("name", "row", "value"), [("grad.x", 1, 1), ("grad.x", 2, 0), ("grad.w", 0, np.nan)]
)
def test_a_wrong_gradient_is_found_even_outside_the_compared_rows(name, row, value):
    expected = {"grad.x": np.ones((2, 3)), "grad.w": np.zeros((2, 3))}
    results = {"grad.x": np.outer([1, 0, 1], np.ones(3)), "grad.w": np.zeros((2, 3))}
    assert find_gradient_fault(results, expected, [0, 2], 0.03) is None
    results[name][row] = value
    assert find_gradient_fault(results, expected, [0, 2], 0.03).startswith(name)


def test_a_wrong_layer_is_not_timed(tmp_path):
    other_weights = f'case "$1" in *.so) seed=--seed=7;; esac; exec "{BIN}/moe-run" "$@" $seed'
    bundle = assemble(tmp_path, {"moe-run": other_weights})
    _, report, markdown = run(bundle, "benchmark", CASE, status=1)
    expected = {"check": "failed", "ours": "not run", "ours graph": "not run"}
    assert statuses(report, "benchmark") == expected
    assert "8 of 8 rows differ from the CPU's" in markdown
