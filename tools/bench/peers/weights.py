"""Random weights for the peers, and the plain loop that says what they must compute."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from bench.cases import Layer

Array = Any
NUMPY_DTYPES = {"bf16": ml_dtypes.bfloat16, "f32": np.float32}


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """An array that starts on a cache line. NumPy asks for huge pages if it is large."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: Any) -> Array:
    copy = aligned_empty(array.shape, dtype)
    copy[...] = array
    return copy


def interleave(gate: Array, up: Array) -> Array:
    """Alternates the rows of `gate` and `up`."""
    return np.stack([gate, up], axis=1).reshape(-1, *gate.shape[1:])


class Weights:
    """A layer's weights, with matrices as [out, in].

    The experts' matrices are windows on one pool of random numbers. So they are quick to make, and
    the only full copy is the one that a peer stacks in its own layout.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.model = model = layer.model
        self.dtype = NUMPY_DTYPES[layer.dtype]
        self._generator = np.random.default_rng(0)
        unit = model.hidden**-0.5
        self.router = self.random((model.experts, model.hidden), unit)
        # Large enough that some products reach the activation's limit.
        self._pool = self.random((model.hidden * model.width + 3 * model.experts,), 3 * unit)
        spread = 1.0 if model.has_biases else 0.0
        # A larger one would skew the routing.
        self.router_bias = self.random((model.experts,), 0.02 * spread)
        self.gate_bias, self.up_bias = self.random((2, model.experts, model.width), spread)
        self.down_bias = self.random((model.experts, model.hidden), spread)

    def random(self, shape: tuple[int, ...], deviation: float = 1.0) -> Array:
        values = self._generator.standard_normal(shape, np.float32)
        values *= deviation
        return aligned_copy(values, self.dtype)

    def gate(self, expert: int) -> Array:
        return self._window(3 * expert, self.model.width, self.model.hidden)

    def up(self, expert: int) -> Array:
        return self._window(3 * expert + 1, self.model.width, self.model.hidden)

    def down(self, expert: int) -> Array:
        return self._window(3 * expert + 2, self.model.hidden, self.model.width)

    def interleaved_gate_up(self, expert: int) -> Array:
        return interleave(self.gate(expert), self.up(expert))

    def interleaved_gate_up_bias(self, expert: int) -> Array:
        return interleave(self.gate_bias[expert], self.up_bias[expert])

    def stack(self, of_expert: Callable[[int], Array]) -> Array:
        stacked = aligned_empty((self.model.experts, *of_expert(0).shape), self.dtype)
        for expert in range(self.model.experts):
            stacked[expert] = of_expert(expert)
        return stacked

    def _window(self, start: int, rows: int, columns: int) -> Array:
        return self._pool[start : start + rows * columns].reshape(rows, columns)


def _linear(x: Array, matrix: Array, bias: Array) -> Array:
    return np.asarray(x, np.float32) @ np.asarray(matrix, np.float32).T + bias.astype(np.float32)


def routing_margins(weights: Weights, x: Array) -> Array:
    """For each token, how far its last chosen logit is above the best one not chosen."""
    logits = np.sort(_linear(x, weights.router, weights.router_bias))
    return logits[:, -weights.model.top_k] - logits[:, -weights.model.top_k - 1]


def plain_loop(weights: Weights, token: Array) -> Array:
    """The layer's result for one token, in f32."""
    activation = weights.model.activation
    logits = _linear(token, weights.router, weights.router_bias)
    chosen = np.argsort(logits)[-weights.model.top_k :]
    scores = np.exp(logits[chosen])
    result: Array = np.zeros(weights.model.hidden, np.float32)
    for expert, score in zip(chosen, scores / scores.sum(), strict=True):
        gate = _linear(token, weights.gate(expert), weights.gate_bias[expert])
        up = _linear(token, weights.up(expert), weights.up_bias[expert])
        gate = np.minimum(gate, activation.limit)
        up = np.clip(up, -activation.limit, activation.limit)
        hidden = gate / (1 + np.exp(-activation.alpha * gate)) * (up + activation.offset)
        result += score * _linear(hidden, weights.down(expert), weights.down_bias[expert])
    return result
