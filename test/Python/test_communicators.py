"""Two ranks on the CPU: threads that a transport in Python joins, or processes of mpirun."""

import queue
from concurrent.futures import ThreadPoolExecutor

import moe_mlir
import pytest
from conftest import MPI_SETTINGS, MPIRUN
from small_layer import LAYER, TWO_RANKS, check, make_shards, run_script


@pytest.fixture(scope="module")
def layer():
    module = moe_mlir.compile(LAYER, passes=TWO_RANKS)
    assert module.grid == (2, 1, False)
    return module["layer"]


def run_ranks(body):
    queues = {(rank, 1 - rank): queue.SimpleQueue() for rank in range(2)}

    def run(rank):
        def exchange(sends, receives, timeout):
            for peer, memory in sends:
                queues[rank, peer].put(bytes(memory))
            for peer, memory in receives:
                memory[:] = queues[peer, rank].get(timeout=timeout)

        with moe_mlir.Communicator.from_transport(rank, 2, exchange, timeout=60) as communicator:
            body(communicator, *make_shards(rank))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))


def test_ranks_give_the_result_of_one(layer):
    assert [layer.arguments[i].placement.expert_axis for i in (0, 3)] == [None, 0]

    def body(communicator, shards, inputs):
        check(layer(*shards, communicator=communicator), inputs)
        assert communicator.traffic["payload_bytes"] > 0
        bound = layer.receive_rows(*shards, communicator=communicator)
        with pytest.raises(moe_mlir.ReceiveBoundError):
            layer(*shards, communicator=communicator, receive_rows=1)
        assert 1 < communicator.needed_rows <= bound
        check(layer(*shards, communicator=communicator, receive_rows=bound), inputs)

    run_ranks(body)


@pytest.mark.parametrize("rows", [None, 100])
def test_all_ranks_hear_of_a_bad_tensor_on_one(layer, rows):
    def body(communicator, shards, inputs):
        x = "text" if communicator.rank else shards[0]
        with pytest.raises(moe_mlir.Error, match="'x' cannot be passed through DLPack"):
            layer(x, *shards[1:], communicator=communicator, receive_rows=rows)
        check(layer(*shards, communicator=communicator), inputs)

    run_ranks(body)


def test_what_a_transport_raises_is_the_cause():
    kept = []

    def exchange(sends, receives, timeout):
        kept.extend(memory for _, memory in receives)
        raise ConnectionResetError

    with pytest.raises(moe_mlir.CommunicationError) as caught:
        moe_mlir.Communicator.from_transport(0, 2, exchange).agree()
    assert isinstance(caught.value.__cause__, ConnectionResetError)
    with pytest.raises(ValueError, match="released"):
        bytes(kept[0])


def test_ranks_of_mpirun(layer):
    script = """
        import moe_mlir
        from small_layer import *
        communicator = moe_mlir.Communicator.from_launcher(timeout=120)
        shards, inputs = make_shards(communicator.rank)
        check(moe_mlir.compile(LAYER, passes=TWO_RANKS)(*shards, communicator=communicator), inputs)
        print(communicator.ranks)
    """
    assert run_script(script, *MPIRUN, "-n", 2, **MPI_SETTINGS).count("2") == 2


def test_a_closed_communicator_is_refused():
    with moe_mlir.Communicator.from_transport(0, 1, lambda *messages: None) as communicator:
        communicator.agree()
    with pytest.raises(moe_mlir.ArgumentError, match="closed"):
        communicator.agree()
