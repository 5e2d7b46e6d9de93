"""Target images as teachers, encoders and refiners take them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from mmengine.device import get_device
from torch import Tensor

from ..utils.batching import compute_max_batch_pixels, iterate_batches
from ..utils.devices import move_to_device
from ..utils.placement import Placement


class ImageSample(NamedTuple):
    """One target image after the test pipeline.

    Args:
        inputs: (C, H, W), at the size of its pseudo-label. That is smaller than ``model_inputs`` if the image has too
            many pixels for its number of classes.
        model_inputs: (C, H', W'), as the pipeline outputs it.
        display_image: The same view as (h, w, 3) uint8 BGR, in the file's colours and at about the file's size.
        valid: The loader's mask of the pixels that hold data, if some do not.
    """

    path: str
    inputs: Tensor
    model_inputs: Tensor
    display_image: np.ndarray
    placement: Placement
    valid: np.ndarray | None = None

    def compute_no_data_mask(self, size: Sequence[int]) -> Tensor:
        """Return the (H, W) bool mask of the no-data pixels in a pipeline output of this ``size``."""
        if self.valid is None:
            return torch.zeros(tuple(size), dtype=torch.bool)
        warped = self.placement.warp_array(self.valid.view(np.uint8), tuple(size), 1, cv2.INTER_NEAREST_EXACT)
        return torch.from_numpy(warped == 0)


@dataclass(frozen=True)
class ImageBatch:
    """B samples of one size."""

    samples: Sequence[ImageSample]

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def paths(self) -> list[str]:
        return [sample.path for sample in self.samples]

    @property
    def size(self) -> torch.Size:
        """The (H, W) of their pseudo-labels."""
        return self.samples[0].inputs.shape[1:]

    def stack_model_inputs(self) -> Tensor:
        """Return the (B, C, H', W') images that a segmentor takes, on the device."""
        return torch.stack([move_to_device(sample.model_inputs, get_device()) for sample in self.samples])

    def compute_no_data_masks(self, maps: Tensor) -> Tensor:
        """Return the bool masks of the no-data pixels, with the shape and device of (B, h, w) ``maps``."""
        if all(sample.valid is None for sample in self.samples):
            return torch.zeros_like(maps, dtype=torch.bool)
        masks = torch.stack([sample.compute_no_data_mask(maps.shape[1:]) for sample in self.samples])
        return move_to_device(masks, maps.device)

    def compute_intensities(self, device: torch.device) -> Tensor:
        """Return the (B, 1, H, W) float32 mean of the channels."""
        images = torch.stack([move_to_device(sample.inputs, device) for sample in self.samples])
        return images.float().mean(1, keepdim=True)


def group_samples(samples: Iterable[ImageSample], num_classes: int = 0) -> Iterator[ImageBatch]:
    """Yield consecutive ``samples`` as batches whose scores for ``num_classes`` classes fit in memory."""
    max_pixels = compute_max_batch_pixels(max(num_classes, 1))
    return map(ImageBatch, iterate_batches(samples, lambda sample: sample.model_inputs, max_pixels))
