"""A small ctypes wrapper round NCCL, and a way to start ranks."""

import ctypes
import os
import signal
import sys
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

RESULTS = ["success", "cuda", "system", "internal", "argument", "usage", "remote", "progress"]
INT32, FLOAT32 = 2, 7
UNSET = -(2**31)

library = ctypes.CDLL("libnccl.so.2")
library.ncclGetLastError.restype = c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = [("words", ctypes.c_uint64 * 16)]


class Config(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("values", c_int * 4)]


def call(name, *arguments):
    """Returns the name of the result."""
    return RESULTS[getattr(library, "nccl" + name)(*arguments)]


def make_id():
    unique = UniqueId()
    assert call("GetUniqueId", byref(unique)) == "success"
    return unique


def fork(ranks):
    """Returns its rank in each child. The parent exits after them, and fails if one did."""
    for rank in range(ranks):
        if not os.fork():
            signal.alarm(120)
            return rank
    sys.exit(any([os.wait()[1] for _ in range(ranks)]))


class Communicator:
    """Its messages are of int32 unless a type is given. `result` is that of the last group."""

    def __init__(self, handle):
        self.handle, self.result = handle, None

    @classmethod
    def join(cls, unique, rank, ranks, blocking=True, magic=0xCAFEBEEF):
        config = Config(ctypes.sizeof(Config), magic, 22809, (blocking, UNSET, UNSET, UNSET))
        self = cls(c_void_p())
        self.result = call(
            "CommInitRankConfig", byref(self.handle), ranks, unique, rank, byref(config)
        )
        return self

    def call(self, name, *arguments):
        return call("Comm" + name, self.handle, *arguments)

    def get(self, name):
        value = c_int()
        assert self.call(name, byref(value)) == "success"
        return value.value

    def state(self):
        return RESULTS[self.get("GetAsyncError")]

    def poll(self):
        while (state := self.state()) == "progress":
            pass
        return state

    def send(self, pointer, count, peer, stream=None, kind=INT32):
        return call("Send", pointer, c_size_t(count), kind, peer, self.handle, stream)

    def receive(self, pointer, count, peer, stream=None, kind=INT32):
        return call("Recv", pointer, c_size_t(count), kind, peer, self.handle, stream)

    def gather(self, source, target, count, stream=None):
        return call("AllGather", source, target, c_size_t(count), INT32, self.handle, stream)

    @contextmanager
    def group(self):
        call("GroupStart")
        yield
        self.result = call("GroupEnd")

    def swap(self, source, target, count, peer, stream=None):
        with self.group():
            self.send(source, count, peer, stream)
            self.receive(target, count, peer, stream)
        return self.result
