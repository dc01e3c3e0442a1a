"""The ops of the `moe` dialect as differentiable PyTorch functions.

Inside `moe_mlir.torch.compile` they fuse with their neighbours. Outside it, each is a compiled
module of its own. docs/dialect.md defines every option.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ._function import apply_op
from ._ranks import get_group_name

__all__ = ["Gate", "all_to_all", "combine", "dispatch", "expert_matmul", "gate", "mask", "random"]


class Gate(NamedTuple):
    """What `gate` gives. A result that `returns` did not ask for is None."""

    ids: Tensor
    weights: Tensor
    chosen_ids: Tensor | None = None
    counts: Tensor | None = None
    first_choice_loss: Tensor | None = None
    all_choices_loss: Tensor | None = None
    z_loss: Tensor | None = None


def gate(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool | str = False,
    selection_bias: Tensor | None = None,
    capacity_factor: float | None = None,
    drop: str = "choice_then_position",
    mask: Tensor | None = None,
    sinkhorn: bool = False,
    max_passes: int | None = None,
    groups: int | None = None,
    keep: int | None = None,
    group_score: str = "max",
    sample: str | None = None,
    sample_noise: Tensor | None = None,
    seed: Tensor | None = None,
    given_ids: Tensor | None = None,
    epsilon: float | None = None,
    p: float | None = None,
    after_drop: bool = False,
    scale: float | None = None,
    expert_scale: Tensor | None = None,
    capacity: int | None = None,
    eval_capacity_factor: float | None = None,
    min_capacity: int | None = None,
    drop_keys: Tensor | None = None,
    evaluation: bool = False,
    returns: Sequence[str] = (),
) -> Gate:
    """Chooses `top_k` experts for each row of `logits` [T, E], and weighs them.

    `renormalize=True` means "sum". `seed` is an int64 tensor of a seed and an offset. `returns`
    names the further fields of `Gate` to compute.
    """
    extras = (returns,) if isinstance(returns, str) else tuple(returns)
    ids, weights, *others = apply_op(
        "gate",
        logits=logits,
        mask=mask,
        selection_bias=selection_bias,
        sample_noise=sample_noise,
        seed=seed,
        given_ids=given_ids,
        expert_scale=expert_scale,
        drop_keys=drop_keys,
        top_k=top_k,
        score=score,
        renormalize="sum" if renormalize is True else renormalize,
        capacity_factor=capacity_factor,
        drop=drop,
        sinkhorn=sinkhorn,
        max_passes=max_passes,
        groups=groups,
        keep=keep,
        group_score=group_score,
        sample=sample,
        epsilon=epsilon,
        p=p,
        after_drop=after_drop,
        scale=scale,
        capacity=capacity,
        eval_capacity_factor=eval_capacity_factor,
        min_capacity=min_capacity,
        evaluation=evaluation,
        returns=extras,
    )
    return Gate(ids, weights, **dict(zip(extras, others, strict=True)))


def dispatch(
    x: Tensor, ids: Tensor, num_experts: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each row of `x` [T, H] to its experts, times `weights` [T, k] if given.

    Gives `rows` [T·k, H] grouped by expert, `counts` [E] and `slots` [T, k]. Id -1 is no expert.
    """
    rows, counts, slots = apply_op("dispatch", x=x, ids=ids, weights=weights, experts=num_experts)
    return rows, counts, slots


def expert_matmul(
    rows: Tensor,
    weight: Tensor,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    layout: str = "out_in",
) -> Tensor:
    """Multiplies each expert's `counts[e]` rows by `weight[e]`, and adds `bias[e]`.

    `weight` is [E, out, in], or [E, in, out] with `layout="in_out"`.
    """
    return apply_op(
        "expert_matmul", rows=rows, weight=weight, counts=counts, bias=bias, layout=layout
    )[0]


def combine(rows: Tensor, slots: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sums the rows that each token's `slots` name, times its `weights`."""
    return apply_op("combine", rows=rows, slots=slots, weights=weights)[0]


def mask(x: Tensor, mask: Tensor) -> Tensor:
    """Gives `x` [T, H] with zeros in each row whose `mask` [T] is 0, even if it held NaN."""
    return apply_op("mask", x=x, mask=mask)[0]


def random(
    seed: Tensor,
    like: Tensor,
    *,
    gumbel: bool = False,
    from_: float | None = None,
    to: float | None = None,
    stream: int = 0,
) -> Tensor:
    """Gives float32 noise with the shape of `like`, which depends only on `seed` and the place."""
    return apply_op(
        "random", seed=seed, like=like.detach(), gumbel=gumbel, low=from_, high=to, stream=stream
    )[0]


def all_to_all(
    rows: Tensor,
    counts: Tensor,
    group: ProcessGroup | None = None,
    *,
    back: bool = False,
    size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Sends dispatched rows to the ranks of `group` that hold their experts.

    Gives the rows that arrive, followed by dead ones, and the counts of this rank's experts. With
    `back` it returns such rows to their senders, given the `counts` and the number of rows, `size`,
    that went out.
    """
    if back != (size is not None):
        raise ValueError("all_to_all takes 'size', the number of rows that went out, with 'back'")
    like = None if size is None else torch.zeros((), device=rows.device).expand(size, 1)
    rows, counts = apply_op(
        "all_to_all", rows=rows, counts=counts, like=like, group=get_group_name(group)
    )
    return rows, counts
