"""The model's MoE block in transformers: eager, with grouped_mm, or that under torch.compile."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from bench.cases import TORCH_DTYPES
from bench.peers import Settings
from bench.peers.weights import Array, Weights

BLOCK_CLASSES = {
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "granitemoe": "GraniteMoeMoE",
    "mixtral": "MixtralSparseMoeBlock",
    "gpt_oss": "GptOssMLP",
}


def _parameters(weights: Weights) -> dict[str, Array]:
    """The block's parameters, in the names and layouts that transformers holds them in."""
    if weights.model.model_type == "gpt_oss":
        return {
            "router.weight": weights.router,
            "router.bias": weights.router_bias,
            "experts.gate_up_proj": weights.stack(lambda e: weights.interleaved_gate_up(e).T),
            "experts.gate_up_proj_bias": weights.stack(weights.interleaved_gate_up_bias),
            "experts.down_proj": weights.stack(lambda e: weights.down(e).T),
            "experts.down_proj_bias": weights.down_bias,
        }
    router = "router" if weights.model.model_type == "granitemoe" else "gate"
    return {
        f"{router}.weight": weights.router,
        "experts.gate_up_proj": weights.stack(
            lambda e: np.concatenate([weights.gate(e), weights.up(e)])
        ),
        "experts.down_proj": weights.stack(weights.down),
    }


class TransformersPeer:
    def __init__(self, variant: str, weights: Weights, settings: Settings) -> None:
        self.versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        self._device = torch.device(settings.device)
        self._dtype = getattr(torch, TORCH_DTYPES[weights.layer.dtype])
        torch.set_num_threads(settings.threads)

        config = transformers.AutoConfig.for_model(
            **weights.layer.config(),
            experts_implementation="eager" if variant == "eager" else "grouped_mm",
        )
        family = weights.model.model_type
        modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        with torch.device("meta"):
            block = getattr(modeling, BLOCK_CLASSES[family])(config)
        state = {name: self._tensor(array) for name, array in _parameters(weights).items()}
        block.load_state_dict(state, assign=True)
        block.eval().requires_grad_(False)
        self._block = block
        if variant == "torch.compile":
            # The compiler's best case: specialised to each token count, and in a CUDA graph.
            mode = "reduce-overhead" if self._device.type == "cuda" else None
            self._block = torch.compile(block, dynamic=False, mode=mode)

    def bind(self, x: Array) -> Callable[[], Any]:
        batch = self._tensor(x)[None]

        def call() -> Any:
            with torch.inference_mode():
                result = self._block(batch)
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            return result

        return call

    def to_numpy(self, result: Any) -> Array:
        batch = result[0] if isinstance(result, tuple) else result
        return batch[0].float().cpu().numpy()

    def _tensor(self, array: Array) -> Any:
        # By way of bytes, since torch does not know NumPy's bf16.
        return torch.from_numpy(array.view(np.uint8)).view(self._dtype).to(self._device)
