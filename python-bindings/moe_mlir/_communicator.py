"""The ranks that run a partitioned module together."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _runtime
from ._errors import ArgumentError

if TYPE_CHECKING:
    from ._compiled import CompiledModule

Messages = list[tuple[int, memoryview]]
Exchange = Callable[[Messages, Messages, float], object]

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}


class Communicator:
    """Making one is collective. No wait outlasts `timeout` seconds; 0 stands for 300."""

    def __init__(self, open_handle: Callable[[_runtime.Communicator], None]) -> None:
        self._handle = _runtime.Communicator()
        open_handle(self._handle)
        self.rank, self.ranks, self.device = self._handle.get_place()

    @classmethod
    def from_launcher(cls, device: str = "cpu", *, timeout: float = 0) -> Communicator:
        """Joins what mpirun, srun or torchrun has started: over MPI, or NCCL for "cuda"."""
        if device not in _DEVICE_TYPES:
            raise ArgumentError(f"the device is {device!r}, but must be 'cpu' or 'cuda'")
        return cls(lambda handle: handle.open_launcher(_DEVICE_TYPES[device], timeout))

    @classmethod
    def from_nccl(cls, address: int, *, timeout: float = 0) -> Communicator:
        """Splits an ncclComm_t, which no other thread may use meanwhile."""
        return cls(lambda handle: handle.open_nccl(address, timeout))

    @classmethod
    def from_transport(
        cls, rank: int, ranks: int, exchange: Exchange, *, timeout: float = 0
    ) -> Communicator:
        """Moves host memory by `exchange(sends, receives, timeout)`, perhaps on another thread.

        It gets lists of (peer, memory), in which the messages between two ranks pair up in order.
        It returns when all have ended, or raises, and must not touch the memory afterwards.
        """
        return cls(lambda handle: handle.open_transport(rank, ranks, exchange, timeout))

    @property
    def traffic(self) -> dict[str, int]:
        """What this rank has sent in all calls, and how often it has waited for counts."""
        return self._handle.get_traffic()

    @property
    def needed_rows(self) -> int:
        """After a ReceiveBoundError: the rows that would have reached this rank."""
        return self._handle.get_needed_rows()

    def agree(self, error: str | None = None) -> None:
        """A barrier. If any rank gives an error, all raise it."""
        self._handle.agree(error)

    def synchronize(self, module: CompiledModule, stream: int = 0) -> None:
        """Collective. Waits for the stream, and raises any rank's fault on all."""
        self._handle.synchronize(module._handle, stream)

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
