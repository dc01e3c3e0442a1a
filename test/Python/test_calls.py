"""Calls on DLPack tensors, on the CPU."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import moe_mlir
import numpy as np
import pytest
import torch
from small_layer import LAYER, WIDTH, check, expect, make_inputs


@pytest.fixture(scope="module")
def layer():
    return moe_mlir.compile(LAYER)["layer"]


def test_functions_describe_themselves(layer):
    x, ids, _, w = layer.arguments
    assert (x.name, x.dtype, x.shape, x.packed_shape) == ("x", "f32", (None, 16), None)
    assert (ids.dtype, w.packed_shape[0], w.placement.kind) == ("i32", 4, "whole")
    assert layer.result_shapes(*make_inputs(7)) == [(7, WIDTH)]
    assert layer.result_shapes((9, 16), (9, 2), (9, 2), w.packed_shape) == [(9, WIDTH)]
    assert not layer.can_overwrite("y", "x")


@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_results_are_allocated(layer, tokens):
    inputs = make_inputs(tokens)
    y = layer(*inputs)
    assert (y.shape, y.dtype) == ((tokens, WIDTH), "f32")
    check(y, inputs)
    assert (
        not tokens or np.from_dlpack(y).ctypes.data == y.address == torch.from_dlpack(y).data_ptr()
    )


def test_the_callers_memory_is_used(layer):
    x, ids, scales, w = inputs = make_inputs(9)
    wide = np.concatenate([x, x], axis=1)
    w.flags.writeable = False
    out = np.empty((9, WIDTH), np.float32)
    workspace = torch.zeros(layer.workspace_bytes(*inputs), dtype=torch.uint8)
    assert layer(wide[:, 16:], ids, w=w, scales=scales, out=out, workspace=workspace) is out
    check(out, inputs)
    assert workspace.any()


def test_torch_tensors_give_torch_tensors(layer):
    inputs = make_inputs(6)
    x, ids, scales, w = map(torch.from_numpy, inputs)
    y = layer(x, ids, scales, torch.nn.Parameter(w))
    assert type(y) is torch.Tensor
    check(y, inputs)
    with pytest.raises(moe_mlir.ArgumentError, match="argument 'x'"):
        layer(x.to("meta"), ids, scales, w)
    with pytest.raises(moe_mlir.ArgumentError, match="argument 'x'"):
        layer(x.to_sparse(), ids, scales, w)
    with pytest.raises(moe_mlir.ArgumentError, match="argument 'x' .* negated view"):
        layer(torch._neg_view(x), ids, scales, w)


def test_producers_and_consumers_of_dlpack_0(layer):
    class Old:
        def __init__(self, tensor):
            self.__dlpack_device__ = tensor.__dlpack_device__
            self.tensor = tensor

        def __dlpack__(self, stream=None):
            return self.tensor.__dlpack__()

    inputs = make_inputs(4)
    check(Old(layer(*map(Old, inputs))), inputs)


def test_weights_are_packed_whole_or_in_parts(layer):
    *routed, w = inputs = make_inputs(11)
    check(layer(*routed, layer.pack("w", w)), inputs)
    packed = layer.pack("w", w[:1])
    assert layer.pack(3, w[1:], first=1, out=packed) is packed
    check(layer(*routed, packed), inputs)
    with pytest.raises(moe_mlir.ArgumentError, match="'x' cannot be packed"):
        layer.pack("x", routed[0])


def test_a_view_gives_numpy_bf16():
    bits = np.array([0x3F80, 0xC000], np.uint16)
    view = moe_mlir.view(bits, "bf16")
    assert torch.from_dlpack(view).tolist() == [1, -2]
    assert np.shares_memory(np.from_dlpack(moe_mlir.view(view, "u16")), bits)
    with pytest.raises(moe_mlir.ArgumentError, match="u16 cannot be viewed as 'f32'"):
        moe_mlir.view(bits, "f32")


READ_ONLY = np.broadcast_to(np.zeros((3, WIDTH), np.float32), (3, WIDTH))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": [1.0]}, "argument 'x' cannot be passed through DLPack"),
        ({"x": np.zeros((3, 16))}, "'x' has element type f64"),
        ({"x": np.zeros((4, 16), np.float32)}, "sizes disagree"),
        ({"w": np.zeros((4, 16, 24), np.float32).swapaxes(1, 2)}, "must be contiguous"),
        ({"bias": np.zeros(1)}, "no argument 'bias'"),
        ({"out": READ_ONLY}, "result 'y' is read-only"),
        ({"out": [None, None]}, "has 1 results, but 2 were given"),
        ({"workspace": torch.empty(1, dtype=torch.uint8)}, "the workspace has 1 bytes"),
        ({"workspace": torch.empty(1).expand(1 << 20)}, "workspace must be contiguous"),
        ({"threads": -1}, "'threads' is -1"),
    ],
)
def test_bad_calls_are_refused(layer, change, message):
    named = dict(zip(["x", "ids", "scales", "w"], make_inputs(3), strict=True))
    with pytest.raises(moe_mlir.ArgumentError, match=message):
        layer(**named | change)


def test_each_argument_is_given_once(layer):
    x, ids, scales, w = make_inputs(3)
    with pytest.raises(moe_mlir.ArgumentError, match="has 4 arguments, but 1 were given"):
        layer(x)
    with pytest.raises(moe_mlir.ArgumentError, match="also needs 'ids', 'scales'"):
        layer(x, w=w)
    with pytest.raises(moe_mlir.ArgumentError, match="'x' is given twice"):
        layer(x, ids, scales, w, x=x)


def test_an_id_out_of_range_is_a_fault(layer):
    x, ids, scales, w = make_inputs(3)
    with pytest.raises(moe_mlir.DataFaultError):
        layer(x, ids + 100, scales, w)


def test_threads_call_at_once(layer):
    cases = [make_inputs(20 * number, number) for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for y, inputs in zip(pool.map(lambda inputs: layer(*inputs), cases), cases, strict=True):
            check(y, inputs)


def test_other_threads_run_during_a_call(layer):
    """With this interval, the interpreter takes the GIL from no thread that does not give it up."""
    inputs, start, ran = make_inputs(5000), threading.Event(), []
    other = threading.Thread(target=lambda: start.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.set()
        assert any(layer(*inputs, threads=1) and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_call_keeps_no_tensor_and_a_result_outlives_its_module():
    inputs = make_inputs(5)
    wanted, references = expect(*inputs), list(map(weakref.ref, inputs))
    y = np.from_dlpack(moe_mlir.compile(LAYER)(*inputs))
    del inputs
    moe_mlir.clear_memory_cache()
    moe_mlir.release_workspace()
    assert not any(reference() is not None for reference in references)
    np.testing.assert_array_equal(y, wanted)
