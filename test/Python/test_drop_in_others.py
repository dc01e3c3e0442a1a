"""`FMoELinear`, `MixtralMLP` and `InferenceMoE`."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from drop_in_cases import CASES, HIDDEN, INNER, close, get_gradients, load_case, make_mixtral
from moe_mlir.torch import FMoELinear, MOELinear, functional
from torch import nn


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_golden_grouped_linear(dtype):
    tensors = load_case("fastmoe_linear_empty_experts")
    linear = FMoELinear(6, 24, 40).to(dtype)
    linear.load_state_dict({name: tensors[name] for name in ("weight", "bias")})
    x = tensors["input"].requires_grad_()
    output = linear(x, tensors["counts"].long())
    assert output.dtype == dtype
    output.backward(tensors["grad_output"].to(dtype))
    close(output.float(), tensors["expected.output"])
    for name, tensor in [("input", x), *linear.named_parameters()]:
        close(tensor.grad.float(), tensors[f"expected.grad.{name}"])


def test_golden_layer_of_grouped_linears():
    tensors = load_case("fastmoe_naive_top2")
    names = ("input", "gate_weight", "gate_bias", "w1", "b1", "w2", "b2")
    x, gate_weight, gate_bias, w1, b1, w2, b2 = (tensors[name].requires_grad_() for name in names)
    gate = functional.gate(F.linear(x, gate_weight, gate_bias), 2, renormalize=True)
    rows, counts, slots = functional.dispatch(x, gate.ids, 5)
    rows = MOELinear.apply(F.gelu(MOELinear.apply(rows, counts, w1, b1)), counts, w2, b2)
    output = functional.combine(rows, slots, gate.weights)
    output.backward(tensors["grad_output"])
    close(output, tensors["expected.output"])
    for name in names:
        close(tensors[name].grad, tensors[f"expected.grad.{name}"])


def test_grouped_linear_has_all_the_digits_of_f64():
    linear = FMoELinear(2, 3, 4, bias=False).double()
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(MOELinear.apply, (x, torch.tensor([0, 5]), linear.weight))


def test_grouped_linear_starts_as_a_linear_layer_does():
    linear = FMoELinear(3, 16, 100, rank=2)
    assert 0.24 < linear.weight.abs().max() <= 0.25 and not linear.bias.any()
    assert "num_expert=3, in_features=16, out_features=100, bias=True, rank=2" in repr(linear)


@pytest.mark.parametrize("counts", [[1, 3], [3, 3], [6, -1], [5], [2**32 + 2, 3], [2.0, 3.0]])
def test_grouped_linear_checks_its_counts(counts):
    with pytest.raises(ValueError, match="count"):
        FMoELinear(2, 3, 4)(torch.zeros(5, 3), torch.tensor(counts))


def run_mlp(mlp, x):
    """The output, the input's gradient and the bytes that were saved."""
    saved, x = [], x.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = mlp(x)
    output.square().sum().backward()
    return output, x.grad, sum(tensor.nbytes for tensor in saved)


def test_mixtral_recompute_saves_memory_and_changes_nothing():
    mlp, x = make_mixtral(), torch.randn(5, 3, HIDDEN)
    recomputing, eager = copy.deepcopy(mlp), copy.deepcopy(mlp)
    recomputing.recompute_activation = True
    eager.w1 = nn.Sequential(eager.w1)
    *results, saved = run_mlp(mlp, x)
    *recomputed, fewer = run_mlp(recomputing, x)
    assert fewer < saved
    close((recomputed, get_gradients(recomputing)), (results, get_gradients(mlp)), rtol=0, atol=0)
    close(run_mlp(eager, x)[:2], results)
    close([p.grad for p in eager.parameters()], [p.grad for p in mlp.parameters()])


@pytest.mark.parametrize(
    ("name", "part"), [("w2", nn.Linear(INNER, HIDDEN)), ("act_fn", nn.PReLU())]
)
def test_mixtral_runs_a_part_that_was_replaced(name, part):
    mlp, x = make_mixtral(), torch.randn(3, HIDDEN)
    setattr(mlp, name, part)
    close(mlp(x), mlp.w2(mlp.act_fn(mlp.w1(x)) * mlp.w3(x)))


def test_mixtral_defers_weight_gradients():
    mlp, batches = make_mixtral(), torch.randn(2, 7, HIDDEN)
    deferring = copy.deepcopy(mlp)
    deferring.defer_weight_gradients = True
    for x in batches:
        close(run_mlp(deferring, x)[:2], run_mlp(mlp, x)[:2], rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in deferring.parameters())
    for _ in range(2):  # The second call finds nothing left to do.
        deferring.backward_weights()
        close(get_gradients(deferring), get_gradients(mlp), rtol=0, atol=0)


