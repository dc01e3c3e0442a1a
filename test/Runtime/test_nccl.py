"""Starts the ranks of NcclTest.cpp on the emulator, in each way that a user can."""

import signal
import sys

import pytest
from conftest import BIN, MPIRUN, Launcher
from gpu_bundle.launch import as_torchrun, find_master_port, run_ranks

PROGRAM = BIN.parent / "test" / "Runtime" / "NcclRuntimeTest"
PLACE = "--gtest_filter=*TakesItsPlace*"


def start(variables, *arguments, gpus=None, options=()):
    emulator = [BIN / "moe-emulate", "--gpus", str(gpus or len(variables)), *options]
    return run_ranks([*emulator, PROGRAM, *arguments], variables)


def assert_passed(ranks):
    for rank in ranks:
        assert rank.status == 0 and "[       OK ]" in rank.output, "".join(r.output for r in ranks)


def as_srun(ranks, **others):
    common = {"SLURM_STEP_NUM_TASKS": str(ranks), "SLURM_STEP_ID": "0", **others}
    # The job whose port is the one that has been found free.
    job = find_master_port() * pow(97, -1, 10000) % 10000
    return [
        common | {"SLURM_JOB_ID": str(job), "SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)}
        for n in range(ranks)
    ]


@pytest.mark.parametrize(("ranks", "completion"), [(1, "mixed"), (2, "late"), (3, "early")])
def test_calls(ranks, completion):
    variables = as_torchrun(ranks) if ranks > 1 else [{}]
    assert_passed(start(variables, "--gtest_filter=Nccl.*", options=["--completion", completion]))


@pytest.mark.parametrize(
    "case", ["EndsARaggedCall", "NamesTheGroupThatIsStuck", "StopsAHostThatRunsAhead", "EndsAGraph"]
)
def test_a_killed_rank(case):
    variables = [own | {"MOE_TEST_TIMEOUT": "3"} for own in as_torchrun(2)]
    survivor, killed = start(variables, f"--gtest_filter=NcclDeath.{case}")
    assert killed.status == 128 + signal.SIGKILL, killed.output
    assert_passed([survivor])


def test_a_killed_rank_that_nccl_notices():
    variables = [own | {"NCCL_HOSTID": own["RANK"]} for own in as_torchrun(2)]
    survivor, _ = start(variables, "--gtest_filter=NcclDeath.NamesTheGroupThatIsStuck", gpus=1)
    assert_passed([survivor])


@pytest.mark.parametrize(
    "others",
    [
        {"SLURM_STEP_NUM_NODES": "1"},
        {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"},
    ],
)
def test_srun(others):
    ranks = start(as_srun(2, **others), PLACE)
    assert_passed(ranks)
    assert "place 1 of 2 on GPU 1" in ranks[1].output


def test_srun_with_pmi_and_one_visible_gpu_each():
    variables = [
        own | {"PMI_RANK": str(n), "PMI_SIZE": "2", "CUDA_VISIBLE_DEVICES": str(n)}
        for n, own in enumerate(as_srun(2, SLURM_STEP_NUM_NODES="1"))
    ]
    ranks = start(variables, PLACE)
    assert_passed(ranks)
    assert "place 1 of 2 on GPU 0" in ranks[1].output


@pytest.mark.parametrize("name", ["mpirun", "torchrun"])
def test_a_real_launcher(name, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    address = ["--master-addr=127.0.0.1", f"--master-port={find_master_port()}"]
    command = [*MPIRUN, "-n", 2] if name == "mpirun" else torchrun + address
    output = Launcher("cuda", tmp_path, ranks=2).start(*command, PROGRAM, PLACE).stdout
    assert "place 0 of 2 on GPU 0" in output and "place 1 of 2 on GPU 1" in output


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MASTER_PORT": "29500"}, "set MASTER_ADDR, or set NCCL_COMM_ID"),
        ({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "x"}, "MASTER_PORT is 'x'"),
    ],
)
def test_an_address_that_is_missing(variables, message):
    [rank] = start([{"RANK": "1", "WORLD_SIZE": "2"} | variables], PLACE)
    assert rank.status == 1 and message in rank.output


def test_a_rank_that_never_comes():
    nodes = {"SLURM_STEP_NODELIST": "127.0.[0,2].[2-5],127.0.0.9", "MOE_TEST_TIMEOUT": "0.2"}
    [rank] = start(as_srun(2, **nodes)[:1], "--gtest_filter=NcclDeath.EndsARaggedCall")
    assert rank.status == 1 and "joining the ranks timed out after 0.2 s" in rank.output
    assert "they meet at 127.0.0.2:1" in rank.output


def test_two_ranks_on_one_gpu_are_refused():
    for rank in start(as_torchrun(2), PLACE, gpus=1):
        assert rank.status == 1 and "Duplicate GPU" in rank.output
