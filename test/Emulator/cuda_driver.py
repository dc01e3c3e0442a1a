"""A small ctypes wrapper round the CUDA driver, real or emulated."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
COOPERATIVE, DEPENDENT = 2, 6  # Launch attributes.


class LaunchAttribute(ctypes.Structure):
    _fields_ = [("id", c_uint64), ("value", c_int), ("rest", c_int * 15)]


class LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("sizes", c_uint * 6),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("count", c_uint),
    ]


class Tiled(NamedTuple):
    """An array passed as a tensor map. `box` is outermost first; `swizzle` is a driver code."""

    array: np.ndarray
    box: list
    swizzle: int = 0


class CudaError(Exception):
    """A failed call. The message is the status's name."""


class Driver:
    """Makes a device current. Any entry point is a method that raises on failure."""

    def __init__(self, device=0):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.cuInit(0)
        self.cuCtxSetCurrent(self.get(c_void_p, "cuDevicePrimaryCtxRetain", device))

    def __getattr__(self, entry_point):
        function = getattr(self.library, entry_point)

        def call(*arguments):
            if status := function(*arguments):
                name = c_char_p()
                self.library.cuGetErrorName(status, byref(name))
                raise CudaError(name.value.decode())

        return call

    def get(self, result_type, entry_point, *arguments):
        """Calls an entry point whose first parameter receives its result."""
        result = result_type()
        getattr(self, entry_point)(byref(result), *arguments)
        return result

    def allocate(self, size):
        return self.get(c_uint64, "cuMemAlloc_v2", c_size_t(size))

    def upload(self, array):
        pointer = self.allocate(array.nbytes)
        self.cuMemcpyHtoD_v2(pointer, array.tobytes(), c_size_t(array.nbytes))
        return pointer

    def download(self, pointer, shape, dtype):
        array = np.empty(shape, dtype)
        self.cuMemcpyDtoH_v2(c_void_p(array.ctypes.data), pointer, c_size_t(array.nbytes))
        return array

    def pin(self, count, dtype=np.int32):
        """Returns a pointer to pinned memory, and an array on it."""
        size = count * np.dtype(dtype).itemsize
        pointer = self.get(c_void_p, "cuMemAllocHost_v2", c_size_t(size))
        return pointer, np.frombuffer((ctypes.c_char * size).from_address(pointer.value), dtype)

    def stream(self):
        """One that does not synchronise with the default stream."""
        return self.get(c_void_p, "cuStreamCreate", 1)

    def record(self, stream):
        event = self.get(c_void_p, "cuEventCreate", 2)
        self.cuEventRecord(event, stream)
        return event

    def order(self, earlier, later):
        """Makes one stream wait for the work that is now on another."""
        self.cuStreamWaitEvent(later, self.record(earlier), 0)

    def end_capture(self, stream):
        """Returns an executable graph."""
        graph = c_void_p()
        self.cuStreamEndCapture(stream, byref(graph))
        executable = self.get(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self.cuGraphDestroy(graph)
        return executable

    def load(self, ptx, name):
        module = self.get(c_void_p, "cuModuleLoadData", ptx.encode())
        return self.get(c_void_p, "cuModuleGetFunction", module, name.encode())

    def encode(self, pointer, tiled):
        """Returns a tensor map for a copy of `tiled.array` at `pointer`."""
        array, box, swizzle = tiled
        storage = ctypes.create_string_buffer(192)
        result = (ctypes.c_char * 128).from_buffer(storage, -ctypes.addressof(storage) % 64)
        unsigned_type = {1: 0, 2: 1, 4: 2}[array.itemsize]
        sizes, strides = ((c_uint64 * 5)(*x) for x in (array.shape[::-1], array.strides[-2::-1]))
        box, steps = (c_uint * 5)(*box[::-1]), (c_uint * 5)(*[1] * 5)
        self.cuTensorMapEncodeTiled(
            result, unsigned_type, array.ndim, pointer, sizes, strides, box, steps, 0, swizzle, 0, 0
        )
        return result

    def launch(self, function, grid, block, arguments=(), shared=0, stream=None, attributes=()):
        """`grid` and `block` have up to three sizes; `arguments` are ctypes values."""
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = [*grid, 1, 1][:3] + [*block, 1, 1][:3]
        if not attributes:
            self.cuLaunchKernel(function, *sizes, shared, stream, pointers, None)
            return
        enabled = (LaunchAttribute * len(attributes))(*((name, 1) for name in attributes))
        config = LaunchConfig(tuple(sizes), shared, stream, enabled, len(enabled))
        self.cuLaunchKernelEx(byref(config), function, pointers, None)

    def run(self, ptx, name, grid, block, arguments, shared=0):
        """Runs a kernel on numpy arrays, `Tiled` ones and scalars, and returns the arrays after."""
        function = self.load(ptx, name)
        self.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        values, uploaded = [], []
        for argument in arguments:
            array = argument.array if isinstance(argument, Tiled) else argument
            if not array.ndim:
                values.append(ctypes.create_string_buffer(array.tobytes()))
                continue
            pointer = self.upload(array)
            uploaded.append((pointer, array.shape, array.dtype))
            values.append(pointer if array is argument else self.encode(pointer, argument))
        self.launch(function, grid, block, values, shared)
        self.cuCtxSynchronize()
        return [self.download(*array) for array in uploaded]
