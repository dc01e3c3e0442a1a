"""The bundle's timed sections with the real tools and peers, on the emulator and the CPU."""

import json
import re

from bundles import assemble, run, statuses
from conftest import BIN

CASE = "--case=A3B, bf16, 8 tokens"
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


def test_a_wrong_layer_is_not_timed(tmp_path):
    other_weights = f'case "$1" in *.so) seed=--seed=7;; esac; exec "{BIN}/moe-run" "$@" $seed'
    bundle = assemble(tmp_path, {"moe-run": other_weights})
    _, report, markdown = run(bundle, "benchmark", CASE, status=1)
    expected = {"check": "failed", "ours": "not run", "ours graph": "not run"}
    assert statuses(report, "benchmark") == expected
    assert "8 of 8 rows differ from the CPU's" in markdown
