"""Caches decoded tiles and frames in a temporary file, because training reads them in random order."""

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from ..utils.virtual_paths import get_backing_file

T = TypeVar('T')
_MAX_BYTES = 4 * 10**9


class _ArrayLocation(NamedTuple):
    file: IO[bytes]
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]


_lock = threading.Lock()
# By process id: a forked worker reads its parent's file, and appends to another. They are unlinked, so none remains.
_files: dict[int, IO[bytes]] = {}
_locations: dict[Hashable, list[_ArrayLocation]] = {}


def make_cache_key(path: Path, *settings: Hashable) -> Hashable:
    """Return a key for an image, tile or frame that changes with its file and with the decoder's ``settings``."""
    status = get_backing_file(path).stat()
    return path.absolute(), status.st_size, status.st_mtime_ns, *settings


def is_cached(key: Hashable) -> bool:
    return key in _locations


def store_arrays(key: Hashable, arrays: list[np.ndarray]) -> None:
    """Cache ``arrays``, unless the cache or the disk is full."""
    with _lock, suppress(OSError):
        if os.getpid() not in _files:
            _files[os.getpid()] = TemporaryFile('a+b')  # noqa: SIM115
        file, locations = _files[os.getpid()], []
        if key in _locations or file.seek(0, os.SEEK_END) > _MAX_BYTES:
            return
        for array in arrays:
            locations.append(_ArrayLocation(file, array.dtype, os.fstat(file.fileno()).st_size, array.shape))
            file.write(array.tobytes())
            file.flush()
        _locations[key] = locations


def get_or_load(key: Hashable, decode: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    with _lock:
        if key in _locations:
            return [
                np.array(np.memmap(file, dtype, 'r', offset, shape)) for file, dtype, offset, shape in _locations[key]
            ]
    store_arrays(key, arrays := decode())
    return arrays


class SingleEntryCache:
    """Holds the most recently decoded full image in memory, for its other tiles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple:
        return SingleEntryCache, ()  # A lock cannot be pickled.

    def get(self, key: Hashable, decode: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._entries:
                self._entries.clear()
                self._entries[key] = decode()
            return self._entries[key]


latest_image, latest_label = SingleEntryCache(), SingleEntryCache()


def clear_cache() -> None:
    """Release the memory and the disk space."""
    with _lock, suppress(OSError):
        _locations.clear()
        for cache in (latest_image, latest_label):
            cache._entries.clear()
        while _files:
            _files.popitem()[1].close()
