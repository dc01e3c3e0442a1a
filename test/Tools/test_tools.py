"""What moe-compile and moe-run do around a layer: files, options and errors."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import BIN
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

EXPERTS, HIDDEN, WIDTH = 5, 64, 24

# y[t] = the sum of w[e] @ x[t] over the token's two experts.
LAYER = """
func.func @layer(%x: tensor<?x64xf32> {moe.name = "x"},
                 %ids: tensor<?x2xi32> {moe.name = "ids"},
                 %w: tensor<5x24x64xf32> {moe.name = "w"})
    -> (tensor<?x24xf32> {moe.name = "y"}, tensor<5xi32> {moe.name = "counts"}) {
  // A comment, for line endings to end.
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 5 : tensor<?x64xf32>, tensor<?x2xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x64xf32>, tensor<5x24x64xf32>
  %y = moe.combine %out at %slots : tensor<?x24xf32>, tensor<?x2xi32>
  return %y, %counts : tensor<?x24xf32>, tensor<5xi32>
}
"""

# The same, with a router's choices and weights.
ROUTED_LAYER = """
func.func @layer(%x: tensor<?x64xf32>, %router: tensor<64x5xf32>, %w: tensor<5x24x64xf32>)
    -> tensor<?x24xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %c0 : tensor<?x64xf32>
  %zeros = tensor.splat %zero[%tokens] : tensor<?x5xf32>
  %logits = linalg.matmul ins(%x, %router : tensor<?x64xf32>, tensor<64x5xf32>)
      outs(%zeros : tensor<?x5xf32>) -> tensor<?x5xf32>
  %ids, %weights = moe.gate %logits top_k 2 : tensor<?x5xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 5 : tensor<?x64xf32>, tensor<?x2xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x64xf32>, tensor<5x24x64xf32>
  %y = moe.combine %out at %slots weights %weights
      : tensor<?x24xf32>, tensor<?x2xi32>, tensor<?x2xf32>
  return %y : tensor<?x24xf32>
}
"""


def write(path, text):
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def save(path, **arrays):
    save_file(arrays, path)
    return path


def project(x, ids, w):
    return np.einsum("...jnk,...k->...n", w[ids].astype(float), x.astype(float))


@pytest.fixture(scope="module")
def module(tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("module")
    tool("moe-compile", write(folder / "layer.mlir", LAYER), "-o", folder / "layer.so")
    return folder / "layer.so"


@pytest.fixture
def arrays():
    """Small integers, so that sums are exact in any order."""
    rng = np.random.default_rng(0)
    return {
        "x": rng.integers(-4, 5, (6, HIDDEN)).astype(np.float32),
        "ids": rng.integers(0, EXPERTS, (6, 2)).astype(np.int32),
        "w": rng.integers(-4, 5, (EXPERTS, WIDTH, HIDDEN)).astype(np.float32),
    }


@pytest.fixture
def run(tool, module, tmp_path):
    """Runs a layer and returns its results, or with `error` checks that it writes none."""

    def run(*args, layer=module, error=None, **inputs):
        output = tmp_path / "out.safetensors"
        output.unlink(missing_ok=True)
        if inputs:
            args = (*args, "--inputs", save(tmp_path / "in.safetensors", **inputs))
        process = tool("moe-run", layer, "--output", output, *args, status=int(bool(error)))
        if not error:
            return load_file(output)
        assert error in process.stderr
        assert not output.exists()

    return run


def test_compiles_from_and_to_pipes(module):
    process = subprocess.run(
        [BIN / "moe-compile", "-"], input=LAYER.encode(), capture_output=True, check=True
    )
    assert process.stdout == module.read_bytes()


def test_reads_bytecode_and_windows_text_as_clean_text(tool, module, tmp_path):
    clean = module.with_suffix(".mlir")
    windows = write(tmp_path / "windows.mlir", "\ufeff" + LAYER.replace("\n", "\r\n"))
    tool("moe-opt", clean, "--emit-bytecode", "-o", tmp_path / "layer.mlirbc")
    for path in [windows, tmp_path / "layer.mlirbc"]:
        tool("moe-compile", path, "-o", tmp_path / "layer.so")
        assert (tmp_path / "layer.so").read_bytes() == module.read_bytes()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (LAYER.replace("moe.combine", "moe.combin"), [], "layer.mlir:9:8: error"),
        (b"\x10\0\0\0\0\0\0\0{}", [], "is neither UTF-8 text nor MLIR bytecode"),
        (LAYER, ["--target", "tpu"], "tpu"),
        (LAYER, ["--emit=ptx"], "cannot compile for target 'cpu'"),
    ],
    ids=["typo", "binary", "target", "ptx"],
)
def test_failed_compilation_keeps_the_old_output(tool, tmp_path, source, options, message):
    layer, output = write(tmp_path / "layer.mlir", source), write(tmp_path / "layer.so", "old")
    assert message in tool("moe-compile", layer, "-o", output, *options, status=1).stderr
    assert output.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_names_bad_paths(tool, module, tmp_path):
    layer, absent = write(tmp_path / "layer.mlir", LAYER), tmp_path / "absent" / "file"
    assert f"cannot read '{absent}'" in tool("moe-compile", absent, status=1).stderr
    assert f"cannot write '{absent}'" in tool("moe-compile", layer, "-o", absent, status=1).stderr
    assert "would replace" in tool("moe-compile", layer, "-o", layer, status=1).stderr
    assert "would replace" in tool("moe-run", layer, "--output", layer, status=1).stderr
    assert str(absent) in tool("moe-run", module, "--weights", absent, status=1).stderr


@pytest.mark.parametrize("options", [[], ["--in-place"], ["--threads", 3]])
def test_binds_by_name_from_both_files(run, arrays, tmp_path, options):
    weights = save(tmp_path / "weights.safetensors", w=arrays["w"], x=-arrays["x"])
    results = run("--weights", weights, *options, x=arrays["x"], ids=arrays["ids"])
    np.testing.assert_array_equal(results["y"], project(**arrays))


def test_stacks_and_packs_more_experts_than_are_staged_at_once(run, tmp_path):
    layer = LAYER.replace("x24x", "x24000x").replace('"w"', '"experts.{}.w"')
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 5, (3, HIDDEN)).astype(np.float32)
    ids = np.int32([[0, 1], [2, 3], [4, 4]])
    w = rng.integers(-4, 5, (EXPERTS, 24000, HIDDEN), np.int8).astype(np.float16)
    save(tmp_path / "model.safetensors", **{f"experts.{e}.w": w[e] for e in range(EXPERTS)})
    results = run("--weights", tmp_path, layer=write(tmp_path / "layer.mlir", layer), x=x, ids=ids)
    np.testing.assert_array_equal(results["y"], project(x, ids, w))


def test_gives_results_their_batch_back(run, arrays):
    arrays |= {"x": arrays["x"].reshape(2, 3, -1), "ids": arrays["ids"].reshape(2, 3, -1)}
    results = run(**arrays)
    np.testing.assert_array_equal(results["y"], project(**arrays))
    assert results["counts"].shape == (EXPERTS,)


def test_converts_types_on_loading(run, arrays):
    types = {"x": bfloat16, "ids": np.int64, "w": np.float64}
    results = run(**{name: array.astype(types[name]) for name, array in arrays.items()})
    np.testing.assert_array_equal(results["y"], project(**arrays))


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("x", np.zeros((6, 64)), "'x' is F64, but the layer takes F32; an activation is never"),
        ("x", np.zeros((6, 64), np.int32), "'x' is I32, but the layer takes F32"),
        ("x", np.zeros((2, 3, 32), np.float32), "shape [2, 3, 32], but the layer takes [?, 64]"),
        ("x", np.zeros(64, np.float32), "'x' has shape [64], but the layer takes [?, 64]"),
        ("w", np.zeros((5, 64, 24), np.float32), "[5, 64, 24], but the layer takes [5, 24, 64]"),
        ("ids", np.zeros((7, 2), np.int32), "the 7 rows of argument 'ids'"),
        ("ids", np.full((6, 2), 2**32 + 1), "'ids' is 4294967297, which is out of range for I32"),
        ("ids", np.full((6, 2), 5, np.int32), "an expert id of 5 is out of range"),
    ],
)
def test_names_a_wrong_tensor(run, arrays, name, array, message):
    run(error=message, **arrays | {name: array})


def test_names_a_missing_tensor(run, arrays):
    run(error="nothing gives tensor 'x'")
    run(error="tensor 'w' is not in", x=arrays["x"], ids=arrays["ids"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens 3", "--tokens needs --random"),
        ("--random", "--random needs --tokens for the rows of 'x'"),
        ("--random --tokens -1", "cannot be negative"),
        ("--random --tokens 4000000000000", "rows, but the limit is"),
        ("--threads 0", "must be from 1 to 4096"),
        ("--json", "--json needs --benchmark"),
        ("--benchmark --repeat 0", "at least 1"),
        ("--weights=", "--weights is empty"),
        ("--function other", "no function 'other', only 'layer'"),
        ("--target cuda", "but --target is cuda"),
        ("--graph", "--graph needs a CUDA target"),
        ("--tuning file", "is compiled already; give --tuning to moe-compile"),
        ("--tune file", "--tune cannot go with --output"),
        ("--exclude-plan any", "--exclude-plan needs --tune"),
    ],
)
def test_refuses_wrong_options(run, options, message):
    run(*options.split(), error=message)


def test_refuses_what_cannot_fit_in_memory(run, tmp_path):
    layer = write(tmp_path / "layer.mlir", LAYER.replace("x24x", "x65536x"))
    run("--random", "--tokens", 10**8, layer=layer, error="GB of host memory, but only")


def test_refuses_a_truncated_module(run, module, tmp_path):
    run(layer=write(tmp_path / "cut.so", module.read_bytes()[:2000]), error="truncated")


def test_a_module_knows_its_instruction_set(run, tool, module, arrays, tmp_path):
    options = ["--random", "--tokens", 1, "--benchmark", "--repeat", 1, "--json"]
    target = json.loads(tool("moe-run", module, *options).stdout)["target"]
    assert target.startswith("cpu:")
    tool("moe-compile", module.with_suffix(".mlir"), "--target", target, "-o", tmp_path / "same.so")
    assert (tmp_path / "same.so").read_bytes() == module.read_bytes()
    run("--target", target, **arrays)
    other = "cpu:neon" if target == "cpu:avx2" else "cpu:avx2"
    run("--target", other, error=f"was compiled for {target}, but --target is {other}")


def test_chooses_among_functions(run, arrays, tmp_path):
    other = LAYER.replace("@layer", "@other").replace('"y"', '"z"')
    layer = write(tmp_path / "layer.mlir", LAYER + other)
    run(layer=layer, error="name one of 'layer', 'other'")
    assert "z" in run("--function", "other", layer=layer, **arrays)


def test_random_values_depend_on_the_seed_alone(run):
    def draw(*options):
        return run("--random", "--tokens", 9000, *options)["y"]

    np.testing.assert_array_equal(draw("--threads", 1), draw("--threads", 3))
    assert (draw() != draw("--seed", 1)).mean() > 0.99


def test_random_values_are_scaled_and_spread(run):
    results = run("--random", "--tokens", 5000)
    # Two experts of unit variance, which are the same one for a fifth of the tokens.
    assert results["y"].var() == pytest.approx(2.4, rel=0.15)
    assert results["counts"] == pytest.approx([2000] * EXPERTS, rel=0.1)


def test_random_fills_in_only_what_no_file_holds(run, arrays):
    results = run("--random", ids=arrays["ids"])
    assert list(results["counts"]) == list(np.bincount(arrays["ids"].ravel(), minlength=EXPERTS))
    run("--random", "--tokens", 7, ids=arrays["ids"], error="the files hold 6 tokens")


def test_random_does_not_guess_integers(run, tmp_path):
    layer = LAYER.replace("groups %counts", "groups %given").replace(
        "@layer(", '@layer(%given: tensor<5xi32> {moe.name = "given"}, '
    )
    layer = write(tmp_path / "layer.mlir", layer)
    run("--random", "--tokens", 2, layer=layer, error="valid in 'given', so --random cannot")


def test_check_follows_the_routing_of_a_compiled_module(moe_run, tool, tmp_path):
    layer, module = write(tmp_path / "routed.mlir", ROUTED_LAYER), tmp_path / "routed.so"
    tool("moe-compile", layer, "--target", moe_run.target, "-o", module)
    assert "result0" in moe_run.command(module, "--random", "--tokens", 9, "--check").stdout


def test_check_fails_a_module_that_differs_from_its_source(run, tool, tmp_path):
    layer = ROUTED_LAYER.replace("top_k 2", "top_k 2 scale 2.5")
    module = tmp_path / "layer.so"
    tool("moe-compile", write(tmp_path / "layer.mlir", layer), "-o", module)
    write(module, module.read_bytes().replace(b"scale 2.5", b"scale 2.6"))
    run("--random", "--tokens", 9, "--check", layer=module, error="do not match the reference")


def test_benchmark_prints_one_json_object(moe_run):
    options = ["--random", "--tokens", 3, "--threads", 2, "--check", "--repeat", 4]
    process = moe_run.command(LAYER, *options, "--benchmark", "--json")
    report = json.loads(process.stdout)
    assert (report["runs"], report["tokens"], report["threads"]) == (4, 3, 2)
    assert report["target"].startswith(moe_run.target)
    assert report["median_ms"] >= report["min_ms"] > 0
    assert report["compile_ms"] > 0 and report["workspace_bytes"] > 0
    emulated = "emulated" in report["device"]
    assert report["emulated"] == emulated == ("no GPU time" in process.stderr)


def test_names_a_missing_gpu(tmp_path):
    process = subprocess.run(
        [BIN / "moe-run", write(tmp_path / "layer.mlir", LAYER), "--target", "cuda"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert "CUDA needs" in process.stderr


def test_weights_are_in_memory_once(tmp_path):
    # A child's peak starts from its parent's, so the parent has to be small.
    script = (
        "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )

    def measure_peak(width):
        layer = write(tmp_path / "layer.mlir", ROUTED_LAYER.replace("x24x", f"x{width}x"))
        command = [BIN / "moe-run", layer, "--random", "--tokens", "1", "--check"]
        return int(subprocess.check_output([sys.executable, "-c", script, *command]).split()[-1])

    width = 2**18
    assert measure_peak(width) - measure_peak(WIDTH) < 1.5 * EXPERTS * width * HIDDEN * 4


def test_c_example(moe_run, tool, tmp_path):
    def fill(seed, *shape):
        return ((np.arange(np.prod(shape)) ** 2 + seed) % 31 - 15).reshape(shape) / 32

    x, router, w = fill(0, 2, HIDDEN), fill(1, HIDDEN, EXPERTS), fill(2, EXPERTS, WIDTH, HIDDEN)
    scores = np.exp(x @ router)
    scores /= scores.sum(axis=1, keepdims=True)
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :2]
    expected = np.einsum("tj,tjnk,tk->tn", np.take_along_axis(scores, ids, 1), w[ids], x)

    layer, module = write(tmp_path / "layer.mlir", ROUTED_LAYER), tmp_path / "layer.so"
    tool("moe-compile", layer, "--target", moe_run.target, "-o", module)
    printed = np.array(moe_run.tool("run_layer", module, 2).stdout.split(), float)
    np.testing.assert_allclose(printed, expected.ravel(), atol=1e-5)


def test_runtime_exports_only_its_api_and_links_no_llvm():
    def inspect(*command):
        return subprocess.check_output([*command, BIN.parent / "lib/libmoe-runtime.so"], text=True)

    symbols = inspect("nm", "--dynamic", "--defined-only", "--just-symbols").split()
    assert {symbol[:3].lower() for symbol in symbols} == {"moe"}
    libraries = [line.split()[0] for line in inspect("ldd").splitlines()]
    assert "libgomp.so.1" in libraries
    assert not any("LLVM" in name or "cuda" in name for name in libraries)
