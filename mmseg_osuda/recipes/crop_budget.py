"""The length of a run, as a number of crops."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class CropBudget:
    """``crop_count`` crops, in ``min_iters`` to ``max_iters`` iterations."""

    crop_count: int
    min_iters: int
    max_iters: int

    def compute_iters(self, total_batch_size: int) -> int:
        """Return the number of iterations if all ranks together take ``total_batch_size`` crops in each."""
        return min(max(math.ceil(self.crop_count / total_batch_size), self.min_iters), self.max_iters)
