"""MindSpeed's and DeepSpeed's options as a gate, following docs/routing.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional

_DROP_POLICIES = {"probs": "probability", "position": "position"}
_JITTER = 0.01


def score(x: Tensor, weight: Tensor) -> Tensor:
    """A router's logits, which are f32 whatever the layer's type."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float())


@dataclass(frozen=True)
class Routing:
    num_experts: int
    k: int
    capacity_factor: float
    eval_capacity_factor: float
    min_capacity: int
    no_drop: bool
    drop_policy: str | None
    use_rts: bool
    noisy_gate_policy: str | None
    top2_2nd_expert_sampling: bool
    use_sinkhorn: bool

    def __post_init__(self) -> None:
        if not 1 <= self.k <= self.num_experts:
            raise ValueError(f"k must be from 1 to the {self.num_experts} experts, not {self.k}")
        if self.noisy_gate_policy not in (None, "Jitter", "RSample"):
            raise ValueError(
                f"noisy_gate_policy must be None, 'Jitter' or 'RSample', not "
                f"{self.noisy_gate_policy!r}"
            )
        if self.drop_policy not in (None, *_DROP_POLICIES):
            raise ValueError(
                f"drop_policy must be None, 'probs' or 'position', not {self.drop_policy!r}"
            )
        if self.use_rts and self.k == 1 and self.drop_policy:
            raise ValueError("use_rts and drop_policy both say which tokens are dropped: give one")
        for name in ("capacity_factor", "eval_capacity_factor"):
            if not self.no_drop and not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")

    @property
    def drop(self) -> str:
        if self.drop_policy:
            return _DROP_POLICIES[self.drop_policy]
        if self.k == 1 and self.use_rts:
            return "random"
        return "probability" if self.k > 2 else "choice_then_position"

    @property
    def sample(self) -> str | None:
        if self.noisy_gate_policy == "RSample":
            return "all_choices"
        return "later_choices" if self.k == 2 and self.top2_2nd_expert_sampling else None

    @property
    def gate_draws(self) -> bool:
        return self.sample is not None or (self.drop == "random" and not self.no_drop)

    @property
    def is_noisy(self) -> bool:
        return self.gate_draws or self.noisy_gate_policy == "Jitter"

    def route(
        self, x: Tensor, weight: Tensor, mask: Tensor | None, seed: Tensor | None, training: bool
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Gives ids and weights, and then the balance loss, the z loss and the counts."""
        if mask is not None:
            x = functional.mask(x, mask)
        if seed is not None and self.noisy_gate_policy == "Jitter":
            x = x.float() * functional.random(seed, x, from_=1 - _JITTER, to=1 + _JITTER)
        balance = "all_choices_loss" if self.k > 2 else "first_choice_loss"
        options: dict[str, Any] = {"mask": mask, "sinkhorn": self.use_sinkhorn and training}
        if self.k > 1:
            options |= {"renormalize": "clamped_sum", "epsilon": 2.0**-23}
        if not self.no_drop:
            factor = self.capacity_factor if training else self.eval_capacity_factor
            options |= {"capacity_factor": factor, "min_capacity": self.min_capacity}
            options["after_drop"] = self.k > 1
            if training or self.drop != "random":
                options["drop"] = self.drop
        if training and self.gate_draws:
            options |= {"seed": seed, "sample": self.sample}
        gate = functional.gate(
            score(x, weight), self.k, returns=("counts", balance, "z_loss"), **options
        )
        return gate.ids, gate.weights, (getattr(gate, balance), gate.z_loss, gate.counts)
