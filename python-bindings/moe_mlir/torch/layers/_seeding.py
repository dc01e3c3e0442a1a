"""Gives each expert initial weights of its own, whichever rank holds it."""

import copy
import random

import torch
from torch import nn


def _seed(devices: list[int], *key: int) -> None:
    seed = random.Random(str(key)).getrandbits(63)
    torch.default_generator.manual_seed(seed)
    for device in devices:
        torch.cuda.default_generators[device].manual_seed(seed)


@torch.no_grad()
def draw_expert(template: nn.Module, seed: int | None, number: int) -> nn.Module:
    """A copy of `template` whose trainable weights depend only on `seed` and `number`.

    With no seed they are the template's.
    """
    expert = copy.deepcopy(template)
    if seed is None:
        return expert
    devices = sorted({p.device.index for p in expert.parameters() if p.is_cuda})
    with torch.random.fork_rng(devices):
        # Children come first, so that their parent has the last word. Each has a seed of its own,
        # since how much a child draws may depend on the tensor-parallel size.
        for place, module in reversed(list(enumerate(expert.modules()))):
            _seed(devices, seed, number, place)
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
                continue
            for matrix in (p for p in module.parameters(recurse=False) if p.dim() > 1):
                # Nothing says how it was drawn, but a shuffle keeps the distribution.
                order = torch.randperm(matrix.numel(), device=matrix.device)
                matrix.copy_(matrix.flatten()[order].view_as(matrix))
    for drawn, given in zip(expert.parameters(), template.parameters(), strict=True):
        if not given.requires_grad:
            drawn.copy_(given)
    return expert
