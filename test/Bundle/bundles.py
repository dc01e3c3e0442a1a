"""Lays out a bundle without packing one, and runs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import BIN

TOOLS = Path(__file__).parents[2] / "tools"


def assemble(folder, scripts):
    """Shell scripts by name stand in for those tools, and the rest are the real ones."""
    root = folder / "a bundle"
    for name in ("bin", "lib", "python", "tools", "test/Integration"):
        (root / name).mkdir(parents=True)
    for name, script in scripts.items():
        (root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / "bin" / name).chmod(0o755)
    for name in {"moe-ceilings", "moe-compile", "moe-import", "moe-run"} - scripts.keys():
        (root / "bin" / name).symlink_to(BIN / name)
    for package in ("bench", "gpu-bundle/gpu_bundle"):
        (root / "tools" / Path(package).name).symlink_to(TOOLS / package)
    shutil.copy(TOOLS / "gpu-bundle" / "run", root)
    (root / "REVISION").write_text("abc123\n")
    return root


def run(bundle, *arguments, status, arch="sm_80", gpus=1):
    """Gives standard error, and the report as JSON and as Markdown. No `arch` means no GPU."""
    emulator = [BIN / "moe-emulate", "--arch", arch, f"--gpus={gpus}"]
    launcher = emulator if arch else ["env", "CUDA_VISIBLE_DEVICES="]
    command = [*launcher, sys.executable, bundle / "run", *arguments]
    process = subprocess.run(command, cwd=bundle, capture_output=True, text=True, timeout=600)
    data, markdown = ((bundle / f"report/report.{kind}").read_text() for kind in ("json", "md"))
    assert process.returncode == status, process.stderr + markdown
    return process.stderr, json.loads(data), markdown


def statuses(report, section):
    """By the last part of each name: the test's function, or the case's step."""
    checks = report["sections"][section]
    return {name.split("::")[-1].split(": ")[-1]: each["status"] for name, each in checks.items()}
