"""The experts implementation: a block's routed experts, for routes that its own router chose."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import moe_mlir.torch
from moe_mlir.torch import functional
from moe_mlir.transformers._changes import HOOKS, Plan, Refusal, guard_settings, recall
from moe_mlir.transformers._weights import find_fault

NAME = "moe_mlir"


def has_hook(module: nn.Module) -> bool:
    """Whether transformers' own dispatch to an experts implementation is the class's forward."""
    return hasattr(module, "is_concatenated") and hasattr(type(module).forward, "__wrapped__")


def has_foreign_implementation(experts: Any) -> bool:
    """Whether the experts run as a third party's function, which could compute anything."""
    function = ALL_EXPERTS_FUNCTIONS.get(experts.config._experts_implementation, run_experts)
    return function is not run_experts and not function.__module__.startswith("transformers.")


def name_weights(experts: Any) -> tuple[str, ...]:
    matrices = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    return matrices + tuple(f"{name}_bias" for name in matrices if experts.has_bias)


def _compute(
    experts: Any,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    layout = "in_out" if experts.is_transposed else "out_in"
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    # Under expert parallelism, the id after the last marks a route to another rank.
    count = up.shape[0]
    rows, counts, slots = functional.dispatch(x, torch.where(ids == count, -1, ids), count)
    hidden = activate(functional.expert_matmul(rows, up, counts, up_bias, layout=layout))
    rows = functional.expert_matmul(hidden.to(x.dtype), down, counts, down_bias, layout=layout)
    return functional.combine(rows, slots, weights)


def _check_activation_is_pure(experts: nn.Module) -> None:
    """A trace would miss its hooks, and its tensors' later values."""
    for path, part in experts.named_modules():
        if path.startswith("parametrizations"):
            continue
        if path and any(getattr(part, hooks) for hooks in HOOKS):
            raise Refusal(f"'{path}' has hooks")
        own = vars(part) | part._parameters | part._buffers
        for name, value in own.items():
            if isinstance(value, Tensor) and (path or name not in name_weights(experts)):
                raise Refusal(f"the activation may read the tensor '{name}'")


def _trace(experts: nn.Module, top_k: int, weights_dtype: torch.dtype) -> Plan:
    _check_activation_is_pure(experts)
    tensors = [getattr(experts, name) for name in name_weights(experts)]
    up = tensors[0]
    tokens = 7
    x = (tokens, up.shape[1 if experts.is_transposed else 2]), up.dtype
    routes = [((tokens, top_k), dtype) for dtype in (torch.int64, weights_dtype)]
    types = [x, *routes, *((tensor.shape, tensor.dtype) for tensor in tensors)]
    examples = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types]
    fused = moe_mlir.torch.compile(lambda *args: _compute(experts, *args), dynamic=(0, 1, 2))
    try:
        with torch.autocast("cpu", enabled=False):
            return Plan(fused.ir(*examples))
    except moe_mlir.torch.UnsupportedError as error:
        raise Refusal(str(error)) from error


@torch.compiler.assume_constant_result
def find_plan(experts: nn.Module, top_k: int, weights_dtype: torch.dtype) -> Plan:
    tensors = (getattr(experts, name) for name in name_weights(experts))
    key = top_k, weights_dtype, tuple((tensor.dtype, tensor.shape) for tensor in tensors)
    return recall(
        experts,
        key,
        lambda training: _trace(experts, top_k, weights_dtype),
        "runs its activation in PyTorch",
    )


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    names = name_weights(experts)
    tensors = [getattr(experts, name) for name in names]
    for name, tensor in zip(names, tensors, strict=True):
        if fault := find_fault(name, tensor):
            raise TypeError(f'experts_implementation="{NAME}" cannot run these experts: {fault}')
    ids = top_k_index.long()
    arguments = hidden_states.to(tensors[0].dtype), ids, top_k_weights, *tensors

    plan = find_plan(experts, operator.index(ids.shape[1]), top_k_weights.dtype)
    guard_settings(experts, plan)
    y = moe_mlir.torch.from_ir(plan.ir)(*arguments) if plan.ir else _compute(experts, *arguments)
    return y.to(hidden_states.dtype)
