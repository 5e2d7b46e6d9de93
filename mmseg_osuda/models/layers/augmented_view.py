"""A test-time augmentation whose output is averaged with the image's. This is not part of either paper."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmseg.models import BaseSegmentor
from torch import Tensor

from .norm_layers import check_source_statistics_weight, find_shallow_layers, use_mixed_statistics


@dataclass(frozen=True)
class AugmentedView:
    """An image, optionally upsampled and flipped, with its own statistics mixed into the shallow norm layers.

    Those layers encode lighting and colour. Deeper ones encode content, which must not be normalised away.

    Args:
        prior: Source-free Eq. 1's lambda, the weight of the source statistics.
        depth: The fraction of the norm layers, from the first, that it applies to.
        zoom: The scale factor.
        flip: Flip horizontally. Not for models whose classes distinguish left from right.
        size_multiple: What the scaled sides are rounded to.
        needs_full_size: The model accepts no smaller input, so a downsampled view is padded to the image's size.
    """

    prior: float = 0.6
    depth: float = 0.25
    zoom: float = 1.0
    flip: bool = False
    size_multiple: int = 1
    needs_full_size: bool = False

    def __post_init__(self) -> None:
        check_source_statistics_weight(self.prior)

    def compute_size(self, size: Sequence[int]) -> list[int]:
        """Return this view's (height, width) for an image of that ``size``."""
        return [max(round(side * self.zoom / self.size_multiple), 1) * self.size_multiple for side in size]

    def predict(self, segmentor: BaseSegmentor, infer: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Return ``infer``'s (B, K, h, w) output for this view of normalised ``images``, flipped back."""
        inputs = (
            images if self.zoom == 1 else F.interpolate(images, self.compute_size(images.shape[2:]), mode='bilinear')
        )
        inputs = inputs.flip(3) if self.flip else inputs
        source_weight = 1 - (1 - self.prior) * _compute_window_fraction(segmentor, inputs)
        layers = find_shallow_layers(segmentor, self.depth) if source_weight < 1 else []
        with use_mixed_statistics(layers, source_weight):
            # The statistics are those of whatever one forward pass is given, and must not mix images.
            output = torch.cat(list(map(infer, inputs.split(1)))) if layers and len(inputs) > 1 else infer(inputs)
        return (output.flip(3) if self.flip else output).to(images.dtype)


def _compute_window_fraction(segmentor: BaseSegmentor, images: Tensor) -> float:
    """Return how much of an image one window covers. A small window's statistics describe content, not the domain."""
    test_cfg = segmentor.test_cfg
    window = test_cfg['crop_size'] if test_cfg.get('mode') == 'slide' else images.shape[2:]
    return math.prod(min(length / side, 1) for length, side in zip(window, images.shape[2:], strict=True))
