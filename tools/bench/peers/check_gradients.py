"""The gradients that a peer's training step must give, and the comparison with them."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from bench.peers.check import TOLERANCES, choose_probes, plain_loop, route
from bench.peers.weights import Array, Weights

# Takes a tensor's name and some of its first indices, which are tokens or experts.
Lookup = Callable[[str, list[int]], Array]


def plain_gradients(weights: Weights, token: Array, dy: Array) -> tuple[Array, dict[str, Array]]:
    """For SwiGLU without biases, in f32: the token's gradient, and the weights' by expert."""
    token, dy = np.asarray(token, np.float32), np.asarray(dy, np.float32)
    chosen, scores = route(weights, token)
    dx, dscores = np.zeros_like(token), np.zeros_like(scores)
    by_expert: dict[str, Array] = defaultdict(dict)
    for choice, (expert, score) in enumerate(zip(chosen, scores, strict=True)):
        gate_up = weights.gate_up(expert).astype(np.float32)
        gate, up = np.split(gate_up @ token, 2)
        sigmoid = 1 / (1 + np.exp(-gate))
        hidden, dhidden = gate * sigmoid * up, dy @ weights.down(expert).astype(np.float32)
        slopes = [up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid]
        dgate_up = np.concatenate([score * dhidden * slope for slope in slopes])
        dx += dgate_up @ gate_up
        dscores[choice] = dhidden @ hidden
        by_expert["grad.gate_up"][expert] = np.outer(dgate_up, token)
        by_expert["grad.down"][expert] = np.outer(dy, score * hidden)
    dlogits = scores * (dscores - scores @ dscores)
    by_expert["grad.router"] = dict(zip(chosen, np.outer(dlogits, token), strict=True))
    return dx + dlogits @ weights.router[chosen].astype(np.float32), by_expert


def find_step_fault(
    weights: Weights, tokens: int, run: Callable[[Array, Array, list[int]], Lookup]
) -> str | None:
    """Says what is wrong with a peer's training step on a batch of `tokens`.

    `run(probes, dy, rows)` puts the probes and their results' gradients in those rows of a batch,
    and zeros in the other gradients. So the weights' gradients come from the probes alone.
    """
    rows, probes = choose_probes(weights, tokens)
    dy = weights.random(probes.shape)
    expected: dict[str, dict[int, Array]] = defaultdict(dict)
    for row, probe, gradient in zip(rows, probes, dy, strict=True):
        expected["y"][row] = plain_loop(weights, probe)
        expected["grad.x"][row], by_expert = plain_gradients(weights, probe, gradient)
        for name, terms in by_expert.items():
            for expert, term in terms.items():
                expected[name][int(expert)] = expected[name].get(expert, 0) + term
    lookup = run(probes, dy, rows)
    for name, parts in expected.items():
        whole = np.stack(list(parts.values()))
        error = np.linalg.norm(lookup(name, list(parts)) - whole) / np.linalg.norm(whole)
        if not error <= TOLERANCES[weights.layer.dtype]:
            return f"wrong {name}, with a relative error of {error:.2g}"
    return None
