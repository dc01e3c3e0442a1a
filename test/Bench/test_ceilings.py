"""moe-ceilings runs, chooses instructions that the device has, and refuses bad options."""

import json
import subprocess

import pytest


def test_each_ceiling_is_measured(moe_run):
    process = moe_run.tool("moe-ceilings", "--target", moe_run.target, "--smoke-test", "--json")
    ceilings = json.loads(process.stdout)
    assert min(ceilings[key] for key in ("f32_gflops", "bf16_gflops", "read_gbps")) > 0
    assert ceilings["device"]


def test_bf16_instructions_are_those_of_the_cpu(tool):
    with open("/proc/cpuinfo") as info:
        has_bf16 = not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read().split())
    ceilings = json.loads(tool("moe-ceilings", "--smoke-test", "--json", "--threads", 3).stdout)
    assert (ceilings["bf16_instructions"], ceilings["threads"]) == (has_bf16, 3)
    assert ceilings["bf16_gflops"] >= ceilings["f32_gflops"]


def test_kernels_assemble_without_spills(tool, tmp_path):
    source = tmp_path / "ceilings.ptx"
    source.write_text(tool("moe-ceilings", "--print-ptx").stdout)
    command = ["ptxas", "-arch=sm_80", "-v", source, "-o", tmp_path / "ceilings.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == source.read_text().count(".entry") == 4


def test_no_gpu_is_an_error(tool, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = tool("moe-ceilings", "--target", "cuda", status=1)
    assert "CUDA needs" in process.stderr
    assert not process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threads", "0"], "--threads must be from 1 to 1024, not '0'"),
        (["--threads", "2x"], "not '2x'"),
        (["--target", "tpu"], "--target must be cpu or cuda, not 'tpu'"),
        (["--fast"], "--fast"),
        (["cpu"], "unexpected argument 'cpu'"),
    ],
)
def test_bad_options_are_named(tool, arguments, message):
    assert message in tool("moe-ceilings", *arguments, status=1).stderr
