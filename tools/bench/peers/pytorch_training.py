"""A training step of a block in transformers, on any device."""

from collections.abc import Callable
from typing import Any

import torch

from bench.cases import Activation
from bench.peers.check_gradients import Lookup, find_step_fault
from bench.peers.interface import Unsupported
from bench.peers.pytorch import TransformersPeer, output_rows, to_tensor
from bench.peers.weights import Array, Weights


class Step:
    """Forward and backward, with new gradients each time, as after `zero_grad()`."""

    def __init__(self, block: Any, weights: Weights, tokens: int) -> None:
        if weights.model.has_biases or weights.model.activation != Activation():
            raise Unsupported("the check of gradients knows no biases or clamps")
        self._block, self._weights = block.requires_grad_(True), weights
        experts = block.experts
        (router,) = (parameter for parameter in block.parameters() if parameter.ndim == 2)
        self.x, self._dy = (
            to_tensor(weights.draw_tokens(tokens)).to(router.device, copy=True) for _ in range(2)
        )
        self._leaves = {
            # It shares the memory of `x`, which can then be written without autograd's notice.
            "grad.x": self.x.detach().requires_grad_(True),
            "grad.router": router,
            "grad.gate_up": experts.gate_up_proj,
            "grad.down": experts.down_proj,
        }

    def forward(self) -> Any:
        with torch.enable_grad():
            return output_rows(self._block(self._leaves["grad.x"].unsqueeze(0)))

    def backward(self, y: Any, again: bool = False) -> dict[str, Any]:
        """With `again`, it may be called once more on the same `y`."""
        leaves = list(self._leaves.values())
        gradients = torch.autograd.grad(y, leaves, self._dy, retain_graph=again)
        return dict(zip(self._leaves, gradients, strict=True))

    def __call__(self) -> dict[str, Any]:
        y = self.forward()
        return {"y": y.detach()} | self.backward(y)

    def find_fault(self) -> str | None:
        def run(probes: Array, dy: Array, rows: list[int]) -> Lookup:
            dense, self._dy = self._dy, torch.zeros_like(self._dy)
            self.x[rows] = to_tensor(probes).to(self.x.device)
            self._dy[rows] = to_tensor(dy).to(self.x.device)
            results, self._dy = self(), dense
            return lambda name, indices: results[name][indices].float().cpu().numpy()

        return find_step_fault(self._weights, len(self.x), run)


class TrainingPeer(TransformersPeer):
    def start(self, tokens: int) -> str | None:
        self._step = Step(self._block, self._weights, tokens)
        return self._step.find_fault()

    def bind(self, x: Array) -> Callable[[], Any]:
        self._step.x.copy_(to_tensor(x))
        return self._step
