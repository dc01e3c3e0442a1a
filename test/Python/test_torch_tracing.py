"""What `moe_mlir.torch.compile` makes of a function."""

import re
from pathlib import Path

import moe_mlir
import pytest
import torch
import torch.nn.functional as F
from moe_mlir.torch import UnsupportedError, compile
from moe_mlir.torch import functional as moe
from torch_layers import (
    EXPERTS,
    assert_close,
    make_layer,
    make_tensors,
    plain_swiglu,
    run_step,
    swiglu,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "qwen3-30b-a3b.mlir"


def list_kernels(ir):
    """A fill is a constant, and needs none."""
    fused = str(moe_mlir.parse(ir).run_passes("moe-fuse"))
    ops = re.findall(r"^    %\S+ (?:%\S+ )*= ((?:moe|linalg)\.\w+)", fused, re.MULTILINE)
    return [op for op in ops if op != "linalg.fill"], fused


def route(project):
    def experts(x, router, expert):
        gate = moe.gate(project(x, router), 8, renormalize=True)
        rows, counts, slots = moe.dispatch(x, gate.ids, 128)
        return moe.combine(expert(rows, counts), slots, gate.weights)

    return experts


def three_matrices(project):
    def layer(x, router, w_gate, w_up, w_down):
        def expert(rows, counts):
            gate, up = (moe.expert_matmul(rows, w, counts) for w in (w_gate, w_up))
            return moe.expert_matmul(F.silu(gate) * up, w_down, counts)

        return route(project)(x, router, expert)

    return layer, [(128, 768, 2048), (128, 768, 2048), (128, 2048, 768)]


def two_matrices(split):
    def layer(x, router, w_both, w_down):
        def expert(rows, counts):
            gate, up = split(moe.expert_matmul(rows, w_both.mT, counts))
            hidden = F.gelu(gate.clamp(max=7)) * (up + 1)
            return moe.expert_matmul(hidden, w_down, counts, layout="in_out")

        return route(F.linear)(x, router, expert)

    return layer, [(128, 2048, 1536), (128, 768, 2048)]


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        three_matrices(F.linear),
        three_matrices(lambda x, router: F.linear(x.float(), router.float())),
        three_matrices(lambda x, router: (x @ router.T).float()),
        two_matrices(lambda both: both.chunk(2, -1)),
        two_matrices(lambda both: (both[..., ::2], both[..., 1::2])),
    ],
)
def test_traced_layer_fuses_as_handwritten_one(layer, shapes):
    shapes = [(128, 2048), (128, 2048), *shapes]
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    kernels, fused = list_kernels(compile(layer).ir(*tensors))
    assert len(kernels) == 6
    assert kernels == list_kernels(EXAMPLE.read_text())[0]
    assert "tensor<?x128xf32>" in fused and "tensor<?x128xbf16>" not in fused
    assert not re.search(r"tensor<\d+x[\dx]+f32>", fused), "a weight is converted"


def test_one_trace_serves_every_token_count():
    layer = compile(swiglu)
    texts = set()
    for tokens in (EXPERTS, 0, 1, 37):
        tensors = make_layer(tokens)
        assert_close(run_step(layer, tensors), run_step(plain_swiglu, tensors))
        texts |= {layer.ir(*tensors), compile(swiglu).ir(*tensors)}
    assert len(texts) == 1


@pytest.mark.parametrize("tokens", [0, 1, 4, 9])
def test_ops_tie_arguments_to_the_tokens(tokens):
    def layer(x, ids, weights, w, bias, used, alpha):
        rows, counts, slots = moe.dispatch(moe.mask(x, used) * alpha, ids, 4)
        return moe.combine(moe.expert_matmul(rows, w, counts, bias), slots, weights)

    x, weights, w, bias, alpha = make_tensors((tokens, 4), (tokens, 2), (4, 4, 4), (4, 4), (1, 1))
    ids, used = torch.zeros(tokens, 2, dtype=torch.int64), torch.ones(tokens, dtype=torch.bool)
    header = compile(layer).ir(x, ids, weights, w, bias, used, alpha).partition("->")[0]
    assert re.findall(r"tensor<(.)", header) == list("???44?1")


def check_formulas(formulas, *tensors):
    """They share one module, and each has its own copy of the tensors."""
    count = len(tensors)

    def run_all(*copies):
        return tuple(f(*copies[i * count : (i + 1) * count]) for i, f in enumerate(formulas))

    copies = [t.detach().clone().requires_grad_() for _ in formulas for t in tensors]
    compiled = compile(run_all, dynamic=range(0, len(copies), count))
    assert_close(run_step(compiled, copies), run_step(run_all, copies))


