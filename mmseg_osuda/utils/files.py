"""Atomic file writes and output directory locks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from .errors import InputError

TEMPORARY_FILE_PREFIX, LOCK_FILE_NAME = '.partial-', '.lock'
_takes_locks = ContextVar('takes_locks', default=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to ``path`` if the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A UUID, because ranks on different nodes can have the same process id.
    temporary_path = path.with_name(f'{TEMPORARY_FILE_PREFIX}{uuid4().hex}{path.suffix}')
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:  # ENOSPC carries no file name.
        error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def disable_directory_locks() -> None:
    """Make `lock_directory` take no lock in this process, because its parent holds them."""
    _takes_locks.set(False)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on ``directory``. The operating system releases it if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    if not _takes_locks.get():
        yield
        return
    # A singleton, so that a command and the Runner that it starts can both acquire it.
    lock = FileLock(directory.resolve() / LOCK_FILE_NAME, timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f'Another run is using {directory}. Wait for it to finish, or choose another output directory.'
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_output_directory_empty(out: Path, hint: str = '') -> None:
    """Raise `InputError`, ending in ``hint``, if ``out`` is a file or has files besides temporary and lock files."""
    files = (path for path in out.rglob('*') if path.is_symlink() or not path.is_dir())
    if out.is_file() or any(
        not path.name.startswith(TEMPORARY_FILE_PREFIX) and path.name != LOCK_FILE_NAME for path in files
    ):
        raise InputError(f'{out} already exists and is not an empty directory. Choose another --out{hint}.')


@contextmanager
def lock_output_directory(out: Path) -> Iterator[None]:
    """Lock ``out`` and check that it is empty. Another run may have written to it since an earlier check."""
    with lock_directory(out):
        check_output_directory_empty(out)
        yield


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in ``directory``."""
    for temporary_path in directory.glob(f'{TEMPORARY_FILE_PREFIX}*'):
        temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding='utf-8', errors='backslashreplace')


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, default=str) + '\n')


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
