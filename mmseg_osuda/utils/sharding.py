"""Divides items among the ranks of a process group, and gathers their results. One process takes all items."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.dist import utils as dist_utils
from mmengine.utils import apply_to

T = TypeVar('T')


@contextmanager
def hide_process_group() -> Iterator[None]:
    """Make MMEngine treat this process as the only one, even if the caller's program has a process group."""
    is_distributed, dist_utils.is_distributed = dist_utils.is_distributed, lambda: False
    try:
        yield
    finally:
        dist_utils.is_distributed = is_distributed


class ShardAssigner:
    """Gives an item to the rank that last had it, which may have cached results for it, if the shards stay balanced.

    All ranks must make the same calls.
    """

    def __init__(self) -> None:
        self._ranks: dict[Hashable, int] = {}

    def select_indices(self, items: Sequence[Hashable]) -> list[int]:
        """Return the indices of this rank's ``items``. No item is repeated, so a shard may be empty."""
        own_rank, world_size = get_dist_info()
        shards: list[list[int]] = [[] for _ in range(world_size)]
        unassigned: list[int] = []
        capacity = math.ceil(len(items) / world_size)
        for index, item in enumerate(items):
            rank = self._ranks.get(item)
            (unassigned if rank is None or len(shards[rank]) == capacity else shards[rank]).append(index)
        for index in unassigned:
            rank = min(range(world_size), key=lambda rank: len(shards[rank]))
            shards[rank].append(index)
            self._ranks[items[index]] = rank
        return sorted(shards[own_rank])


def select_shard(items: Iterable[T]) -> list[T]:
    """Return every Nth of ``items``, for N ranks."""
    rank, world_size = get_dist_info()
    return list(items)[rank::world_size]


def gather_shards(indices: Iterable[int], values: Iterable[T]) -> list[T]:
    """Return the ``values`` of all ranks, on every rank, in the order of their ``indices``.

    With several ranks, tensors are returned on the CPU.
    """
    pairs = list(zip(indices, values, strict=True))
    if get_dist_info()[1] > 1:
        shards = all_gather_object(apply_to(pairs, torch.is_tensor, lambda tensor: tensor.cpu().clone()))
        pairs = [pair for shard in shards for pair in shard]
    return [value for _, value in sorted(pairs, key=lambda pair: pair[0])]
