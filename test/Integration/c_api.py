"""Calls the runtime's C API by ctypes, for what moe-run cannot express.

Scenarios run in a child process: the emulator needs one, and a crash then fails only its test.
"""

import copy
import ctypes
import faulthandler
import functools
import math
import multiprocessing
import os
import pickle
import subprocess
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from conftest import BIN, EMULATED_ARCH
from harness import REAL_GPU
from ir_builder import DTYPES

CPU, CUDA = 1, 2
INVALID_ARGUMENT, DATA_FAULT, RECEIVE_BOUND_EXCEEDED, COMMUNICATION_ERROR = 1, 6, 8, 9
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "V": 4}  # DLPack's, by numpy's kinds; bfloat16 is a V.


def isolate(path, scenario, *arguments, emulate=None):
    """Gives `scenario(Module(path), *arguments)`.

    `emulate` is a tuple of options for moe-emulate, which is then used even if there is a GPU.
    """
    exchange, log = path.with_suffix(".pickle"), path.with_suffix(".log")
    exchange.write_bytes(pickle.dumps((scenario, arguments)))
    server = start_server(emulate if REAL_GPU else emulate or ())
    print(path, file=server.stdin, flush=True)
    assert server.stdout.readline() == "0\n", log.read_text()
    return pickle.loads(exchange.read_bytes())


@functools.cache
def start_server(emulate):
    """Python and numpy take seconds to start, so one process forks all the children."""
    here = Path(__file__).parent
    script = "import sys; sys.path[:0] = sys.argv[1:]; import c_api; c_api.serve()"
    command = [sys.executable, "-c", script, here, here.parent]
    if emulate is not None:
        arch = () if "--arch" in emulate else ("--arch", EMULATED_ARCH)
        command = [BIN / "moe-emulate", *arch, *map(str, emulate), *command]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def serve():
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=play, args=[Path(line[:-1])])
        child.start()
        child.join()
        print(child.exitcode, flush=True)


def play(path):
    with path.with_suffix(".log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(600, exit=True)
    exchange = path.with_suffix(".pickle")
    scenario, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(scenario(Module(path), *arguments)))


def structure(**fields):
    return type("Structure", (Structure,), {"_fields_": list(fields.items())})


Device = structure(type=c_int, id=c_int)
DataType = structure(code=ctypes.c_uint8, bits=ctypes.c_uint8, lanes=ctypes.c_uint16)
Sizes = POINTER(c_int64)
DLTensor = structure(
    data=c_void_p, device=Device, ndim=c_int, dtype=DataType, shape=Sizes, strides=Sizes,
    byte_offset=c_size_t,
)  # fmt: skip
Placement = structure(kind=c_int, expert_axis=c_int, tensor_axis=c_int, blocks=c_int64)
TensorInfo = structure(
    name=c_char_p, dtype=DataType, ndim=c_int, shape=Sizes, packed=c_int64 * 2, placement=Placement,
)  # fmt: skip
FunctionInfo = structure(
    name=c_char_p, num_arguments=c_size_t, num_results=c_size_t, arguments=POINTER(TensorInfo),
    results=POINTER(TensorInfo), follows=c_void_p,
)  # fmt: skip
ModuleInfo = structure(
    device_type=c_int, target=c_char_p, source=c_char_p, num_functions=c_size_t,
    functions=POINTER(c_void_p),
)  # fmt: skip
Call = structure(
    arguments=POINTER(DLTensor), num_arguments=c_size_t, results=POINTER(DLTensor),
    num_results=c_size_t, workspace=c_void_p, workspace_bytes=c_size_t, threads=c_int,
    stream=c_void_p, communicator=c_void_p, receive_rows=c_int64,
)  # fmt: skip


@dataclass(frozen=True)
class Status:
    code: int
    message: str


class CallFailed(Exception):
    """Its argument is the Status."""


def status_of(function, *arguments, **options):
    """Gives the Status with which a call fails, or None."""
    try:
        function(*arguments, **options)
    except CallFailed as failure:
        return failure.args[0]
    return None


@dataclass(frozen=True)
class Buffer:
    """A tensor in the device's memory. Indexing gives a view of one row, or one expert."""

    address: int
    shape: tuple
    dtype: np.dtype
    row_stride: int | None = None

    @property
    def bytes(self):
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, row):
        stride = self.row_stride or math.prod(self.shape[1:])
        address = self.address + row % self.shape[0] * stride * self.dtype.itemsize
        return Buffer(address, (1, *self.shape[1:]), self.dtype)


def to_dlpack(dtype):
    return DataType(TYPE_CODES[dtype.kind], 8 * dtype.itemsize, 1)


def to_numpy(dtype):
    return next(d for d in map(np.dtype, DTYPES.values()) if bytes(to_dlpack(d)) == bytes(dtype))


