"""A small ctypes wrapper round the CUDA driver, real or emulated."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import numpy as np

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CudaError(Exception):
    """A failed call. The message is the status's name."""


class Driver:
    """Makes device 0 current. Any entry point is a method that raises on failure."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.cuInit(0)
        self.cuCtxSetCurrent(self.get(c_void_p, "cuDevicePrimaryCtxRetain", 0))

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

    def load(self, ptx, name):
        module = self.get(c_void_p, "cuModuleLoadData", ptx.encode())
        return self.get(c_void_p, "cuModuleGetFunction", module, name.encode())

    def launch(self, function, grid, block, arguments=(), shared=0):
        """`grid` and `block` have up to three sizes; `arguments` are ctypes values."""
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        sizes = [*grid, 1, 1][:3] + [*block, 1, 1][:3]
        self.cuLaunchKernel(function, *sizes, shared, None, pointers, None)

    def run(self, ptx, name, grid, block, arguments, shared=0):
        """Runs a kernel on numpy arrays and scalars, and returns the arrays afterwards."""
        function = self.load(ptx, name)
        self.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        values = [
            self.upload(a) if a.ndim else ctypes.create_string_buffer(a.tobytes())
            for a in arguments
        ]
        self.launch(function, grid, block, values, shared)
        self.cuCtxSynchronize()
        pairs = zip(arguments, values, strict=True)
        return [self.download(v, a.shape, a.dtype) for a, v in pairs if a.ndim]
