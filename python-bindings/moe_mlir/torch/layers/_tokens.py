"""Brings a layer's input to the form that compiled functions take."""

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def flatten_tokens(hidden_states: Tensor, hidden_size: int) -> Tensor:
    if hidden_states.dim() == 0 or hidden_states.shape[-1] != hidden_size:
        raise ValueError(
            f"expected an input of shape [..., {hidden_size}], but got {list(hidden_states.shape)}"
        )
    return hidden_states.reshape(-1, hidden_size)
