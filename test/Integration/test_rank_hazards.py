"""Ranks that disagree, die or stall, on compiled layers: over MPI, and over emulated NCCL."""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import oracle
import pytest
import rank_hazards
from c_api import COMMUNICATION_ERROR, DATA_FAULT, INVALID_ARGUMENT, RECEIVE_BOUND_EXCEEDED
from conftest import BIN, MPIRUN
from harness import compile_ir
from rank_hazards import BASE, CAPACITY, MODULES, make_shard

DIFFERENCES = {
    "hidden": "the shape of argument 'x' is [?, 16] on rank 1 but [?, 8] on rank 0",
    "experts": "'experts on a rank' is 3 on rank 1 but 2 on rank 0",
    "k": "'top_k' is 3 on rank 1 but 2 on rank 0",
    "dtype": "the type of argument 'x' is bf16 on rank 1 but f32 on rank 0",
    "placement": "the grid is 1 x 2 on rank 1 but 2 x 1 on rank 0",
}


def compile_modules(launcher, *names):
    for name in names:
        layer, options = MODULES[name]
        compile_ir(launcher, layer.ir, f"{name}.so", *options)


def play(launcher, scenario, *arguments, status=0, env=None):
    command = [sys.executable, rank_hazards.__file__, scenario, launcher.folder, *arguments]
    variables = {"PYTHONPATH": str(Path(__file__).parents[1])} | (env or {})
    return launcher.on(2).start(*MPIRUN, "-n", 2, *command, status=status, env=variables)


def read_seen(launcher, rank):
    return pickle.loads((launcher.folder / f"{rank}.pickle").read_bytes())


def test_ranks_that_disagree(launcher):
    compile_modules(launcher, *MODULES)
    play(launcher, "disagree")
    errors = {name: (INVALID_ARGUMENT, text) for name, text in DIFFERENCES.items()}
    errors["id"] = DATA_FAULT, "rank 1: an expert id of 99 is out of range"
    errors["bound"] = RECEIVE_BOUND_EXCEEDED, "11 rows would reach rank 1"
    for rank in range(2):
        seen = read_seen(launcher, rank)
        for name, (code, text) in errors.items():
            status, payload = seen[name]
            assert (status.code, payload) == (code, 0) and text in status.message, name
        assert seen["needed"] == 11 * rank
        # Their numbers of tokens differ too, which is no error.
        for name, layer in {"capacity": CAPACITY, "base": BASE}.items():
            results, payload = seen[name]
            oracle.assert_matches(layer, make_shard(layer, rank), results)
            assert payload > 0


@pytest.mark.parametrize("ending", ["_exit", "pause"], ids=["dead", "stalled"])
def test_a_rank_that_is_lost_between_dispatch_and_combine(launcher, ending):
    compile_modules(launcher, "base")
    # Otherwise mpirun would end the job at a death, before the runtime has its say.
    recovery = {"OMPI_MCA_orte_enable_recovery": "1"} if ending == "_exit" else {}
    process = play(launcher, "lose_a_rank", ending, status=None, env=recovery)
    assert (launcher.folder / "0.pickle").exists(), process.stdout + process.stderr
    first, *later = read_seen(launcher, 0)
    assert first.code == COMMUNICATION_ERROR and "all_to_all back" in first.message
    for status in later:
        assert status.code == COMMUNICATION_ERROR and "can only be destroyed" in status.message


def test_the_example(launcher):
    def fill(seed, shape):
        i = np.arange(np.prod(shape)).reshape(shape)
        return ((i * i + seed) % 31 - 15) / 32

    layer = replace(BASE, routing="logits")
    module = compile_ir(launcher, layer.ir, "layer.so", "--expert-parallel", 2)
    output = launcher.on(2).start(*MPIRUN, "-n", 2, BIN / "run_ranks", module).stdout
    for rank in range(2):
        tensors = {}
        for seed, (name, array) in enumerate(layer.random(rank + 1).items()):
            if array.ndim == 3:
                halves = [fill(seed + owner, array[:2].shape) for owner in range(2)]
                tensors[name] = np.concatenate(halves)
            else:
                tensors[name] = fill(seed + rank, array.shape)
        lines = [line.split() for line in output.splitlines() if line.startswith(f"rank {rank}:")]
        y = np.array([line[2] for line in lines], np.float32).reshape(rank + 1, -1)
        oracle.assert_matches(layer, tensors, {"y": y})
