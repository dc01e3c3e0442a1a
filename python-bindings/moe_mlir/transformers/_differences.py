"""Compares a block with the one that transformers builds from its config."""

import functools
import inspect
from typing import Any

import torch
import transformers
from torch import nn

from moe_mlir.transformers._changes import HOOKS, Refusal, has_global_hooks, list_methods
from moe_mlir.transformers._hook import has_foreign_implementation, has_hook

# The release whose blocks the importer's table describes.
KNOWN_RELEASE = "5.17."


def is_recorder(hook: Any) -> bool:
    """Whether transformers installed the hook, to collect `output_router_logits`."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def build_reference(cls: type, config: Any, layer: int) -> nn.Module:
    """Builds the block afresh, without memory."""
    if not transformers.__version__.startswith(KNOWN_RELEASE):
        raise Refusal(
            f"blocks are known as of transformers {KNOWN_RELEASE}x, not {transformers.__version__}"
        )
    if cls.__module__.rpartition(".")[0] != type(config).__module__.rpartition(".")[0]:
        raise Refusal(f"{cls.__module__}.{cls.__name__} is no block of a {config.model_type} model")
    if not cls.__module__.startswith("transformers.models."):
        raise Refusal(f"{cls.__module__}.{cls.__name__} is not a part of transformers")
    takes_layer = "layer_idx" in inspect.signature(cls).parameters
    with torch.device("meta"):
        reference: nn.Module = cls(config, layer) if takes_layer else cls(config)
    return reference


def _comparable(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value.__func__ if inspect.ismethod(value) else value


def _check_class(name: str, cls: type, expected: type) -> None:
    if cls is not expected:
        raise Refusal(f"{name} is a {cls.__name__}, where the config gives a {expected.__name__}")
    for owner, method, function in list_methods(cls):
        if not function.__globals__.get("__name__", "").startswith(("transformers.", "torch.")):
            raise Refusal(f"{owner.__name__}.{method} is patched")


def _check_attributes(prefix: str, module: nn.Module, expected: nn.Module) -> None:
    for name in vars(module).keys() - vars(expected).keys():
        if hasattr(type(expected), name):
            raise Refusal(f"'{prefix}{name}' is patched")
    for name, value in vars(expected).items():
        is_data = isinstance(value, torch.Tensor | transformers.PreTrainedConfig)
        if name.startswith("_") or name == "training" or is_data:
            continue
        actual = getattr(module, name, None)
        if isinstance(actual, torch.Tensor) or _comparable(actual) != _comparable(value):
            raise Refusal(f"'{prefix}{name}' is {actual!r}, where the config gives {value!r}")


def check_is_alike(block: nn.Module, cls: type, reference: nn.Module) -> None:
    """Refuses a block, of the class `cls`, that could compute anything else than `reference`."""
    if has_global_hooks():
        raise Refusal("there are global module hooks")
    actual = dict(block.named_modules(remove_duplicate=False))
    for path, expected in reference.named_modules(remove_duplicate=False):
        if path not in actual:
            raise Refusal(f"'{path}' is missing")
        module = actual.pop(path)
        _check_class(f"'{path}'", type(module) if path else cls, type(expected))
        _check_attributes(f"{path}." if path else "", module, expected)
        if has_hook(module) and has_foreign_implementation(module):
            raise Refusal(f"'{path}' runs as \"{module.config._experts_implementation}\"")
        # The block's own hooks still run.
        hooks = [hook for kind in HOOKS for hook in getattr(module, kind).values()]
        if path and not all(map(is_recorder, hooks)):
            raise Refusal(f"'{path}' has hooks")
    if actual:
        raise Refusal(f"the config gives no '{next(iter(actual))}'")
