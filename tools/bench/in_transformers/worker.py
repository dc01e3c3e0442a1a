"""The process that times each implementation on one set of weights. It prints JSON."""

import json
import statistics
import sys
import time
from typing import Any

import moe_mlir.transformers
import torch
import transformers
from transformers.initialization import no_init_weights

from bench.cases import Layer, Timing
from bench.in_transformers.report import (
    ACCELERATE,
    BUILT_IN,
    GENERATED_TOKENS,
    HOOK,
    PROMPT_TOKENS,
)
from bench.peers import Settings
from bench.peers.pytorch import TransformersPeer
from bench.peers.weights import Weights
from bench.peers.worker import measure

# It copies an expert's weights for each route.
BATCHED_MM_MOST_BYTES = 2 << 30
MODEL_RUNS = 3
# The rest of ibm-granite/granite-3.1-1b-a400m.
GRANITE = {
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 49155,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 1 / 64,
}


def select(module: Any, config: Any, implementation: str) -> None:
    """There is no way back from `accelerate`, so it comes last."""
    if implementation == ACCELERATE:
        moe_mlir.transformers.accelerate(module)
    else:
        config._experts_implementation = "moe_mlir" if implementation == HOOK else implementation


def time_block(layer: Layer, token_counts: list[int], settings: Settings) -> dict[str, Any]:
    weights = Weights(layer)
    peer = TransformersPeer("eager", weights, settings)
    timings: dict[str, Any] = {}
    for name in (*BUILT_IN, HOOK, ACCELERATE):
        select(peer._block, peer._block.experts.config, name)
        timings[name] = []
        for tokens in token_counts:
            copied = tokens * layer.model.top_k * layer.expert_bytes
            if name == "batched_mm" and copied > BATCHED_MM_MOST_BYTES:
                timing = Timing(reason="it would copy too many weights")
            else:
                timing = measure(peer, weights, tokens, settings.sampling_seconds)
            timings[name].append(vars(timing))
    return timings


def build_model(layer: Layer) -> Any:
    config = transformers.AutoConfig.for_model(**layer.config() | GRANITE)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    # Repeating a prime number of random values is far quicker than drawing them all.
    pool = 0.02 * torch.randn(1_000_003, dtype=config.dtype)
    for index, parameter in enumerate(model.requires_grad_(False).parameters()):
        values = pool.roll(index) if parameter.dim() > 1 else torch.ones_like(parameter)
        for part in parameter.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    return model.eval()


class Clock:
    """A streamer, which `generate` gives the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generation(model: Any) -> tuple[float, float]:
    """Tokens per second, of the prompt and of what follows it."""
    prompt = torch.randint(3, model.config.vocab_size, (1, PROMPT_TOKENS))
    clock, count = Clock(), GENERATED_TOKENS + 1
    model.generate(prompt, min_new_tokens=count, max_new_tokens=count, streamer=clock)
    start, first, *_, last = clock.times
    return PROMPT_TOKENS / (first - start), GENERATED_TOKENS / (last - first)


def time_model(layer: Layer) -> dict[str, Any]:
    model = build_model(layer)
    rates = {}
    for name in ("eager", "grouped_mm", HOOK, ACCELERATE):
        select(model, model.config, name)
        # The median also sets aside the first run, which compiles.
        runs = [time_generation(model) for _ in range(MODEL_RUNS)]
        rates[name] = [statistics.median(column) for column in zip(*runs, strict=True)]
    return rates


def main(request: dict[str, Any]) -> None:
    layer, settings = Layer(**request["layer"]), Settings(**request["settings"])
    torch.manual_seed(0)
    torch.set_num_threads(settings.threads)
    tokens = request["tokens"]
    print(json.dumps(time_block(layer, tokens, settings) if tokens else time_model(layer)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
