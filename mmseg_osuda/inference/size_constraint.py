"""The input sizes that a model accepts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SizeConstraint:
    """The input sizes that a model accepts.

    Args:
        multiple: What the sides must be multiples of; ``None`` if the model accepts one size only.
        window: The (height, width) of its sliding window, if it has one.
    """

    multiple: int | None = 1
    window: tuple[int, int] | None = None

    def compute_padded_size(self, size: Sequence[int]) -> list[int]:
        """Return the smallest accepted (height, width) that holds ``size``."""
        return [
            max(side, window) if window and (side >= window or self.multiple is None) else self.round_up(side)
            for side, window in zip(size, self.window or (None, None), strict=True)
        ]

    def round_up(self, side: int) -> int:
        return math.ceil(side / (self.multiple or 1)) * (self.multiple or 1)
