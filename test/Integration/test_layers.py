"""Seeded random layers, packed and in place, against the reference and the oracle."""

import os
from dataclasses import replace

import numpy as np
import oracle
import pytest
from harness import cases, compile_ir, verify
from layers import ACTIVATIONS, Layer

ROUTED = Layer(experts=12, k=3, results=("y", "ids", "weights", "counts"))
ODD = Layer(hidden=37, width=51)
ALIGNED = Layer(hidden=128, width=64)


def check(moe_run, layer, tokens=23, **given):
    verify(moe_run, layer, layer.random(tokens, **given), "--check")


@cases(
    "layer",
    {
        "f32_aligned": ALIGNED,
        "bf16_aligned": replace(ALIGNED, dtype="bf16"),
        "f16_aligned": replace(ALIGNED, dtype="f16"),
        "bf16_odd": replace(ODD, dtype="bf16"),
        "f16_odd": replace(ODD, dtype="f16", layout="in_out"),
        "f32_by_bf16": replace(ODD, weights_dtype="bf16", router_dtype="bf16", bias=True),
        "f32_by_f16": replace(ALIGNED, weights_dtype="f16", layout="in_out", shared_width=24),
        "bf16_by_f32": replace(ALIGNED, dtype="bf16", weights_dtype="f32", router_dtype="f32"),
        "f16_by_bf16": replace(ODD, dtype="f16", weights_dtype="bf16", router_dtype="f32"),
        "bf16_by_f16": Layer(dtype="bf16", weights_dtype="f16", router_dtype="f16"),
    },
)
def test_element_types(moe_run, layer):
    check(moe_run, layer)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("projections", ["concatenated", "interleaved"])
@cases("layer", {"f32": ALIGNED, "bf16_odd": replace(ODD, dtype="bf16", bias=True)})
def test_gate_and_up_in_one_matrix(moe_run, layer, projections, layout):
    check(moe_run, replace(layer, projections=projections, layout=layout))


@cases(
    "options",
    {
        "sum_with_epsilon": dict(renormalize="sum", epsilon=0.25, scale=2.5),
        "clamped_sum": dict(renormalize="clamped_sum", epsilon=0.6),
        "p_norm": dict(score="sqrt_softplus", renormalize="p_norm", p=3.0),
        "best_of_groups": dict(groups=4, keep=2, expert_scale=True),
        "top2_of_groups": dict(
            score="sigmoid", selection_bias=True, groups=3, keep=2, group_score="top2"
        ),
        "capacity": dict(capacity=4, renormalize="sum", selection_bias=True),
        "capacity_on_input": dict(capacity=1, score="sigmoid", weighs="input"),
        "given_ids": dict(given_ids=True, ids_dtype="i64", renormalize="sum", capacity=5),
        "bf16_logits": dict(routing="logits", router_dtype="bf16", dtype="bf16", expert_scale=True),
        "many_experts": dict(experts=288, k=9, groups=8, keep=3, score="sigmoid"),
    },
)
def test_gate_options(moe_run, options):
    check(moe_run, replace(ROUTED, **options))


@cases(
    "layer",
    {
        "geglu": replace(ODD, activation="geglu", layout="in_out"),
        "ungated": replace(ODD, activation="relu", bias=True, k=1),
        "unusual_math": replace(ODD, activation="unusual"),
        "weight_on_input": replace(ODD, weighs="input", bias=True, dtype="bf16", shared_width=19),
        "gated_shared_expert": replace(ODD, shared_width=70, shared_gate=True),
        "fused_shared_expert": Layer(
            dtype="f16", shared_width=32, layout="in_out", projections="interleaved"
        ),
        "low_rank_adapter": replace(ODD, adapter_rank=4),
        "low_rank_adapter_bf16": replace(ALIGNED, adapter_rank=8, dtype="bf16", bias=True),
        "norm_and_residual": replace(ODD, residual=True),
        "norm_that_keeps_its_axis": replace(ALIGNED, residual=True, norm_keeps_axis=True),
        "two_layers": Layer(stack=2),
        "two_residual_layers": Layer(stack=2, residual=True, shared_width=8),
        "static_tokens": replace(ODD, tokens=23, shared_width=8, capacity=7),
        "one_static_token": replace(ALIGNED, tokens=1, dtype="bf16", projections="concatenated"),
    },
)
def test_structures(moe_run, layer):
    check(moe_run, layer)


