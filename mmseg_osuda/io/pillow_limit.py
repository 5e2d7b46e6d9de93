"""Raises Pillow's process-wide limit on image size temporarily, and restores the host program's value."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

_lock = threading.Lock()
_requested_limits: list[int] = []  # One for each open `raise_pixel_limit` block, in any thread.
_original_limit: int | None = None


def _apply_requested_limits() -> None:
    if _original_limit is not None:
        Image.MAX_IMAGE_PIXELS = max([_original_limit, *_requested_limits])


@contextmanager
def raise_pixel_limit(pixel_count: int) -> Iterator[None]:
    """Allow images of ``pixel_count`` pixels. The last thread to exit restores the limit."""
    global _original_limit
    with _lock:
        if not _requested_limits:
            _original_limit = Image.MAX_IMAGE_PIXELS
        _requested_limits.append(pixel_count)
        _apply_requested_limits()
    try:
        yield
    finally:
        with _lock:
            _requested_limits.remove(pixel_count)
            _apply_requested_limits()
