"""Configures lit. The build's lit.site.cfg.py supplies the paths and loads this."""

# lit defines `config` before it runs this file.
# ruff: noqa: F821

import os

import lit.formats

config.name = "MoE"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(config.moe_binary_dir, "test")

config.environment["PATH"] = os.pathsep.join(
    [os.path.join(config.moe_binary_dir, "bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
# The checkout's path may hold spaces.
paths = ["%s", "%S", "%t", "%{source}", "%{build}"]
config.substitutions += [(path, f'"{path}"') for path in paths]
config.substitutions += [
    ("%{source}", os.path.dirname(config.test_source_root)),
    ("%{build}", config.moe_binary_dir),
    ("%{runner_utils}", os.path.join(config.llvm_library_dir, "libmlir_runner_utils.so")),
    ("%{c_runner_utils}", os.path.join(config.llvm_library_dir, "libmlir_c_runner_utils.so")),
]