def test_every_token_to_the_same_experts(moe_run):
    layer = replace(ROUTED, dtype="bf16", selection_bias=True)
    check(moe_run, layer, 450, selection_bias=np.isin(np.arange(12), [2, 3, 11]))


@pytest.mark.parametrize("projections", ["concatenated", "interleaved"])
@cases(
    "options",
    {
        "plain": {},
        "clamp": dict(activation="clamped"),
        "bias": dict(bias=True),
        "scale": dict(scale=2.5),
        "shared": dict(shared_width=4),
        "all": dict(activation="clamped", bias=True, scale=2.5, shared_width=4),
    },
)
def test_conventions_are_explicit_and_apply_once(moe_run, projections, options):
    layer = Layer(hidden=2, width=4, projections=projections, **options)
    verify(moe_run, layer, layer.random(9))


SMALL = Layer(hidden=8, width=13, experts=4)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_token_counts_around_tiles_and_past_16_bits(moe_run, dtype):
    layer = replace(SMALL, dtype=dtype, k=1)
    module = compile_ir(moe_run, layer.ir)
    for tokens in (1, 63, 65):
        tensors = layer.random(tokens)
        oracle.assert_matches(layer, tensors, moe_run(module, tensors))
    moe_run.command(module, "--random", "--tokens", 70001, "--check")


@cases(
    "sizes",
    {
        **{f"hidden_{d}": dict(hidden=d) for d in (1, 7, 8200)},
        **{f"hidden_{d}_bf16": dict(hidden=d, dtype="bf16") for d in (1, 8200)},
        **{f"experts_{e}": dict(experts=e, k=min(e, 2)) for e in (1, 3, 60, 1025)},
        **{f"k_{k}": dict(k=k) for k in (3, 4)},
        "k_60": dict(experts=60, k=60),
    },
)
def test_sizes_past_tile_and_launch_limits(moe_run, sizes):
    layer = replace(SMALL, **sizes)
    verify(moe_run, layer, layer.random(5))


def draw_layer(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    def pick_size():
        return int(pick(rng.integers(2, 20), rng.integers(20, 300), 8 * rng.integers(1, 40)))

    dtype, experts = pick("f32", "bf16", "f16"), pick(1, 2, 7, 8, 33, 64)
    return Layer(
        hidden=pick_size(),
        width=pick_size(),
        experts=experts,
        k=min(experts, pick(1, 2, 3, 8)),
        dtype=dtype,
        weights_dtype=pick(dtype, dtype, "f32", "bf16", "f16"),
        router_dtype=pick(dtype, "f32"),
        routing=pick("router", "logits", "ids"),
        score=pick("softmax", "sigmoid", "sqrt_softplus"),
        selection_bias=pick(False, True),
        renormalize=pick(None, "sum"),
        capacity=pick(None, None, 5),
        activation=pick(*ACTIVATIONS),
        layout=pick("out_in", "in_out"),
        projections=pick("separate", "concatenated", "interleaved"),
        bias=pick(False, True),
        weighs=pick("output", "input"),
        adapter_rank=pick(0, 0, 0, 1, 16),
        shared_width=pick(0, pick_size()),
        shared_gate=pick(False, True),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("MOE_RANDOM_LAYERS", 5))))
def test_random_combinations(moe_run, seed):
    rng = np.random.default_rng(seed)
    layer = draw_layer(rng)
    verify(moe_run, layer, layer.random(rng.choice([1, 3, 17, 70]), seed), "--check")
