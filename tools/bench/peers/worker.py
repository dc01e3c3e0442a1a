"""The process that times one peer on one layer. It prints a JSON line for each token count."""

import json
import os
import signal
import statistics
import sys
import time
from typing import Any

from bench.cases import Layer, Timing
from bench.peers import PYTORCH_PEERS, Settings
from bench.peers.check import find_fault
from bench.peers.interface import Peer, Trainer, Unsupported
from bench.peers.weights import Array, Weights

FEWEST_SAMPLES = 3


def load_peer(name: str, weights: Weights, settings: Settings) -> Peer:
    # Imported here, so that a process holds only its own peer's libraries and thread pools.
    if weights.layer.training:
        from bench.peers.pytorch_training import TrainingPeer

        return TrainingPeer(name, weights, settings)
    if name in PYTORCH_PEERS:
        from bench.peers.pytorch import TransformersPeer

        return TransformersPeer(name, weights, settings)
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


def measure(peer: Peer, weights: Weights, tokens: int, seconds: float) -> Timing:
    """Times the peer, provided that it computes the layer."""

    def run(probes: Array, rows: list[int]) -> Array:
        x = weights.random((tokens, weights.model.hidden))
        x[rows] = probes
        return peer.to_numpy(peer.bind(x)())[rows]

    # This first call may also compile.
    fault = peer.start(tokens) if isinstance(peer, Trainer) else find_fault(weights, tokens, run)
    if fault:
        return Timing(reason=fault)
    return Timing(median_ms(peer, weights, tokens, seconds))


def main(request: dict[str, Any]) -> None:
    # Whatever the libraries print goes to stderr, and leaves the records apart.
    records = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    settings = Settings(**request["settings"])
    weights = Weights(Layer(**request["layer"]))
    peer = load_peer(request["peer"], weights, settings)
    for tokens in request["tokens"]:
        # With no handler, the signal ends the process even inside a long native call.
        signal.alarm(settings.limit_seconds)
        timing = measure(peer, weights, tokens, settings.sampling_seconds)
        record = {"tokens": tokens, "timing": vars(timing), "versions": peer.versions}
        print(json.dumps(record), file=records, flush=True)


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except Unsupported as error:
        sys.exit(str(error))
