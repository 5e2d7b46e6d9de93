"""The equations of DACS, DAFormer, MIC and CoTTA. The functions are deterministic: the caller draws random values."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .cross_entropy import IGNORE_INDEX


@torch.no_grad()
def update_moving_average(averages: Iterable[Tensor], values: Iterable[Tensor], momentum: float) -> None:
    """Set each of ``averages`` to ``momentum * average + (1 - momentum) * value``, in place."""
    for average, value in zip(averages, values, strict=True):
        average.lerp_(value, 1 - momentum)


def compute_class_mix_masks(labels: Tensor, class_keys: Tensor) -> Tensor:
    """Return the (B, H, W) masks of half of the classes in each of (B, H, W) ``labels``, rounded up (ClassMix).

    Args:
        class_keys: (B, K) distinct finite numbers. The present classes with the lowest are selected.
    """
    class_count = class_keys.shape[1]
    indices = labels.masked_fill(labels == IGNORE_INDEX, class_count).flatten(1)
    is_present = indices.new_zeros(len(labels), class_count + 1).scatter_(1, indices, 1)[:, :class_count] > 0
    ranks = class_keys.masked_fill(~is_present, math.inf).argsort(1).argsort(1)
    is_selected = 2 * ranks < is_present.sum(1, keepdim=True)
    return torch.cat([is_selected, torch.zeros_like(is_selected[:, :1])], 1).gather(1, indices).view_as(labels)


def compute_label_quality(confidence: Tensor, is_valid: Tensor, threshold: float) -> Tensor:
    """Return (B, 1, 1), the fraction of each image's valid pixels whose (B, H, W) ``confidence`` exceeds a limit."""
    confident_counts = ((confidence > threshold) & is_valid).sum((1, 2), keepdim=True)
    return confident_counts.to(confidence) / is_valid.sum((1, 2), keepdim=True).clamp_min(1)


def compute_rare_class_probabilities(pixel_counts: Tensor, temperature: float) -> Tensor:
    """Return DAFormer's (K,) sampling probabilities: the softmax of (1 - frequency) / ``temperature``."""
    return ((1 - pixel_counts / pixel_counts.sum()) / temperature).softmax(0)


def mask_patches(images: Tensor, is_masked: Tensor, patch_size: int) -> Tensor:
    """Zero the patches of (B, C, H, W) ``images`` that a (B, h, w) grid marks (MIC). The grid may be larger."""
    pixels = is_masked.repeat_interleave(patch_size, 1).repeat_interleave(patch_size, 2)
    return images.masked_fill(pixels[:, None, : images.shape[2], : images.shape[3]], 0)


@torch.no_grad()
def restore_weights(
    values: Iterable[Tensor], sources: Iterable[Tensor], draws: Iterable[Tensor], probability: float
) -> None:
    """Reset each element of ``values`` to that of ``sources`` where its uniform draw is below ``probability``."""
    for value, source, draw in zip(values, sources, draws, strict=True):
        value.copy_(source.where(draw < probability, value))
