"""Detection of class collapse."""

from torch import Tensor

_MIN_RETAINED_FRACTION = 0.05


def detect_collapsed_classes(before: Tensor, after: Tensor, min_before: float) -> Tensor:
    """Return a (K,) mask of the classes whose area or score was at least ``min_before``, and dropped by over 95%."""
    return (before >= min_before) & (after < _MIN_RETAINED_FRACTION * before)
