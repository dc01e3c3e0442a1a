"""Starts the ranks of MpiTest.cpp and OwnMpiTest.cpp, in each way that a user can."""

import pytest
from conftest import BIN, MPI_SETTINGS, MPIRUN, run_command

PROGRAMS = BIN.parent / "test" / "Runtime"
JOIN = (PROGRAMS / "MpiTest", "--gtest_filter=Launch.*")
TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
FUNNELED, SERIALIZED = 1, 2


def start(*command, env=None, status=0):
    return run_command(command, status, timeout=120, env=MPI_SETTINGS | (env or {})).stdout


@pytest.mark.parametrize(
    ("settings", "tests"), [({}, "Mpi.*"), (TCP, "Mpi.*-*Gigabytes")], ids=["memory", "tcp"]
)
def test_calls(settings, tests):
    output = start(*MPIRUN, "-n", 2, PROGRAMS / "MpiTest", f"--gtest_filter={tests}", env=settings)
    assert output.count("Mpi.MovesLongMessagesWhileKernelsRun (") == 2


@pytest.mark.parametrize("level", [FUNNELED, SERIALIZED])
def test_a_program_with_its_own_mpi(level):
    assert start(*MPIRUN, "-n", 2, PROGRAMS / "OwnMpiTest", level).count("[  PASSED  ]") == 2


@pytest.mark.parametrize(("rank", "ranks"), [("$OMPI_COMM_WORLD_RANK", 2), (0, 1)])
def test_mpirun_counts_even_with_torchruns_variables(rank, ranks):
    script = f'RANK={rank} WORLD_SIZE={ranks} exec "$@"'
    output = start(*MPIRUN, "-n", 2, "sh", "-c", script, "sh", *JOIN)
    assert "rank 0 of 2 with MPI" in output and "rank 1 of 2 with MPI" in output


@pytest.mark.parametrize(
    ("variables", "answer"),
    [
        ({}, "rank 0 of 1 without MPI"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, "rank 0 of 1 without MPI"),
        ({"RANK": "0", "WORLD_SIZE": "1"}, "rank 0 of 1 without MPI"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "start them with mpirun"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is '2', but must be a number from 0 to 1"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "started 2 ranks, but Open MPI finds 1"),
    ],
    ids=["alone", "batch script", "torchrun of one", "torchrun", "bad rank", "another MPI"],
)
def test_other_launchers(variables, answer):
    assert answer in start(*JOIN, env=variables | {"OMPI_MCA_ess_singleton_isolated": "1"})


def test_a_rank_that_never_joins():
    output = start(*MPIRUN, "-n", 1, *JOIN, ":", "-n", 1, "sleep", 100, status=1)
    assert "MPI_Init_thread failed: not all ranks came within the timeout" in output


def test_a_library_that_is_not_open_mpi(tmp_path):
    (tmp_path / "libmpi.so.40").write_text("")
    variables = {"PMI_RANK": "0", "PMI_SIZE": "2", "LD_LIBRARY_PATH": str(tmp_path)}
    assert "need Open MPI, which is missing" in start(*JOIN, env=variables)
