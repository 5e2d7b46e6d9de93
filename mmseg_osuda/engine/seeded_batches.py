"""Training batches that depend only on the seed, the rank and the step, so that a resumed run needs no state."""

import multiprocessing
import sys
from collections.abc import Generator, Iterator, Sequence
from itertools import count, islice
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.device import get_device
from mmengine.runner import Runner
from torch.utils.data import DataLoader, Dataset

from ..compat import RESUME_REPLAYS_BATCHES
from ..utils.errors import InputError
from ..utils.randomness import seed_generators
from ..utils.threads import count_rank_cores

_MAX_WORKERS = 12
_LOADER_OPTIONS = (
    'num_workers',
    'pin_memory',
    'timeout',
    'worker_init_fn',
    'prefetch_factor',
    'multiprocessing_context',
)


def compute_worker_count() -> int:
    """Resolve ``num_workers='auto'``. It is 0 outside Linux, where workers would rerun a script with no main guard."""
    if get_device() == 'cpu' or sys.platform != 'linux' or multiprocessing.current_process().daemon:
        return 0
    return min(count_rank_cores() - 1, _MAX_WORKERS)


def _collate_identity(item: Any) -> Any:
    """Return ``item`` unchanged. Unlike a lambda, this ``collate_fn`` can be pickled."""
    return item


class _BatchDataset(Dataset):
    """Maps ``(step, indices)`` to the collated batch of that step, independently of the worker that loads it."""

    def __init__(self, loader: DataLoader, seed: int, rank: int) -> None:
        self.dataset, self.collate, self.seed_key = loader.dataset, loader.collate_fn, (seed, rank)

    def __getitem__(self, key: tuple[int, Sequence[int]]) -> Any:
        step, indices = key
        seed_generators(*self.seed_key, step, 1)
        try:
            load_batch = getattr(self.dataset, '__getitems__', None)  # As in torch's DataLoader.
            return self.collate(load_batch(indices) if load_batch else [self.dataset[index] for index in indices])
        except InputError as error:  # The DataLoader would wrap a worker's exception in a traceback.
            return error


def get_sampler(loader: DataLoader) -> Any:
    return getattr(loader.batch_sampler, 'sampler', loader.sampler)


def _iterate_index_batches(loader: DataLoader) -> Iterator[Sequence[int]]:
    if isinstance(sampler := get_sampler(loader), InfiniteSampler):
        # All its iterators use one generator, which the loop's iterator may have advanced or closed.
        sampler.indices = sampler._indices_of_rank()
    for epoch in count():
        if hasattr(sampler, 'set_epoch'):
            sampler.set_epoch(epoch)
        batches = iter(loader.batch_sampler)
        if (first_batch := next(batches, None)) is None:
            raise InputError(
                f'train_dataloader gives no batch from {len(loader.dataset)} samples. '
                'Lower its batch_size, or use InfiniteSampler.'
            )
        yield first_batch
        yield from batches


class SeededBatches:
    """Replaces the iterator of an ``IterBasedTrainLoop``. It starts at ``runner.iter``, and loads no earlier batch."""

    def __init__(self, runner: Runner) -> None:
        self._batches = self._iterate_batches(runner.train_dataloader, runner.seed, runner.rank, runner.iter)

    def __next__(self) -> Any:
        batch = next(self._batches)
        if isinstance(batch, InputError):
            raise batch
        return batch

    def close(self) -> None:
        """Stop the workers. If the garbage collector did that later, it would wait five seconds for each."""
        self._batches.close()

    def skip_iter(self, steps: int) -> None:
        """Do nothing. The fork's loop calls this when it resumes."""

    @staticmethod
    def _iterate_batches(loader: DataLoader, seed: int, rank: int, start_step: int) -> Generator:
        if RESUME_REPLAYS_BATCHES:
            yield from [None] * start_step
        yield from DataLoader(
            _BatchDataset(loader, seed, rank),
            batch_size=None,
            sampler=islice(enumerate(_iterate_index_batches(loader)), start_step, None),
            collate_fn=_collate_identity,
            **{name: getattr(loader, name) for name in _LOADER_OPTIONS},
        )
