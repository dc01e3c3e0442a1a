"""The stand-in NCCL: programs that keep its contract work, and those that break it do not."""

import pytest
from emulation import COPY_KERNEL, POISON, run_script

START = """
import os, threading, time
from nccl_library import *
def say(*words):
    os.write(1, (" ".join(map(str, (rank, *words))) + "\\n").encode())
unique, ranks = make_id(), {ranks}
wake_up, alarm = os.pipe()
rank = fork(ranks)
peer = ranks - 1 - rank
"""
# `x` holds 10 rank + (0, 1, 2, 3), and `y` and `z` hold zeros.
BUFFERS = f"""
cuda = Driver(rank)
{COPY_KERNEL}
x = cuda.upload(np.arange(4, dtype=np.int32) + 10 * rank)
y, z = (cuda.upload(np.zeros(4, np.int32)) for _ in "yz")
main, side = cuda.stream(), cuda.stream()
def show(pointer, count=4):
    cuda.cuCtxSynchronize()
    say(*cuda.download(pointer, count, np.int32))
"""
JOINED = BUFFERS + "comm = Communicator.join(unique, rank, ranks)\n"
CONNECTED = JOINED + "comm.swap(x, y, 0, peer); comm.gather(x, cuda.allocate(64), 1)\n"
CONNECTED += "cuda.cuCtxSynchronize()\n"
POLLING = BUFFERS + "comm = Communicator.join(unique, rank, ranks, blocking=False); comm.poll()\n"


def run_ranks(setup, script, *options, ranks=2):
    start = START.format(ranks=ranks) + setup
    return run_script(script, "--gpus", ranks, *options, start=start)


def get_lines(process):
    """What the ranks said, in order of rank."""
    return sorted(process.stdout.decode().splitlines(), key=lambda line: line.split()[0])


def output(*arguments, **keywords):
    process = run_ranks(*arguments, **keywords)
    assert (process.returncode, process.stderr.decode()) == (0, "")
    return get_lines(process)


def test_eight_ranks_exchange_ragged_messages_and_gather():
    script = """
        def message(source, target):  # Some are empty, and some outgrow a socket's buffer.
            return np.arange((source + 2 * target) % 4 * 30000, dtype="i") + 8 * source + target
        padded = [cuda.upload(np.append(message(rank, r), np.int32(0))) for r in range(ranks)]
        inboxes = [cuda.allocate(message(r, rank).nbytes + 1) for r in range(ranks)]
        with comm.group():
            for r in range(ranks):
                comm.send(padded[r], len(message(rank, r)), r)
                comm.receive(inboxes[r], len(message(r, rank)), r)
        for r in range(ranks):
            expected = message(r, rank)
            assert (cuda.download(inboxes[r], len(expected), np.int32) == expected).all()
        everyone = cuda.upload(np.full(ranks, rank, np.int32))
        comm.gather(at(everyone, rank), everyone, 1)
        show(everyone, ranks)
        say(*map(comm.get, ("Count", "UserRank", "CuDevice")), comm.call("Destroy"))
    """
    expected = [(f"{r} 0 1 2 3 4 5 6 7", f"{r} 8 {r} {r} success") for r in range(8)]
    assert output(JOINED, script, ranks=8) == [line for pair in expected for line in pair]


def test_messages_pair_up_in_order_across_groups_and_streams(tmp_path):
    script = """
        if rank == 0:
            with comm.group():
                comm.send(at(x, 3), 1, 1, main); comm.send(x, 3, 1, side)
        else:
            comm.receive(y, 1, 0, side); comm.receive(at(y, 1), 3, 0, main)
            cuda.cuStreamSynchronize(main)  # Groups run in order, so this covers both.
            say(*cuda.download(y, 4, np.int32))
        comm.call("Destroy")
    """
    assert output(JOINED, script, "--trace", tmp_path / "trace") == ["1 3 0 1 2"]
    lines = (tmp_path / "trace").read_text().splitlines()
    assert {"send 12 rank=0 peer=1 gpu=0", "receive 4 rank=1 peer=0 gpu=1"} <= set(lines)


