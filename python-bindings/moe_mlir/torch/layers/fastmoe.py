"""FastMoE's grouped linear layer."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional


def _check_counts(counts: Tensor, experts: int, rows: int) -> None:
    if counts.shape != (experts,) or counts.is_floating_point():
        raise ValueError(
            f"expected an integer count for each of {experts} experts, but got {counts.dtype} "
            f"{list(counts.shape)}"
        )
    rule = "the counts must not be negative, and must add up to the input's rows"
    if counts.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async((counts.sum() == rows) & (counts.min() >= 0), rule)
    elif sum(sizes := counts.tolist()) != rows or min(sizes) < 0:
        raise ValueError(f"{rule}, but they are {sizes} for {rows} rows")


class MOELinear:
    """Called as FastMoE's autograd function is."""

    @staticmethod
    def apply(inp: Tensor, counts: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if inp.dim() != 2 or weight.dim() != 3 or inp.shape[1] != weight.shape[2]:
            raise ValueError(
                f"expected an input [rows, in] and weights [experts, out, in], but got "
                f"{list(inp.shape)} and {list(weight.shape)}"
            )
        _check_counts(counts, weight.shape[0], inp.shape[0])
        if weight.dtype != torch.float64:
            return functional.expert_matmul(inp, weight, counts.to(inp.device, torch.int32), bias)
        # The compiler's products sum in f32.
        biases = [None] * len(weight) if bias is None else bias.unbind()
        return torch.cat(list(map(F.linear, inp.split(counts.tolist()), weight.unbind(), biases)))


class FMoELinear(nn.Module):
    """`num_expert` linear layers, each for the next `fwd_expert_count[e]` rows of the input."""

    def __init__(
        self, num_expert: int, in_feat: int, out_feat: int, bias: bool = True, rank: int = 0
    ) -> None:
        super().__init__()
        self.num_expert, self.in_feat, self.out_feat = num_expert, in_feat, out_feat
        self.rank = rank
        self.weight = nn.Parameter(torch.empty(num_expert, out_feat, in_feat))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(num_expert, out_feat)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.in_feat**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, inp: Tensor, fwd_expert_count: Tensor) -> Tensor:
        return MOELinear.apply(inp.type_as(self.weight), fwd_expert_count, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"num_expert={self.num_expert}, in_features={self.in_feat}, "
            f"out_features={self.out_feat}, bias={self.bias is not None}, rank={self.rank}"
        )
