"""Pseudo-labels with per-class confidence thresholds: source-free Eq. 2.

A confidence is quantized to a bin index, ceil(confidence * CONFIDENCE_BINS). The index fits in a byte, a histogram
of indices gives medians in constant memory, and a threshold of 0.9 is represented exactly.
"""

import torch
from torch import Tensor

from .cross_entropy import IGNORE_INDEX

CONFIDENCE_BINS = 250


def quantize_predictions(probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, H, W) class indices and the (B, H, W) confidence bins of (B, K, H, W) ``probs``."""
    confidence, classes = probs.max(1)
    return classes, (confidence * CONFIDENCE_BINS).ceil().clamp(1, CONFIDENCE_BINS).long()


def compute_confidence_histogram(classes: Tensor, bins: Tensor, num_classes: int) -> Tensor:
    """Return (K, CONFIDENCE_BINS + 1) pixel counts, which are additive over images and ranks."""
    indices = (classes * (CONFIDENCE_BINS + 1) + bins).flatten()
    # bincount would synchronize with the GPU to determine its output size.
    counts = indices.new_zeros(num_classes * (CONFIDENCE_BINS + 1)).scatter_add_(0, indices, torch.ones_like(indices))
    return counts.view(num_classes, -1)


def compute_class_thresholds(histogram: Tensor, max_threshold: float, per_class: bool = True) -> Tensor:
    """Return the (K,) thresholds as bin indices: min(``max_threshold``, the median confidence of the class).

    The median is rounded down to the next lower bin, so at least half of the pixels of each class are retained.
    The threshold is ``max_threshold`` for a class that is never predicted, and for all if ``per_class`` is False.
    """
    max_bins = torch.full_like(histogram[:, 0], round(max_threshold * CONFIDENCE_BINS))
    if not per_class:
        return max_bins
    cumulative = histogram.cumsum(1)
    median = (2 * cumulative < cumulative[:, -1:]).sum(1)
    return torch.where(cumulative[:, -1] > 0, torch.minimum(median - 1, max_bins), max_bins)


def apply_thresholds(classes: Tensor, bins: Tensor, thresholds: Tensor) -> Tensor:
    """Return ``classes`` with IGNORE_INDEX wherever ``bins`` does not exceed the class's threshold (Eq. 2)."""
    return classes.masked_fill(bins <= thresholds[classes], IGNORE_INDEX)


def overwrite_with_one_hot(probs: Tensor, label: Tensor) -> Tensor:
    """Return (1, K, H, W) ``probs`` with the one-hot encoding of (H, W) ``label`` wherever that is not ignored."""
    label = label.to(probs.device)
    one_hot = label == torch.arange(probs.shape[1], device=probs.device)[:, None, None]
    return torch.where(label == IGNORE_INDEX, probs, one_hot.to(probs))
