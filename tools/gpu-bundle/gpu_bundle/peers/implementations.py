"""The implementations that the compiler is compared with on a GPU."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from bench.cases import Case, Layer
from bench.peers.interface import Unsupported
from bench.peers.pytorch import load_block, output_rows, stack_experts, to_tensor
from bench.peers.pytorch_training import Step
from bench.peers.weights import Array, Weights

from gpu_bundle.peers.devices import Call


@dataclass(frozen=True)
class Prepared:
    """A peer that is ready for one number of tokens."""

    x: Any
    """The tensor that `call` reads."""
    call: Call
    """Gives [rows, hidden], or is a training `Step`."""
    expect: Callable[[Array, int], Array] | None = None
    """The result for a token in a row, if that is not the layer's."""


class Peer:
    def __init__(self, layer: Layer, device: str) -> None:
        self.weights, self.device = Weights(layer), device

    def prepare(self, tokens: int) -> Prepared:
        raise NotImplementedError

    def compile(self, token_counts: Sequence[int], part: int, parts: int) -> None:
        """Leaves one of `parts` of the kernels in the caches on disk, but no choice among them."""
        for tokens in token_counts[part::parts]:
            self.prepare(tokens).call()


class GroupedMM(Peer):
    """The model's block in transformers, router included."""

    def __init__(self, layer: Layer, device: str) -> None:
        super().__init__(layer, device)
        self.block = load_block(self.weights, "grouped_mm", device)

    def prepare(self, tokens: int) -> Prepared:
        if self.weights.layer.training:
            step = Step(self.block, self.weights, tokens)
            return Prepared(step.x, step)
        batch = to_tensor(self.weights.draw_tokens(tokens)[None]).to(self.device, copy=True)
        return Prepared(batch[0], lambda: output_rows(self.block(batch)))


class Compiled(GroupedMM):
    """That block under torch.compile, specialised to each number of tokens."""

    def __init__(self, layer: Layer, device: str) -> None:
        super().__init__(layer, device)
        # Past its usual limit of 8 shapes, it would quietly run the eager block.
        torch._dynamo.config.recompile_limit = 64
        # Choices that were timed while compiling, on a busy GPU, must not be kept.
        options = {"autotune_local_cache": False}
        self.block = torch.compile(self.block, dynamic=False, options=options)


class Liger(GroupedMM):
    """That block with Liger's fused experts, as Liger's own patch of transformers makes it."""

    # The matmuls, which have most of the configurations, are not specialised to the token count.
    MOST_TOKENS_TO_COMPILE = 2048

    def __init__(self, layer: Layer, device: str) -> None:
        from liger_kernel.ops import fused_moe

        if layer.model.has_biases:
            raise Unsupported("Liger's experts have no biases or clamps")
        # Triton's interpreter, which serves the CPU, cannot compute in bf16.
        super().__init__(replace(layer, dtype="f32") if device == "cpu" else layer, device)
        experts = self.block.experts
        experts.forward = lambda x, ids, scores: fused_moe.LigerFusedMoEFunction.apply(
            x, experts.gate_up_proj, experts.down_proj, ids.to(torch.int32), scores
        )
        self._forward_matmuls = [
            fused_moe._fused_up_proj_swiglu_kernel,
            fused_moe._fused_down_proj_kernel,
        ]
        self._tuners = [*self._forward_matmuls, fused_moe._token_gather_weighted_sum_kernel]
        if layer.training:
            self._tuners += [
                fused_moe._moe_bwd_down_proj_kernel,
                fused_moe._moe_bwd_dW2_kernel,
                fused_moe._moe_bwd_dX_expanded_kernel,
                fused_moe._moe_bwd_dW1_kernel,
            ]
        self._choices: dict[tuple[int, int], dict[Any, Any]] = defaultdict(dict)

    def prepare(self, tokens: int) -> Prepared:
        """Tunes for each number of tokens, where Liger would keep what suited the first one."""
        from triton.testing import do_bench

        for index, tuner in enumerate(self._tuners):
            tuner.cache = self._choices[index, tokens]
            # In ms. At Triton's 25 and 100, the 104 configurations would take 15 s a case.
            tuner.do_bench = functools.partial(do_bench, warmup=5, rep=20)
        return super().prepare(tokens)

    def compile(self, token_counts: Sequence[int], part: int, parts: int) -> None:
        def launch_once(launch: Call, quantiles: Sequence[float]) -> list[float]:
            launch()
            return [0.0] * len(quantiles)

        for tuner in self._tuners:
            tuner.configs = tuner.configs[part::parts] or tuner.configs
            tuner.do_bench = launch_once
        if self.weights.layer.training:  # The same layer's forward cases compile the others.
            for tuner in self._forward_matmuls:
                tuner.configs = tuner.configs[:1]
        for tokens in token_counts if part == 0 else token_counts[:1]:
            super().prepare(min(tokens, self.MOST_TOKENS_TO_COMPILE)).call()


class BalancedBmm(Peer):
    """A bound, not a layer: the two matmuls alone, on rows already spread evenly over experts."""

    def __init__(self, layer: Layer, device: str) -> None:
        super().__init__(layer, device)
        self._gate_up, self._down = (
            stack_experts(self.weights, matrix, device)
            for matrix in (self.weights.gate_up, self.weights.down)
        )

    def prepare(self, tokens: int) -> Prepared:
        weights, model = self.weights, self.weights.model
        active = round(Case(weights.layer, tokens).active_experts)
        height = tokens * model.top_k // active
        shape = (active, height, model.hidden)
        rows = torch.randn(shape, dtype=self._down.dtype, device=self.device)

        gate_up, down = self._gate_up[:active].mT, self._down[:active].mT

        def multiply() -> Any:
            gate = torch.bmm(rows, gate_up)[..., : model.width]
            return torch.bmm(gate, down).flatten(0, 1)

        def expect(token: Array, row: int) -> Array:
            gate, down = weights.gate(row // height), weights.down(row // height)
            return down.astype(np.float32) @ (gate.astype(np.float32) @ token.astype(np.float32))

        return Prepared(rows.flatten(0, 1)[:tokens], multiply, expect)


IMPLEMENTATIONS = {
    "grouped_mm": GroupedMM,
    "bmm": BalancedBmm,
    "liger": Liger,
    "compiled": Compiled,
}
