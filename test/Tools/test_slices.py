"""How moe-run cuts files for the ranks and joins their results. These layers are placed by hand."""

import sys

import numpy as np
import pytest
from conftest import BIN, MPIRUN, Launcher
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

# Each rank gives back what it got. A `local` copy shows what the first rank of each shard holds.
PLACED = """
#tokens = #moe.placement<tokens>
#local = #moe.placement<local>
#partial = #moe.placement<partial, tensor_axis = 0>
#up = #moe.placement<whole, expert_axis = 0, tensor_axis = 1, blocks = 2>
#down = #moe.placement<whole, expert_axis = 0, tensor_axis = 2>
#flat = #moe.placement<whole, expert_axis = 0, tensor_axis = 0, blocks = 3>
!x = tensor<?x5xf32>
!up = tensor<3x4x5xf32>
!down = tensor<3x5x7xbf16>
!flat = tensor<6x2xf32>
!fixed = tensor<3x2xf32>
module attributes {moe.grid = #moe.grid<expert = 2, tensor = 2, sequence = SEQUENCE>} {
  func.func @f(%x: !x {moe.name = "x"}, %routes: !x {moe.name = "routes"},
               %up: !up {moe.name = "e.{}.up", moe.placement = #up},
               %down: !down {moe.name = "down", moe.placement = #down},
               %flat: !flat {moe.name = "flat", moe.placement = #flat},
               %fixed: !fixed {moe.name = "fixed", moe.placement = #tokens},
               %seed: tensor<2xi64> {moe.name = "seed", moe.placement = #moe.placement<seed>},
               %scale: tensor<f32> {moe.name = "scale", moe.placement = #local},
               %sum: tensor<3xbf16> {moe.name = "sum", moe.placement = #partial})
      -> (!x {moe.name = "x"}, !x {moe.name = "routes"},
          !up {moe.name = "e.{}.up", moe.placement = #up}, !up {moe.name = "own.up"},
          !down {moe.name = "down", moe.placement = #down}, !down {moe.name = "own.down"},
          !flat {moe.name = "flat", moe.placement = #flat}, !flat {moe.name = "own.flat"},
          !fixed {moe.name = "fixed", moe.placement = #tokens},
          tensor<2xi64> {moe.name = "seed"}, tensor<f32> {moe.name = "scale"},
          tensor<3xbf16> {moe.name = "sum", moe.placement = #partial}) {
    %one = arith.constant dense<1.0> : tensor<3xbf16>
    %more = arith.addf %sum, %one : tensor<3xbf16>
    return %x, %routes, %up, %up, %down, %down, %flat, %flat, %fixed, %seed, %scale, %more
        : !x, !x, !up, !up, !down, !down, !flat, !flat, !fixed, tensor<2xi64>, tensor<f32>,
          tensor<3xbf16>
  }
}
"""

# It says nothing of placements. y[t] is the sum of w[e] @ x[t] over the token's two experts.
EXCHANGED = """
!x = tensor<?x8xf32>
func.func @f(%x: !x {moe.name = "x"}, %ids: tensor<?x2xi32> {moe.name = "ids"},
             %w: tensor<3x8x8xf32> {moe.name = "e.{}.w"}) -> (!x {moe.name = "y"}) {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : !x, tensor<?x2xi32>
  %own, %own_counts = moe.all_to_all %rows, %counts ranks 2 : !x, tensor<6xi32>
  %out = moe.expert_matmul %own, %w groups %own_counts : !x, tensor<3x8x8xf32>
  %back, %same = moe.all_to_all back %out, %counts ranks 2 : !x, tensor<6xi32>
  %y = moe.combine %back at %slots : !x, tensor<?x2xi32>
  return %y : !x
}
"""