def make_through_registry(name, dtype):
    pytest.importorskip("deepspeed")
    from deepspeed.inference.v2.inference_utils import ActivationType
    from deepspeed.inference.v2.modules import ConfigBundle
    from deepspeed.inference.v2.modules.configs import DSMoEConfig
    from deepspeed.inference.v2.modules.interfaces import DSMoERegistry
    from moe_mlir.torch import InferenceMoE

    tensors, options = load_case(name), CASES[name]["options"]
    config = DSMoEConfig(
        max_tokens=64,
        model_dim=HIDDEN,
        intermediate_features=tensors["w2"].shape[2],
        input_dtype=dtype,
        output_dtype=dtype,
        **options | {"activation": ActivationType[options["activation"]]},
    )
    bundle = ConfigBundle(
        name=InferenceMoE.name(), config=config, implementation_config={"device": "cpu"}
    )
    layer = DSMoERegistry.instantiate_config(bundle)
    first, second = layer.transform_moe_mlp_1_param, layer.transform_moe_mlp_2_param
    weights = [
        layer.transform_gate_param(tensors["gate_weight"]),
        first(tensors.get("mlp_1_w", tensors["w1"])),
        second(tensors["w2"]),
    ]
    if "b2" in tensors:
        weights += [first(tensors.get("mlp_1_b", tensors["b1"])), second(tensors["b2"])]
    return layer, weights, tensors


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("deepspeed_v2")])
def test_golden_inference(name):
    layer, weights, tensors = make_through_registry(name, torch.float32)
    assert all(weight.aux_attrs == {} for weight in weights) and weights[1].dtype == torch.uint8
    output = layer(tensors["input"], *(weight.clone() for weight in weights))
    close(output, tensors["expected.output"])
    assert output.data_ptr() == layer.output.data_ptr() and layer.output.shape == (64, HIDDEN)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_inference_on_a_padded_batch(dtype):
    layer, weights, tensors = make_through_registry("deepspeed_v2_top2_siglu_normalized", dtype)
    x = tensors["input"].to(dtype)
    rounded = {name: tensors[name].to(dtype).float() for name in ("gate_weight", "w1", "w2", "w3")}
    scores, ids = F.linear(x.float(), rounded["gate_weight"]).topk(2)
    gate, up = (torch.einsum("th,tkfh->tkf", x.float(), rounded[n][ids]) for n in ("w1", "w3"))
    inner = F.silu(gate) * up * scores.softmax(1)[..., None]
    expected = torch.einsum("tkf,tkhf->th", inner, rounded["w2"][ids])

    layer.output.fill_(torch.nan)
    padded = F.pad(x, (0, 0, 0, 27), value=torch.nan)
    output = layer(padded, SimpleNamespace(current_tokens=37), *weights)
    tolerance = 4 * torch.finfo(dtype).eps
    close(output.float(), F.pad(expected, (0, 0, 0, 27)), rtol=tolerance, atol=tolerance)
    again = layer(output.clone(), *weights).clone()
    layer(padded, SimpleNamespace(current_tokens=37), *weights)
    assert torch.equal(layer(layer.output, *weights), again)
    with pytest.raises(ValueError, match="65 tokens, but max_tokens is 64"):
        layer(x.new_zeros(65, HIDDEN), *weights)
    with pytest.raises(ValueError, match=r"mlp_1_w of shape \[4, 80, 24\]"):
        layer.transform_moe_mlp_1_param(tensors["w1"])


def test_inference_without_deepspeed():
    script = """if True:
        import sys
        import moe_mlir.torch, torch
        assert "deepspeed" not in sys.modules
        sys.modules["deepspeed"] = None
        from moe_mlir.torch import InferenceMoE
        Config = InferenceMoE.config_class()
        assert not InferenceMoE.supports_config(Config(4, 2, 2, 1, top_k=2))
        assert not InferenceMoE.supports_config(Config(4, 2, 2, 1, input_dtype=torch.bfloat16))
        layer = InferenceMoE(Config(4, 2, 2, 1, activation="RELU"), {"device": "cpu"})
        eye = torch.eye(2)[None]
        output = layer(
            torch.tensor([[3.0, -2.0]]).half(),
            layer.transform_gate_param(torch.ones(1, 2)),
            layer.transform_moe_mlp_1_param(eye),
            layer.transform_moe_mlp_2_param(2 * eye),
        )
        assert output.tolist() == [[6, 0]]
    """
    subprocess.run([sys.executable, "-Werror::UserWarning", "-c", script], check=True)
