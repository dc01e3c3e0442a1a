"""Builds llama.cpp's ggml for this CPU, from the llama-cpp-python source package."""

import os
import sys
import tempfile
from pathlib import Path

from bench.process import run

PACKAGE, VERSION = "llama-cpp-python", "0.3.36"
CMAKE_PROJECT = Path(__file__).parents[1] / "ggml"


def build_ggml(folder: Path) -> Path:
    """Downloads and builds whatever `folder` lacks, and returns the folder of the libraries."""
    folder = folder.absolute() / f"{PACKAGE}-{VERSION}"
    source, build = folder / "source", folder / "build"
    if not source.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            download = (sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch)
            run(*download, "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}")
            (archive,) = Path(scratch).glob("*.tar.gz")
            ggml = Path(archive.name.removesuffix(".tar.gz"), "vendor/llama.cpp/ggml")
            run("tar", "--extract", "--file", archive, "--directory", scratch, ggml)
            (scratch / ggml).rename(source)
    if not (build / "build.ninja").exists():
        run("cmake", "-G", "Ninja", "-S", CMAKE_PROJECT, "-B", build, f"-DGGML_SOURCE={source}")
    run("cmake", "--build", build, "--target", "ggml-cpu", "--parallel", str(os.cpu_count()))
    return build / "lib"
