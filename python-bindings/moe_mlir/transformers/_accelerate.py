"""Finds a model's MoE blocks, and compiles as much of each as is safe."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from moe_mlir.transformers import _hook
from moe_mlir.transformers._block import CompiledBlock, Origin, install, plan_block
from moe_mlir.transformers._changes import NotCompiledWarning, Refusal

Model = TypeVar("Model", bound=nn.Module)


class Outcome(NamedTuple):
    """How much of a block is compiled, and why not more."""

    compiled: Literal["block", "experts", "nothing"]
    reason: str = ""


def _config_of(module: nn.Module | None) -> Any:
    config = getattr(module, "config", None)
    return config if isinstance(config, PreTrainedConfig) else None


def _find_blocks(
    module: nn.Module, config: Any, name: str = ""
) -> Iterator[tuple[str, nn.Module, Origin]]:
    config = _config_of(module) or config
    if isinstance(module, CompiledBlock):
        yield name, module, module._moe_mlir_origin
    elif any(child == "experts" or child.startswith("router") for child in module._modules):
        layer = next((int(part) for part in name.split(".") if part.isdecimal()), None)
        config = _config_of(module._modules.get("experts")) or config
        yield name, module, Origin(type(module), config, layer)
    else:
        for child_name, child in module.named_children():
            yield from _find_blocks(child, config, f"{name}.{child_name}" if name else child_name)


def _find_experts(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if _hook.has_hook(part)]


def _can_use_hook(experts: Any) -> bool:
    """Quantised experts have a registry of their own."""
    return (
        type(experts).__module__.startswith("transformers.models.")
        and not _hook.has_foreign_implementation(experts)
        and not _hook.find_weight_fault(experts)
    )


def _select_hook(module: nn.Module) -> None:
    """The choice is kept in a config, so it holds for all the experts that share one."""
    is_model = any(isinstance(part, PreTrainedModel) for part in module.modules())
    by_config = defaultdict(list)
    for experts in _find_experts(module):
        if not is_model and _can_use_hook(experts):  # The rest of its model keeps its choice.
            experts.config = copy.copy(experts.config)
        by_config[id(experts.config)].append(experts)
    for group in by_config.values():
        if all(map(_can_use_hook, group)):
            group[0].config._experts_implementation_internal = _hook.NAME


def _partly(block: nn.Module, reason: str) -> Outcome:
    uses_hook = any(
        experts.config._experts_implementation == _hook.NAME for experts in _find_experts(block)
    )
    return Outcome("experts" if uses_hook else "nothing", reason)


def accelerate(module: Model, *, config: PreTrainedConfig | None = None) -> Model:
    """Compiles each MoE block of a model, or one block, in place, and returns `module`.

    A block that might compute anything else than its config says gets only the experts hook, or
    is left alone, with a NotCompiledWarning. `config` is for a block that does not hold its own.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"accelerate takes a model or a block, not a {type(module).__name__}")
    _select_hook(module)
    blocks = list(_find_blocks(module, config))
    refused = defaultdict(list)
    for name, block, origin in blocks:
        if isinstance(block, CompiledBlock):
            continue
        try:
            install(block, origin, plan_block(block, origin, training=False))
        except Refusal as refusal:
            refused[_partly(block, str(refusal))].append(name or type(block).__name__)

    messages = [] if blocks else [f"{type(module).__name__} has no MoE block"]
    for (compiled, reason), names in refused.items():
        fate = "only the experts are compiled in" if compiled == "experts" else "left alone"
        messages.append(f"{fate} {', '.join(names)}: {reason}")
    for message in messages:
        warnings.warn(message, NotCompiledWarning, stacklevel=2)
    return module


def report(module: nn.Module, *, config: PreTrainedConfig | None = None) -> dict[str, Outcome]:
    """Says how each MoE block would run now, by its name in `module`."""
    outcomes = {}
    for name, block, origin in _find_blocks(module, config):
        try:
            plan_block(block, origin, any(part.training for part in block.modules()))
            if not isinstance(block, CompiledBlock):
                raise Refusal("it has not been through accelerate")
            outcomes[name] = Outcome("block")
        except Refusal as refusal:
            outcomes[name] = _partly(block, str(refusal))
    return outcomes
