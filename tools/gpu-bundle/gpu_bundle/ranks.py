"""The section `ranks`: the runtime and a compiled layer over NCCL, on as many GPUs as there are."""

import functools
import importlib.util
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.cases import Layer

from gpu_bundle.jobs import Job, run_jobs
from gpu_bundle.launch import Rank, as_torchrun, run_ranks
from gpu_bundle.outcome import DETAIL_CHARACTERS, Outcome, Status, failed, passed
from gpu_bundle.session import Session

# What NCCL says of two ranks that it finds on one GPU.
REFUSAL = "Duplicate GPU"
LAYER = Layer("qwen3", "bf16", miniature=True)
LAYER_OPTIONS = {
    "a layer": [],
    "a pipelined step": ["--grad", "--pipeline-chunks=2", "--pipeline-streams=2"],
    "a graph": ["--fixed-tokens=16", "--graph"],
}


@dataclass(frozen=True)
class Setup:
    title: str
    ranks: int
    gpus: int

    def list_variables(self, emulated: bool) -> list[dict[str, str]]:
        common = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
        if not emulated and (folder := _find_wheel()):
            paths = [folder, os.environ.get("LD_LIBRARY_PATH")]
            common["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
        if self.ranks == self.gpus:
            return [own | common for own in as_torchrun(self.ranks)]
        # NCCL lets ranks share a GPU if it takes them for different hosts, joined by sockets.
        common |= {"LOCAL_RANK": "0", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
        return [own | common | {"NCCL_HOSTID": own["RANK"]} for own in as_torchrun(self.ranks)]


SETUPS = [Setup("one rank", 1, 1), Setup("two GPUs", 2, 2), Setup("two ranks on one GPU", 2, 1)]


def _find_wheel() -> str | None:
    """The folder of the NCCL that came with PyTorch, which the loader does not search."""
    package = importlib.util.find_spec("nvidia")
    for root in (package and package.submodule_search_locations) or []:
        if (library := Path(root, "nccl", "lib", "libnccl.so.2")).exists():
            return str(library.parent)
    return None


def _judge(setup: Setup, ranks: Sequence[Rank], expected: str = "") -> Outcome:
    bad = [rank for rank in ranks if rank.status or expected not in rank.output]
    if setup.ranks > setup.gpus and any(REFUSAL in rank.output for rank in bad):
        return Outcome(Status.SKIPPED, "NCCL refused two ranks on one GPU")
    share = DETAIL_CHARACTERS // len(ranks)
    details = [f"{rank.output}exit status {rank.status}\n"[-share:] for rank in bad]
    return failed("".join(details)) if bad else passed()


def _run_tests(session: Session, setup: Setup, names: str, survivors: int) -> Outcome:
    programs = session.tools.folder
    command = [str(programs / "moe-nccl-tests"), f"--gtest_filter={names}", "--gtest_fail_fast"]
    variables = setup.list_variables(session.rehearsal)
    ranks = run_ranks(command, variables, programs.parent / "lib")
    return _judge(setup, ranks[:survivors], "[       OK ]")


def _check_layer(session: Session, setup: Setup, options: Sequence[str]) -> Outcome:
    tools = session.tools
    with tempfile.TemporaryDirectory() as scratch:
        source = tools.import_layer(LAYER, Path(scratch))
        common = [f"--target={tools.target}", "--tokens=23", "--check", "--expert-parallel=2"]
        command = tools.run_command(source, *common, *options)
        return _judge(setup, run_ranks(command, setup.list_variables(session.rehearsal)))


def _list_jobs(session: Session, setup: Setup) -> dict[str, Job]:
    jobs: dict[str, Job] = {
        "the runtime": functools.partial(_run_tests, session, setup, "Nccl.*", setup.ranks)
    }
    if setup.ranks > 1:
        for name, options in LAYER_OPTIONS.items():
            jobs[name] = functools.partial(_check_layer, session, setup, options)
        death = "NcclDeath.NamesTheGroupThatIsStuck"
        jobs["a killed rank"] = functools.partial(_run_tests, session, setup, death, 1)
    return {f"{setup.title}: {name}": job for name, job in jobs.items()}


def run_rank_checks(session: Session) -> None:
    report = session.report
    jobs: dict[str, Job] = {}
    for setup in SETUPS:
        own = _list_jobs(session, setup)
        report.plan("ranks", own)
        if setup.gpus <= report.device["gpus"]:
            jobs |= own
            continue
        for name in own:
            report.record("ranks", name, Outcome(Status.SKIPPED, "the host shows one GPU"))
    # Ranks that share a GPU spin until it is their peer's turn, so more would slow all.
    limits = replace(session.patient_limits, processes=min(session.limits.processes, 4))
    run_jobs(jobs, limits, functools.partial(report.record, "ranks"))
