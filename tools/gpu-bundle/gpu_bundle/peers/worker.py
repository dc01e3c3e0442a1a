"""What a peer's process can be asked to do."""

import functools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from bench.cases import Case, Layer
from bench.peers.check import find_fault
from bench.peers.pytorch import to_tensor
from bench.peers.pytorch_training import Step
from bench.peers.weights import Array

from gpu_bundle.outcome import Outcome, failed, passed
from gpu_bundle.peers.devices import Call, Cpu, Gpu
from gpu_bundle.peers.implementations import IMPLEMENTATIONS, Peer, Prepared

# These are moe-run's. Larger batches are routed evenly anyway, and an upload would cool the GPU.
MOST_REDRAWN_BYTES = 4 << 20
WARM_UP_SECONDS, SAMPLING_SECONDS, FEWEST_SAMPLES = 0.1, 1.0, 5
# Small batches come nowhere near the power limit, so they need less.
SHORT_SAMPLING_SECONDS = 0.3
PROFILED_CALLS = 3
DENSE_SIZE, DENSE_CALLS, DENSE_SECONDS = 8192, 50, 2.0


def _repeat(measure: Call, fewest: int, seconds: float) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < fewest or time.perf_counter() < end:
        samples.append(measure())
    return samples


def _redraw(peer: Peer, prepared: Prepared) -> None:
    """The same few tokens again would choose the same experts."""
    if prepared.x.nbytes <= MOST_REDRAWN_BYTES:
        prepared.x.copy_(to_tensor(peer.weights.draw_tokens(len(prepared.x))))


class Worker:
    def __init__(self, peer: str, rehearsal: bool) -> None:
        torch.set_grad_enabled(False)
        self._rehearsal = rehearsal
        self._device = Cpu() if rehearsal else Gpu()
        # Layers stay loaded, with what was compiled and tuned for them.
        self._load = functools.cache(lambda layer: IMPLEMENTATIONS[peer](layer, self._device.name))

    def compile(self, layer: Layer, token_counts: Sequence[int], part: int, parts: int) -> Outcome:
        self._load(layer).compile(token_counts, part, parts)
        self._device.synchronize()
        return passed()

    def direct(self, case: Case) -> Outcome:
        peer = self._load(case.layer)
        return self._check_and_time(peer, peer.prepare(case.tokens))

    def graph(self, case: Case) -> Outcome:
        peer = self._load(case.layer)
        prepared = peer.prepare(case.tokens)
        return self._check_and_time(
            peer, replace(prepared, call=self._device.capture(prepared.call))
        )

    def kernels(self, case: Case) -> Outcome:
        peer = self._load(case.layer)
        prepared = peer.prepare(case.tokens)
        prepared.call()
        times = defaultdict(list)
        for _ in range(PROFILED_CALLS):
            _redraw(peer, prepared)
            launches: Counter[str] = Counter()
            for name, ms in self._device.kernels_ms(prepared.call):
                launches[name] += 1
                times[name, launches[name]].append(ms)
        if not times:
            return failed("the profiler saw no kernel")
        medians = ((name, statistics.median(ms)) for (name, _), ms in times.items())
        return passed(kernels=[{"name": name, "median_ms": ms} for name, ms in medians])

    def dense_matmul(self) -> Outcome:
        """The rate of a large bf16 product on random data, at first and once the GPU is hot."""
        size = 64 if self._rehearsal else DENSE_SIZE
        left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=self._device.name)

        def multiply() -> None:
            for _ in range(DENSE_CALLS):
                left @ right.T

        left @ right.T
        seconds = 0 if self._rehearsal else DENSE_SECONDS
        times = _repeat(lambda: self._device.time_ms(multiply), 1, seconds)
        megaflop = 2 * size**3 * DENSE_CALLS / 1e6
        return passed(
            dense_first_gflops=round(megaflop / times[0]),
            dense_sustained_gflops=round(megaflop / statistics.mean(times[len(times) // 2 :])),
        )

    def _check_and_time(self, peer: Peer, prepared: Prepared) -> Outcome:
        def run(probes: Array, rows: list[int]) -> Array:
            prepared.x[rows] = to_tensor(probes).to(self._device.name)
            return prepared.call()[rows].float().cpu().numpy()

        call = prepared.call
        if isinstance(call, Step):
            fault = call.find_fault()
        else:
            fault = find_fault(peer.weights, len(prepared.x), run, prepared.expect)
        if fault:
            return failed(fault)

        def time_once() -> float:
            _redraw(peer, prepared)
            return self._device.time_ms(call)

        is_small = prepared.x.nbytes <= MOST_REDRAWN_BYTES
        times = self._sample(time_once, SHORT_SAMPLING_SECONDS if is_small else SAMPLING_SECONDS)
        outcome = passed(median_ms=statistics.median(times), runs=len(times))
        if isinstance(call, Step):
            outcome.data["backward_ms"] = self._time_backward(call)
        return outcome

    def _time_backward(self, step: Step) -> float:
        backward = functools.partial(step.backward, step.forward(), again=True)
        time_once = functools.partial(self._device.time_ms, backward)
        return statistics.median(self._sample(time_once, SHORT_SAMPLING_SECONDS))

    def _sample(self, time_once: Call, seconds: float) -> list[float]:
        if self._rehearsal:
            return [time_once()]
        _repeat(time_once, 1, WARM_UP_SECONDS)
        return _repeat(time_once, FEWEST_SAMPLES, seconds)
