"""How moe-run and the runtime treat functions that follow one another. These are hand-written."""

import json

import numpy as np
import pytest
from conftest import Runner, run_tool
from safetensors.numpy import load_file

# The second function doubles each row of the first again, and adds to two gradients.
STEP = """
!rows = tensor<?x4xf32>
!weights = tensor<3x4x4xf32>
func.func @f_forward(%x: !rows {moe.name = "x"}, %ids: tensor<?x2xi64> {moe.name = "ids"},
                     %w: !weights {moe.name = "e.{}.w"}, %s: tensor<f32> {moe.name = "s"})
    -> (!rows {moe.name = "y"}, !rows {moe.name = "saved.0"}, tensor<3xi32> {moe.name = "saved.1"},
        tensor<?x2xi32> {moe.name = "saved.2"}) {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 3 : !rows, tensor<?x2xi64>
  %y = moe.expert_matmul %rows, %w groups %counts : !rows, !weights
  return %y, %rows, %counts, %slots : !rows, !rows, tensor<3xi32>, tensor<?x2xi32>
}
func.func @f_backward(%slots: tensor<?x2xi32> {moe.name = "saved.2"},
                      %w: !weights {moe.name = "e.{}.w"}, %dy: !rows {moe.name = "grad.y"},
                      %counts: tensor<3xi32> {moe.name = "saved.1"},
                      %sum: !weights {moe.name = "grad.e.{}.w"}, %s: tensor<f32> {moe.name = "s"})
    -> (!rows {moe.name = "grad.x"}, !weights {moe.name = "grad.e.{}.w"},
        tensor<f32> {moe.name = "grad.s"}) attributes {moe.follows = @f_forward} {
  %rows = moe.expert_matmul %dy, %w groups %counts layout in_out : !rows, !weights
  %dx = moe.combine %rows at %slots : !rows, tensor<?x2xi32>
  %dw = arith.addf %sum, %w : !weights
  %ds = arith.negf %s : tensor<f32>
  return %dx, %dw, %ds : !rows, !weights, tensor<f32>
}
"""
BENCHMARK = ("--random", "--tokens", 5, "--benchmark", "--repeat", 2)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    (folder / "step.mlir").write_text(STEP)

    def compile_for(target):
        module = folder / f"{target}.so"
        if not module.exists():
            Runner(target, folder).tool(
                "moe-compile", folder / "step.mlir", "--target", target, "-o", module
            )
        return module

    return compile_for


