"""Two network namespaces, joined by a link of a chosen rate."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from bench.process import CommandFailed, failure_reason, run
from bench.ranks.launch import Command, Network

DEVICE = "link0"
# Reserved for examples. The namespaces have no other route.
SUBNET = "192.0.2.{}/24"
# Headers then add under 1%.
MTU = 9000
# What an idle link may send at once: the largest packet, and little more.
BURST_BYTES = 96 << 10
QUEUE_BYTES = 8 << 20
OVER_TCP = {
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": DEVICE,
    # The second rank reaches the launcher over the link too.
    "PMIX_MCA_ptl_base_if_include": DEVICE,
    "PMIX_MCA_ptl_tcp_if_include": DEVICE,
}


@dataclass(frozen=True)
class Link:
    network: Network

    def set_rate(self, bytes_per_second: float) -> None:
        """In each direction."""
        shape = f"rate {8 * bytes_per_second:.0f}bit burst {BURST_BYTES} limit {QUEUE_BYTES}"
        for entry in self.network.entries:
            run(*entry, *f"tc qdisc replace dev {DEVICE} root tbf {shape}".split())


@contextmanager
def _hold_namespace() -> Iterator[int]:
    """Gives the process that keeps one alive. It ends with its input, even if we are killed."""
    pipe = subprocess.PIPE
    command = ["unshare", "--net", "sh", "-c", "echo ready && exec cat"]
    try:
        holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    except OSError as error:
        raise CommandFailed(f"unshare: {error.strerror}") from error
    with holder:
        if not (holder.stdout and holder.stdout.readline()):
            errors = holder.communicate()[1]
            raise CommandFailed(failure_reason(holder.returncode, errors))
        yield holder.pid


def open_link(stack: ExitStack) -> Link:
    """The link lasts as long as `stack`. Without the privilege this raises CommandFailed."""
    holders = [stack.enter_context(_hold_namespace()) for _ in range(2)]
    entries: list[Command] = [("nsenter", f"--target={pid}", "--net") for pid in holders]
    pair = f"ip link add {DEVICE} type veth peer name {DEVICE} netns {holders[1]}"
    run(*entries[0], *pair.split())
    for host, entry in enumerate(entries, 1):
        run(*entry, "ip", "link", "set", "lo", "up")
        run(*entry, "ip", "address", "add", SUBNET.format(host), "dev", DEVICE)
        run(*entry, "ip", "link", "set", DEVICE, "mtu", str(MTU), "up")
    link = Link(Network(OVER_TCP, entries))
    link.set_rate(1e9)  # The kernel may lack the queue.
    return link
