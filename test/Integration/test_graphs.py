"""A whole call is captured on the caller's stream, and replays follow new inputs."""

import ctypes
from ctypes import byref, c_uint64, c_void_p

import oracle
import pytest
from c_api import isolate
from harness import REAL_GPU
from layers import Layer

CAPTURE_MODE_GLOBAL, STREAM_NON_BLOCKING = 0, 1


def capture_and_replay(module, batches):
    driver = ctypes.CDLL("libcuda.so.1")
    context, stream, graph, instance = (c_void_p() for _ in range(4))
    buffers = module.upload(batches[0])
    call, results = module.prepare(buffers)
    module.api("moeModulePrepare", module.module, module.device)
    assert not driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    assert not driver.cuCtxSetCurrent(context)
    assert not driver.cuStreamCreate(byref(stream), STREAM_NON_BLOCKING)
    call.stream = stream

    assert not driver.cuStreamBeginCapture_v2(stream, CAPTURE_MODE_GLOBAL)
    module.enqueue(call)
    assert not driver.cuStreamEndCapture(stream, byref(graph))
    assert not driver.cuGraphInstantiateWithFlags(byref(instance), graph, c_uint64(0))
    assert set(module.read(results["y"]).tobytes()) == {0xFF}, "capturing ran the call"

    outputs = []
    for batch in batches:
        module.write(buffers["x"], batch["x"])
        assert not driver.cuGraphLaunch(instance, stream)
        module.api("moeModuleCheckFaults", module.module, module.device, stream)
        outputs.append(module.download(results))
    return outputs


@pytest.mark.parametrize("target", ["cuda"])
@pytest.mark.parametrize("arch", [None] if REAL_GPU else ["sm_80", "sm_90a"])
@pytest.mark.parametrize("tokens", [2, 150])
def test_replays_route_new_inputs(tool, target, tmp_path, arch, tokens):
    layer = Layer(hidden=128, width=64, experts=8, dtype="bf16", results=("y", "counts"))
    source, module = tmp_path / "layer.mlir", tmp_path / "layer.so"
    source.write_text(layer.ir)
    tool("moe-compile", source, "--target", f"{target}:{arch}" if arch else target, "-o", module)
    weights = layer.random(tokens)
    batches = [weights | {"x": layer.random(tokens, seed)["x"]} for seed in (1, 2, 3)]
    emulate = ("--arch", arch, "--multiprocessors", 4) if arch else None
    outputs = isolate(module, capture_and_replay, batches, emulate=emulate)
    assert len({output["counts"].tobytes() for output in outputs}) == len(batches)
    for batch, output in zip(batches, outputs, strict=True):
        oracle.assert_matches(layer, batch, output)
