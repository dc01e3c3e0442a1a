"""The process that times one peer on one layer. It prints a JSON line for each token count."""

import json
import os
import signal
import statistics
import sys
import time
from typing import Any

import numpy as np

from bench.cases import Layer, Timing
from bench.peers import PYTORCH_PEERS, Settings
from bench.peers.interface import Peer, Unsupported
from bench.peers.weights import Weights, aligned_copy, plain_loop, routing_margins

FEWEST_SAMPLES = 3
CHECKED_TOKENS = 2
CANDIDATE_TOKENS = 32
# On the relative error's norm. In bf16 the peers round every intermediate, logits included.
TOLERANCES = {"bf16": 3e-2, "f32": 1e-4}


def load_peer(name: str, weights: Weights, settings: Settings) -> Peer:
    # Imported here, so that a process holds only its own peer's libraries and thread pools.
    if name in PYTORCH_PEERS:
        from bench.peers.pytorch import TransformersPeer

        return TransformersPeer(name, weights, settings)
    if settings.device != "cpu":
        raise Unsupported("built for the CPU only")
    if name == "onnxruntime":
        from bench.peers.onnx_runtime import OnnxRuntimePeer

        return OnnxRuntimePeer(weights, settings)
    from bench.peers.ggml import GgmlPeer

    return GgmlPeer(weights, settings)


def median_ms(peer: Peer, weights: Weights, tokens: int, seconds: float) -> float:
    def sample(fewest: int, duration: float) -> list[float]:
        samples: list[float] = []
        end = time.perf_counter() + duration
        while len(samples) < fewest or time.perf_counter() < end:
            # New tokens each time, as in moe-run: old ones would find their experts in cache.
            call = peer.bind(weights.random((tokens, weights.model.hidden)))
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
        return samples

    sample(0, seconds / 4)  # These fill the peer's caches of kernels, which go by group size.
    return 1e3 * statistics.median(sample(FEWEST_SAMPLES, seconds))


def largest_error(peer: Peer, weights: Weights, tokens: int) -> float:
    """Compares with the plain loop, on the tokens whose routing is furthest from a tie."""
    candidates = weights.random((max(tokens, CANDIDATE_TOKENS), weights.model.hidden))
    x = candidates[np.argsort(routing_margins(weights, candidates))[-tokens:]]
    result = peer.to_numpy(peer.bind(aligned_copy(x, x.dtype))())
    errors = []
    for token in range(tokens)[-CHECKED_TOKENS:]:
        expected = plain_loop(weights, x[token])
        errors.append(np.linalg.norm(result[token] - expected) / np.linalg.norm(expected))
    return float(np.max(errors))


def measure(peer: Peer, weights: Weights, tokens: int, seconds: float) -> Timing:
    """Times the peer, provided that it computes the layer."""
    error = largest_error(peer, weights, tokens)  # This first call may also compile.
    if error <= TOLERANCES[weights.layer.dtype]:
        return Timing(median_ms(peer, weights, tokens, seconds))
    return Timing(reason=f"wrong result, with a relative error of {error:.2g}")


def main(request: dict[str, Any]) -> None:
    # Whatever the libraries print goes to stderr, and leaves the records apart.
    records = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    settings = Settings(**request["settings"])
    weights = Weights(Layer(**request["layer"]))
    try:
        peer = load_peer(request["peer"], weights, settings)
    except Unsupported as error:
        sys.exit(str(error))
    for tokens in request["tokens"]:
        # With no handler, the signal ends the process even inside a long native call.
        signal.alarm(settings.limit_seconds)
        timing = measure(peer, weights, tokens, settings.sampling_seconds)
        record = {"tokens": tokens, "timing": vars(timing), "versions": peer.versions}
        print(json.dumps(record), file=records, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
