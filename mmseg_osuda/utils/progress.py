"""Progress with the time left: a bar on a terminal, a periodic line in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from mmengine.dist import is_main_process
from rich import progress as bars
from rich.console import Console

from .logger import is_suppressed, logger

T = TypeVar('T')
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress(phase: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each of ``total`` steps."""
    if is_suppressed() or not is_main_process():
        yield lambda: None
    elif sys.stderr.isatty():
        columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(elapsed_when_finished=True)
        with bars.Progress(f'{phase:<28}', *columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(phase, total=total)
            yield lambda: bar.advance(task)
    else:
        completed = 0
        start = last_logged = time.monotonic()

        def advance() -> None:
            nonlocal completed, last_logged
            completed, now = completed + 1, time.monotonic()
            if completed == total or now - last_logged > _SECONDS_BETWEEN_LINES:
                last_logged, remaining = (
                    now,
                    timedelta(seconds=round((now - start) * max(total - completed, 0) / completed)),
                )
                logger.info(f'{phase}: {completed}/{total}, ' + ('done' if completed == total else f'{remaining} left'))

        yield advance


def track_progress(items: Iterable[T], phase: str, total: int) -> Iterator[T]:
    with show_progress(phase, total) as advance:
        for item in items:
            yield item
            advance()
