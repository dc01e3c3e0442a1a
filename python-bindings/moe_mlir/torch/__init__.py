"""Compiled Mixture-of-Experts layers for PyTorch. See docs/pytorch.md."""

from . import functional
from ._function import Compiled, Frozen, compile, from_ir
from ._ir import UnsupportedError
from ._program import Step, check_faults
from ._ranks import Parallel

__all__ = [
    "Compiled",
    "Frozen",
    "Parallel",
    "Step",
    "UnsupportedError",
    "check_faults",
    "compile",
    "from_ir",
    "functional",
]
