"""Random weights and tokens for the peers."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from bench.cases import Layer

Array = Any
NUMPY_DTYPES = {"bf16": ml_dtypes.bfloat16, "f32": np.float32}
# A prime, so that no two rows of a batch are alike.
TOKEN_POOL_PERIOD = 1_000_003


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
        self._token_pool = self.random((TOKEN_POOL_PERIOD,))

    def random(self, shape: tuple[int, ...], deviation: float = 1.0) -> Array:
        values = self._generator.standard_normal(shape, np.float32)
        values *= deviation
        return aligned_copy(values, self.dtype)

    def draw_tokens(self, count: int) -> Array:
        """New tokens at once, however many: a window on a pool, so not to be written to."""
        size = count * self.model.hidden
        if len(self._token_pool) < size + TOKEN_POOL_PERIOD:
            period = self._token_pool[:TOKEN_POOL_PERIOD]
            self._token_pool = np.resize(period, size + TOKEN_POOL_PERIOD)
        start = self._generator.integers(TOKEN_POOL_PERIOD)
        return self._token_pool[start : start + size].reshape(count, -1)

    def gate(self, expert: int) -> Array:
        return self._window(3 * expert, self.model.width, self.model.hidden)

    def up(self, expert: int) -> Array:
        return self._window(3 * expert + 1, self.model.width, self.model.hidden)

    def down(self, expert: int) -> Array:
        return self._window(3 * expert + 2, self.model.hidden, self.model.width)

    def gate_up(self, expert: int) -> Array:
        return np.concatenate([self.gate(expert), self.up(expert)])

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
