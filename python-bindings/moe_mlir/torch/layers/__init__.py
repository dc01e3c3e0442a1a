"""Replacements for the layers of MindSpeed, DeepSpeed and FastMoE. See docs/drop-in.md."""

from typing import Any

from .checkpoints import global_state_dict, load_global_state_dict
from .fastmoe import FMoELinear, MOELinear
from .mixtral import MixtralMLP, MixtralParallelMLPBM
from .moe import MoE

__all__ = [
    "FMoELinear",
    "MOELinear",
    "MixtralMLP",
    "MixtralParallelMLPBM",
    "MoE",
    "global_state_dict",
    "load_global_state_dict",
]


def __getattr__(name: str) -> Any:
    """Only those who ask for `InferenceMoE` import DeepSpeed, which prints and probes devices."""
    if name != "InferenceMoE":
        raise AttributeError(f"module 'moe_mlir.torch' has no attribute {name!r}")
    from .inference import InferenceMoE

    return InferenceMoE
