"""Digests that detect changes in a run's inputs. Stored runs contain them, so the hashing must not change."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .virtual_paths import get_backing_file

ENCODER_FILE_NAMES = 'config.json', 'model.safetensors'


def compute_file_digest(path: str | Path) -> str:
    digest = hashlib.sha256()
    with Path(path).expanduser().open('rb') as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def compute_settings_digest(settings: Any) -> str:
    """Return the SHA-256 of nested built-in values. A class, as in a lazy-import config, is hashed by name."""
    text = json.dumps(
        settings, sort_keys=True, default=lambda value: getattr(value, '__qualname__', None) or str(value)
    )
    return hashlib.sha256(text.encode()).hexdigest()


def compute_encoder_digest(name: str | Path) -> str | None:
    """Return the digest of the config and weights in an encoder directory, or ``None`` for a hub name."""
    paths = [Path(name, file_name).expanduser() for file_name in ENCODER_FILE_NAMES]
    return compute_settings_digest(list(map(compute_file_digest, paths))) if all(map(Path.is_file, paths)) else None


def get_file_signatures(paths: Iterable[str | Path], include_mtime: bool) -> list[tuple]:
    """Return (path, size) per file, plus its mtime if ``include_mtime``. Hashing a data set would take minutes."""
    signatures = []
    for path in paths:
        stat = get_backing_file(path).stat()
        signatures.append((path, stat.st_size, stat.st_mtime_ns) if include_mtime else (path, stat.st_size))
    return signatures
