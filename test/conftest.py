"""Fixtures that run the command-line tools, on the CPU and on CUDA.

Tools come from $MOE_BIN, by default build/bin. CUDA tests run on the emulator, or on the
machine's GPU if MOE_REAL_GPU=1. For the target `cuda`, $MOE_EMULATED_ARCH chooses the emulated GPU.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, the name "bfloat16")
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

BIN = Path(os.environ.get("MOE_BIN") or Path(__file__).parents[1] / "build" / "bin").resolve()
REAL_GPU = os.environ.get("MOE_REAL_GPU") == "1"
# Beside a GPU, the few tests that still need the emulator have been compiled for that GPU.
EMULATED_ARCH = os.environ.get("MOE_EMULATED_ARCH", "sm_90a" if REAL_GPU else "sm_80")


MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
# Shared memory and loopback alone, which also spares Open MPI its search for networks. It would
# wait a second before it kills the other ranks of one that has failed.
MPI_SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "HWLOC_COMPONENTS": "-gl,-opencl,-pci,-linuxio",
    "HWLOC_PLUGINS_PATH": "",
}


def run_command(command, status=0, timeout=600, env=None):
    """Runs a command and checks its exit status, unless `status` is None."""
    command = list(map(str, command))
    with subprocess.Popen(
        command,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            output = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            child.terminate()  # A launcher then ends its ranks.
            pytest.fail("\n".join([f"{command} timed out", *child.communicate(timeout=30)]))
    assert status in (None, child.returncode), "\n".join([" ".join(command), *output])
    return subprocess.CompletedProcess(command, child.returncode, *output)


def run_tool(name, *args, status=0, emulate=None):
    """Runs a tool, checks its exit status and returns the finished process.

    `emulate` is a tuple of options for moe-emulate.
    """
    command = [BIN / name, *map(str, args)]
    if emulate is not None:
        command = [BIN / "moe-emulate", *map(str, emulate), *command]
    return run_command(command, status)


@dataclass
class Runner:
    """Runs layers with moe-run on one target, keeping their files in `folder`."""

    target: str
    folder: Path
    emulator_options: tuple = ()

    def get_arch(self):
        return self.target.partition(":")[2] or EMULATED_ARCH

    def tool(self, name, *args, status=0):
        """Runs any tool where it can see the target's device."""
        emulate = None
        if self.target.startswith("cuda") and not REAL_GPU:
            emulate = ("--arch", self.get_arch(), *self.emulator_options)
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


@dataclass
class Launcher(Runner):
    """Runs tools on `ranks` ranks under mpirun: over MPI for the CPU, and over NCCL for CUDA."""

    ranks: int = 1
    timeout: float = 120

    def on(self, ranks):
        return replace(self, ranks=ranks)

    def start(self, *command, status=0, env=None):
        """Runs any command where it can see a device for each rank."""
        if self.target.startswith("cuda") and REAL_GPU:
            gpus = run_command(["nvidia-smi", "-L"]).stdout.count("GPU ")
            if gpus < self.ranks or not shutil.which("mpirun"):
                pytest.skip(f"needs mpirun and {self.ranks} GPUs")
        elif self.target.startswith("cuda"):
            options = ("--arch", self.get_arch(), "--gpus", self.ranks, *self.emulator_options)
            command = (BIN / "moe-emulate", *options, *command)
        return run_command(command, status, self.timeout, MPI_SETTINGS | (env or {}))

    def tool(self, name, *args, status=0):
        """Only moe-run is started on every rank."""
        if name != "moe-run":
            return super().tool(name, *args, status=status)
        return self.start(*MPIRUN, "-n", self.ranks, BIN / name, *args, status=status)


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


@pytest.fixture
def launcher(target, tmp_path):
    """`launcher.on(4)(layer, {"x": x}, "--expert-parallel", 4)["y"]`, once for each target."""
    return Launcher(target, tmp_path)
