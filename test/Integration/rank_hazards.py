"""What each of two ranks does in test_rank_hazards.py.

The arguments are a scenario and a folder. Rank r leaves what it has seen there, in r.pickle.
"""

import ctypes
import faulthandler
import pickle
import signal
import sys
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
from c_api import Device, Module, status_of, structure
from layers import Layer

BASE = Layer(hidden=8, width=16, experts=4, k=2, routing="ids")
CAPACITY = replace(BASE, routing="logits", capacity=2)
EXPERT_PARALLEL = ("--expert-parallel", 2)
OTHERS = {
    "hidden": (replace(BASE, hidden=16), EXPERT_PARALLEL),
    "experts": (replace(BASE, experts=6), EXPERT_PARALLEL),
    "k": (replace(BASE, k=3), EXPERT_PARALLEL),
    "dtype": (replace(BASE, dtype="bf16"), EXPERT_PARALLEL),
    "placement": (BASE, ("--tensor-parallel", 2)),
}
MODULES = {"base": (BASE, EXPERT_PARALLEL), "capacity": (CAPACITY, EXPERT_PARALLEL)} | OTHERS
TOKENS = (3, 8)
BATCH = sum(TOKENS)
TIMEOUT = 5

Info = structure(rank=c_int, ranks=c_int, device=Device, payload_bytes=c_uint64)


def make_shard(layer, rank):
    """The same weights on both ranks, with tokens of its own on each."""
    whole, first = layer.random(BATCH), sum(TOKENS[:rank])
    tokens = {name for name, array in whole.items() if len(array) == BATCH}
    return whole | {name: whole[name][first : first + TOKENS[rank]] for name in tokens}


class Rank:
    def __init__(self, folder, timeout):
        self.folder, self.communicator = folder, c_void_p()
        self.base = Module(folder / "base.so")
        kind = self.base.device.type
        self.base.api("moeCommunicatorCreate", kind, c_double(timeout), byref(self.communicator))
        self.base.library.moeCommunicatorGetInfo.restype = POINTER(Info)
        self.info = self.base.library.moeCommunicatorGetInfo(self.communicator)[0]
        self.number = self.info.rank

    def load(self, name, receive_rows=BATCH):
        module = Module(self.folder / f"{name}.so")
        module.device = self.info.device
        module.call_fields = {"communicator": self.communicator, "receive_rows": receive_rows}
        return module

    def upload(self, module, tensors):
        def cut(name, array):
            placement = module.arguments[name].placement
            axis = max(placement.expert_axis, placement.tensor_axis)
            return array if axis < 0 else np.split(array, 2, axis)[self.number]

        return module.upload({name: cut(name, array) for name, array in tensors.items()})

    def run(self, module, buffers):
        call, results = module.prepare(buffers, threads=1)
        module.enqueue(call)
        module.api("moeCommunicatorSynchronize", self.communicator, module.module, None)
        return module.download(results)

    def attempt(self, name, receive_rows=BATCH, **changed):
        """Gives the results or the Status, and the bytes of payload that this rank sent."""
        module, before = self.load(name, receive_rows), self.info.payload_bytes
        buffers = self.upload(module, make_shard(MODULES[name][0], self.number) | changed)
        results = {}
        status = status_of(lambda: results.update(self.run(module, buffers)))
        return status or results, self.info.payload_bytes - before

    def leave(self, seen):
        self.base.library.moeCommunicatorDestroy(self.communicator)
        (self.folder / f"{self.number}.pickle").write_bytes(pickle.dumps(seen))


def disagree(folder):
    rank = Rank(folder, timeout=100)
    seen = {"capacity": rank.attempt("capacity")}
    for name in OTHERS:
        seen[name] = rank.attempt(name if rank.number else "base")
    ids = make_shard(BASE, rank.number)["ids"].copy()
    ids[-1, -1] = 99 if rank.number else 0
    seen["id"] = rank.attempt("base", ids=ids)
    seen["bound"] = rank.attempt("base", receive_rows=10, ids=np.full_like(ids, 3))
    rank.base.library.moeCommunicatorGetNeededRows.restype = c_int64
    seen["needed"] = rank.base.library.moeCommunicatorGetNeededRows(rank.communicator)
    seen["base"] = rank.attempt("base")
    rank.leave(seen)


def stop_at_the_experts(rank, module, buffers, ending):
    """Their weights are first read after the dispatch, and are here at an address that faults.

    `ending` is a C function. On the CPU it handles the signal, and on CUDA it follows the error.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGSEGV, getattr(libc, ending))
    status_of(rank.run, module, buffers | {"w_down": replace(buffers["w_down"], address=4096)})
    getattr(libc, ending)(1)


def lose_a_rank(folder, ending):
    rank = Rank(folder, TIMEOUT)
    module = rank.load("base")
    buffers = rank.upload(module, make_shard(BASE, rank.number))
    rank.run(module, buffers)
    if rank.number == 1:
        stop_at_the_experts(rank, module, buffers, ending)
    faulthandler.dump_traceback_later(3 * TIMEOUT, exit=True)  # Only one call may wait.
    rank.leave([status_of(rank.run, module, buffers) for _ in range(3)])
    sys.exit(1)  # Which has mpirun end a rank that is still there.


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
