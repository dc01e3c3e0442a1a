"""One rank of the layer in PyTorch, with all_to_all_single on Gloo. Rank 0 prints its times."""

import itertools
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from bench.cases import Layer, Timing
from bench.peers.check import find_fault
from bench.peers.pytorch import to_tensor
from bench.peers.weights import Array, Weights, aligned_empty

WARM_UP_RUNS = 2


def exchange(rows: Any, sent: list[int], received: list[int]) -> Any:
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result, rows, received, sent)
    return result


def exchange_counts(counts: Any) -> Any:
    result = torch.empty_like(counts)
    dist.all_to_all_single(result, counts)
    return result


def activate(gate_up: Any) -> Any:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


class Shard:
    """A rank's experts, with two ways to multiply and two ways to exchange."""

    def __init__(self, weights: Weights) -> None:
        self.ranks, self.top_k = dist.get_world_size(), weights.model.top_k
        self.experts = weights.model.experts // self.ranks
        self.first = dist.get_rank() * self.experts
        self.router = to_tensor(weights.router)

        def stack(of_expert: Callable[[int], Array]) -> Any:
            stacked = aligned_empty((self.experts, *of_expert(0).shape), weights.dtype)
            for expert in range(self.experts):
                stacked[expert] = of_expert(self.first + expert)
            return to_tensor(stacked).transpose(1, 2)

        self.gate_up, self.down = stack(weights.gate_up), stack(weights.down)

    def route(self, x: Any) -> tuple[Any, Any]:
        logits, ids = functional.linear(x, self.router).float().topk(self.top_k)
        return ids, logits.softmax(-1).to(x.dtype)

    # These two add each route's weighted result to its token's row. Routes are sorted by expert.

    def grouped_mm(self, x: Any, tokens: Any, scores: Any, counts: Any) -> Any:
        ends = counts.cumsum(0, dtype=torch.int32)
        hidden = activate(torch._grouped_mm(x.index_select(0, tokens), self.gate_up, ends))
        rows = torch._grouped_mm(hidden.mul_(scores[:, None]), self.down, ends)
        return torch.zeros_like(x).index_add_(0, tokens, rows)

    def loop(self, x: Any, tokens: Any, scores: Any, counts: Any) -> Any:
        y, sizes = torch.zeros_like(x), counts.tolist()
        groups = zip(tokens.split(sizes), scores[:, None].split(sizes), strict=True)
        for expert, (own, own_scores) in enumerate(groups):
            if len(own):
                hidden = activate(x.index_select(0, own) @ self.gate_up[expert])
                y.index_add_(0, own, hidden.mul_(own_scores) @ self.down[expert])
        return y

    def _compute(self, multiply: Callable[..., Any], x: Any, ids: Any, scores: Any) -> Any:
        """Routes to the experts of other ranks are left out."""
        local = ids.flatten() - self.first
        routes = ((local >= 0) & (local < self.experts)).nonzero()[:, 0]
        routes = routes[local[routes].argsort(stable=True)]
        counts = torch.bincount(local[routes], minlength=self.experts)
        return multiply(x, routes // ids.shape[1], scores.flatten()[routes], counts)

    def by_route(self, multiply: Callable[..., Any], x: Any) -> Any:
        """A row travels for each choice, as in most libraries."""
        ids, scores = self.route(x)
        order = ids.flatten().argsort(stable=True)
        counts = torch.bincount(ids.flatten() // self.experts, minlength=self.ranks)
        ids, scores = (each.flatten()[order, None] for each in (ids, scores))
        return self._visit(multiply, x, order // self.top_k, counts, ids, scores)

    def by_token(self, multiply: Callable[..., Any], x: Any) -> Any:
        """A token travels once to each rank that it uses, as ours do."""
        ids, scores = self.route(x)
        uses = (ids // self.experts == torch.arange(self.ranks)[:, None, None]).any(-1)
        tokens = uses.nonzero()[:, 1]
        return self._visit(multiply, x, tokens, uses.sum(1), ids[tokens], scores[tokens])

    def _visit(
        self, multiply: Callable[..., Any], x: Any, tokens: Any, counts: Any, ids: Any, scores: Any
    ) -> Any:
        sent, received = counts.tolist(), exchange_counts(counts).tolist()
        arrived = (exchange(each, sent, received) for each in (x[tokens], ids, scores))
        sums = exchange(self._compute(multiply, *arrived), received, sent)
        return torch.zeros_like(x).index_add_(0, tokens, sums)


def measure(layer: Callable[[Any], Any], weights: Weights, tokens: int, runs: int) -> Timing:
    """Every rank draws the same batches, and takes its shard. The slowest one's time counts."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shard = slice(rank * tokens // ranks, (rank + 1) * tokens // ranks)

    def run(probes: Array, rows: list[int]) -> Array:
        x = weights.random((tokens, weights.model.hidden))
        x[rows] = probes
        y = torch.zeros(x.shape)
        y[shard] = layer(to_tensor(x)[shard])
        dist.all_reduce(y)
        return y[rows].numpy()

    if fault := find_fault(weights, tokens, run):
        return Timing(reason=fault)
    seconds = torch.zeros(WARM_UP_RUNS + runs, dtype=torch.float64)
    for index in range(len(seconds)):
        x = to_tensor(weights.random((tokens, weights.model.hidden)))[shard]
        dist.barrier()
        start = time.perf_counter()
        layer(x)
        seconds[index] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return Timing(1e3 * statistics.median(seconds[WARM_UP_RUNS:].tolist()))


def main(request: dict[str, Any]) -> None:
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    signal.alarm(request["limit_seconds"])
    dist.init_process_group("gloo", f"file://{request['store']}", rank=rank, world_size=ranks)
    weights = Weights(Layer(**request["layer"]))
    shard, timings = Shard(weights), {}
    for send, multiply in itertools.product(
        (shard.by_route, shard.by_token), (shard.grouped_mm, shard.loop)
    ):
        form = f"{send.__name__}, {multiply.__name__}"
        if form in (request["forms"] or [form]):
            signal.alarm(request["limit_seconds"])
            with torch.inference_mode():
                layer = partial(send, multiply)
                timings[form] = vars(measure(layer, weights, request["tokens"], request["runs"]))
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps({"timings": timings, "torch": torch.__version__}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
