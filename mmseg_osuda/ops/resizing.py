"""Resizes and crops (..., H, W) maps, and bounds their size."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The maximum number of class scores for one image: in prediction, and in labelling or training, which make many
# copies. A head works at a quarter of the image's size or less, so a smaller output loses little.
MAX_PREDICTION_VALUES, MAX_TRAINING_VALUES = 1 << 26, 24_000_000


def compute_output_size(size: Sequence[int], num_classes: int, max_values: float) -> torch.Size:
    """Return ``size`` divided by the smallest integer that keeps the class scores within ``max_values``."""
    divisor = max(math.ceil(math.sqrt(math.prod(size) * num_classes / max_values)), 1)
    return torch.Size(math.ceil(side / divisor) for side in size)


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Return (B, K, h, w) ``maps`` resized bilinearly to ``size``."""
    return maps if maps.shape[2:] == tuple(size) else F.interpolate(maps, tuple(size), mode='bilinear')


def crop_maps(maps: Tensor, image_size: Sequence[int], rows: slice, columns: slice) -> Tensor:
    """Return the part of (..., h, w) ``maps`` that covers ``rows`` and ``columns`` of an image of ``image_size``."""
    slices = []
    for span, map_side, image_side in zip((rows, columns), maps.shape[-2:], image_size, strict=True):
        start, stop, _ = span.indices(image_side)
        slices.append(slice(start * map_side // image_side, math.ceil(stop * map_side / image_side)))
    return maps[..., slices[0], slices[1]]
