"""Per-pixel cross-entropy and its masked means."""

import torch.nn.functional as F
from torch import Tensor

from .dtypes import promote_to_float32

IGNORE_INDEX = 255


def compute_log_probs(logits: Tensor) -> Tensor:
    """Return the log-softmax of (B, K, H, W) ``logits`` in at least float32. A sigmoid channel gives two classes."""
    if logits.shape[1] == 1:
        logits = F.pad(logits, (0, 0, 0, 0, 1, 0))
    return promote_to_float32(logits).log_softmax(1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of ``values`` where ``mask`` is true, or 0 if it is all false."""
    return (values * mask).sum() / mask.sum().clamp_min(1)


def compute_pixel_cross_entropy(
    log_probs: Tensor, labels: Tensor, ignore_index: int, class_weights: Tensor | None
) -> Tensor:
    """Return the (B, H, W) loss of (B, K, H, W) ``log_probs`` against (B, H, W) ``labels``; 0 at ignored pixels."""
    return F.nll_loss(log_probs, labels, class_weights, ignore_index=ignore_index, reduction='none')


def compute_hard_cross_entropy(log_probs: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return the mean cross-entropy over the labelled pixels (source-free Eq. 5)."""
    return compute_masked_mean(
        compute_pixel_cross_entropy(log_probs, labels, IGNORE_INDEX, class_weights), labels != IGNORE_INDEX
    )


def compute_soft_cross_entropy(log_probs: Tensor, target_probs: Tensor, mask: Tensor) -> Tensor:
    """Return the cross-entropy against (B, K, H, W) ``target_probs``, averaged over the (B, H, W) ``mask``."""
    return compute_masked_mean(-(target_probs * log_probs).sum(1), mask)
