"""The experts implementation: a block's routed experts, for routes that its own router chose."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import moe_mlir.torch
from moe_mlir.torch import functional
from moe_mlir.transformers._changes import (
    HOOKS,
    Plan,
    Refusal,
    guard_settings,
    has_global_hooks,
    recall,
)
from moe_mlir.transformers._weights import cast, find_fault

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
    return matrices + tuple(f"{name}_bias" for name in matrices) if experts.has_bias else matrices


def find_weight_fault(experts: nn.Module) -> str:
    faults = (find_fault(name, getattr(experts, name, None)) for name in name_weights(experts))
    return next(filter(None, faults), "")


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
        if path and (has_global_hooks() or any(getattr(part, hooks) for hooks in HOOKS)):
            raise Refusal(f"'{path}' has hooks")
        own = vars(part) | part._parameters | part._buffers
        for name, value in own.items():
            if isinstance(value, Tensor) and (path or name not in name_weights(experts)):
                raise Refusal(f"the activation may read the tensor '{name}'")


def _trace(
    experts: nn.Module, training: bool, top_k: int, weights_dtype: torch.dtype, dtype: torch.dtype
) -> Plan:
    if fault := find_weight_fault(experts):
        raise Refusal(fault)
    _check_activation_is_pure(experts)
    tensors = [getattr(experts, name) for name in name_weights(experts)]
    up = tensors[0]
    tokens = 7
    x = (tokens, up.shape[1 if experts.is_transposed else 2]), dtype
    routes = ((tokens, top_k), torch.int64), ((tokens, top_k), weights_dtype)
    types = [x, *routes, *((tensor.shape, tensor.dtype) for tensor in tensors)]
    fused = moe_mlir.torch.compile(lambda *args: _compute(experts, *args), dynamic=(0, 1, 2))
    try:
        # The plan must not depend on the caller's autocast, nor appear in the caller's own trace.
        with torch.autocast("cpu", enabled=False), _disable_current_modes():
            examples = [
                torch.empty(shape, dtype=element, device="meta") for shape, element in types
            ]
            return Plan(fused.ir(*examples))
    except Exception as error:  # Code that needs real tensors can fail in any way.
        raise Refusal(str(error)) from error


@torch.compiler.assume_constant_result
def find_plan(
    experts: nn.Module, top_k: int, weights_dtype: torch.dtype, dtype: torch.dtype
) -> Plan:
    return recall(experts, _trace, top_k, weights_dtype, dtype)


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tensors = [getattr(experts, name) for name in name_weights(experts)]
    dtype = tensors[0].dtype
    plan = find_plan(experts, operator.index(top_k_index.shape[1]), top_k_weights.dtype, dtype)
    guard_settings(experts, plan)
    if not plan.ir and find_weight_fault(experts):
        run_eagerly = type(experts).forward.__wrapped__
        return run_eagerly(experts, hidden_states, top_k_index, top_k_weights)
    arguments = cast(hidden_states, dtype), cast(top_k_index, torch.int64), top_k_weights, *tensors
    y = moe_mlir.torch.from_ir(plan.ir)(*arguments) if plan.ir else _compute(experts, *arguments)
    return cast(y, hidden_states.dtype)