def test_work_reaches_the_stream_at_the_end_of_the_outermost_group():
    script = """
        with comm.group():
            comm.swap(x, y, 4, peer)
            show(y)
        show(y)
    """
    assert output(JOINED, script) == ["0 0 0 0 0", "0 10 11 12 13", "1 0 0 0 0", "1 0 1 2 3"]


CAPTURE = "cuda.cuStreamBeginCapture_v2(main, 0); "
LAUNCH = "; cuda.cuGraphLaunch(cuda.end_capture(main), main)"
RACE = "race between streams: "

MISTAKES = {
    "count": (JOINED, "comm.swap(x, y, 3 + rank, peer)", "x int32, but rank"),
    "type": (
        JOINED,
        "comm.receive(y, 4, 0, kind=FLOAT32) if rank else comm.send(x, 4, 1)",
        "rank 0 sends 4 x int32, but rank 1 receives 4 x float32",
    ),
    "gathered count": (JOINED, "comm.gather(x, y, 1 + rank)", "mismatched all-gather"),
    "first sends": (JOINED, "comm.send(x, 4, peer)", "waits to send to rank 0"),
    "ungrouped": (
        CONNECTED,
        "comm.send(x, 4, peer, main); comm.receive(y, 4, peer, side)",
        "waits to send to rank 0",
    ),
    "receives": (CONNECTED, "comm.receive(y, 4, peer)", "waits to receive from rank 0"),
    "order of collectives": (
        CONNECTED,
        "comm.gather(x, y, 1) if rank else comm.swap(x, y, 1, 1)",
        "rank 1 waits in a collective",
    ),
    "lone send to itself": (JOINED, "comm.send(x, 4, rank)", "has no receive in the group"),
    "lone receive from itself": (JOINED, "comm.receive(x, 4, rank)", "has no send in the group"),
    "overlap": (JOINED, "comm.swap(x, at(x, 1), 2, peer)", "overlaps another buffer"),
    "bounds": (JOINED, "comm.send(at(x, 1), 4, peer)", "out-of-bounds access of 16 bytes"),
    "host buffer": (JOINED, "comm.send(b'1234', 1, peer)", "not device memory"),
    "other GPU": (JOINED, "comm.send(Driver(peer).allocate(4), 1, peer)", "memory of this device"),
    "no group": (JOINED, "call('GroupEnd')", "no group has been started"),
    "stale": (JOINED, "comm.call('Destroy'); comm.send(x, 4, peer)", "invalid communicator"),
    "finalized": (JOINED, "comm.call('Finalize'); comm.send(x, 4, peer)", "has been finalized"),
    "reused id": (JOINED, "Communicator.join(unique, rank, ranks)", "already made"),
    "zeroed id": (BUFFERS, "Communicator.join(UniqueId(), rank, ranks)", "ncclGetUniqueId"),
    "sizes": (BUFFERS, "Communicator.join(unique, rank, 2 + rank)", "but rank 1 is one of 3"),
    "config": (BUFFERS, "Communicator.join(unique, rank, 2, magic=0)", "NCCL_CONFIG_INITIALIZER"),
    "launch before polling": (
        POLLING,
        "comm.swap(x, y, 4, peer, main); copy(z, y, 4, main)",
        "cuLaunchKernel: out of order",
    ),
    "event before polling": (
        POLLING,
        "comm.swap(x, y, 4, peer, main); cuda.record(main)",
        "cuEventRecord: out of order",
    ),
    "group before polling": (
        POLLING,
        "comm.swap(x, y, 4, peer, main); comm.swap(x, z, 4, peer, side)",
        "may still be in progress",
    ),
    "no wait before a send": (
        CONNECTED,
        "copy(z, x, 4, main); comm.swap(z, y, 4, peer, side)",
        RACE + "kernel 'copy' writes offset 0 of a global allocation of 16 bytes, which an NCCL",
    ),
    "source reused": (
        CONNECTED,
        "comm.swap(x, y, 4, peer, side); copy(at(x, 3), z, 1, main)",
        RACE + "kernel 'copy' writes offset 12",
    ),
    "target reused": (
        CONNECTED,
        "comm.swap(x, y, 4, peer, side); cuda.cuMemsetD8Async(y, 0, c_size_t(1), main)",
        RACE + "memset 1 writes",
    ),
    "connecting in a capture": (
        JOINED,
        CAPTURE + "comm.swap(x, y, 4, peer, main)",
        "peers must have connected before it",
    ),
    "captured on one rank": (
        CONNECTED,
        f"if rank: {CAPTURE} comm.swap(x, y, 4, 0, main) {LAUNCH}\nelse: comm.swap(x, y, 4, 1)",
        "4 x int32 as captured message 1",
    ),
    "partly captured": (
        CONNECTED,
        CAPTURE
        + "\nwith comm.group(): comm.send(x, 4, peer, main); comm.receive(y, 4, peer, side)",
        "not all in one capture",
    ),
}


