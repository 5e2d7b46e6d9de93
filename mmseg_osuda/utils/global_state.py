"""Restores process-wide state after a command, so that a call from Python has no side effects on the caller."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch
from mmengine.logging import MMLogger
from mmengine.utils import ManagerMixin

from .randomness import preserve_rng_state


def _iterate_singleton_classes(base: type[ManagerMixin] = ManagerMixin) -> Iterator[type[ManagerMixin]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_singleton_classes(subclass)


@contextmanager
def _discard_new_singletons() -> Iterator[None]:
    """Unregister the loggers, visualizers, message hubs and scopes that the block creates.

    MMEngine treats the newest instance as current, so later code would log to this run's directory.
    """
    existing_names = {cls: set(cls._instance_dict) for cls in _iterate_singleton_classes()}
    try:
        yield
    finally:
        for cls in _iterate_singleton_classes():
            for name in set(cls._instance_dict) - existing_names.get(cls, set()):
                instance = cls._instance_dict.pop(name)
                for handler in instance.handlers if isinstance(instance, MMLogger) else ():
                    handler.close()


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the global state that model construction and the Runner modify. Also usable as a decorator."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    cudnn, opencv_thread_count = torch.backends.cudnn, cv2.getNumThreads()
    cudnn_settings, deterministic = (cudnn.benchmark, cudnn.deterministic), torch.are_deterministic_algorithms_enabled()
    try:
        with preserve_rng_state(), _discard_new_singletons(), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        cv2.setNumThreads(opencv_thread_count)
        cudnn.benchmark, cudnn.deterministic = cudnn_settings
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)
