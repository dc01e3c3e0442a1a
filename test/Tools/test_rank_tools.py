"""What moe-compile and moe-run do around a layer of many ranks: options, reports and errors."""

import json
import os
import re
import socket

import numpy as np
import pytest
from conftest import BIN, MPIRUN, Launcher, run_command
from safetensors.numpy import load_file

LAYER = """
!tokens = tensor<?x16xf32>
!hidden = tensor<?x8xf32>
!logits = tensor<?x6xf32>
func.func @layer(%x: !tokens {moe.name = "x"}, %router: tensor<16x6xf32> {moe.name = "router"},
                 %bias: tensor<6xf32> {moe.name = "bias"}, %seed: tensor<2xi64> {moe.name = "seed"},
                 %up: tensor<6x8x16xf32> {moe.name = "e.{}.up"},
                 %down: tensor<6x16x8xf32> {moe.name = "down"})
    -> (!tokens {moe.name = "y"}, tensor<?x2xi32> {moe.name = "ids"},
        tensor<f32> {moe.name = "loss"}) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %c0 : !tokens
  %zeros = tensor.splat %zero[%tokens] : !logits
  %jitter = moe.random %seed like %x from 0.5 to 1.5 : tensor<2xi64>, !tokens
  %noisy = arith.mulf %x, %jitter : !tokens
  %logits = linalg.matmul ins(%noisy, %router : !tokens, tensor<16x6xf32>)
      outs(%zeros : !logits) -> !logits
  %ids, %weights, %loss = moe.gate %logits top_k 2 selection_bias(%bias : tensor<6xf32>) scale 2.5
      returns(z_loss) : !logits
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 6 : !tokens, tensor<?x2xi32>
  %wide = moe.expert_matmul %rows, %up groups %counts : !tokens, tensor<6x8x16xf32>
  %hidden = math.tanh %wide : !hidden
  %out = moe.expert_matmul %hidden, %down groups %counts : !hidden, tensor<6x16x8xf32>
  %y = moe.combine %out at %slots weights %weights : !tokens, tensor<?x2xi32>, tensor<?x2xf32>
  return %y, %ids, %loss : !tokens, tensor<?x2xi32>, tensor<f32>
}
"""
RANDOM = ("--random", "--tokens", 11)
TWO = ("--expert-parallel", 2)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Compiles the layer once for each target and list of options."""
    folder, modules = tmp_path_factory.mktemp("ranks"), {}
    (folder / "layer.mlir").write_text(LAYER)

    def compile_for(target, *options):
        if (key := (target, *options)) not in modules:
            module = folder / f"{len(modules)}.so"
            Launcher(target, folder).tool(
                "moe-compile", folder / "layer.mlir", "--target", target, *options, "-o", module
            )
            modules[key] = module
        return modules[key]

    return compile_for


@pytest.fixture
def cpu(tmp_path):
    return Launcher("cpu", tmp_path, ranks=2)


def run_random(launcher, layer, *options):
    output = launcher.folder / "out.safetensors"
    process = launcher.command(layer, *RANDOM, "--output", output, *options)
    return load_file(output), process.stdout


def assert_close(results, expected):
    """A loss belongs to its shard."""
    assert results.keys() == expected.keys()
    for name in results.keys() - {"loss"}:
        np.testing.assert_allclose(results[name], expected[name], atol=2e-5, err_msg=name)


def test_random_values_do_not_depend_on_the_grid(cpu, compiled):
    step = ("--grad", "--grad-of", "y", "--accumulate", "router,e.*")
    expected, _ = run_random(cpu.on(1), compiled("cpu", *step))
    module = compiled("cpu", *step, "--expert-parallel", 3, "--tensor-parallel", 2)
    results, _ = run_random(cpu.on(6), module, "--shard-tokens", "4,0,7")
    assert_close(results, expected)
    assert results["loss"].shape == (3,)


def test_runs_ir_that_is_partitioned_already(cpu, compiled, tool):
    source, layer = compiled("cpu").with_name("layer.mlir"), cpu.folder / "cut.mlir"
    tool("moe-opt", source, "--moe-partition=expert-parallel=2 tensor-parallel=2", "-o", layer)
    assert_close(run_random(cpu.on(4), layer)[0], run_random(cpu.on(1), compiled("cpu"))[0])


def test_check_goes_shard_by_shard(cpu):
    layer = LAYER.replace("scale 2.5", "capacity_factor 0.5")
    options = ("--grad", "--accumulate", "router,down", "--pipeline-chunks", 2, "--check")
    results, report = run_random(cpu, layer, *TWO, *options)
    assert (results["ids"] < 0).any()
    for name in ("y", "ids", "loss", "grad.x", "grad.router", "grad.e.{}.up", "grad.down"):
        assert report.count(f"\n{name}: ") == 1


def test_check_fails_ranks_that_differ_from_their_original(cpu, compiled):
    module, output = cpu.folder / "changed.so", cpu.folder / "out.safetensors"
    module.write_bytes(compiled("cpu", *TWO).read_bytes().replace(b"scale 2.5", b"scale 2.6"))
    process = cpu.command(module, *RANDOM, "--check", "--output", output, status=1)
    assert process.stderr.count("do not match those of one rank") == 1
    assert "y: 176 of 176 elements differ" in process.stdout and "ids: equal" in process.stdout
    assert not output.exists()


def test_benchmark_counts_each_ranks_traffic(launcher, compiled):
    options = ("--benchmark", "--json", *(("--repeat", 2) if launcher.target == "cuda" else ()))
    results, text = run_random(launcher.on(2), compiled(launcher.target, *TWO), *options)
    report = json.loads(text)
    assert (report["ranks"], report["tokens"]) == (2, 11)
    assert report["grid"] == {"expert": 2, "tensor": 1, "sequence": False}
    assert report["median_ms"] >= report["min_ms"] > 0
    if "OMP_NUM_THREADS" not in os.environ:
        assert report["threads"] == max(len(os.sched_getaffinity(0)) // 2, 1)
    # A token goes out with its two ids and weights, and comes back alone.
    shards = results["ids"][:5], results["ids"][5:]
    leaving = [(ids // 3 != rank).any(axis=1).sum() for rank, ids in enumerate(shards)]
    for rank, sent in enumerate(report["traffic"]):
        assert sent["payload_bytes"] == 4 * (20 * leaving[rank] + 16 * leaving[1 - rank])
        assert sent["payload_messages"] > 0 and sent["control_bytes"] > 0
        assert sent["control_messages"] == sent["host_waits"] == 1


@pytest.mark.parametrize(("target", "ranks"), [("cpu", 1), ("cpu", 2), ("cuda", 2)])
def test_timeline_and_load(launcher, compiled, ranks):
    path = launcher.folder / "trace.json"
    step = ("--grad", "--pipeline-chunks", 2, "--pipeline-streams", 2)
    module = compiled(launcher.target, *step, "--expert-parallel", ranks)
    results, text = run_random(launcher.on(ranks), module, "--timeline", path)

    counts = np.bincount(results["ids"].ravel(), minlength=6).reshape(ranks, -1)
    _, *lines, imbalance = text.splitlines()
    for rank, (line, own) in enumerate(zip(lines, counts, strict=True)):
        experts = [f"{expert}:{rows}" for expert, rows in enumerate(own, rank * len(own))]
        assert line.split() == [str(rank), str(own.sum()), *experts]
    assert f"{counts.sum(1).max() / counts.sum(1).mean():.2f} among ranks" in imbalance
    assert f"{counts.max() / counts.mean():.2f} among experts" in imbalance

    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["name"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks = {}
    for event in filter(lambda event: event["ph"] == "X", events):
        key = names["process_name", event["pid"]], names["thread_name", event["tid"]]
        tracks.setdefault(key, []).append(event)
    kinds = ["kernels", "stream 0", "stream 1"] if ranks > 1 else ["kernels"]
    assert tracks.keys() == {(f"rank {rank}", kind) for rank in range(ranks) for kind in kinds}
    for (_, kind), track in tracks.items():
        assert {e["args"]["function"] for e in track} == {"layer_forward", "layer_backward"}
        assert kind == "kernels" or sum(e["args"]["bytes"] for e in track) > 0
        ends = [0] + [e["ts"] + e["dur"] for e in track]
        assert all(end <= e["ts"] and e["dur"] >= 0 for end, e in zip(ends, track, strict=False))


def test_graphs_replay_fixed_exchanges_only(tmp_path, compiled):
    gpus = Launcher("cuda", tmp_path, ranks=2)
    fixed = compiled("cuda", *TWO, "--fixed-tokens", 6)
    results, text = run_random(gpus, fixed, "--graph", "--benchmark", "--repeat", 1, "--json")
    assert_close(results, run_random(Launcher("cpu", tmp_path), compiled("cpu"))[0])
    assert [sent["host_waits"] for sent in json.loads(text)["traffic"]] == [0, 0]
    process = gpus.command(compiled("cuda", *TWO), *RANDOM, "--graph", status=1)
    assert process.stderr.count("compile it with --fixed-tokens") == 1


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        (3, "", "2 ranks (--expert-parallel 2 --tensor-parallel 1), but 3 were started; start `mp"),
        (2, "--weights absent", "absent"),
        (2, "--output absent/out", "cannot write 'absent/out'"),
        (2, "--receive-rows 1", "but its 'receiveRows' is 1"),
        (2, "--tune file", "--tune runs on one rank only"),
        (2, "--repeat 2", "--repeat needs --benchmark"),
    ],
)
def test_errors_are_printed_once(cpu, compiled, ranks, options, message):
    process = cpu.on(ranks).command(compiled("cpu", *TWO), *RANDOM, *options.split(), status=1)
    assert process.stderr.count("moe-run: error") == 1 and message in process.stderr
    assert not process.stdout


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LAYER, ["--inputs", "absent"], "absent"),
        (LAYER.replace("moe.combine", "moe.combin"), [], "other.mlir:25:8: error"),
    ],
    ids=["file", "compile"],
)
def test_one_ranks_error_ends_all(cpu, compiled, text, options, message):
    (other := cpu.folder / "other.mlir").write_text(text)
    output = cpu.folder / "out.safetensors"
    run = ("sh", "-c", '"$@"; echo "status $?"', "-", BIN / "moe-run", *RANDOM, *TWO)
    first, second = (*run, compiled("cpu", *TWO), "--output", output), (*run, other, *options)
    process = cpu.start(*MPIRUN, "-n", 1, *first, ":", "-n", 1, *second)
    assert process.stdout.count("status 1") == 2 and not output.exists()
    assert "moe-run: error: rank 1: " in process.stderr and process.stderr.count(message) == 1


def test_ranks_must_have_one_batch(cpu, compiled):
    run = ("-n", 1, BIN / "moe-run", compiled("cpu", *TWO), "--random", "--tokens")
    error = cpu.start(*MPIRUN, *run, 3, ":", *run, 5, status=1).stderr
    assert error.count("rank 1 takes tokens [2, 5) of 5, but rank 0 expects") == 1


def test_gpus_start_from_torchruns_variables(tmp_path, compiled):
    gpus, output = Launcher("cuda", tmp_path, ranks=2), tmp_path / "out.safetensors"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = 'RANK=1 LOCAL_RANK=1 "$@" & RANK=0 LOCAL_RANK=0 "$@" && wait $!'
    command = BIN / "moe-run", compiled("cuda", *TWO), *RANDOM, "--output", output, "--check"
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    assert gpus.start("sh", "-c", script, "-", *command, env=env).stdout.count("y: ") == 1
    assert_close(load_file(output), run_random(Launcher("cpu", tmp_path), compiled("cpu"))[0])


def test_many_processes_do_not_run_a_layer_for_one(cpu, compiled):
    output = cpu.folder / "out.safetensors"
    process = cpu.command(compiled("cpu"), *RANDOM, "--output", output, status=1)
    assert process.stderr.count("start one process, or give --expert-parallel 2") == 1
    assert not output.exists()


def test_memory_is_counted_for_all_ranks_of_a_host_where_it_is_touched(cpu):
    layer, module, tokens = cpu.folder / "wide.mlir", cpu.folder / "wide.so", 10**8
    layer.write_text(LAYER.replace("x8x", "x65536x"))
    cpu.tool("moe-compile", layer, "--expert-parallel", 3, "-o", module)

    def find_need(*options):
        text = cpu.on(3).command(module, "--random", "--tokens", tokens, *options, status=1).stderr
        (need,) = re.findall(r"needs ([0-9.]+) GB of host memory for 3 ranks", text)
        return float(need) * 1e9, "--receive-rows can lower" in text

    activations = tokens * 2 * 65536 * 4
    assert find_need() == (pytest.approx(activations, rel=0.05), False)
    # A check touches the room that each rank has for all tokens.
    assert find_need("--check") == (pytest.approx(3 * activations, rel=0.05), True)


def test_one_rank_loads_no_library_for_many(compiled):
    command = [BIN / "moe-run", compiled("cpu"), *RANDOM, "--load"]
    loaded = run_command(command, env={"LD_DEBUG": "files"}).stderr
    assert "libmoe-runtime" in loaded and "libmpi" not in loaded and "libnccl" not in loaded


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "is for 2 ranks (--expert-parallel 2 --tensor-parallel 1), but 1 was started"),
        ("--expert-parallel 3", "already made for --expert-parallel 2"),
        ("--pipeline-chunks 2", "give --pipeline-chunks to moe-compile"),
        ("--tensor-parallel 0", "--tensor-parallel is 0, but must be from 1 to"),
        ("--timeout 0", "--timeout must be a positive number"),
        ("--receive-rows -1", "cannot be negative"),
        ("--shard-tokens 3,-1", "--shard-tokens has -1"),
        ("--timeline -", "--timeline needs a file"),
    ],
)
def test_refuses_wrong_options(tool, compiled, options, message):
    assert message in tool("moe-run", compiled("cpu", *TWO), *options.split(), status=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--expert-parallel 4", "cannot partition the layer"),
        ("--pipeline-chunks 64 --pipeline-groups 5", "expects 'groups' from 1 to 4"),
    ],
)
def test_compile_refuses_what_the_layer_cannot_have(tool, compiled, options, message):
    source = compiled("cpu").with_name("layer.mlir")
    assert message in tool("moe-compile", source, *options.split(), status=1).stderr
