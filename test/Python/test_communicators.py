"""Two ranks, as threads that a transport in Python joins."""

import queue
from concurrent.futures import ThreadPoolExecutor

import moe_mlir
import pytest
from small_layer import LAYER, check, make_inputs


@pytest.fixture(scope="module")
def layer():
    module = moe_mlir.compile(LAYER, passes="moe-partition{expert-parallel=2}")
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
            *routed, w = inputs = make_inputs(5 + 4 * rank, rank)
            body(communicator, [*routed, w[2 * rank : 2 * rank + 2]], inputs)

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
    def exchange(sends, receives, timeout):
        raise ConnectionResetError

    with pytest.raises(moe_mlir.CommunicationError) as caught:
        moe_mlir.Communicator.from_transport(0, 2, exchange).agree()
    assert isinstance(caught.value.__cause__, ConnectionResetError)


def test_a_closed_communicator_is_refused():
    with moe_mlir.Communicator.from_transport(0, 1, lambda *messages: None) as communicator:
        communicator.agree()
    with pytest.raises(moe_mlir.ArgumentError, match="closed"):
        communicator.agree()
