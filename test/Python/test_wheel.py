"""The wheel, built from build/ and installed where nothing else is."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
from conftest import run_command
from small_layer import LAYER

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
SYSTEM_LIBRARIES = r"ld-linux.*|lib(c|m|dl|pthread|rt|gcc_s|stdc\+\+)\.so.*"


def read_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def test_the_wheel_needs_nothing_else_and_can_be_moved(tmp_path):
    run_command([*PIP, "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, ROOT])
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    assert {"moe_mlir/py.typed", "moe_mlir/_runtime.pyi"} <= sizes.keys()
    assert sum(sizes.values()) < 1.1 * sizes["moe_mlir/lib/libmoe-compiler.so.1"]

    first, moved, home = tmp_path / "first", tmp_path / "moved away", tmp_path / "home"
    run_command([sys.executable, "-m", "venv", "--without-pip", first])
    run_command([*PIP, "--python", first / "bin/python", "install", "--no-index", wheel])
    [packages] = first.glob("lib/python*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    binaries = [*packages.glob("moe_mlir/**/*.so*"), packages / "moe_mlir/bin/moe-tools"]
    for binary in binaries:
        entries = run_command(["readelf", "--dynamic", binary]).stdout
        assert all(path.startswith("$ORIGIN") for path in re.findall(r"path: \[(.*)]", entries))
        for name in re.findall(r"Shared library: \[(.*)]", entries):
            assert re.fullmatch(SYSTEM_LIBRARIES, name) or f"moe_mlir/lib/{name}" in sizes

    home.mkdir()

    def run_bare(*command, status=0):
        return run_command(["env", "-i", "-C", home, "PATH=", f"HOME={home}", *command], status)

    (home / "layer.mlir").write_text(LAYER)
    assert "moe.dispatch" in run_bare(first / "bin/moe-opt", "layer.mlir").stdout
    assert "mixtral" in run_bare(first / "bin/moe-import", "--list").stdout
    run_bare(first / "bin/moe-compile", ROOT / "examples/train.mlir", "-o", "train.so")
    run_bare(
        first / "bin/moe-run", "train.so", "--function=model", "--random", "--tokens=5", "--check"
    )

    first.rename(moved)
    assert run_bare(moved / "bin/python", "-c", read_example()).stdout == "(5, 64)\n"
    assert list(home.glob(".cache/moe-mlir/*.moe"))
    shutil.rmtree(moved)


def test_a_build_names_the_toolchain_that_it_lacks(tmp_path):
    """Neither CMake nor Ninja is on the path."""
    for name in ("bash", "cat", "grep"):
        (tmp_path / name).symlink_to(shutil.which(name))
    errors = run_command([ROOT / "cmake/setup.sh", "check"], 1, env={"PATH": str(tmp_path)}).stderr
    assert "apt-get install" in errors
    assert "libmlir-22-dev" in errors
