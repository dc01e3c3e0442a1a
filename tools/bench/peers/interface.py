"""What the worker needs of a peer."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from bench.peers.weights import Array


class Unsupported(Exception):
    """The peer has no way to run this layer."""


class Peer(Protocol):
    versions: dict[str, str]

    def bind(self, x: Array) -> Callable[[], Any]:
        """Prepares the next call: the whole layer on `x`, until the result is complete."""

    def to_numpy(self, result: Any) -> Array:
        """The latest call's result, as [tokens, hidden] in f32."""


@runtime_checkable
class Trainer(Peer, Protocol):
    """Its call is a forward and a backward pass."""

    def start(self, tokens: int) -> str | None:
        """Prepares for batches of `tokens`, and says what is wrong with their gradients."""
