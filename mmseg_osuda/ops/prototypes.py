"""Patchwise prototypical matching: SM-PPM Eq. 8-10."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dtypes import promote_to_float32


def compute_patch_prototypes(features: Tensor, patch_size: int | None) -> Tensor:
    """Return the (N, C) means of all patches of (B, C, H, W) ``features`` (Eq. 8).

    Patches at the bottom and right edges may be smaller. ``patch_size=None`` gives one patch per image.
    """
    kernel_size = [min(patch_size or side, side) for side in features.shape[2:]]
    return F.avg_pool2d(promote_to_float32(features), kernel_size, ceil_mode=True).movedim(1, -1).flatten(0, 2)


def match_prototypes(features: Tensor, prototypes: Tensor) -> Tensor:
    """Return the (B, H, W) maximum cosine of (B, C, H, W) ``features`` with the (N, C) ``prototypes`` (Eq. 9-10)."""
    pixels = promote_to_float32(features).movedim(1, -1)
    with torch.autocast(pixels.device.type, enabled=False):
        max_similarity = (pixels @ F.normalize(prototypes, dim=1).T).amax(-1)
    return max_similarity / torch.linalg.vector_norm(pixels, dim=-1).clamp_min(1e-8)
