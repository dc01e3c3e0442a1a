"""Two processes on Gloo against one process. Run as a script, this file starts them."""

import os
import subprocess
import sys
from datetime import timedelta

import moe_mlir
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from drop_in_ranks import compile_in_turn
from moe_mlir.torch import Parallel, compile, from_ir
from moe_mlir.torch import functional as moe
from torch_layers import (
    EXPERTS,
    TOP_K,
    assert_close,
    assert_same_bits,
    make_layer,
    plain_swiglu,
    run_step,
    swiglu,
)

SPLITS = [(5, 8), (0, 3), (1, 0), (0, 0)]


def check_experts(layer, rank, splits=SPLITS):
    """Each rank has a shard of the tokens and half of the experts."""

    def share(x, router, *experts):
        return [x.split(split)[rank], router, *(w.chunk(2)[rank] for w in experts)]

    for split in splits:
        whole = make_layer(sum(split))
        y, *gradients = run_step(plain_swiglu, whole)
        mine = [tensor.detach().requires_grad_() for tensor in share(*whole)]
        results = run_step(layer, mine)
        dist.all_reduce(results[2])
        assert_close(results, [y.split(split)[rank], *share(*gradients)])


def check_expert_parallelism(rank):
    layer = compile(swiglu, parallel=Parallel(dist.group.WORLD, expert=2))
    check_experts(layer, rank)
    x, router, *experts = whole = make_layer(4, grad=False)
    assert_close(layer(x, router, *(w.chunk(2)[rank] for w in experts)), plain_swiglu(*whole))


def check_pipelined_ir(rank):
    text = compile(swiglu).ir(*make_layer(2))
    check_experts(from_ir(text, parallel=Parallel(None, expert=2, chunks=2, groups=3)), rank)


def check_slices(rank, sequence):
    def share(x, router, w_gate, w_up, w_down):
        slices = w_gate.chunk(2, 1)[rank], w_up.chunk(2, 1)[rank], w_down.chunk(2, 2)[rank]
        return [x.split((2, 7))[rank] if sequence else x, router, *slices]

    layer = compile(swiglu, parallel=Parallel(None, tensor=2, sequence=sequence))
    y, *gradients = run_step(plain_swiglu, whole := make_layer(9))
    results = run_step(layer, [tensor.detach().requires_grad_() for tensor in share(*whole)])
    assert_close(results, [share(y, *whole[1:])[0], *share(*gradients)])


def check_tensor_parallelism(rank):
    check_slices(rank, sequence=False)


def check_sequence_parallelism(rank):
    check_slices(rank, sequence=True)


def exchanging(x, router, w_gate, w_up, w_down):
    gate = moe.gate(F.linear(x, router), TOP_K, renormalize=True)
    sent, counts, slots = moe.dispatch(x, gate.ids, EXPERTS)
    rows, own = moe.all_to_all(sent, counts)
    hidden = F.silu(moe.expert_matmul(rows, w_gate, own)) * moe.expert_matmul(rows, w_up, own)
    rows = moe.expert_matmul(hidden, w_down, own)
    rows, _ = moe.all_to_all(rows, counts, back=True, size=sent.shape[0])
    return moe.combine(rows, slots, gate.weights)


def check_all_to_all(rank):
    check_experts(exchanging, rank)


def check_fused_all_to_all(rank):
    check_experts(compile(exchanging), rank)


def check_torch_compile(rank):
    layer = compile(swiglu, parallel=Parallel(None, expert=2))
    for function in (layer, exchanging):
        graph = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        check_experts(graph, rank, SPLITS[:1])


def check_data_parallelism(rank):
    class Model(torch.nn.ParameterList):
        def __call__(self, x):
            return layer(x, *self)

    layer, (x, *weights) = compile(swiglu), make_layer(9)
    model = torch.nn.parallel.DistributedDataParallel(Model(weights))
    expected = run_step(plain_swiglu, [x, *weights])[2:]
    for _ in range(2):
        model.zero_grad()
        (2 * (model(x.split((2, 7))[rank]) + 1).square().sum()).backward()
        assert_close([weight.grad for weight in model.parameters()], expected)


def check_errors(rank):
    with pytest.raises(ValueError, match="has 2 ranks, but expert x tensor is 3 x 1"):
        Parallel(None, expert=3)
    rows, counts = torch.ones(2, 4), torch.tensor([1, 1], dtype=torch.int32)
    with pytest.raises(moe_mlir.DataFaultError, match="rank 1"):
        moe.all_to_all(rows, counts * (1 + 8 * rank))
    assert_same_bits(moe.all_to_all(rows, counts)[1], counts.sum(0, True, dtype=torch.int32))


CHECKS = [
    check_expert_parallelism,
    check_pipelined_ir,
    check_tensor_parallelism,
    check_sequence_parallelism,
    check_all_to_all,
    check_fused_all_to_all,
    check_torch_compile,
    check_data_parallelism,
    check_errors,
]


def test_two_ranks_match_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)


def run_rank(rank, folder):
    compile_in_turn(folder)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), 2, rank)
    for check in CHECKS:
        check(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    # A fork spares each rank the imports.
    torch.multiprocessing.start_processes(run_rank, sys.argv[1:], 2, start_method="fork")