# 64 MB of weights.
LARGE = """
func.func @f(%x: tensor<?x256xf32>, %ids: tensor<?x1xi32>,
             %up: tensor<4x8192x256xf32> {moe.name = "up"},
             %down: tensor<4x256x8192xf32> {moe.name = "e.{}.down"}) -> tensor<?x256xf32> {
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 4 : tensor<?x256xf32>, tensor<?x1xi32>
  %wide = moe.expert_matmul %rows, %up groups %counts : tensor<?x256xf32>, tensor<4x8192x256xf32>
  %hidden = math.tanh %wide : tensor<?x8192xf32>
  %out = moe.expert_matmul %hidden, %down groups %counts
      : tensor<?x8192xf32>, tensor<4x256x8192xf32>
  %y = moe.combine %out at %slots : tensor<?x256xf32>, tensor<?x1xi32>
  return %y : tensor<?x256xf32>
}
"""


def draw(*shape):
    """Small integers, so that sums are exact in any order."""
    return np.random.default_rng(shape).integers(-50, 50, shape).astype(np.float32)


def unstack(pattern, weights):
    return {pattern.format(expert): matrix for expert, matrix in enumerate(weights)}


def stack(pattern, arrays, experts=6):
    return np.stack([arrays[pattern.format(expert)] for expert in range(experts)])


def make_inputs(shards):
    return {
        "x": draw(1, 7, 5),
        "routes": draw(21, 5),
        **unstack("e.{}.up", draw(6, 8, 5)),
        "down": draw(6, 5, 14),
        "flat": draw(24, 2),
        "fixed": draw(3 * shards, 2),
        "seed": np.int64([9, 100]),
        "scale": draw(shards),
        "sum": draw(6).astype(bfloat16),
    }


@pytest.fixture(scope="module")
def placed(tool, tmp_path_factory):
    """The compiled layer, without and with `sequence`."""
    folder, modules = tmp_path_factory.mktemp("placed"), {}
    for sequence in (False, True):
        (folder / "f.mlir").write_text(PLACED.replace("SEQUENCE", str(sequence).lower()))
        modules[sequence] = folder / f"{sequence}.so"
        tool("moe-compile", folder / "f.mlir", "-o", modules[sequence])
    return modules


@pytest.fixture
def cpu(tmp_path):
    return Launcher("cpu", tmp_path, ranks=4)


@pytest.mark.parametrize(
    ("sequence", "options", "starts"),
    [(False, [], [0, 3]), (True, ["--shard-tokens", "0,5,0,2"], [0, 0, 5, 5])],
)
def test_ranks_get_their_slices_and_results_are_whole(cpu, placed, sequence, options, starts):
    inputs = make_inputs(len(starts))
    results = cpu(placed[sequence], inputs, *options)
    for name in inputs.keys() - {"seed", "sum"}:
        np.testing.assert_array_equal(results[name], inputs[name], err_msg=name)
    assert results["seed"].tolist() == [[9, 100 + start] for start in starts]
    # Both runs of experts add 1, and the given sum counts once.
    np.testing.assert_array_equal(results["sum"], inputs["sum"] + 2)

    up = stack("e.{}.up", inputs).reshape(2, 3, 2, 2, 2, 5)
    for shard in range(len(starts)):
        e, t = divmod(shard, 2) if sequence else (shard, 0)
        expected = {
            "own.up": up[e, :, :, t].reshape(3, 4, 5),
            "own.down": inputs["down"].reshape(2, 3, 5, 2, 7)[e, :, :, t],
            "own.flat": inputs["flat"].reshape(2, 3, 2, 2, 2)[e, :, t].reshape(6, 2),
        }
        for name, array in expected.items():
            np.testing.assert_array_equal(results[name][shard], array, err_msg=name)


