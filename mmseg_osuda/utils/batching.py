"""Groups a stream of images into batches that fit the device."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import TypeVar

import numpy as np
import torch
from mmengine.device import get_device
from torch import Tensor

T = TypeVar('T')
MAX_BATCH_SIZE = 8
# A CPU is busy with one image of this size, so a larger batch would only take more memory.
_MAX_CPU_PIXELS, _MAX_CPU_SCORES = 1 << 18, 24_000_000
# Estimates for each pixel: a large model's activations, and the float32 copies of each class's score in labelling.
_ACTIVATION_BYTES, _SCORE_BYTES = 2048, 40
_MAX_GPU_SCORES = 1 << 30  # CUDA's bilinear kernel refuses outputs of 2 ** 31 elements.


def compute_max_batch_pixels(class_count: int) -> int:
    """Return how many pixels a batch of several images may have. On a GPU, that follows its free memory."""
    if get_device() != 'cuda':
        return min(_MAX_CPU_PIXELS, _MAX_CPU_SCORES // class_count)
    free_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    pixel_count = min(free_bytes // (_ACTIVATION_BYTES + _SCORE_BYTES * class_count), _MAX_GPU_SCORES // class_count)
    return 1 << max(pixel_count.bit_length() - 1, 0)  # A power of two, so that batches rarely differ between runs.


def iterate_batches(
    items: Iterable[T], get_image: Callable[[T], Tensor | np.ndarray], max_pixels: int | None = None
) -> Iterator[list[T]]:
    """Yield consecutive ``items`` whose images can be stacked. A full batch is yielded before the next item is read.

    Args:
        get_image: Returns an item's (..., H, W) array.
        max_pixels: The limit for a batch of several images. The default is the device's, for one class.
    """
    max_pixels = compute_max_batch_pixels(1) if max_pixels is None else max_pixels
    for (shape, _), group in groupby(items, lambda item: (get_image(item).shape, get_image(item).dtype)):
        batch_size = min(max(max_pixels // math.prod(shape[-2:]), 1), MAX_BATCH_SIZE)
        while batch := list(islice(group, batch_size)):
            yield batch
