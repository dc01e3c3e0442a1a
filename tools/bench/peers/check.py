"""The plain loop that says what a peer must compute, and the comparison with it."""

from collections.abc import Callable

import numpy as np

from bench.peers.weights import Array, Weights

CHECKED_TOKENS = 2
CANDIDATE_TOKENS = 32
# On the relative error's norm. In bf16 the peers round every intermediate, logits included.
TOLERANCES = {"bf16": 3e-2, "f32": 1e-4}


def _linear(x: Array, matrix: Array, bias: Array) -> Array:
    return np.asarray(x, np.float32) @ np.asarray(matrix, np.float32).T + bias.astype(np.float32)


def _routing_margins(weights: Weights, x: Array) -> Array:
    """For each token, how far its last chosen logit is above the best one not chosen."""
    logits = np.sort(_linear(x, weights.router, weights.router_bias))
    return logits[:, -weights.model.top_k] - logits[:, -weights.model.top_k - 1]


def route(weights: Weights, token: Array) -> tuple[Array, Array]:
    """The token's experts and their weights."""
    logits = _linear(token, weights.router, weights.router_bias)
    chosen = np.argsort(logits)[-weights.model.top_k :]
    scores = np.exp(logits[chosen])
    return chosen, scores / scores.sum()


def plain_loop(weights: Weights, token: Array) -> Array:
    """The layer's result for one token, in f32."""
    activation = weights.model.activation
    result: Array = np.zeros(weights.model.hidden, np.float32)
    for expert, score in zip(*route(weights, token), strict=True):
        gate = _linear(token, weights.gate(expert), weights.gate_bias[expert])
        up = _linear(token, weights.up(expert), weights.up_bias[expert])
        gate = np.minimum(gate, activation.limit)
        up = np.clip(up, -activation.limit, activation.limit)
        hidden = gate / (1 + np.exp(-activation.alpha * gate)) * (up + activation.offset)
        result += score * _linear(hidden, weights.down(expert), weights.down_bias[expert])
    return result


def row_errors(actual: Array, expected: Array) -> Array:
    """The relative error of each row."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def choose_probes(weights: Weights, tokens: int) -> tuple[list[int], Array]:
    """Some rows of a batch, and tokens for them whose routing is far from a tie."""
    rows = np.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS), dtype=int).tolist()
    candidates = weights.draw_tokens(CANDIDATE_TOKENS)
    return rows, candidates[np.argsort(_routing_margins(weights, candidates))[-len(rows) :]]


def find_fault(
    weights: Weights,
    tokens: int,
    run: Callable[[Array, list[int]], Array],
    expect: Callable[[Array, int], Array] | None = None,
) -> str | None:
    """Says what is wrong with a peer's results on a batch of `tokens`.

    `run(probes, rows)` puts the probes in those rows of a batch, and gives their results. Each must
    equal `expect(probe, row)`, by default the plain loop.
    """
    rows, probes = choose_probes(weights, tokens)
    expect = expect or (lambda probe, row: plain_loop(weights, probe))
    error = row_errors(run(probes, rows), list(map(expect, probes, rows))).max()
    if error <= TOLERANCES[weights.layer.dtype]:
        return None
    return f"wrong result, with a relative error of {error:.2g}"
