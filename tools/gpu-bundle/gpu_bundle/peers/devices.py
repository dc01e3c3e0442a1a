"""Timing, graphs and profiles on PyTorch's GPU, and their stand-ins for a rehearsal on the CPU."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]
# As in moe-run. L2 is not strictly least-recently-used, so one cacheful would not do.
FLUSHED_CACHES, FLUSH_PASSES = 4, 4


class Cpu:
    name = "cpu"
    _activity, _event_device = ProfilerActivity.CPU, DeviceType.CPU

    def synchronize(self) -> None:
        pass

    def flush_cache(self) -> None:
        pass

    def time_ms(self, call: Call) -> float:
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    def capture(self, call: Call) -> Call:
        return call

    def kernels_ms(self, call: Call) -> list[tuple[str, float]]:
        """The kernels of one call, in the order that they start."""
        self.flush_cache()
        self.synchronize()
        with profile(activities=[self._activity]) as profiler:
            call()
            self.synchronize()
        return [
            (event.name, event.time_range.elapsed_us() / 1e3)
            for event in sorted(profiler.events(), key=lambda event: event.time_range.start)
            if event.device_type == self._event_device
            and not event.cpu_parent
            and not event.is_user_annotation
        ]


class Gpu(Cpu):
    name = "cuda"
    _activity, _event_device = ProfilerActivity.CUDA, DeviceType.CUDA

    def __init__(self) -> None:
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._ballast = torch.randn(FLUSHED_CACHES * cache_bytes // 4, device=self.name)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def flush_cache(self) -> None:
        """By reading, which leaves nothing to be written back later."""
        for _ in range(FLUSH_PASSES):
            self._ballast.sum()

    def time_ms(self, call: Call) -> float:
        """As moe-run does: between two events, which the host enqueues while L2 is flushed."""
        stream = torch.cuda.current_stream()
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stop.record(stream)  # The first record makes the event, which must not count.
        self.flush_cache()
        start.record(stream)
        call()
        stop.record(stream)
        stop.synchronize()
        return float(start.elapsed_time(stop))

    def capture(self, call: Call) -> Call:
        """A replay of `call` as a CUDA graph."""
        # Compiling, tuning and making a stream's cuBLAS workspace cannot be captured.
        stream = torch.cuda.Stream()
        self.synchronize()
        with torch.cuda.stream(stream):
            call()
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            result = call()

        def replay() -> Any:
            graph.replay()
            return result

        return replay
