"""A rank's experts: stacked if they fuse, and as separate modules if they do not."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import UnsupportedError, compile
from ._compiled import has_hooks
from ._data_parallel import Sharded
from ._grouping import add_bias, apply_grouped
from .mixtral import MixtralMLP


def make_outline(expert: nn.Module) -> nn.Module:
    """A copy whose parameters have no memory."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in expert.parameters()}
    return copy.deepcopy(expert, empty)


def find_obstacle(expert: nn.Module, hidden_size: int) -> str | None:
    """Says what keeps an expert from fusing, if anything does."""
    parameters = list(expert.parameters())
    if not parameters:
        return "it has no parameters"
    if list(expert.state_dict()) != [name for name, _ in expert.named_parameters()]:
        return "it has buffers, tied weights or other state"
    for module in expert.modules():
        if isinstance(module, nn.Dropout) and module.p > 0:
            return "it has dropout"
        if has_hooks(module):
            return "it has hooks"
        if module is not expert and isinstance(module, MixtralMLP) and module.slices.size > 1:
            return "a part of it is tensor-parallel"
        if isinstance(module, MixtralMLP) and module.defer_weight_gradients:
            raise ValueError("an expert cannot defer its weights' gradients")
    outline = make_outline(expert)

    def run(rows: Tensor, counts: Tensor, *stacks: Tensor) -> Tensor:
        result = apply_grouped(outline, rows, counts, stacks)
        if result.shape[1:] != rows.shape[1:]:
            raise UnsupportedError(f"it gives rows of shape {list(result.shape[1:])}")
        return result

    rows = torch.empty(3, hidden_size, dtype=torch.float32, device="meta")
    counts = rows.new_empty(2, dtype=torch.int32)
    stacks = [rows.new_empty(2, *p.shape) for p in parameters]
    try:
        for training in (True, False):
            outline.train(training)
            ir = compile(run, dynamic=[0]).ir(rows, counts, *stacks)
            # Either could take in the rows of the other experts.
            if '"reduction"' in ir:
                return "it has a reduction"
            if "arith.index_cast" in ir:
                return "it computes with the number of its rows"
    except Exception as error:  # A fault of the expert's own shows again when it runs as it is.
        return str(error).partition("\n")[0] or type(error).__name__
    return None


class SeparateExperts(Sharded):
    """Calls each expert on its own rows."""

    def __init__(self, experts: Iterable[nn.Module], obstacle: str) -> None:
        super().__init__()
        self.experts = nn.ModuleList(experts)
        self.obstacle = obstacle

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        sizes = counts.tolist()
        *groups, dead = rows.split([*sizes, len(rows) - sum(sizes)])
        results = []
        for expert, group in zip(self.experts, groups, strict=True):
            if len(group):
                # The groups are views of one tensor, which an expert may not change in place.
                result = add_bias(expert(group.clone()))
                if result.shape != group.shape:
                    raise ValueError(
                        f"an expert must keep its input's shape {list(group.shape)}, but gave "
                        f"{list(result.shape)}"
                    )
            else:
                # Many modules refuse an empty batch, yet their gradients must be there, as zeros.
                result = sum((p.flatten()[:0].sum() for p in expert.parameters()), group)
            results.append(result)
        # Not the results' own type, since a rank with no rows must choose the same.
        kind = rows.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else rows.dtype
        return torch.cat([result.to(dtype) for result in (*results, dead)])

    def extra_repr(self) -> str:
        return f"not fused, and run as they are: {self.obstacle}"


class StackedExperts(Sharded):
    """Holds each parameter of the expert as one tensor [experts, ...], in `stacked`.

    Its state dict is that of `SeparateExperts`, with views of those tensors.
    """

    def __init__(self, experts: Iterator[nn.Module], count: int, template: nn.Module) -> None:
        super().__init__()
        self.count = count
        # Not a child, since its parameters are only placeholders.
        self.__dict__["outline"] = make_outline(template)
        self.names = [name for name, _ in template.named_parameters()]
        stacks = [p.new_empty(count, *p.shape) for p in template.parameters()]
        for number, expert in enumerate(experts):
            for stack, parameter in zip(stacks, expert.parameters(), strict=True):
                stack[number] = parameter.detach()
        self.stacked = nn.Module()
        for (name, parameter), stack in zip(template.named_parameters(), stacks, strict=True):
            *path, leaf = name.split(".")
            owner = self.stacked
            for step in path:
                if step not in owner._modules:
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
            owner.register_parameter(leaf, nn.Parameter(stack, parameter.requires_grad))
        self.register_state_dict_post_hook(_write_per_expert)
        self.register_load_state_dict_pre_hook(_read_per_expert)

    def get_stacks(self) -> list[Tensor]:
        """By attribute, which also finds what `functional_call` or FSDP has put there."""
        stacks = []
        for name in self.names:
            value: Any = self.stacked
            for step in name.split("."):
                value = getattr(value, step)
            stacks.append(value)
        return stacks

    def apply(self, fn: Callable[[nn.Module], Any]) -> StackedExperts:
        """Shows `fn` each expert as it would be alone, since initialisers go by a module's type."""
        stacks = self.get_stacks()
        for number in range(self.count):
            views = {
                id(placeholder): nn.Parameter(stack.detach()[number], stack.requires_grad)
                for placeholder, stack in zip(self.outline.parameters(), stacks, strict=True)
            }
            expert = copy.deepcopy(self.outline, views).apply(fn)
            for name, stack in zip(self.names, stacks, strict=True):
                # `fn` may have replaced a parameter or its data.
                stack.detach()[number] = expert.get_parameter(name).detach()
        fn(self)
        return self

    def __repr__(self) -> str:
        return f"{self.count} x fused {self.outline!r}"


def _write_per_expert(experts: StackedExperts, state: dict[str, Any], prefix: str, _: Any) -> None:
    stacks = {name: state.pop(f"{prefix}stacked.{name}") for name in experts.names}
    for number in range(experts.count):
        for name, stack in stacks.items():
            state[f"{prefix}experts.{number}.{name}"] = stack[number]


def _read_per_expert(
    experts: StackedExperts,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    for name, stack in zip(experts.names, experts.get_stacks(), strict=True):
        keys = [f"{prefix}experts.{number}.{name}" for number in range(experts.count)]
        if f"{prefix}stacked.{name}" in state and not any(key in state for key in keys):
            continue
        parts = list(stack.detach())
        for number, key in enumerate(keys):
            if key not in state:
                missing.append(key)
            elif (part := state.pop(key)).shape == stack.shape[1:]:
                parts[number] = part.detach()
            else:
                errors.append(
                    f"size mismatch for {key}: the checkpoint has {list(part.shape)}, but the "
                    f"model has {list(stack.shape[1:])}"
                )
        state[f"{prefix}stacked.{name}"] = torch.stack([part.to(parts[0].device) for part in parts])
