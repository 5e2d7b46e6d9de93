"""The cache's directory: files by key, within a size, shared by any number of processes."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import InputError
from ...utils.files import write_atomically

_DIRECTORY_VARIABLE, _SIZE_VARIABLE = 'OSUDA_CACHE', 'OSUDA_CACHE_GB'
_GB = 10**9
_DEFAULT_GB = 10
# Marks the cache's own files, those that a killed process left half written included. No other is ever deleted.
_SUFFIX = '.osuda-features'
# A scan frees this fraction of the limit, and the next scan comes when this process has filled that.
_FRACTION_BETWEEN_SCANS = 0.05
# The cache leaves this much of a disk to the run's own files.
_MIN_FREE_BYTES = _GB
_CHECKSUM_BYTES = 4
_PRIVATE_DIRECTORY_NAME = '.feature-cache'
_root: ContextVar[Path | None] = ContextVar('root', default=None)


class _Entry(NamedTuple):
    last_used: int
    size: int
    path: Path


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, 'big')


class DiskCache:
    """Holds up to ``limit`` bytes, and evicts the least recently used entries. Disk errors are ignored.

    A file is a checksum followed by the content. Its modification time is when it was last used.
    """

    def __init__(self, path: Path, limit: float) -> None:
        self._path, self._limit = path, limit
        self._bytes_until_scan = 0.0

    def get(self, key: str) -> bytes | None:
        """Return the content stored under ``key``, or None if it is absent or damaged."""
        file = self._get_path(key)
        try:
            stored = file.read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(content):
            return None
        with suppress(OSError):  # A read-only directory still serves what it has.
            os.utime(file)
        return content

    def put(self, key: str, content: bytes) -> None:
        """Store ``content``, if the limit and the disk allow it."""
        size = _CHECKSUM_BYTES + len(content)
        if size > self._limit:
            return
        with suppress(OSError):
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if size > self._bytes_until_scan:
                self._bytes_until_scan = max(size, _FRACTION_BETWEEN_SCANS * self._limit)
                self._shrink_to(self._limit - self._bytes_until_scan)
            if shutil.disk_usage(self._path).free - size < _MIN_FREE_BYTES:
                return
            with write_atomically(self._get_path(key)) as temporary_path:
                temporary_path.touch(mode=0o600)
                temporary_path.write_bytes(_compute_checksum(content) + content)
            self._bytes_until_scan -= size

    def _get_path(self, key: str) -> Path:
        return self._path / f'{key}{_SUFFIX}'

    def _shrink_to(self, size: float) -> None:
        entries = self._scan_entries()
        total = sum(entry.size for entry in entries)
        for entry in sorted(entries):
            if total <= size:
                break
            entry.path.unlink(missing_ok=True)
            total -= entry.size

    def _scan_entries(self) -> list[_Entry]:
        entries = []
        for file in self._path.glob(f'*{_SUFFIX}'):
            with suppress(FileNotFoundError):  # Another process has just dropped or renamed it.
                status = file.stat()
                entries.append(_Entry(status.st_mtime_ns, status.st_size, file))
        return entries


@contextmanager
def use_feature_cache(output_directory: Path, shared_directory: str | Path | None = None) -> Iterator[None]:
    """Cache features in ``shared_directory`` or ``$OSUDA_CACHE``, or else in ``output_directory`` until the block ends.

    Features reveal the images, so by default none outlive the command. A nested block keeps the directory.
    """
    private_directory = output_directory / _PRIVATE_DIRECTORY_NAME
    token = _root.set(Path(shared_directory or _get_root() or private_directory))
    try:
        yield
    finally:
        _root.reset(token)
        if _root.get() != private_directory:
            shutil.rmtree(private_directory, ignore_errors=True)


def _get_root() -> str | Path | None:
    return _root.get() or os.environ.get(_DIRECTORY_VARIABLE)


def open_configured_cache() -> DiskCache | None:
    """Return the cache that `use_feature_cache` or the environment configures, or None if there is none."""
    limit, root = _get_configured_gigabytes() * _GB, _get_root()
    return DiskCache(Path(root).expanduser() / 'features', limit) if limit and root else None


def _get_configured_gigabytes() -> float:
    value = os.environ.get(_SIZE_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if float(value) >= 0:
            return float(value)
    raise InputError(f'{_SIZE_VARIABLE} is {value!r}. Set it to a number of gigabytes, or to 0 to turn the cache off.')
