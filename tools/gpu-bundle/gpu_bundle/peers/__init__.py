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
        for layer, its_cases in by_layer([c for c in cases if c.is_run_by(peer)]).items():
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


def _list_steps(peer: str, cases: Sequence[GpuCase]) -> list[tuple[str, str, list[GpuCase]]]:
    """Each with its method and cases. The profiler is last, since it slows every later launch."""
    own = [case for case in cases if case.is_run_by(peer)]
    graphs = [case for case in own if PEERS[peer] and not case.layer.training]
    return [
        (peer, "direct", own),
        (graphed(peer), "graph", graphs),
        (profiled(peer), "kernels", own),
    ]


def plan_peers(session: Session, peers: Sequence[str], cases: Sequence[GpuCase]) -> None:
    steps = (each for peer in peers for each in _list_steps(peer, cases))
    session.report.plan("peers", [case.step(step) for step, _, own in steps for case in own])


def time_peers(session: Session, peers: Sequence[str], cases: Sequence[GpuCase]) -> None:
    for peer in peers:
        with contextlib.closing(PeerProcess(peer, session.rehearsal)) as process:
            for step, method, own in _list_steps(peer, cases):
                if step != peer:
                    own = [c for c in own if session.report.find(c, peer).status is Status.PASSED]
                ask = functools.partial(process.ask, session.patient_limits, method)
                session.for_each("peers", step, own, ask)