@pytest.mark.parametrize("setup, script, report", MISTAKES.values(), ids=MISTAKES)
def test_mistake_is_reported(setup, script, report):
    process = run_ranks(setup, script + "\ncuda.cuCtxSynchronize()")
    assert process.returncode == 1
    assert report in process.stderr.decode()


@pytest.mark.parametrize("waits", [True, False])
def test_kernel_finds_poison_in_the_rows_that_it_has_not_waited_for(waits):
    script = f"""
        comm.swap(x, y, 2, peer, side)
        cuda.order(side, main)
        comm.swap(at(x, 2), at(y, 2), 2, peer, side)
        time.sleep(0.05)  # That the rows have come by now does not help,
        cuda.library.cuStreamQuery(side)  # and nor does a glance at the stream.
        if {waits}: cuda.order(side, main)
        copy(z, y, 4, main)
        show(z); show(y)
    """
    late = "2 3" if waits else f"{POISON} {POISON}"
    assert output(CONNECTED, script)[2:] == [f"1 0 1 {late}", "1 0 1 2 3"]


@pytest.mark.parametrize("waits", [True, False])
def test_receive_spoils_what_an_earlier_kernel_still_reads(waits):
    script = f"""
        copy(z, y, 4, main)
        if {waits}: cuda.order(main, side)
        comm.swap(x, y, 1, peer, side)
        show(z)
    """
    assert output(CONNECTED, script)[0] == f"0 {0 if waits else POISON} 0 0 0"


def test_graph_with_a_forked_exchange_replays_with_new_data():
    script = f"""
        {CAPTURE}
        cuda.order(main, side)
        comm.swap(x, y, 4, peer, side)
        cuda.order(side, main)
        copy(x, y, 3, main)
        graph = cuda.end_capture(main)
        for _ in range(2):
            cuda.cuGraphLaunch(graph, main)
            show(x)
        closing = threading.Thread(target=comm.call, args=["Destroy"])
        closing.start(); closing.join(0.1)
        say(closing.is_alive())  # It waits for the graph to go.
        cuda.cuGraphExecDestroy(graph)
        closing.join()
    """
    assert output(CONNECTED, script)[:3] == ["0 10 11 12 3", "0 0 1 2 3", "0 True"]


def test_non_blocking_group_is_in_progress_until_its_peer_connects():
    script = """
        if rank:
            os.read(wake_up, 1)
        say(comm.swap(x, y, 4, peer, main))
        if not rank:
            say(*{comm.state() for _ in range(20)})
            os.write(alarm, b".")
        say(comm.poll())
        show(y)
        say(comm.call("Finalize"), comm.poll(), comm.call("Destroy"))
    """
    assert output(POLLING, script)[:5] == [
        "0 progress",
        "0 progress",
        "0 success",
        "0 10 11 12 13",
        "0 progress success success",
    ]


