"""A peer's own process. It is a new interpreter, and shares no library's state with the runner."""

import contextlib
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from gpu_bundle.jobs import STOP_SECONDS, Limits, receive
from gpu_bundle.outcome import OUT_OF_TIME, Outcome, Status, failed

ENVIRONMENT = {
    # A pool of compilers would start up while something is timed.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "LIGER_FUSED_MOE_AUTOTUNE": "1",
}
REHEARSAL_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "LIGER_FUSED_MOE_AUTOTUNE": "0",  # Triton times kernels only on a GPU.
}


def _serve(peer: str, rehearsal: bool, connection: Connection) -> None:
    os.environ.update(ENVIRONMENT | (REHEARSAL_ENVIRONMENT if rehearsal else {}))
    try:
        from bench.peers.interface import Unsupported

        from gpu_bundle.peers.worker import Worker

        worker = Worker(peer, rehearsal)
        while True:
            method, arguments = connection.recv()
            try:
                connection.send(getattr(worker, method)(*arguments))
            except Unsupported as error:
                connection.send(Outcome(Status.SKIPPED, str(error)))
    except EOFError:
        pass
    except Exception:
        connection.send(failed(traceback.format_exc()))


class PeerProcess:
    """Starts when first asked, and anew after a failure, which may have left CUDA unusable."""

    def __init__(self, peer: str, rehearsal: bool) -> None:
        self._peer, self._rehearsal = peer, rehearsal
        self._process: BaseProcess | None = None

    def ask(self, limits: Limits, method: str, *arguments: Any) -> Outcome:
        """Calls a method of `Worker`."""
        if limits.seconds_left <= 0:
            return Outcome(Status.NOT_RUN, OUT_OF_TIME)
        start = time.monotonic()
        if not self._process:
            self._connection, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("spawn").Process(
                target=_serve, args=(self._peer, self._rehearsal, theirs)
            )
            self._process.start()
            theirs.close()
        with contextlib.suppress(ConnectionError):  # Receiving says how it died.
            self._connection.send((method, arguments))
        outcome = receive(self._connection, self._process, limits, start)
        if outcome.status in (Status.FAILED, Status.NOT_RUN):
            self.close()
        return outcome

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join(STOP_SECONDS)
            self._connection.close()
            self._process = None
