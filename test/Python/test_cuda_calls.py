"""Calls on CUDA: through DLPack on the emulator or a GPU, and through PyTorch on a GPU."""

import os
from pathlib import Path

import moe_mlir
import pytest
import torch
from conftest import BIN, MPI_SETTINGS, MPIRUN, REAL_GPU
from small_layer import LAYER, check, make_inputs, run_script

pytestmark = pytest.mark.parametrize("target", ["cuda"])


def emulate(*options):
    return (BIN / "moe-emulate", *options)


def run_case(name, target, launcher, **environment):
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1] / "Emulator")])
    run_script(
        f"import cuda_cases; cuda_cases.run({name!r}, {target!r})",
        *launcher,
        PYTHONPATH=path,
        **environment,
    )


@pytest.mark.parametrize(
    "name",
    [
        "streams_are_passed_on",
        "threads_use_two_streams_or_one",
        "a_graph_outlives_a_larger_call",
        "mixed_devices_and_faults_are_errors",
        "a_module_may_go_while_its_kernels_run",
    ],
)
def test_dlpack(name, target):
    run_case(name, target, () if REAL_GPU else emulate())


def test_a_gpu_that_is_not_current(target):
    run_case("the_tensors_choose_the_gpu", target, emulate("--gpus", 2))


@pytest.mark.skipif(REAL_GPU, reason="a GPU host need not have MPI")
def test_ranks_over_nccl(target):
    launcher = (*emulate("--gpus", 2), *MPIRUN, "-n", 2)
    run_case("two_ranks_give_the_result_of_one", target, launcher, **MPI_SETTINGS)


def test_a_callers_nccl_communicator(target):
    run_case("a_communicator_is_split", target, emulate())


def test_each_kind_of_gpu_has_its_own_entry_in_the_cache(target):
    script = f"""
        import moe_mlir, small_layer
        print(moe_mlir.compile(small_layer.make_adder(1), {target!r}).target)
    """
    for arch in ("sm_90a", "sm_80"):
        assert run_script(script, *emulate("--arch", arch)) == f"cuda:{arch}\n"


@pytest.mark.skipif(not (REAL_GPU and torch.cuda.is_available()), reason="PyTorch needs a real GPU")
def test_torch_gives_its_stream_and_its_memory(target):
    layer, inputs = moe_mlir.compile(LAYER, target), make_inputs(33)
    tensors = [torch.from_numpy(array).cuda() for array in inputs]
    check(layer(*tensors).cpu(), inputs)
    other = torch.cuda.Stream()
    y = layer(*tensors, stream=other.cuda_stream)
    check(torch.from_dlpack(y).cpu(), inputs)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*tensors)
    layer(*(torch.from_numpy(array).cuda() for array in make_inputs(4096)))
    tensors[0].neg_()
    graph.replay()
    check(-y.cpu(), inputs)