def test_one_local_value_serves_all_shards(cpu, placed):
    results = cpu(placed[False], make_inputs(2) | {"scale": np.float32(3)})
    assert results["scale"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"down": draw(3, 5, 7)}, "", "[3, 5, 7], but the layer takes [6, 5, 14]"),
        ({"fixed": draw(7, 2)}, "", "'fixed' has shape [7, 2], but the layer takes [6, 2]"),
        ({}, "--shard-tokens 7", "--shard-tokens lists 1 shards, but there are 2"),
        ({}, "--shard-tokens 3,3", "--shard-tokens adds up to 6, but there are 7 tokens"),
        ({}, "--check", "--check needs the layer for one rank"),
    ],
)
def test_names_what_does_not_fit_the_grid(cpu, placed, changes, options, message):
    inputs = cpu.save("inputs", make_inputs(2) | changes)
    process = cpu.command(placed[False], "--inputs", inputs, *options.split(), status=1)
    assert process.stderr.count(message) == 1


def test_experts_are_cut_for_exchanges_that_were_written_by_hand(cpu):
    x, dy, w, total = draw(5, 8), draw(1, 5, 8)[0], draw(6, 8, 8), draw(1, 6, 8, 8)[0]
    ids = np.int32([[0, 5], [4, 3], [1, 1], [2, 4], [5, 0]])
    inputs = {"x": x, "ids": ids, "grad.y": dy, **unstack("e.{}.w", w)}
    options = ("--expert-parallel", 2, "--grad", "--accumulate", "e.*")
    results = cpu.on(2)(EXCHANGED, inputs | unstack("grad.e.{}.w", total), *options)
    np.testing.assert_array_equal(results["y"], np.einsum("tjnk,tk->tn", w[ids], x))
    np.testing.assert_array_equal(results["grad.x"], np.einsum("tjnk,tn->tk", w[ids], dy))
    np.add.at(total, ids, np.einsum("tn,tk->tnk", dy, x)[:, None])
    np.testing.assert_array_equal(stack("grad.e.{}.w", results), total)


def test_exchanges_that_were_written_by_hand_draw_all_experts(cpu):
    def run(ranks, layer):
        output = cpu.folder / "out.safetensors"
        cpu.on(ranks).command(layer, "--random", "--tokens", 9, "--output", output)
        return load_file(output)["y"]

    alone = EXCHANGED.replace("ranks 2", "ranks 1").replace("<3x8x8", "<6x8x8")
    np.testing.assert_allclose(run(2, EXCHANGED), run(1, alone), atol=1e-5)


def test_received_rows_take_no_gradient(cpu):
    layer = EXCHANGED.replace("return %y", "return %out")
    process = cpu.on(2).command(layer, "--grad", "--random", "--tokens", 9, status=1)
    assert "'y' holds the rows that a rank has received" in process.stderr


def test_a_rank_reads_and_holds_only_its_share(cpu):
    # Linux adds what a child has read to its parent's count.
    script = (
        "import resource, subprocess, sys; "
        "subprocess.check_call(sys.argv[1:], stdout=subprocess.DEVNULL, close_fds=False); "
        "read = open('/proc/self/io').readline().split()[1]; "
        "held = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024; "
        "sys.stdout.write(f'{read} {held} ')"
    )
    layer, module = cpu.folder / "large.mlir", cpu.folder / "large.so"

    def measure(width, *options):
        layer.write_text(LARGE.replace("8192", str(width)))
        cpu.tool("moe-compile", layer, "--expert-parallel", 2, "--tensor-parallel", 2, "-o", module)
        up, down = np.zeros((4, width, 256), np.float32), np.zeros((4, 256, width), np.float32)
        weights = cpu.save("weights", {"up": up, **unstack("e.{}.down", down)})
        command = [BIN / "moe-run", module, "--weights", weights, "--random", "--tokens", 4]
        process = cpu.start(*MPIRUN, "-n", 4, sys.executable, "-Sc", script, *command, *options)
        return np.int64(process.stdout.split()).reshape(4, 2).max(axis=0)

    whole = 2 * 4 * 8192 * 256 * 4
    read, held = measure(8192, "--in-place", "--receive-rows", 16384) - measure(8)
    assert read == pytest.approx(whole / 4, rel=0.02)
    # The workspace has room for 256 MB of rows that never come.
    assert held < 0.6 * whole