def test_activations_of_transformers():
    from transformers.activations import ACT2FN

    x = torch.tensor([[-95, -12, -3, -1.5, -0.01, 0.02, 0.7, 3.5, 6, 11, 25, 95]] * 2)
    modules = [ACT2FN[name].float() for name in ACT2FN if name != "sqrtsoftplus"]
    formulas = [module for module in modules if not module.state_dict()]
    # Where its softplus underflows, the root has no slope, in PyTorch too.
    formulas.append(lambda x: ACT2FN["sqrtsoftplus"](x.clamp(min=-80)))
    check_formulas(formulas, x)
    for module in filter(lambda module: module.state_dict(), modules):
        state = module.state_dict(keep_vars=True)

        def activate(x, *values, module=module, state=state):
            return torch.func.functional_call(module, dict(zip(state, values, strict=True)), x)

        tensors = [x.requires_grad_(), *state.values()]
        assert_close(run_step(compile(activate), tensors), run_step(activate, tensors))


def test_elementwise_ops_and_views():
    def scale_by_constant(x, w):
        with torch.no_grad():
            scale = x.abs() + w
        return x * scale

    x, w = make_tensors((5, 6), (6,))
    x.data[0, :2] = torch.tensor([-0.25, 0.5])
    formulas = [
        lambda x, w: x.clamp(-0.25, 0.5) + x.clamp(max=w) + x.clamp(min=None, max=float("inf")),
        lambda x, w: torch.where((x > 0) & ~(x >= w), x, 2 - w).masked_fill(x < -0.3, 3),
        lambda x, w: (x * w).add_(w, alpha=3).mul_(torch.tensor(0.5)).relu_(),
        lambda x, w: (x.abs() + 1) ** 1.5 / (w * w + 1).rsqrt() + x**3 + 2**x,
        lambda x, w: x.view(-1, 3, 2)[..., 1] * x.unflatten(1, (2, 3))[:, 0] * w[1:4],
        lambda x, w: x.split([1, 5], 1)[0] * w.unsqueeze(0) + torch.ones_like(x),
        lambda x, w: x.detach() * F.elu(x) + F.glu(x).sum(1, keepdim=True) + F.logsigmoid(w),
        lambda x, w: F.dropout(x, 0.5, training=False).contiguous().reshape(-1, 6) * w[0],
        scale_by_constant,
    ]
    check_formulas(formulas, x, w)


def test_reductions_and_norms():
    formulas = [
        lambda x, w: F.layer_norm(x, (6,), w, w * 2),
        lambda x, w: F.rms_norm(x, (6,), w, 1e-6),
        lambda x, w: F.normalize(x * w, dim=-1),
        lambda x, w: x.softmax(-1) * w + x.log_softmax(1),
        lambda x, w: x.amax(1) - x.amin(1) + x.var(1) + (x * w).mean(-1),
        lambda x, w: x.logsumexp(1) + x.max(1).values * x.min(1).values + (x.sign() * w).sum(1),
        lambda x, w: (x.mean(0) * w).sum() / x.shape[0],
    ]
    check_formulas(formulas, *make_tensors((5, 6), (6,)))


def test_batches_may_have_three_axes():
    check_formulas([lambda x, w: F.linear(x, w).tanh()], *make_tensors((2, 3, 6), (4, 6)))


def test_integer_results_need_no_gradient():
    (x,) = make_tensors((5, 6))
    assert torch.equal(compile(lambda x: (x * 9).int())(x), (x * 9).int())


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


OUTSIDE = torch.ones(6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.cumsum(1), "aten.cumsum"),
        (lambda x: x.sort().values, "aten.sort"),
        (lambda x: F.dropout(x), "dropout"),
        (lambda x: x * (x.shape[0] - 1), "no arithmetic"),
        (lambda x: torch.no_grad()((x * 2).mul_)(3), "under torch.no_grad"),
        (lambda x: x * OUTSIDE, r"closes over a tensor of shape \[6\]"),
        (lambda x: x.max(1).indices, "indices of a maximum"),
        (lambda x: x[:2], "must take all the tokens"),
        (lambda x: x.T, "only a tensor's first size"),
        (lambda x: x if x.shape[0] > 2 else -x, "number of tokens"),
        (lambda x: x * len(x), "number of tokens"),
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: x.mul_(2), "writes to an argument"),
        (lambda x: (x + 1)[:, :2].relu_(), "has views"),
        (lambda x: x.to(torch.int16), "torch.int16"),
        (lambda x: {"y": x}, "must return a tensor"),
        (Reverse.apply, "autograd.Function"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, cause):
    with pytest.raises(UnsupportedError, match=cause):
        compile(function)(torch.ones(3, 6))
