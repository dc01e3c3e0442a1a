"""What `InferenceMoE` takes from DeepSpeed, and what stands in for that if it is absent."""

import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Class = TypeVar("_Class")


@dataclass
class Config:
    """The fields of `DSMoEConfig`. `activation` is a name or a number of `ActivationType`."""

    max_tokens: int
    model_dim: int
    intermediate_features: int
    n_experts: int
    top_k: int = 1
    input_dtype: torch.dtype = torch.float16
    output_dtype: torch.dtype = torch.float16
    activation: int | str = "IDENTITY"
    normalize_scores: bool = False


class _Base(nn.Module):
    def __init__(self, config: Any, implementation_config: dict[str, Any]) -> None:
        super().__init__()
        self._config, self._implementation_config = config, implementation_config


try:
    from deepspeed.inference.v2.inference_parameter import InferenceParameter
    from deepspeed.inference.v2.modules.configs import DSMoEConfig
    from deepspeed.inference.v2.modules.interfaces.moe_base import DSMoEBase, DSMoERegistry
except Exception as error:  # It raises its own kinds, for instance where it finds no CUDA toolkit.
    if not (isinstance(error, ModuleNotFoundError) and str(error.name).startswith("deepspeed")):
        warnings.warn(f"InferenceMoE is not registered with DeepSpeed: {error}", stacklevel=1)
    DSMoEBase, DSMoEConfig, DSMoERegistry, InferenceParameter = _Base, Config, None, None

__all__ = ["DSMoEBase", "DSMoEConfig", "make_parameter", "register"]


def register(implementation: _Class) -> _Class:
    if DSMoERegistry:
        DSMoERegistry.register_module(implementation)
    return implementation


def make_parameter(tensor: Tensor) -> Tensor:
    return InferenceParameter.initialize(tensor) if InferenceParameter else tensor
