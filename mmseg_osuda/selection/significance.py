"""The confidence interval of a change in validation mIoU, and the images on which the score fell."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_CONFIDENCE_LEVEL, _RESAMPLE_COUNT, _MIN_IMAGE_COUNT = 0.9, 1000, 5
# An image counts as degraded if its mIoU falls by more than this many points.
_MIN_DEGRADATION = 1.0


def _compute_miou(counts: Tensor) -> Tensor:
    """Reduce (..., 2, K) intersections and unions to (...) mIoU in percent, over the classes that occur."""
    return 100 * (counts[..., 0, :] / counts[..., 1, :]).nanmean(-1)


def compute_change_interval(before: Tensor, after: Tensor) -> list[float] | None:
    """Return a 90% bootstrap interval for the change in mIoU, or ``None`` for fewer than 5 images.

    Args:
        before, after: (N, 2, K) intersection and union of each image and class.
    """
    image_count = len(before)
    if image_count < _MIN_IMAGE_COUNT:
        return None
    draws = np.random.default_rng(0).multinomial(image_count, [1 / image_count] * image_count, _RESAMPLE_COUNT)
    weights = torch.from_numpy(draws).double()
    old, new = (_compute_miou(torch.tensordot(weights, counts.double(), 1)) for counts in (before, after))
    return np.nanquantile((new - old).numpy(), [(1 - _CONFIDENCE_LEVEL) / 2, (1 + _CONFIDENCE_LEVEL) / 2]).tolist()


def list_degraded_images(before: Tensor, after: Tensor, files: Sequence[Path]) -> list[dict]:
    """Return each degraded image's name and mIoU, largest loss first. ``before`` and ``after`` are (N, 2, K)."""
    scores = zip(files, _compute_miou(before).tolist(), _compute_miou(after).tolist(), strict=True)
    degraded = [(new - old, file.as_posix(), old, new) for file, old, new in scores if new < old - _MIN_DEGRADATION]
    return [dict(image=name, before=old, after=new) for _, name, old, new in sorted(degraded)]
