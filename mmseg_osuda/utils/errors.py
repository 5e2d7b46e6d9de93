"""The exception for invalid input, as opposed to a bug, and helpers for error messages."""

from collections.abc import Collection, Iterable


class InputError(Exception):
    """A file or option is invalid. The message names it and states the fix."""


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` if ``value`` of ``option`` is not one of ``choices``."""
    if value not in choices:
        raise InputError(f'{option} is {value!r}. Choose from: {", ".join(map(repr, choices))}.')


def build_unconnected_error(component: str) -> InputError:
    """Build the error for a component whose segmentor was built without the Runner."""
    return InputError(
        f'{component} is not connected to its segmentor. Build the model with Runner.from_cfg, '
        'or call mmseg_osuda.connect_components(model) after building it.'
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Detect allocation failures by message: on the CPU and in CUDA libraries, torch raises ``RuntimeError``."""
    markers = 'out of memory', "can't allocate memory", 'ALLOC_FAILED'
    return isinstance(error, MemoryError) or any(marker in str(error) for marker in markers)


def format_truncated_list(names: Iterable[object], limit: int = 5) -> str:
    """Join the first ``limit`` names with commas, and append the count of the remaining ones."""
    names = list(names)
    return ', '.join(map(str, names[:limit])) + (f' and {len(names) - limit} more' if len(names) > limit else '')


def format_error(error: BaseException) -> str:
    """Format an exception's type and message on a single line."""
    return ' '.join(f'{type(error).__name__}: {error}'.split())
