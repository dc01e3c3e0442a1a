"""The golden vectors of MindSpeed, DeepSpeed and FastMoE, each written as IR from its options."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from gates import Writer
from ir_builder import Tensor
from layers import times_sigmoid
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

GOLDEN = Path(__file__).parent / "golden" / "systems"
CASES = json.loads((GOLDEN / "index.json").read_text())
PER_TOKEN = ("input", "used_token", "noise.")
ACTIVATIONS = {
    "relu": lambda a: a.at_least(0),
    "silu": lambda a: times_sigmoid(a, a),
    "gelu": lambda a: a * ((a * 0.5**0.5).math("erf") + 1) * 0.5,
    "gelu_tanh": lambda a: (
        a * (((a + a * a * a * 0.044715) * math.sqrt(2 / math.pi)).math("tanh") + 1) * 0.5
    ),
}


class System(Writer):
    def __init__(self, case, tensors):
        super().__init__()
        self.options, self.semantics = case["options"], case.get("semantics")
        self.tensors = tensors

    def get(self, name):
        """The argument for a tensor of the case, or None if it has none."""
        if name in self.tensors:
            return self.take(name, self.tensors[name], name.startswith(PER_TOKEN))

    def linear(self, x, weight, bias):
        product = self.project(x, self.get(weight))
        if bias not in self.tensors:
            return product
        return self.map(lambda product, bias: product + bias, "f32", product, self.get(bias))

    def gate_options(self):
        """As docs/routing.md writes each system's gate."""
        options, semantics = self.options, self.semantics
        gate = {"mask": self.get("used_token"), "evaluation": not options.get("training", True)}
        gate["sinkhorn"] = options.get("use_sinkhorn")
        if options.get("noisy_gate_policy") == "RSample":
            gate |= {"sample": "all_choices", "sample_noise": self.get("noise.gumbel")}
        if options.get("top2_2nd_expert_sampling"):
            gate |= {"sample": "later_choices", "sample_noise": self.get("noise.gumbel")}
        if semantics["priority"] != "none":
            gate["capacity_factor"] = options["capacity_factor"]
            gate["eval_capacity_factor"] = options.get("eval_capacity_factor")
            gate["min_capacity"] = options.get("min_capacity", 4)
            gate["drop"] = semantics["priority"]
            gate["after_drop"] = semantics["normalize"]
        if semantics["priority"] == "random":
            gate["drop_keys"] = self.get("noise.rts")
        if semantics["normalize"]:
            gate["renormalize"] = "clamped_sum" if "training" in options else "sum"
            gate["epsilon"] = 2.0**-23 if "training" in options else None
        return gate

    def experts(self, rows, counts):
        def multiply(rows, weight, bias):
            return self.expert_matmul(rows, self.get(weight), counts, self.get(bias))

        activate = ACTIVATIONS[self.semantics["activation"]]
        if "mlp_1_w" in self.tensors:
            both = multiply(rows, "mlp_1_w", "mlp_1_b")
            products = [self.columns(both, first, both.shape[1] // 2, 2) for first in (0, 1)]
        else:
            numbers = "13" if self.semantics["gated"] else "1"
            products = [multiply(rows, f"w{n}", f"b{n}") for n in numbers]
        hidden = self.map(lambda gate, up=1: activate(gate) * up, "f32", *products)
        return multiply(hidden, "w2", "b2")

    def mix_with_dense(self, x, routed):
        """A softmax of two logits is the sigmoid of their difference."""
        hidden = self.linear(x, "residual.w1", "residual.b1")
        hidden = self.map(ACTIVATIONS[self.semantics["activation"]], "f32", hidden)
        dense = self.linear(hidden, "residual.w2", "residual.b2")
        logits = self.linear(x, "residual.coef_weight", "residual.coef_bias")
        return self.map(
            lambda routed, dense, a, b: times_sigmoid(routed, a - b) + times_sigmoid(dense, b - a),
            "f32",
            *(routed, dense, self.columns(logits, 0, 1, 1), self.columns(logits, 1, 1, 1)),
        )

    def layer(self):
        x = seen = self.get("input")
        if "used_token" in self.tensors:
            seen = self.mask(seen, self.get("used_token"))
        if "noise.jitter" in self.tensors:
            seen = self.map(lambda x, noise: x * noise, "f32", seen, self.get("noise.jitter"))
        logits = self.linear(seen, "gate_weight", "gate_bias")
        losses = {}
        if self.semantics["balance_loss"]:
            losses["l_aux"] = f"{self.semantics['balance_loss']}_loss"
        if self.semantics["z_weight"]:
            losses["z_loss"] = "z_loss"
        extras = ["chosen_ids", "counts", *losses.values()]
        gate = self.gate_with(logits, self.semantics["k"], self.gate_options(), extras)
        rows, counts, slots = self.dispatch(x, gate["ids"], logits.shape[1])
        y = self.combine(self.experts(rows, counts), slots, gate["weights"])
        return self.finish(
            output=self.mix_with_dense(x, y) if self.options.get("use_residual") else y,
            ids=gate["ids"],
            expert_ids=gate["chosen_ids"],
            exp_counts=gate["counts"],
            combine_weights=gate["weights"],
            **{name: gate[result] for name, result in losses.items()},
        )

    def grouped_linear(self):
        operands = map(self.get, ["input", "weight", "counts", "bias"])
        return self.finish(output=self.expert_matmul(*operands))

    def tensor_parallel_mlp(self):
        x = self.get("input")
        products = [self.linear(x, weight, None) for weight in ("w1", "w3")]
        hidden = self.map(lambda gate, up: ACTIVATIONS["silu"](gate) * up, "f32", *products)
        return self.finish(output=self.linear(hidden, "w2", None))


def join(key, first, second, kind):
    """What two ranks hold of a tensor, as moe-run takes and gives it."""
    if kind == "tensor_parallel_mlp":
        axis = {"w1": 0, "w3": 0, "w2": 1}.get(key.removeprefix("expected.grad."))
        return first if axis is None else np.concatenate([first, second], axis)
    if key.endswith("gate_weight"):
        return first + second if "grad" in key else first
    if key == "expected.l_aux":
        return np.stack([first, second], axis=1)
    return (np.stack if key == "expected.exp_counts" else np.concatenate)([first, second])


def load(name):
    """Tokens become rows, whatever their axes."""
    tensors = load_file(GOLDEN / f"{name}.safetensors")
    if "ranks" in CASES[name]:
        tensors = {
            key: join(key, tensors[f"rank0.{key}"], tensors[f"rank1.{key}"], CASES[name]["kind"])
            for key in {key.partition(".")[2] for key in tensors}
        }
    for key in tensors.keys() & {"input", "grad_output", "expected.output", "expected.grad.input"}:
        tensors[key] = tensors[key].reshape(-1, tensors[key].shape[-1])
    return tensors


def find_expectations(tensors, semantics):
    """What the case binds, by the names of the results."""
    expected = {n.removeprefix("expected."): tensors[n] for n in tensors if "expected." in n}
    if "kept" not in expected:
        return expected, set()
    expected["ids"] = np.where(expected["kept"], expected["expert_ids"], -1)
    for name, scale in [("l_aux", "l_aux_scale"), ("z_loss", "z_weight")]:
        if name in expected:
            expected[name] = expected[name][0] / semantics[scale]
    if semantics["sinkhorn"]:
        return expected, expected.keys() - {"ids", "expert_ids", "exp_counts"}
    if "used_token" in tensors:
        expected["expert_ids"] = np.where(
            tensors["used_token"][:, None], expected["expert_ids"], -1
        )
        return expected, {"l_aux", "grad.input", "grad.gate_weight"}
    return expected, set()


def check_case(moe_run, name, *options):
    case, tensors = CASES[name], load(name)
    system = System(case, tensors)
    ir = getattr(system, case["kind"])()
    inputs = {name: tensors[name] for name in system.arguments}
    expected, unbound = find_expectations(tensors, system.semantics)
    wanted = {key for key in expected.keys() - unbound if key.startswith("grad.")}
    if wanted:
        fed = {"output": tensors["grad_output"]}
        for result, weight in [("l_aux", "balance_grad_weight"), ("z_loss", "z_weight")]:
            if result in expected:
                fed[result] = np.float32(system.semantics[weight])
        inputs |= {f"grad.{result}": gradient for result, gradient in fed.items()}
        arguments = ",".join(key.removeprefix("grad.") for key in sorted(wanted))
        options += (f"--grad={arguments}", "--grad-of", ",".join(fed))
    results = moe_run(ir, inputs, *options)
    assert wanted <= results.keys()
    for key in results.keys() - unbound:
        assert results[key].shape == expected[key].shape, key
        if results[key].dtype == np.int32:
            assert_array_equal(results[key], expected[key], key)
        else:
            assert_allclose(results[key], expected[key], rtol=1e-4, atol=2e-5, err_msg=key)


@pytest.mark.parametrize("name", [name for name in CASES if "ranks" not in CASES[name]])
def test_golden_system(moe_run, name):
    check_case(moe_run, name)


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("mindspeed_top2_ep2", "cpu", "--expert-parallel 2"),
        ("deepspeed_top2_ep2_no_drop", "cuda", "--expert-parallel 2"),
        ("mindspeed_mixtral_mlp_tp2", "cpu", "--tensor-parallel 2 --recompute activation"),
        (
            "mindspeed_top2_ep2_pipelined",
            "cuda",
            "--expert-parallel 2 --pipeline-chunks 2 --pipeline-groups 3",
        ),
    ],
)
def test_golden_system_on_two_ranks(launcher, name, options):
    check_case(launcher.on(2), name, *options.split())


def test_golden_sinkhorn_makes_the_same_passes(moe_run):
    tensors = load("mindspeed_top2_sinkhorn")
    system = System(CASES["mindspeed_top2_sinkhorn"], tensors)
    logits = system.linear(system.get("input"), "gate_weight", None)
    passes = Tensor(system.emit(f"moe.sinkhorn {logits} : {logits.type}", 2) + "#1", (), "i32")
    ir = system.finish(passes=passes)
    results = moe_run(ir, {name: tensors[name] for name in system.arguments})
    assert results["passes"] == tensors["expected.sinkhorn_iterations"]
