"""Fixtures that run the command-line tools, on the CPU and on CUDA.

Tools come from $MOE_BIN, by default build/bin. CUDA tests run on the emulator, or on the
machine's GPU if MOE_REAL_GPU=1. For the target `cuda`, $MOE_EMULATED_ARCH chooses the emulated GPU.
"""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, the name "bfloat16")
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

BIN = Path(os.environ.get("MOE_BIN") or Path(__file__).parents[1] / "build" / "bin").resolve()
REAL_GPU = os.environ.get("MOE_REAL_GPU") == "1"
# Beside a GPU, the few tests that still need the emulator have been compiled for that GPU.
EMULATED_ARCH = os.environ.get("MOE_EMULATED_ARCH", "sm_90a" if REAL_GPU else "sm_80")


def run_tool(name, *args, status=0, emulate=None):
    """Runs a tool, checks its exit status and returns the finished process.

    `emulate` is a tuple of options for moe-emulate.
    """
    command = [BIN / name, *map(str, args)]
    if emulate is not None:
        command = [BIN / "moe-emulate", *map(str, emulate), *command]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == status, f"{command}\n{process.stdout}\n{process.stderr}"
    return process


@dataclass
class Runner:
    """Runs layers with moe-run on one target, keeping their files in `folder`."""

    target: str
    folder: Path
    emulator_options: tuple = ()

    def tool(self, name, *args, status=0):
        """Runs any tool where it can see the target's device."""
        emulate = None
        if self.target.startswith("cuda") and not REAL_GPU:
            arch = self.target.partition(":")[2] or EMULATED_ARCH
            emulate = ("--arch", arch, *self.emulator_options)
        return run_tool(name, *args, status=status, emulate=emulate)

    def command(self, layer, *args, status=0):
        """Runs moe-run on `layer`, which is a path or IR text, and returns the process."""
        if isinstance(layer, str):
            text, layer = layer, self.folder / "layer.mlir"
            layer.write_text(text)
        return self.tool("moe-run", layer, "--target", self.target, *args, status=status)

    def save(self, name, arrays):
        path = self.folder / f"{name}.safetensors"
        save_file({key: np.asarray(value, order="C") for key, value in arrays.items()}, path)
        return path

    def __call__(self, layer, inputs, *args, weights=None):
        """Maps named arrays to the layer's named results. `weights` is a path, or more arrays."""
        if isinstance(weights, dict):
            weights = self.save("weights", weights)
        if weights is not None:
            args = (*args, "--weights", weights)
        output = self.folder / "output.safetensors"
        output.unlink(missing_ok=True)
        self.command(layer, "--inputs", self.save("inputs", inputs), "--output", output, *args)
        return load_file(output)


@pytest.fixture(scope="session")
def tool():
    """`tool("moe-opt", *args, status=0)`, for commands that need no device."""
    return run_tool


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    return request.param


@pytest.fixture
def moe_run(target, tmp_path):
    """`moe_run(layer, {"x": x}, "--in-place", weights=...)["y"]`, once for each target."""
    return Runner(target, tmp_path)
