"""Deterministic sampling, identical on every rank and in every run."""


def select_evenly_spaced_indices(length: int, max_count: int) -> list[int]:
    """Return up to ``max_count`` evenly spaced indices in ``range(length)``."""
    count = min(length, max_count)
    return [(2 * index + 1) * length // (2 * count) for index in range(count)]
