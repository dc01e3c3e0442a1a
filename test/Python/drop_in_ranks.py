"""Checks the drop-in classes on Gloo: `python drop_in_ranks.py RANKS FOLDER`."""

import copy
import fcntl
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from drop_in_cases import (
    HIDDEN,
    MLP,
    check_golden_layer,
    close,
    get_gradients,
    keep_from_fusing,
    load_case,
    make_mixtral,
)
from moe_mlir.torch import MoE, _program, global_state_dict, load_global_state_dict
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def check_golden_layers(rank):
    for name in (
        "mindspeed_top2_ep2",
        "mindspeed_top2_ep2_pipelined",
        "deepspeed_top2_ep2_no_drop",
    ):
        check_golden_layer(name, rank)
    check_golden_layer("mindspeed_top2_ep2", rank, fused=False)


def check_golden_mlp(rank):
    tensors = load_case("mindspeed_mixtral_mlp_tp2", rank)
    for sequence, defer in [(False, False), (True, True)]:
        mlp = make_mixtral(
            40,
            tp_group=dist.group.WORLD,
            sequence_parallel=sequence,
            recompute_activation=True,
            defer_weight_gradients=defer,
        )
        mlp.load_state_dict({f"{name}.weight": tensors[name] for name in ("w1", "w2", "w3")})
        rows = [slice(0, 15), slice(15, None)][rank] if sequence else slice(None)
        x = tensors["input"][rows].clone().requires_grad_()
        output = mlp(x)
        output.backward(tensors["grad_output"][rows])
        mlp.backward_weights()
        close(output, tensors["expected.output"][rows])
        close(x.grad, tensors["expected.grad.input"][rows])
        for name in ("w1", "w2", "w3"):
            close(getattr(mlp, name).weight.grad, tensors[f"expected.grad.{name}"])


class Model(nn.Module):
    def __init__(self, fused, **options):
        super().__init__()
        torch.manual_seed(0)
        expert = MLP() if fused else keep_from_fusing(MLP())
        self.blocks = nn.ModuleList()
        self.blocks.append(MoE(HIDDEN, expert, 4, k=2, no_drop=True, z_loss_coef=0.1, **options))
        self.head = nn.Linear(HIDDEN, 3)

    def forward(self, x):
        return self.head(x + self.blocks[0](x)[0])


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for batch in batches:
        optimizer.zero_grad()
        (model(batch) - batch[:, :3]).square().mean().backward()
        optimizer.step()


def gather_state(model):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, global_state_dict(model))
    return {key: value for state in states for key, value in state.items()}


def check_training(rank, fused, ep_group=None, **options):
    whole = Model(fused, **options)
    model = Model(fused, ep_size=2, ep_group=ep_group, **options)
    if rank >= 2:  # The wrapper must bring these replicas back in line.
        for parameter in model.parameters():
            parameter.data.add_(1)
    wrapped = DistributedDataParallel(model)
    close(gather_state(model), dict(whole.state_dict()), rtol=0, atol=0)
    batches = torch.randn(4, 12, HIDDEN)
    torch.manual_seed(1)
    train(whole, batches)
    torch.manual_seed(1)
    train(wrapped, batches.chunk(dist.get_world_size(), 1)[rank])
    close(gather_state(model), dict(whole.state_dict()))

    resumed = Model(fused, ep_size=2, ep_group=ep_group, **options)
    load_global_state_dict(resumed, whole.state_dict())
    torch.manual_seed(2)
    expected = whole(batches[0])
    for layer in (resumed, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        rows = slice(0 if rank % 2 else None)  # One rank has no tokens.
        torch.manual_seed(2)
        close(layer(batches[0, rows]), expected[rows])


def check_wrong_groups(rank):
    with pytest.raises(ValueError, match="ep_size is 4, but ep_group has 2 ranks"):
        MoE(HIDDEN, MLP(), 4, 4, ep_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="ep_size is 4, but the job, with no ep_group, has 2"):
        MoE(HIDDEN, MLP(), 4, 4)(torch.zeros(1, HIDDEN))
    with pytest.raises(ValueError, match="do not divide ffn_hidden_size 7"):
        make_mixtral(7, tp_group=dist.group.WORLD)


def check_grid(rank, ep_group, tp_group, sequence):
    """Two runs of experts in two slices, pipelined, against one rank."""
    run, part = divmod(rank, 2)

    def build(expert_options, **options):
        torch.manual_seed(0)
        expert = make_mixtral(**expert_options)
        return MoE(HIDDEN, expert, 4, k=2, no_drop=True, aux_loss_coef=0.3, **options)

    whole = build({})
    layer = build(
        {"tp_group": tp_group, "sequence_parallel": sequence},
        ep_size=2,
        ep_group=ep_group,
        sequence_parallel=sequence,
        use_pipe_experts=True,
        pipe_experts_multi_data=2,
        pipe_experts_multi_stream=sequence,
    )
    assert "not fused" not in repr(layer)
    shards, mine = (4, rank) if sequence else (2, run)
    inputs, seeds = torch.randn(2, shards, 7, HIDDEN)
    gate_gradient = 0
    for shard in range(shards):
        x = inputs[shard].clone().requires_grad_()
        output = whole(x)[0]
        output.backward(seeds[shard])
        gate = whole.moe_layer.gate.weight.weight
        if shard * 2 // shards == run:
            gate_gradient += gate.grad
        gate.grad = torch.zeros_like(gate)
        if shard == mine:
            expected = output, x.grad
    x = inputs[mine].clone().requires_grad_()
    output = layer(x)[0]
    output.backward(seeds[mine])
    close((output, x.grad), expected)
    gradients, references = get_gradients(layer), get_gradients(whole)
    close(gradients["moe_layer.gate.weight.weight"], gate_gradient)
    for local in range(2):
        for name, axis in [("w1", 0), ("w2", 1), ("w3", 0)]:
            key = "moe_layer.experts.experts.{}." + name + ".weight"
            reference = references[key.format(2 * run + local)].chunk(2, axis)[part]
            close(gradients[key.format(local)], reference)


def compile_in_turn(folder):
    """The other ranks then find each module in the cache, which saves most of the test's time."""
    compile_alone = _program.compile

    def compile_locked(*args, **kwargs):
        with open(Path(folder) / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return compile_alone(*args, **kwargs)

    _program.compile = compile_locked


def main(rank, ranks, folder):
    torch.set_num_threads(1)
    compile_in_turn(folder)
    store = (Path(folder) / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), ranks, rank)
    if ranks == 2:
        check_golden_layers(rank)
        check_golden_mlp(rank)
        check_training(rank, fused=True, noisy_gate_policy="RSample")
        check_training(rank, fused=False)
        check_wrong_groups(rank)
    else:
        ep_group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
        tp_group = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
        check_grid(rank, ep_group, tp_group, sequence=False)
        check_grid(rank, ep_group, tp_group, sequence=True)
        check_training(rank, fused=False, ep_group=tp_group)
    dist.barrier()


if __name__ == "__main__":
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(main, (count, sys.argv[2]), count, start_method="fork")
