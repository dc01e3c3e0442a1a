"""The structure that keeps a layer's cost smooth in tokens and experts. Nothing here is timed."""

import ctypes
import math
import mmap
from dataclasses import replace

import c_api
import numpy as np
import oracle
import pytest
from harness import cases, compile_ir
from layers import REAL_LAYERS, Layer

EXPERT_WEIGHTS = ("w_gate", "w_up", "w_down")


def run_each_prefix(module, tensors):
    buffers = module.pack_all(module.upload(tensors))
    x = buffers["x"]
    prefixes = (replace(x, shape=(t, x.shape[1])) for t in range(1, x.shape[0] + 1))
    return [module.run(buffers | {"x": prefix})["y"] for prefix in prefixes]


def test_one_module_serves_1_to_300_tokens(moe_run):
    layer = Layer(16, 8, 3, 2, dtype="bf16")
    tensors = layer.random(300)
    runs = c_api.isolate(compile_ir(moe_run, layer.ir), run_each_prefix, tensors)
    expected = oracle.evaluate(layer, tensors)["y"]
    assert len(runs) == 300
    for tokens, y in enumerate(runs, 1):
        oracle.assert_close(y, expected[:tokens])


def enqueue_between_marks(module, batches):
    """Allocations of one byte mark each run in the trace."""
    module.api("moeModulePrepare", module.module, module.device)
    for tensors in batches:
        call, _ = module.prepare(module.upload(tensors))
        module.allocate([1], np.uint8)
        module.enqueue(call)
        module.allocate([1], np.uint8)


@pytest.mark.parametrize("target", ["cuda"])
@pytest.mark.parametrize("experts", [8, 256])
def test_a_run_is_at_most_six_launches_with_no_copy_or_wait(moe_run, tmp_path, experts):
    layer = Layer(experts=experts, dtype="bf16", renormalize="sum")
    module, trace = compile_ir(moe_run, layer.ir), tmp_path / "trace"
    batches = [layer.random(1), layer.random(100), layer.random(100, router=0)]
    c_api.isolate(module, enqueue_between_marks, batches, emulate=("--trace", trace))
    runs = trace.read_text().split("alloc 1\n")[1::2]
    kinds = [[line.split()[0] for line in run.splitlines()] for run in runs]
    assert kinds == [["launch"] * count for count in (5, 6, 6)]


def run_with_only(module, tensors, first, last):
    """Runs where touching any expert outside [first, last] is a fault."""
    buffers = module.upload(tensors)
    if module.device.type == c_api.CUDA:
        for name in EXPERT_WEIGHTS:
            (present,) = module.upload({name: tensors[name][first : last + 1]}).values()
            start = present.address - first * present[0].bytes
            buffers[name] = replace(buffers[name], address=start)
        return [module.run(buffers)]

    runs, mappings = [], []
    for layout in (module.pack_all(buffers), buffers):
        for name in EXPERT_WEIGHTS:
            whole = layout[name]
            assert whole[0].bytes % mmap.PAGESIZE == 0
            mappings.append(mmap.mmap(-1, whole.bytes))
            start = ctypes.addressof(ctypes.c_char.from_buffer(mappings[-1]))
            layout[name] = module.write(replace(whole, address=start), module.read(whole))
            for expert in {*range(whole.shape[0])} - {*range(first, last + 1)}:
                address, size = ctypes.c_void_p(layout[name][expert].address), whole[0].bytes
                assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), 0) == 0
        runs.append(module.run(layout))
    return runs


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_one_token_reads_only_its_experts_weights(moe_run, layout):
    layer = Layer(256, 128, 8, 2, dtype="bf16", routing="logits", layout=layout)
    tensors = layer.random(1, logits=[0, 0, 0, 1, 2, 0, 0, 0])
    # A real GPU would not notice the reads.
    runs = c_api.isolate(compile_ir(moe_run, layer.ir), run_with_only, tensors, 3, 4, emulate=())
    oracle.assert_matches(layer, tensors, *runs)


def find_workspace_bytes(module, tokens, threads):
    def absent(info):
        shape = [tokens if size == -1 else size for size in info.shape[: info.ndim]]
        return c_api.Buffer(0, tuple(shape), c_api.to_numpy(info.dtype))

    buffers = {name: absent(info) for name, info in module.arguments.items()}
    return module.start_call(buffers, threads).workspace_bytes


@cases("layer", REAL_LAYERS)
def test_workspace_is_little_more_than_the_experts_activations(moe_run, layer):
    module = c_api.Module(compile_ir(moe_run, layer.ir))
    element = c_api.to_numpy(module.arguments["x"].dtype).itemsize
    for tokens in (1, 16, 512, 2048, 65536):
        activations = math.prod([tokens, layer.k, layer.hidden + layer.width, element])
        for threads in (2, 8, 64):
            used = find_workspace_bytes(module, tokens, threads)
            assert used <= 1.25 * activations + 32e6, (tokens, threads)
