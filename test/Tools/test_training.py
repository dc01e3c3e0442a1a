"""--grad and its options, and the example that trains."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import Runner, run_tool
from safetensors.numpy import load_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.mlir"

# The gate has every kind of operand that --random has to tell apart.
LAYER = """
!tokens = tensor<?x64xbf16>
!logits = tensor<?x4xf32>
func.func @layer(%x: !tokens {moe.name = "x"}, %z: !logits {moe.name = "z"},
                 %used: tensor<?xi8> {moe.name = "used"}, %seed: tensor<2xi64> {moe.name = "seed"},
                 %w: tensor<4x64x64xbf16> {moe.name = "e.{}.w"})
    -> (!tokens {moe.name = "y"}, tensor<f32> {moe.name = "loss"},
        tensor<4xi32> {moe.name = "counts"}) {
  %ids, %weights, %loss = moe.gate %z top_k 2 mask(%used : tensor<?xi8>)
      sample later_choices seed(%seed : tensor<2xi64>) returns(z_loss) : !logits
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : !tokens, tensor<?x2xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : !tokens, tensor<4x64x64xbf16>
  %hidden = math.tanh %out : !tokens
  %y = moe.combine %hidden at %slots weights %weights : !tokens, tensor<?x2xi32>, tensor<?x2xf32>
  return %y, %loss, %counts : !tokens, tensor<f32>, tensor<4xi32>
}
"""
BIASED = """
func.func @layer(%z: tensor<?x64xf32>, %bias: tensor<64xf32>, %given: tensor<?x2xi64>)
    -> (tensor<64xi32>, tensor<?x2xf32>, tensor<?x2xf32>) {
  %ids, %weights, %counts = moe.gate %z top_k 2 selection_bias(%bias : tensor<64xf32>)
      returns(counts) : tensor<?x64xf32>
  %same, %replayed = moe.gate %z top_k 2 given_ids(%given : tensor<?x2xi64>) : tensor<?x64xf32>
  return %counts, %weights, %replayed : tensor<64xi32>, tensor<?x2xf32>, tensor<?x2xf32>
}
"""
RANDOM = ("--random", "--tokens", 40)
RESULTS, WEIGHT_GRADIENTS = {"y", "loss", "counts"}, {f"grad.e.{e}.w" for e in range(4)}


def run_random(run, layer, *options):
    output = run.folder / "out.safetensors"
    run.command(layer, *RANDOM, "--output", output, *options)
    return load_file(output)


@pytest.fixture
def cpu(tmp_path):
    return Runner("cpu", tmp_path)


def test_a_step_draws_the_same_arguments_as_its_layer(cpu):
    plain, step = run_random(cpu, LAYER), run_random(cpu, LAYER, "--grad", "--check")
    assert step.keys() == RESULTS | WEIGHT_GRADIENTS | {"grad.x", "grad.z"}
    assert step["loss"] == plain["loss"]
    np.testing.assert_array_equal(step["counts"], plain["counts"])
    assert 60 <= plain["counts"].sum() < 80  # Some tokens are masked.

    plain, step = run_random(cpu, BIASED), run_random(cpu, BIASED, "--grad=arg0")
    for name, array in plain.items():
        np.testing.assert_allclose(step[name], array, rtol=1e-6, err_msg=name)


def test_options_choose_gradients_and_where_they_go(moe_run):
    module, source = moe_run.folder / "step.so", moe_run.folder / "source.mlir"
    source.write_text(LAYER)
    options = ["--grad=e.*", "--grad-of=y", "--accumulate=e.*", "--defer-weight-gradients"]
    moe_run.tool("moe-compile", source, "--target", moe_run.target, "-o", module, *options)

    def add_to(value):
        sums = dict.fromkeys(WEIGHT_GRADIENTS, np.full((64, 64), value, np.float32))
        return moe_run(module, sums, *RANDOM, *["--check"] * (value != 0))

    alone, added = add_to(0), add_to(8)
    assert alone.keys() == RESULTS | WEIGHT_GRADIENTS
    for name in WEIGHT_GRADIENTS:
        assert alone[name].std() > 0.1
        np.testing.assert_allclose(added[name], alone[name] + 8, atol=1e-5)
    report = json.loads(
        moe_run.command(module, *RANDOM, "--benchmark", "--repeat=1", "--json").stdout
    )
    names = [function["name"].removeprefix("layer_") for function in report["functions"]]
    assert names == ["forward", "backward", "weight_gradients"]


def test_recomputing_saves_less(cpu):
    def count_saved(*options):
        benchmark = ["--grad", "--benchmark", "--repeat=1", "--json", *options]
        return json.loads(cpu.command(LAYER, *RANDOM, *benchmark).stdout)["saved_bytes"]

    assert 0 < count_saved() < count_saved("--recompute=none")
    assert "'sometimes'" in cpu.command(LAYER, "--grad", "--recompute=sometimes", status=1).stderr
    assert "'typo'" in cpu.command(LAYER, "--grad=typo", status=1).stderr


def test_tunes_the_stages_of_every_function(tmp_path):
    options = ["--grad=x", "--accumulate=x", "--random", "--tokens=3", "--repeat=1", "--json"]
    run = Runner("cuda:sm_90a", tmp_path)
    layer = LAYER.replace("sample later_choices seed(%seed : tensor<2xi64>)", "")
    layer = layer.replace(' %seed: tensor<2xi64> {moe.name = "seed"},', "")
    report = json.loads(run.command(layer, *options, "--tune", tmp_path / "plans.json").stdout)
    assert report["error"] is None
    assert {stage["stage"].split()[1] for stage in report["stages"]} >= {"out_in", "in_out"}
    assert {plan["status"] for stage in report["stages"] for plan in stage["plans"]} == {"passed"}


def compile_example(run):
    module = run.folder / f"{run.target}.so"
    options = ["--grad=weight.*", "--function=model", "--target", run.target, "-o", module]
    run.tool("moe-compile", EXAMPLE, *options)
    return module


def train(run, module, *arguments):
    """Gives the loss and each expert's rows, at each step that is reported."""
    table = np.loadtxt(run.tool("train", module, *arguments).stdout.splitlines()[1:])
    return table[:, 1], table[:, 3:]


def test_example_learns_and_its_balance_loss_evens_the_load(cpu):
    module = compile_example(cpu)
    losses, loads = train(cpu, module)
    assert losses[-1] < 0.05 * losses[0]
    assert loads[0].tolist() == [256, 256, 0, 0, 0, 0, 0, 0]
    assert loads[-1].min() >= 32 and loads[-1].max() <= 112  # An even share is 64.
    _, unbalanced = train(cpu, module, 2000, 0)
    assert unbalanced[-1].max() > 192
    assert "one of 'model', 'update' with" in cpu.command(module, status=1).stderr
    assert "must be numbers" in run_tool("train", module, "many", status=1).stderr

    gpu = Runner("cuda", cpu.folder)
    on_gpu, on_cpu = train(gpu, compile_example(gpu), 1), train(cpu, module, 1)
    np.testing.assert_allclose(on_gpu[0], on_cpu[0], rtol=1e-4)
