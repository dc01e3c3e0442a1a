"""What ranks send and hold, as the formulas of docs/scale.md."""

from dataclasses import dataclass
from math import comb

import numpy as np

from bench.cases import Model
from bench.peers.weights import Array


@dataclass(frozen=True)
class Grid:
    expert: int
    tensor: int = 1
    sequence: bool = False

    @property
    def ranks(self) -> int:
        return self.expert * self.tensor

    @property
    def shards(self) -> int:
        return self.ranks if self.sequence else self.expert


@dataclass(frozen=True)
class Formulas:
    """For one rank. `tokens` is its number of them, and `rows` is its bound on received ones."""

    model: Model
    grid: Grid
    element_bytes: int

    @property
    def local_experts(self) -> int:
        return self.model.experts // self.grid.expert

    @property
    def columns(self) -> int:
        return min(self.model.top_k, self.local_experts)

    @property
    def row_bytes(self) -> int:
        return self.model.hidden * self.element_bytes

    @property
    def width_bytes(self) -> int:
        return self.model.width // self.grid.tensor * self.element_bytes

    def share_of_tokens(self) -> float:
        """Of those that go to a given rank, if all sets of experts are equally likely."""
        experts, k = self.model.experts, self.model.top_k
        return 1 - comb(experts - self.local_experts, k) / comb(experts, k)

    def _summed(self, tokens: int, backward: bool) -> list[int]:
        """The sizes of the tensors that the slices all-reduce."""
        if self.grid.sequence:
            return [4 * self.model.experts * self.model.hidden] if backward else []
        return [tokens * self.row_bytes, *[4 * tokens * self.model.top_k] * backward]

    def payload(self, tokens: int, sent: float, received: float, backward: bool) -> float:
        """`sent` and `received` count the tokens that go to and come from other ranks."""
        extra = 4 * self.columns * (received if backward else 2 * sent)
        sums = sum(self._summed(tokens, backward)) * 2 * (self.grid.tensor - 1) / self.grid.tensor
        return (sent + received) * self.row_bytes + extra + sums

    def messages(self, backward: bool) -> int:
        """If some token goes to every rank."""
        sums = 2 * (self.grid.tensor - 1) * len(self._summed(0, backward))
        return (3 if backward else 4) * (self.grid.shards - 1) + sums

    def control(self) -> int:
        """A bound, for one pass."""
        counts = self.grid.shards * self.local_experts
        return (self.grid.ranks - 1) * (256 + 4 * max(counts, 256))

    def workspace(self, tokens: int, rows: int, backward: bool) -> int:
        slices = self.grid.tensor if self.grid.sequence else 1
        destinations = min(self.model.top_k, self.grid.expert) * slices
        route = self.row_bytes + (3 if backward else 1) * self.width_bytes
        return 2 * (rows + tokens * destinations) * self.row_bytes + rows * self.columns * route

    def saved(self, rows: int) -> int:
        return rows * (self.row_bytes + 2 * self.columns * self.width_bytes)


def choose_experts(model: Model, x: Array, router: Array) -> Array:
    logits = x.astype(np.float32) @ router.astype(np.float32).T
    return np.argsort(logits)[:, -model.top_k :]


def count_rows(model: Model, grid: Grid, ids: Array) -> Array:
    """[source, target]: the tokens that one rank must send to another."""
    owners = ids // (model.experts // grid.expert)
    rows: Array = np.zeros((grid.ranks, grid.ranks), np.int64)
    for source, target in np.ndindex(rows.shape):
        shard = source if grid.sequence else source // grid.tensor
        tokens = owners[shard * len(ids) // grid.shards : (shard + 1) * len(ids) // grid.shards]
        if source != target and (grid.sequence or (source - target) % grid.tensor == 0):
            rows[source, target] = (tokens == target // grid.tensor).any(axis=1).sum()
    return rows
