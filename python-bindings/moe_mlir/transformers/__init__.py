"""Runs the MoE blocks of Hugging Face transformers as compiled code.

Importing this registers `experts_implementation="moe_mlir"`, which compiles a block's routed
experts. `accelerate` compiles whole blocks.
"""

from transformers.integrations.moe import ExpertsInterface

from moe_mlir.transformers import _hook
from moe_mlir.transformers._accelerate import Outcome, accelerate, report
from moe_mlir.transformers._changes import NotCompiledWarning

__all__ = ["NotCompiledWarning", "Outcome", "accelerate", "report"]

ExpertsInterface.register(_hook.NAME, _hook.run_experts)
