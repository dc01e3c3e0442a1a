"""A SwiGLU layer for `moe_mlir.torch.compile`, and the same in plain PyTorch."""

import torch
import torch.nn.functional as F
from moe_mlir.torch import functional as moe

EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 20, 14, 2


def swiglu(x, router, w_gate, w_up, w_down):
    gate = moe.gate(F.linear(x, router), TOP_K, renormalize=True)
    rows, counts, slots = moe.dispatch(x, gate.ids, router.shape[0])
    hidden = F.silu(moe.expert_matmul(rows, w_gate, counts)) * moe.expert_matmul(rows, w_up, counts)
    return moe.combine(moe.expert_matmul(hidden, w_down, counts), slots, gate.weights)


def plain_swiglu(x, router, w_gate, w_up, w_down):
    """Runs every expert on every token."""
    scores, ids = F.linear(x, router).softmax(-1).topk(TOP_K)
    weights = x.new_zeros(len(x), len(router)).scatter(1, ids, scores / scores.sum(-1, True))
    hidden = F.silu(torch.einsum("th,ewh->tew", x, w_gate)) * torch.einsum("th,ewh->tew", x, w_up)
    return torch.einsum("te,tew,ehw->th", weights, hidden, w_down)


def make_tensors(*shapes, seed=0, dtype=torch.float32, grad=True):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(shape, generator=generator) * 0.4).to(dtype).requires_grad_(grad)
        for shape in shapes
    ]


def make_layer(tokens, **options):
    """x and the weights. One seed gives the same weights for any number of tokens."""
    up = (EXPERTS, WIDTH, HIDDEN)
    shapes = (EXPERTS, HIDDEN), up, up, (EXPERTS, HIDDEN, WIDTH), (tokens, HIDDEN)
    *weights, x = make_tensors(*shapes, **options)
    return [x, *weights]


def run_step(function, tensors):
    """The results, and then the gradients of a fixed loss."""
    results = function(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((result.float() + 1).square().sum() for result in results if result.requires_grad)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    return [*results, *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-5)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
