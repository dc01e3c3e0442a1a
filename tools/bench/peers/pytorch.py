"""The model's MoE block in transformers: eager, with grouped_mm, or that under torch.compile."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers

from bench.peers import Settings
from bench.peers.weights import Array, Weights, aligned_empty

BLOCK_CLASSES = {
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "granitemoe": "GraniteMoeMoE",
    "mixtral": "MixtralSparseMoeBlock",
    "gpt_oss": "GptOssMLP",
}


def to_tensor(array: Array) -> Any:
    """Shares the array's memory."""
    # By way of integers, since torch does not know NumPy's bf16.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def stack_experts(weights: Weights, of_expert: Callable[[int], Array], device: str) -> Any:
    """For a GPU, the host never holds them all."""
    first = to_tensor(of_expert(0))
    shape = (weights.model.experts, *first.shape)
    if device == "cpu":
        stacked = to_tensor(aligned_empty(shape, weights.dtype))
    else:
        stacked = torch.empty(shape, dtype=first.dtype, device=device)
    for expert, matrix in enumerate(stacked):
        matrix.copy_(to_tensor(of_expert(expert)))
    return stacked


def _parameters(weights: Weights, device: str) -> dict[str, Any]:
    """The block's parameters, in the names and layouts that transformers holds them in."""
    family = weights.model.model_type
    if family == "gpt_oss":
        router = {"router.weight": weights.router, "router.bias": weights.router_bias}
        experts: dict[str, Callable[[int], Array]] = {
            "gate_up_proj": lambda e: weights.interleaved_gate_up(e).T,
            "gate_up_proj_bias": weights.interleaved_gate_up_bias,
            "down_proj": lambda e: weights.down(e).T,
            "down_proj_bias": lambda e: weights.down_bias[e],
        }
    else:
        router = {"router.weight" if family == "granitemoe" else "gate.weight": weights.router}
        experts = {"gate_up_proj": weights.gate_up, "down_proj": weights.down}
    return {name: to_tensor(array).to(device) for name, array in router.items()} | {
        f"experts.{name}": stack_experts(weights, each, device) for name, each in experts.items()
    }


def load_block(weights: Weights, experts_implementation: str, device: str = "cpu") -> Any:
    config = transformers.AutoConfig.for_model(
        **weights.layer.config(), experts_implementation=experts_implementation
    )
    family = weights.model.model_type
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    with torch.device("meta"):
        block = getattr(modeling, BLOCK_CLASSES[family])(config)
    block.load_state_dict(_parameters(weights, device), assign=True)
    return block.eval().requires_grad_(False)


def output_rows(result: Any) -> Any:
    """A block's result on one sequence, as [tokens, hidden]. Some blocks also return scores."""
    return (result[0] if isinstance(result, tuple) else result)[0]


class TransformersPeer:
    def __init__(self, variant: str, weights: Weights, settings: Settings) -> None:
        self.versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        torch.set_num_threads(settings.threads)
        self._weights = weights
        self._block = load_block(weights, "eager" if variant == "eager" else "grouped_mm")
        if variant == "torch.compile":
            # The compiler's best case: specialised to each token count.
            self._block = torch.compile(self._block, dynamic=False)

    def bind(self, x: Array) -> Callable[[], Any]:
        batch = to_tensor(x)[None]

        def call() -> Any:
            with torch.inference_mode():
                return self._block(batch)

        return call

    def to_numpy(self, result: Any) -> Array:
        return output_rows(result).float().numpy()
