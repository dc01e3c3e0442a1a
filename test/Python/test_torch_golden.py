"""The golden vectors of MindSpeed and DeepSpeed whose noise is given, through `functional`."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from moe_mlir.torch import compile
from moe_mlir.torch import functional as moe
from safetensors.torch import load_file
from torch_layers import assert_close, assert_same_bits

GOLDEN = Path(__file__).parents[1] / "Integration" / "golden" / "systems"
CASES = json.loads((GOLDEN / "index.json").read_text())
SAMPLES = {"gumbel_first": "all_choices", "gumbel_second": "later_choices"}


def load(name):
    return load_file(GOLDEN / f"{name}.safetensors")


def run_layer(options, semantics, tensors):
    x = seen = tensors["input"]
    if "used_token" in tensors:
        seen = moe.mask(seen, tensors["used_token"])
    if semantics["jitter"]:
        seen = seen * tensors["noise.jitter"]
    sample, normalize = SAMPLES.get(semantics["selection"]), semantics["normalize"]
    gate = moe.gate(
        F.linear(seen, tensors["gate_weight"]),
        options["k"],
        mask=tensors.get("used_token"),
        sample=sample,
        sample_noise=tensors["noise.gumbel"] if sample else None,
        renormalize=normalize and "clamped_sum",
        epsilon=2.0**-23 if normalize else None,
        after_drop=normalize,
        capacity_factor=options["capacity_factor"],
        eval_capacity_factor=options.get("eval_capacity_factor"),
        min_capacity=4,
        drop=semantics["priority"],
        drop_keys=tensors["noise.rts"] if semantics["priority"] == "random" else None,
        evaluation=not options["training"],
        returns=["first_choice_loss", "counts"],
    )
    rows, counts, slots = moe.dispatch(x, gate.ids, options["num_experts"])
    rows = moe.expert_matmul(rows, tensors["w1"], counts, tensors.get("b1"))
    rows = getattr(F, semantics["activation"])(rows)
    rows = moe.expert_matmul(rows, tensors["w2"], counts, tensors.get("b2"))
    y = moe.combine(rows, slots, gate.weights)
    return y, gate.first_choice_loss, gate.ids, gate.weights, gate.counts


NOISY = [name for name in CASES if any(key.startswith("noise.") for key in load(name))]


@pytest.mark.parametrize(
    ("name", "wrap"),
    [*((name, compile) for name in NOISY), ("deepspeed_top2_gumbel", lambda layer: layer)],
)
def test_golden_case_with_given_noise(name, wrap):
    case, tensors = CASES[name], load(name)
    expected = {key[9:]: tensors.pop(key) for key in list(tensors) if key.startswith("expected.")}
    grad_output = tensors.pop("grad_output", None)
    keys = sorted(tensors, key=lambda key: key != "input")
    wanted = [key for key in keys if f"grad.{key}" in expected]
    for key in wanted:
        tensors[key].requires_grad_()

    def layer(*values):
        return run_layer(case["options"], case["semantics"], dict(zip(keys, values, strict=True)))

    y, loss, ids, weights, counts = wrap(layer)(*map(tensors.get, keys))
    assert_same_bits(ids, torch.where(expected["kept"] != 0, expected["expert_ids"], -1))
    assert_same_bits(counts, expected["exp_counts"])
    assert_close([y, weights], [expected["output"], expected["combine_weights"]])
    if "used_token" in tensors:  # DeepSpeed counts masked tokens in its loss.
        wanted = [key for key in wanted if key not in ("input", "gate_weight")]
    else:
        assert_close(loss, expected["l_aux"][0])
    if case["options"]["training"]:
        ((y * grad_output).sum() + loss * case["semantics"]["balance_grad_weight"]).backward()
        assert_close(
            {k: tensors[k].grad for k in wanted}, {k: expected[f"grad.{k}"] for k in wanted}
        )


def test_noise_follows_the_seed_and_the_offset():
    like, seed = torch.empty(400, 5), torch.tensor([7, 0])
    noise = moe.random(seed, like, from_=2, to=4)
    assert noise.min() >= 2 and noise.max() <= 4 and abs(noise.mean() - 3) < 0.05
    assert_same_bits(moe.random(torch.tensor([7, 100]), like[100:], from_=2, to=4), noise[100:])
    drawn = moe.gate(torch.zeros(400, 5), 1, sample="all_choices", seed=seed).ids
    assert_same_bits(drawn[:, 0].long(), moe.random(seed, like, gumbel=True, stream=1).argmax(1))
