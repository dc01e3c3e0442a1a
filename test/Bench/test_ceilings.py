"""moe-ceilings runs, chooses instructions that the device has, and refuses bad options."""

import json
import subprocess

import pytest
from conftest import BIN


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


@pytest.mark.parametrize(("arch", "method"), [("sm_80", "mma.sync"), ("sm_90a", "wgmma")])
def test_each_gpu_uses_its_fastest_matrix_instruction(tool, arch, method):
    command = [BIN / "moe-ceilings", "--target", "cuda", "--smoke-test", "--json"]
    assert json.loads(tool("moe-emulate", "--arch", arch, *command).stdout)["bf16_method"] == method


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_kernels_assemble_without_spills_or_stalls(tool, tmp_path, arch):
    source = tmp_path / "ceilings.ptx"
    source.write_text(tool("moe-ceilings", "--print-ptx", arch).stdout)
    command = ["ptxas", f"-arch={arch}", "-v", source, "-o", tmp_path / "ceilings.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert log.count(" 0 bytes spill stores") == source.read_text().count(".entry") == 4
    assert "C75" not in log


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
        (["--print-ptx", "sm_70"], "--print-ptx must be sm_80 or sm_90a, not 'sm_70'"),
        (["--fast"], "--fast"),
        (["cpu"], "unexpected argument 'cpu'"),
    ],
)
def test_bad_options_are_named(tool, arguments, message):
    assert message in tool("moe-ceilings", *arguments, status=1).stderr
