"""State dicts that number experts globally, and so load at any expert-parallel size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from .moe import MoE


def _find_experts(model: nn.Module) -> Iterator[tuple[str, MoE]]:
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, MoE):
            yield f"{name}.moe_layer.experts.experts.".lstrip("."), layer


def _renumber(model: nn.Module, state: Mapping[str, Any], to_global: bool) -> dict[str, Any]:
    renamed = dict(state)
    for prefix, layer in _find_experts(model):
        first, count = layer.moe_layer.first_expert, layer.num_local_experts
        entries = {key: renamed.pop(key) for key in state if key.startswith(prefix)}
        for key, value in entries.items():
            digits, _, name = key.removeprefix(prefix).partition(".")
            number = int(digits)
            if to_global:
                renamed[f"{prefix}{number + first}.{name}"] = value
            elif first <= number < first + count:
                renamed[f"{prefix}{number - first}.{name}"] = value
            elif number >= layer.num_experts:
                renamed[key] = value  # To be reported as unexpected.
    return renamed


def global_state_dict(model: nn.Module) -> dict[str, Any]:
    """This rank's state. The union over the expert-parallel group is the state of one rank."""
    return _renumber(model, model.state_dict(), to_global=True)


def load_global_state_dict(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Loads this rank's experts, and all that is not an expert, as `load_state_dict` does."""
    return model.load_state_dict(_renumber(model, state, to_global=False), strict)
