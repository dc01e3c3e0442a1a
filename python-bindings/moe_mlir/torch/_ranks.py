"""Gives a torch.distributed group the communicator that compiled modules use."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import Communicator

_TAG = 0x4D6F45  # Keeps these messages apart from the program's own sends.
_communicators: weakref.WeakKeyDictionary[Any, dict[torch.device, Communicator]]
_communicators = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Parallel:
    """Spreads a layer over the `expert` x `tensor` ranks of `group`, as docs/ranks.md describes."""

    group: dist.ProcessGroup | None
    expert: int = 1
    tensor: int = 1
    sequence: bool = False
    chunks: int = 1
    groups: int = 1
    streams: int = 1
    fixed_tokens: int = 0

    def __post_init__(self) -> None:
        ranks = find_group(get_group_name(self.group)).size()
        if min(self.expert, self.tensor) < 1 or self.expert * self.tensor != ranks:
            raise ValueError(
                f"the group has {ranks} ranks, but expert x tensor is {self.expert} x {self.tensor}"
            )

    @property
    def partition_pass(self) -> str:
        return (
            f"moe-partition{{expert-parallel={self.expert} tensor-parallel={self.tensor} "
            f"sequence-parallel={int(self.sequence)} fixed-tokens={self.fixed_tokens}}}"
        )

    @property
    def pipeline_pass(self) -> str:
        if (self.chunks, self.groups, self.streams) == (1, 1, 1):
            return ""
        return f"moe-pipeline{{chunks={self.chunks} groups={self.groups} streams={self.streams}}}"


def get_group_name(group: dist.ProcessGroup | None) -> str:
    """Operators take a group by name. None is the default group."""
    group = group or dist.group.WORLD
    if group is None:
        raise RuntimeError("several ranks need torch.distributed.init_process_group")
    return group.group_name  # type: ignore[no-any-return]


def find_group(name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def _connect_hosts(group: Any, timeout: float) -> Communicator:
    get_group = weakref.ref(group)  # The communicator ends with the group.
    Messages = Sequence[tuple[int, memoryview]]

    def exchange(sends: Messages, receives: Messages, seconds: float) -> None:
        """It may run on the runtime's thread. Gloo's waits release the GIL."""
        deadline, group = time.monotonic() + seconds, get_group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        transfers = [
            start([torch.frombuffer(memory, dtype=torch.uint8)], peer, _TAG)
            for start, messages in ((group.recv, receives), (group.send, sends))
            for peer, memory in messages
            if len(memory)
        ]
        for transfer in transfers:
            transfer.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))

    return Communicator.from_transport(group.rank(), group.size(), exchange, timeout=timeout)


def _connect(group: Any, device: torch.device) -> Communicator:
    needed = "gloo" if device.type == "cpu" else "nccl"
    if needed not in (backends := dist.get_backend_config(group)):
        raise ValueError(f"tensors on {device} need a group on {needed}, but it has {backends}")
    backend = group._get_backend(device)
    timeout = backend.options._timeout.total_seconds()
    if device.type == "cpu":
        return _connect_hosts(group, timeout)
    with torch.cuda.device(device):
        # PyTorch connects in a group's first collective, and none may be under way in the split.
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        torch.cuda.synchronize()
        return Communicator.from_nccl(backend._comm_ptr(), timeout=timeout)


def get_communicator(name: str, device: torch.device) -> Communicator | None:
    """The first call for a group and a device is collective."""
    group = find_group(name)
    if group.size() == 1:
        return None
    made = _communicators.setdefault(group, {})
    if device not in made:
        made[device] = _connect(group, device)
    return made[device]
