"""Compiled Mixture-of-Experts layers for PyTorch. See docs/pytorch.md."""

from . import functional
from ._function import Compiled, Frozen, compile, from_ir
from ._ir import UnsupportedError
from ._program import Step, check_faults
from ._ranks import Parallel

# isort: split
# The layers are made of what comes above. `__getattr__` gives `InferenceMoE`.
from .layers import (
    FMoELinear,
    MixtralMLP,
    MixtralParallelMLPBM,
    MoE,
    MOELinear,
    __getattr__,  # noqa: F401
    global_state_dict,
    load_global_state_dict,
)

__all__ = [
    "Compiled",
    "FMoELinear",
    "Frozen",
    "MOELinear",
    "MixtralMLP",
    "MixtralParallelMLPBM",
    "MoE",
    "Parallel",
    "Step",
    "UnsupportedError",
    "check_faults",
    "compile",
    "from_ir",
    "functional",
    "global_state_dict",
    "load_global_state_dict",
]
