"""Small experts, and the reference systems' golden vectors run through the drop-in classes."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from moe_mlir.torch import MixtralMLP, MoE
from safetensors.torch import load_file
from torch import nn

GOLDEN = Path(__file__).parents[1] / "Integration" / "golden" / "systems"
CASES = json.loads((GOLDEN / "index.json").read_text())
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU}
HIDDEN, INNER = 24, 20

close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def make_mixtral(inner=INNER, **options):
    config = SimpleNamespace(
        hidden_size=HIDDEN,
        ffn_hidden_size=inner,
        init_method=lambda weight: nn.init.normal_(weight, std=0.3),
        output_layer_init_method=partial(nn.init.normal_, std=0.1),
    )
    return MixtralMLP(config, **options)


class MLP(nn.Module):
    def __init__(self, inner=INNER, activation="gelu", bias=True):
        super().__init__()
        self.w1 = nn.Linear(HIDDEN, inner, bias)
        self.activation = ACTIVATIONS[activation]()
        self.w2 = nn.Linear(inner, HIDDEN, bias)

    def forward(self, x):
        return self.w2(self.activation(self.w1(x)))


def keep_from_fusing(expert):
    expert.register_forward_pre_hook(ignore)
    return expert


def ignore(*_):
    pass


def get_gradients(model):
    """Under the keys of the state dict."""
    weights = {parameter: parameter.data for parameter in model.parameters()}
    for parameter in weights:
        parameter.data = parameter.grad
    gradients = model.state_dict()
    for parameter, weight in weights.items():
        parameter.data = weight
    return gradients


def load_case(name, rank=None):
    prefix = "" if rank is None else f"rank{rank}."
    tensors = load_file(GOLDEN / f"{name}.safetensors")
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def to_state(tensors, prefix=""):
    """A case's weights, or with `prefix` their gradients, under MindSpeed's keys."""
    state = {"moe_layer.gate.weight.weight": tensors[f"{prefix}gate_weight"]}
    for name in ("w1", "w2", "w3", "b1", "b2"):
        key = f"w{name[1]}.{'weight' if name[0] == 'w' else 'bias'}"
        for number, tensor in enumerate(tensors.get(prefix + name, [])):
            state[f"moe_layer.experts.experts.{number}.{key}"] = tensor
        if f"{prefix}residual.{name}" in tensors:
            state[f"mlp.{key}"] = tensors[f"{prefix}residual.{name}"]
    for key in ("weight", "bias"):
        if f"{prefix}residual.coef_{key}" in tensors:
            state[f"coefficient.{key}"] = tensors[f"{prefix}residual.coef_{key}"]
    return state


def check_golden_layer(name, rank=None, fused=True, device="cpu"):
    semantics, options = CASES[name]["semantics"], dict(CASES[name]["options"])
    tensors = {key: tensor.to(device) for key, tensor in load_case(name, rank).items()}
    training, grad_l_aux = options.pop("training"), options.pop("grad_l_aux", 0)
    inner, recompute = tensors["w1"].shape[1], options.pop("recompute_activation", False)
    if semantics["gated"]:
        expert = make_mixtral(inner, recompute_activation=recompute)
    else:
        expert = MLP(inner, semantics["activation"], "b1" in tensors)
    layer = MoE(HIDDEN, expert if fused else keep_from_fusing(expert), **options)
    assert ("not fused" not in repr(layer)) == fused
    layer.to(device).train(training).load_state_dict(to_state(tensors))

    x = tensors["input"].requires_grad_()
    output, l_aux, counts = layer(x)
    assert counts.tolist() == tensors["expected.exp_counts"].tolist()
    if semantics["sinkhorn"]:  # It only selects here, so the case binds nothing else.
        return
    close(output, tensors["expected.output"])
    close(l_aux, tensors["expected.l_aux"][0])
    ((output * tensors["grad_output"]).sum() + grad_l_aux * l_aux).backward()
    close(x.grad, tensors["expected.grad.input"])
    close(dict(get_gradients(layer)), to_state(tensors, "expected.grad."))
