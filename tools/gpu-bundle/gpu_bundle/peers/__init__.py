"""The section `peers`: compiles them side by side, and then times them one at a time."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpu_bundle.cases import PEERS, GpuCase, by_layer, graphed, profiled
from gpu_bundle.outcome import Outcome, Status, failed, passed
from gpu_bundle.peers.process import PeerProcess
from gpu_bundle.session import Session

MOST_PARTS = 2


def _ask_once(session: Session, peer: str, method: str, *arguments: object) -> Outcome:
    with contextlib.closing(PeerProcess(peer, session.rehearsal)) as process:
        return process.ask(session.patient_limits, method, *arguments)


def measure_dense_matmul(session: Session) -> Outcome:
    return _ask_once(session, "bmm", "dense_matmul")


def compile_peers(session: Session, peers: Sequence[str], cases: Sequence[GpuCase]) -> Outcome:
    """Fills Triton's and Inductor's caches. It uses the GPU, so nothing may be timed meanwhile."""
    requests = []
    for peer in (peer for peer in ("liger", "compiled") if peer in peers):
        for layer, its_cases in by_layer(cases).items():
            token_counts = [case.tokens for case in its_cases]
            # Liger's configurations can be shared out, and Inductor's token counts.
            parts = min(MOST_PARTS, session.layers_at_once)
            parts = parts if peer == "liger" else min(parts, len(token_counts))
            requests += [
                (peer, "compile", layer, token_counts, part, parts) for part in range(parts)
            ]
    with ThreadPoolExecutor(session.layers_at_once) as pool:
        outcomes = pool.map(lambda request: _ask_once(session, *request), requests)
    return next(
        (failed(each.detail) for each in outcomes if each.status is Status.FAILED), passed()
    )


def _methods(peer: str) -> dict[str, str]:
    """By step. The profiler comes last, since it slows every later launch of its process."""
    graph = {graphed(peer): "graph"} if PEERS[peer] else {}
    return {peer: "direct"} | graph | {profiled(peer): "kernels"}


def plan_peers(session: Session, peers: Sequence[str], cases: Sequence[GpuCase]) -> None:
    steps = [step for peer in peers for step in _methods(peer)]
    session.report.plan("peers", [case.step(step) for step in steps for case in cases])


def time_peers(session: Session, peers: Sequence[str], cases: Sequence[GpuCase]) -> None:
    for peer in peers:
        with contextlib.closing(PeerProcess(peer, session.rehearsal)) as process:
            running = cases
            for step, method in _methods(peer).items():
                ask = functools.partial(process.ask, session.patient_limits, method)
                session.for_each("peers", step, running, ask)
                running = [c for c in cases if session.report.find(c, peer).status is Status.PASSED]
