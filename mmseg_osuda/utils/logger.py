"""The ``mmseg_osuda`` logger, which carries every message to the user. Results go to standard output instead."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_suppressed = ContextVar('is_suppressed', default=False)


class _StandardErrorHandler(logging.Handler):
    """Looks up ``sys.stderr`` for each record, because progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f'{self.format(record)}\n', end='', file=sys.stderr, flush=True)


def is_suppressed() -> bool:
    return _is_suppressed.get()


@contextmanager
def suppress_messages(quiet: bool = True) -> Iterator[None]:
    """If ``quiet``, show no message and no progress bar in the block. Other threads are not affected."""
    token = _is_suppressed.set(quiet or is_suppressed())
    try:
        yield
    finally:
        _is_suppressed.reset(token)


logger = logging.getLogger('mmseg_osuda')
logger.setLevel(logging.INFO)
logger.addFilter(lambda record: not is_suppressed())
logger.addHandler(_StandardErrorHandler())
logger.propagate = False  # A handler on the root logger would print each message again.