@pytest.mark.parametrize("hosts, state", [(1, "success"), (2, "remote")])
def test_dead_peer_is_a_hang_until_the_abort(hosts, state):
    setup = f"os.environ['NCCL_HOSTID'] = str(rank % {hosts})\n" + CONNECTED
    script = f"""
        if rank:
            os._exit(0)
        comm.swap(x, y, 4, peer, main)
        event = cuda.record(main)
        while comm.state() != {state!r}:
            pass
        wall, busy = time.time(), time.process_time()
        answers = {{cuda.library.cuEventQuery(event) for _ in range(50)}}
        say(*answers, cuda.library.cuStreamQuery(main), cuda.library.cuStreamQuery(side))
        assert time.process_time() - busy < (time.time() - wall) / 2  # A poller sleeps.
        say(comm.state(), comm.call("Abort"), cuda.library.cuEventQuery(event))
        show(y, 1)
    """
    assert output(setup, script) == ["0 600 600 0", f"0 {state} success 0", f"0 {POISON}"]


def test_absent_peer_leaves_a_communicator_in_progress_until_the_abort():
    script = """
        comm = Communicator.join(make_id(), rank, ranks, blocking=False)
        say(comm.result, *{comm.state() for _ in range(20)}, comm.call("Abort"))
    """
    assert output(BUFFERS, script) == [f"{r} progress progress success" for r in range(2)]


def test_only_an_invalid_argument_leaves_a_communicator_usable():
    script = """
        say(comm.send(x, 4, 2), comm.send(x, 4, peer, kind=12), comm.swap(x, y, 4, peer))
        show(y)
        say(comm.send(x, 4, rank), comm.swap(x, y, 4, peer), comm.state())
        say(comm.call("Destroy"), comm.call("Abort"))
    """
    assert get_lines(run_ranks(JOINED, script))[:4] == [
        "0 argument argument success",
        "0 10 11 12 13",
        "0 usage usage usage",
        "0 usage success",
    ]


@pytest.mark.parametrize(
    "variable, result",
    [
        ("UNUSED", "usage True"),
        ("NCCL_HOSTID", "success False"),
        ("CUDA_VISIBLE_DEVICES", "success False"),
    ],
)
def test_ranks_share_a_gpu_only_as_different_hosts(variable, result):
    script = f"""
        os.environ[{variable!r}] = str(rank)
        cuda = Driver(0)
        comm = Communicator.join(unique, rank, ranks)
        say(comm.result, b"Duplicate GPU" in library.ncclGetLastError(None))
    """
    assert output("", script) == [f"0 {result}", f"1 {result}"]


def test_an_address_names_one_meeting_after_another():
    script = """
        os.environ["NCCL_COMM_ID"] = f"127.0.0.1:{os.getppid()}"
        for count in (1, 2, 3):
            comm = Communicator.join(make_id(), rank, ranks)
            comm.swap(x, y, count, peer)
        show(y)
    """
    assert output(BUFFERS, script, ranks=3) == ["0 20 21 22 0", "1 10 11 12 0", "2 0 1 2 0"]


@pytest.mark.parametrize("setup", [JOINED, POLLING], ids=["blocking", "polling"])
def test_split_orders_ranks_by_key(setup):
    script = """
        child = Communicator(c_void_p())
        result = comm.call("Split", -1 if rank == 1 else 5, -rank, byref(child.handle), None)
        assert (result, comm.poll()) == ("success", "success")
        if child.handle:
            say(child.get("UserRank"), child.get("Count"))
            child.gather(x, y, 2); child.poll()
            show(y)
            child.call("Destroy")
    """
    assert output(setup, script, ranks=3) == ["0 1 2", "0 20 21 0 1", "2 0 2", "2 20 21 0 1"]


def test_one_thread_drives_two_gpus_in_groups():
    script = """
        call("GroupStart")
        comms, buffers = [], []
        for r in range(2):
            cuda = Driver(r)
            comms.append(Communicator.join(unique, r, 2))
            buffers.append(cuda.upload(np.int32([r + 5, 0])))
        assert call("GroupEnd") == "success"
        with comms[0].group():
            for r in range(2):
                comms[r].swap(buffers[r], c_uint64(buffers[r].value + 4), 1, 1 - r)
        say(*cuda.download(buffers[1], 2, np.int32), *(comm.call("Destroy") for comm in comms))
    """
    assert output("", script, "--gpus", 2, ranks=1) == ["0 6 5 success success"]
