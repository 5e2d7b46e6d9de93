"""Validates many inputs, and reports all failures in one error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from .errors import InputError
from .progress import track_progress
from .threads import map_in_threads

T = TypeVar('T')
# Invalid files beyond this count are listed without their error message.
_MAX_MESSAGES = 20


class ErrorCollector:
    """Collects the `InputError` of several checks, to raise them together."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect_errors(self, advice: str = '') -> Iterator[None]:
        """Record an `InputError` from the block, with ``advice`` appended, instead of raising it."""
        try:
            yield
        except InputError as error:
            self.messages.append(f'{error}{advice}')

    def raise_if_any(self) -> None:
        if self.messages:
            raise InputError(' '.join(dict.fromkeys(self.messages)))


def check_files(check: Callable[[Path], T], files: Sequence[Path], phase: str) -> list[T]:
    """Return ``check(file)`` for all ``files``, computed in threads under a progress bar named ``phase``.

    Raises:
        InputError: If any check fails. The message names every invalid file.
    """

    def run_check(file: Path) -> T | InputError:
        try:
            return check(file)
        except InputError as error:
            return InputError(str(error))  # Drops the traceback, which references the pixel arrays.

    results = list(track_progress(map_in_threads(run_check, files), phase, len(files)))
    errors = {file: result for file, result in zip(files, results, strict=True) if isinstance(result, InputError)}
    if errors:
        messages = list(map(str, errors.values()))[:_MAX_MESSAGES]
        if remaining_files := list(map(str, errors))[_MAX_MESSAGES:]:
            messages.append(f'These files are also invalid: {", ".join(remaining_files)}.')
        raise InputError(' '.join(messages))
    return [result for result in results if not isinstance(result, InputError)]
