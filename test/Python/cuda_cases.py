"""Calls on CUDA through DLPack. Each case runs in a process that has a driver, real or emulated."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_uint16, c_uint64, c_void_p

import moe_mlir
import numpy as np
import pytest
from cuda_driver import Driver
from small_layer import LAYER, TWO_RANKS, WIDTH, expect, make_inputs, make_shards

CUDA, LEGACY_STREAM = 2, 1


class Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = [("data", c_void_p), ("device", c_int * 2), ("ndim", c_int), ("dtype", c_uint16 * 2)]


get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceArray:
    """A copy of an array on a GPU. It notes the streams that it is asked for."""

    def __init__(self, cuda, array, gpu=0):
        self.array, self.gpu, self.streams = array, gpu, []
        self.address = cuda.upload(array).value
        cuda.cuCtxSynchronize()

    def __dlpack_device__(self):
        return CUDA, self.gpu

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        header = Header.from_address(get_pointer(capsule, b"dltensor"))
        header.data, header.device = self.address, (CUDA, self.gpu)
        return capsule


def upload(cuda, inputs, gpu=0):
    return [DeviceArray(cuda, array, gpu) for array in inputs]


def make_result(cuda, tokens):
    return DeviceArray(cuda, np.zeros((tokens, WIDTH), np.float32))


def check(cuda, y, inputs):
    wanted = expect(*inputs)
    found = cuda.download(c_uint64(y.address), wanted.shape, wanted.dtype)
    np.testing.assert_array_equal(found, wanted)


def streams_are_passed_on(cuda, layer):
    inputs, stream = make_inputs(9), cuda.stream().value
    tensors = upload(cuda, inputs)
    first, second = layer(*tensors), layer(*tensors, stream=stream)
    assert [tensor.streams for tensor in tensors] == [[LEGACY_STREAM, stream]] * 4
    assert second.__dlpack_device__() == (CUDA, 0)
    check(cuda, first, inputs)
    # This alone orders the default stream's copy after the other stream's kernels.
    second.__dlpack__(stream=LEGACY_STREAM)
    check(cuda, second, inputs)


def threads_use_two_streams_or_one(cuda, layer):
    cases = [make_inputs(5 + 7 * seed, seed) for seed in range(8)]
    tensors = [upload(cuda, inputs) for inputs in cases]
    for streams in ([cuda.stream().value, cuda.stream().value], [cuda.stream().value] * 2):
        with ThreadPoolExecutor(2) as pool:
            calls = [
                pool.submit(layer, *each, stream=streams[number % 2])
                for number, each in enumerate(tensors)
            ]
        cuda.cuCtxSynchronize()
        for call, inputs in zip(calls, cases, strict=True):
            check(cuda, call.result(), inputs)


def a_graph_outlives_a_larger_call(cuda, layer):
    small, large, stream = make_inputs(4), make_inputs(4096), cuda.stream()
    tensors, y = upload(cuda, small), make_result(cuda, 4)
    layer(*tensors, out=make_result(cuda, 4), stream=stream.value)
    cuda.cuStreamBeginCapture_v2(stream, 0)
    layer(*tensors, out=y, stream=stream.value)
    graph = cuda.end_capture(stream)
    large_y = layer(*upload(cuda, large), stream=stream.value)
    cuda.cuGraphLaunch(graph, stream)
    cuda.cuStreamSynchronize(stream)
    check(cuda, y, small)
    check(cuda, large_y, large)


def mixed_devices_and_faults_are_errors(cuda, layer):
    x, ids, scales, w = upload(cuda, make_inputs(3))
    with pytest.raises(moe_mlir.ArgumentError, match="'x' is on the CPU, but must be on cuda:0"):
        layer(x.array, ids, scales, w)
    with pytest.raises(moe_mlir.ArgumentError, match="workspace must be .* on the tensors' device"):
        layer(x, ids, scales, w, workspace=np.empty(1 << 20, np.uint8))
    with pytest.raises(moe_mlir.ArgumentError, match="'w' is on cuda:0, but must be on the CPU"):
        moe_mlir.compile(LAYER)(x.array, ids.array, scales.array, w)
    layer(x, DeviceArray(cuda, ids.array + 100), scales, w)
    with pytest.raises(moe_mlir.DataFaultError):
        layer.check_faults()


def a_module_may_go_while_its_kernels_run(cuda, layer):
    inputs, y = make_inputs(6), make_result(cuda, 6)
    moe_mlir.CompiledModule(layer._code)(*upload(cuda, inputs), out=y, stream=cuda.stream().value)
    cuda.cuCtxSynchronize()
    check(cuda, y, inputs)


def the_tensors_choose_the_gpu(cuda, layer):
    other, inputs = Driver(1), make_inputs(7)
    tensors = upload(other, inputs, gpu=1)
    Driver(0)
    y = layer(*tensors)
    assert y.__dlpack_device__() == (CUDA, 1)
    with pytest.raises(moe_mlir.ArgumentError, match="'w' is on cuda:0, but must be on cuda:1"):
        layer(*tensors[:3], DeviceArray(cuda, inputs[3]))
    check(Driver(1), y, inputs)


def two_ranks_give_the_result_of_one(_, layer):
    with moe_mlir.Communicator.from_launcher("cuda", timeout=120) as communicator:
        rank, gpu = communicator.rank, communicator.device[1]
        cuda, layer = Driver(gpu), moe_mlir.compile(LAYER, layer.target, TWO_RANKS)
        shards, inputs = make_shards(rank)
        y = layer(*upload(cuda, shards, gpu), communicator=communicator)
        communicator.synchronize(layer)
        check(cuda, y, inputs)


def a_communicator_is_split(cuda, layer):
    class UniqueId(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_char * 128)]

    nccl, unique_id, comm = ctypes.CDLL("libnccl.so.2"), UniqueId(), c_void_p()
    assert not nccl.ncclGetUniqueId(ctypes.byref(unique_id))
    assert not nccl.ncclCommInitRank(ctypes.byref(comm), 1, unique_id, 0)
    with moe_mlir.Communicator.from_nccl(comm.value) as communicator:
        assert (communicator.rank, communicator.ranks, communicator.device) == (0, 1, (CUDA, 0))


def run(name, target):
    globals()[name](Driver(), moe_mlir.compile(LAYER, target))