@pytest.fixture
def arrays():
    """Small integers, so that sums are exact in any order."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.integers(-4, 5, shape).astype(np.float32)

    return {
        "x": draw(2, 3, 4),
        "ids": rng.integers(0, 3, (6, 2)),
        "s": draw(1),
        "grad.y": draw(12, 4),
        **{name: draw(4, 4) for e in range(3) for name in (f"e.{e}.w", f"grad.e.{e}.w")},
    }


def test_gives_results_and_gradients_as_the_files_had_them(moe_run, compiled, arrays):
    results = moe_run(compiled(moe_run.target), arrays, "--check")
    order = np.argsort(arrays["ids"].ravel(), kind="stable")
    w = np.stack([arrays[f"e.{e}.w"] for e in arrays["ids"].ravel()[order]])
    dx = np.zeros((6, 4), np.float32)
    np.add.at(dx, order // 2, np.einsum("rn,rnk->rk", arrays["grad.y"], w))
    expected = {
        "y": np.einsum("rnk,rk->rn", w, arrays["x"].reshape(6, 4)[order // 2]),
        "grad.x": dx.reshape(2, 3, 4),
        "grad.s": -arrays["s"],
        **{f"grad.e.{e}.w": arrays[f"grad.e.{e}.w"] + arrays[f"e.{e}.w"] for e in range(3)},
    }
    assert results.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(results[name], array, name, strict=True)


def test_functions_run_alone_through_files(compiled, arrays, tmp_path):
    run, module = Runner("cpu", tmp_path), compiled("cpu")
    whole = run(module, arrays, "--function", "f")
    saved = run(module, arrays, "--function", "f_forward")
    assert saved.keys() == {"y", "saved.0", "saved.1", "saved.2"}
    alone = run(module, arrays | saved, "--function", "f_backward")
    for name in ("grad.x", "grad.e.1.w"):
        np.testing.assert_array_equal(alone[name], whole[name])


def test_benchmark_times_each_function(moe_run, compiled):
    graph = ["--graph"] * (moe_run.target != "cpu")
    module = compiled(moe_run.target)
    report = json.loads(moe_run.command(module, *BENCHMARK, *graph, "--json").stdout)
    forward, backward = report["functions"]
    assert (forward["name"], backward["name"]) == ("f_forward", "f_backward")
    assert min(report["median_ms"], forward["median_ms"], backward["median_ms"]) > 0
    assert report["saved_bytes"] == forward["saved_bytes"] == 4 * (10 * 4 + 3 + 10)
    assert backward["saved_bytes"] == 0
    if graph:
        assert {kernel["function"] for kernel in report["kernels"]} == {"f_forward", "f_backward"}
    assert "f_backward: " in moe_run.command(module, *BENCHMARK).stdout


def test_random_gradients_have_the_rows_of_their_results(compiled, tmp_path):
    output = tmp_path / "out.safetensors"
    run_tool("moe-run", compiled("cpu"), "--random", "--tokens", 2000, "--output", output)
    # Each element sums two rows, of unit variance.
    assert load_file(output)["grad.x"].var() == pytest.approx(2, rel=0.4)


def test_check_fails_a_wrong_later_function(compiled, tmp_path):
    module = tmp_path / "wrong.so"
    module.write_bytes(compiled("cpu").read_bytes().replace(b"arith.addf", b"arith.subf"))
    process = run_tool("moe-run", module, "--random", "--tokens", 3, "--check", status=1)
    assert "elements differ" in process.stdout.partition("@f_backward")[2]
    assert "do not match the reference" in process.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= @f_forward", "= @f_backward", "follows @f_backward, which is not a public function"),
        (" attributes {moe.follows = @f_forward}", "", "'f_forward', 'f_backward' with --function"),
        ('%dy: !rows {moe.name = "grad.y"', '%dy: !rows {moe.name = "saved.2"', "another type"),
    ],
)
def test_refuses_functions_that_do_not_fit_together(tmp_path, old, new, message):
    process = Runner("cpu", tmp_path).command(STEP.replace(old, new), status=1)
    assert message in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grad", "is compiled already; give --grad to moe-compile"),
        ("--grad=", "a name is empty"),
        ("--grad=x,", "a name is empty"),
        ("--grad --grad=x", "cannot be given again"),
        ("--grad-of y", "--grad-of needs --grad"),
        ("--accumulate x", "--accumulate needs --grad"),
        ("--recompute none", "--recompute needs --grad"),
        ("--defer-weight-gradients", "--defer-weight-gradients needs --grad"),
    ],
)
def test_refuses_wrong_options(compiled, options, message):
    assert message in run_tool("moe-run", compiled("cpu"), *options.split(), status=1).stderr


@pytest.mark.parametrize("target", ["cpu"])
def test_a_gradient_needs_the_rows_of_its_tensor(moe_run):
    """This backward function has nothing else to compare them with."""
    layer = """
    func.func @f(%x: tensor<?x4xf32> {moe.name = "x"}) -> (tensor<?x4xf32> {moe.name = "y"}) {
      %y = arith.negf %x : tensor<?x4xf32>
      return %y : tensor<?x4xf32>
    }"""
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    results = moe_run(layer, {"x": x, "grad.y": x.reshape(6, 4)}, "--grad")
    np.testing.assert_array_equal(results["grad.x"], -x)
    for shape, message in [
        ((9, 4), "tensor 'grad.y' has 9 rows, but 'y' has 6"),
        ((3, 2, 4), "the rows of tensor 'grad.y' are [3, 2], but those of 'y' are [2, 3]"),
    ]:
        inputs = moe_run.save("inputs", {"x": x, "grad.y": np.ones(shape, np.float32)})
        assert message in moe_run.command(layer, "--grad", "--inputs", inputs, status=1).stderr
