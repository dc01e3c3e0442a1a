"""Process groups that a module can hold and still be copied and pickled."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

# For each job, by its default group: the groups made here, and those joined from two others.
_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _get_made() -> dict[Any, Any]:
    if not dist.is_initialized():
        raise RuntimeError("a layer on several ranks needs torch.distributed.init_process_group")
    return _made.setdefault(dist.group.WORLD, {})


def group_of(ranks: tuple[int, ...]) -> Any:
    """A group of these global ranks, in this order. All of them must ask for it."""
    made = _get_made()
    if ranks == tuple(range(dist.get_world_size())):
        return dist.group.WORLD
    if ranks not in made:
        order = {} if ranks == tuple(sorted(ranks)) else {"sort_ranks": False}
        made[ranks] = dist.new_group(list(ranks), use_local_synchronization=True, **order)
    return made[ranks]


def gather(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


class Group:
    """Copies share the process group, and a pickle keeps its ranks. `Group()` is one rank alone."""

    def __init__(self, handle: Any = None) -> None:
        self._handle = handle
        self.ranks = () if handle is None else tuple(dist.get_process_group_ranks(handle))
        self.rank = 0 if handle is None else dist.get_rank(handle)
        self.size = len(self.ranks) or 1

    @property
    def handle(self) -> Any:
        if self._handle is None and self.ranks:
            handle = group_of(self.ranks)
            if dist.get_rank(handle) != self.rank:
                raise RuntimeError(
                    f"this layer was pickled by rank {self.ranks[self.rank]}, and holds its share "
                    f"of the weights, but runs on rank {dist.get_rank()}"
                )
            self._handle = handle
        return self._handle

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None}


def join(experts: Group, slices: Group) -> Any:
    """The group in which rank e * slices.size + t has run e of the experts and slice t of each."""
    if slices.size == 1 or experts.size == 1:
        return (experts if slices.size == 1 else slices).handle
    made, key = _get_made(), (experts.ranks, slices.ranks)
    if key not in made:
        ranks = tuple(rank for run in gather(slices.ranks, experts.handle) for rank in run)
        if len(set(ranks)) != experts.size * slices.size:
            raise ValueError(
                f"ep_group {list(experts.ranks)} and tp_group {list(slices.ranks)} are not the "
                "two axes of a grid of ranks"
            )
        made[key] = group_of(ranks)
    return made[key]
