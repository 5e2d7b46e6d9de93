"""Runs decoding and encoding concurrently with the model. Codecs release the GIL, so threads use every core."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from mmengine.device import get_device
from mmengine.dist import get_world_size

from .batching import MAX_BATCH_SIZE

T = TypeVar('T')
R = TypeVar('R')
_MAX_CPU_THREADS = 8


def count_rank_cores() -> int:
    """Return this process's share of the cores that it may run on."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    return max(core_count // int(os.environ.get('LOCAL_WORLD_SIZE', get_world_size())), 1)


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield ``function(item)`` in order, computed ahead in threads. ``items`` is consumed in the caller."""
    if get_device() == 'cpu':
        thread_count = max_pending = min(torch.get_num_threads(), _MAX_CPU_THREADS)
    else:  # torchrun limits torch to one thread, but a GPU must not wait for files. Two batches are prefetched.
        max_pending = 2 * MAX_BATCH_SIZE
        thread_count = min(count_rank_cores() + 1, max_pending)
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