class Module:
    """A module's first function, and the device that it runs on. Nothing is ever freed."""

    def __init__(self, path):
        self.library = library = ctypes.CDLL(BIN.parent / "lib" / "libmoe-runtime.so")
        library.moeStatusGetMessage.restype = c_char_p
        library.moeModuleGetInfo.restype = POINTER(ModuleInfo)
        library.moeFunctionGetInfo.restype = POINTER(FunctionInfo)
        self.module = c_void_p()
        self.call_fields = {}
        self.api("moeModuleLoad", bytes(path), byref(self.module))
        info = library.moeModuleGetInfo(self.module)[0]
        self.device = Device(info.device_type, 0)
        self.functions = info.functions[: info.num_functions]
        self.select(self.functions[0])

    def select(self, function):
        self.function = c_void_p(function)
        info = self.library.moeFunctionGetInfo(self.function)[0]
        self.name, self.follows = info.name.decode(), info.follows
        self.arguments = {t.name.decode(): t for t in info.arguments[: info.num_arguments]}
        self.results = {t.name.decode(): t for t in info.results[: info.num_results]}
        return self

    def __getitem__(self, name):
        """The same module, with another function."""
        function = c_void_p()
        self.api("moeModuleFindFunction", self.module, name.encode(), byref(function))
        return copy.copy(self).select(function.value)

    def list_overwrites(self):
        """The pairs of a result and an argument whose memory it may be."""
        return {
            (result, argument)
            for r, result in enumerate(self.results)
            for a, argument in enumerate(self.arguments)
            if self.library.moeFunctionCanOverwrite(self.function, c_size_t(r), c_size_t(a))
        }

    def api(self, name, *arguments):
        function = getattr(self.library, name)
        function.restype = c_void_p
        if status := c_void_p(function(*arguments)):
            message = self.library.moeStatusGetMessage(status).decode()
            raise CallFailed(Status(self.library.moeStatusGetCode(status), message))

    def allocate(self, shape, dtype, fill=None):
        """Unless it is filled with a byte, a large buffer costs only the pages that are written."""
        buffer, address = Buffer(0, tuple(shape), np.dtype(dtype)), c_void_p()
        self.api("moeDeviceAllocate", self.device, c_size_t(buffer.bytes), byref(address))
        buffer = replace(buffer, address=address.value)
        if fill is not None:
            self.write(buffer, np.full(buffer.bytes, fill, np.uint8))
        return buffer

    def write(self, buffer, array):
        assert array.nbytes == buffer.bytes
        target, size = c_void_p(buffer.address), c_size_t(buffer.bytes)
        self.api("moeDeviceUpload", self.device, target, array.tobytes(), size)
        return buffer

    def read(self, buffer):
        array = np.empty(buffer.shape, buffer.dtype)
        target, source = c_void_p(array.ctypes.data), c_void_p(buffer.address)
        self.api("moeDeviceDownload", self.device, target, source, c_size_t(buffer.bytes))
        return array

    def upload(self, arrays):
        return {name: self.write(self.allocate(a.shape, a.dtype), a) for name, a in arrays.items()}

    def download(self, buffers):
        return {name: self.read(buffer) for name, buffer in buffers.items()}

    def describe(self, buffer):
        sizes = c_int64 * len(buffer.shape)
        strides = sizes(buffer.row_stride, 1) if buffer.row_stride is not None else None
        dtype, shape = to_dlpack(buffer.dtype), sizes(*buffer.shape)
        return DLTensor(buffer.address, self.device, len(shape), dtype, shape, strides, 0)

    def pack(self, name, source, first=0):
        """Packs an argument, or some of its experts. Gives `source` if it cannot be packed."""
        if not self.arguments[name].packed[0]:
            return source
        packed = self.allocate(self.arguments[name].packed, np.uint8)
        number = c_size_t(list(self.arguments).index(name))
        plain, target = byref(self.describe(source)), byref(self.describe(packed))
        self.api("moeFunctionPack", self.function, number, plain, c_int64(first), target, 0)
        return packed

    def pack_all(self, buffers):
        return {name: self.pack(name, buffer) for name, buffer in buffers.items()}

    def start_call(self, buffers, threads):
        """A call with its arguments, and the size of its workspace."""
        tensors = [self.describe(buffers[name]) for name in self.arguments]
        call = Call(
            (DLTensor * len(tensors))(*tensors), len(tensors), threads=threads, **self.call_fields
        )
        size = c_size_t()
        self.api("moeFunctionGetWorkspaceSize", self.function, byref(call), byref(size))
        call.workspace_bytes = size.value
        return call

    def prepare(self, buffers, threads=0, fill=0xFF, into=None):
        """Gives a whole call and its results. Those and the workspace are filled with a byte.

        `into` has buffers for some of the results, which are left as they are.
        """
        call, results = self.start_call(buffers, threads), {}
        for number, (name, info) in enumerate(self.results.items()):
            shape = (c_int64 * info.ndim)()
            self.api(
                "moeFunctionGetResultShape", self.function, byref(call), c_size_t(number), shape
            )
            results[name] = self.allocate(shape, to_numpy(info.dtype), fill)
        results |= into or {}
        call.results = (DLTensor * len(results))(*map(self.describe, results.values()))
        call.num_results = len(results)
        call.workspace = self.allocate([call.workspace_bytes], np.uint8, fill).address
        return call, results

    def enqueue(self, call):
        self.api("moeFunctionRun", self.function, byref(call))

    def complete(self, call):
        self.enqueue(call)
        self.api("moeModuleCheckFaults", self.module, self.device, None)

    def run(self, buffers, **options):
        """Gives the results as arrays."""
        call, results = self.prepare(buffers, **options)
        self.complete(call)
        return self.download(results)
