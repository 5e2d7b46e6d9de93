"""The global random number generators of Python, numpy and torch, which MMSeg's transforms and models use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(*key: int) -> None:
    """Seed the three generators with independent seeds derived from ``key``."""
    torch_seed, numpy_seed, python_seed = np.random.SeedSequence(key).generate_state(3).tolist()
    torch.manual_seed(torch_seed)
    np.random.seed(numpy_seed)
    random.seed(python_seed)


@contextmanager
def _preserve_python_and_numpy_rng_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of all generators on exit, including those of initialised CUDA devices."""
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _preserve_python_and_numpy_rng_state(), torch.random.fork_rng(list(gpu_indices)):
        yield


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed Python and numpy with 0 inside the block, so that random transforms are deterministic."""
    with _preserve_python_and_numpy_rng_state():
        random.seed(0)
        np.random.seed(0)
        yield
