"""Keeps DistributedDataParallel from mixing the different experts that its ranks hold."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ._groups import gather, group_of


class Sharded(nn.Module):
    """A module whose tensors differ between the ranks of an expert-parallel group."""

    #: The same on ranks that hold the same tensors, and None if all do.
    shard: int | None = None


_hooks: weakref.WeakKeyDictionary[Sharded, list[RemovableHandle]] = weakref.WeakKeyDictionary()


def _synchronize(module: Sharded, group: Any) -> None:
    """Does DDP's work among the ranks of `group` that hold the same experts as this one."""
    shards = gather(module.shard, group)
    ranks = dist.get_process_group_ranks(group)
    twins = tuple(rank for rank, shard in zip(ranks, shards, strict=True) if shard == module.shard)
    replicas = group_of(twins) if len(twins) > 1 else None
    if replicas is not None:
        for tensor in (*module.parameters(), *module.buffers()):
            dist.broadcast(tensor.detach(), twins[0], replicas)

    def average(gradient: Tensor) -> Tensor:
        # It already sums the losses of the expert-parallel group, where DDP takes their mean.
        gradient = (gradient / len(ranks)).contiguous()
        if replicas is not None:
            dist.all_reduce(gradient, group=replicas)
        return gradient

    for hook in _hooks.pop(module, []):
        hook.remove()
    _hooks[module] = [
        parameter.register_hook(unserializable_hook(average))
        for parameter in module.parameters()
        if parameter.requires_grad
    ]


def _exempt_experts(wrapper: nn.Module, attribute: str, model: nn.Module | None) -> None:
    if not isinstance(wrapper, DistributedDataParallel) or attribute != "module" or model is None:
        return
    for prefix, module in model.named_modules():
        if isinstance(module, Sharded) and module.shard is not None:
            tensors = (*module.named_parameters(prefix), *module.named_buffers(prefix))
            wrapper.parameters_to_ignore.update(name for name, _ in tensors)
            _synchronize(module, wrapper.process_group)


@functools.cache
def watch_for_wrappers() -> None:
    """DDP asks only the outermost module what to leave alone, and a layer cannot reach that one.

    But DDP registers the model as its child before it broadcasts anything.
    """
    nn.modules.module.register_module_module_registration_hook(_exempt_experts)
