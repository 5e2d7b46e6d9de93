"""Mixes two training samples. Each is the output of ``PackSegInputs``, and the first is modified in place."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops import style
from ...ops.image_transforms import build_collage

Sample = dict[str, Any]
# A class is rare if it covers less than this fraction of the labelled pixels.
_RARE_CLASS_FREQUENCY = 0.04


def _resize_to_match(sample: Sample, other: Sample) -> tuple[Tensor, Tensor]:
    """Return the (C, H, W) image and the (1, H, W) label of ``other``, at the size of ``sample``."""
    size, image, label = sample['inputs'].shape[1:], other['inputs'], other['data_samples'].gt_sem_seg.data
    if image.shape[1:] != size:
        image = F.interpolate(image[None].float(), size, mode='bilinear', antialias=True)[0].to(image)
        label = F.interpolate(label[None].byte(), size, mode='nearest-exact')[0].long()
    return image, label


def apply_collage(sample: Sample, other: Sample) -> None:
    """Replace the right half of ``sample`` with that of ``other``."""
    image, label = _resize_to_match(sample, other)
    gt_sem_seg = sample['data_samples'].gt_sem_seg
    sample['inputs'], gt_sem_seg.data = build_collage(sample['inputs'], image), build_collage(gt_sem_seg.data, label)


def paste_class(sample: Sample, other: Sample, class_index: int, shift: bool) -> None:
    """Copy one class's pixels from ``other`` onto ``sample``, at a random horizontal offset if ``shift``."""
    gt_sem_seg, offset = sample['data_samples'].gt_sem_seg, np.random.randint(sample['inputs'].shape[2]) * shift
    image, label = (tensor.roll(offset, 2) for tensor in _resize_to_match(sample, other))
    sample['inputs'] = image.where(label == class_index, sample['inputs'])
    gt_sem_seg.data = label.where(label == class_index, gt_sem_seg.data)


def match_colour_statistics(sample: Sample, target: Tensor) -> None:
    """Interpolate the channel means and standard deviations towards the (3, H, W) ``target``'s, by a random weight."""
    image = sample['inputs'][None].float()
    source_style, target_style = (style.compute_style(batch, 1.0, False) for batch in (image, target[None].float()))
    output = style.apply_style(image, source_style, source_style.lerp(target_style, torch.rand(())))
    sample['inputs'] = output[0].clamp(0, 255).round().to(sample['inputs'])


class RareClassSampler:
    """Samples rare classes, and images that contain them.

    Args:
        read_label: Returns the (H, W) label of an image index.
        indices: The image indices to sample from.
    """

    def __init__(self, read_label: Callable[[int], np.ndarray], indices: Sequence[int], num_classes: int) -> None:
        self.indices = indices
        histograms = [np.bincount(read_label(index).ravel(), minlength=num_classes)[:num_classes] for index in indices]
        self.pixel_counts = np.stack(histograms, 1)
        totals = self.pixel_counts.sum(1)
        self.classes = np.flatnonzero((totals > 0) & (totals < _RARE_CLASS_FREQUENCY * totals.sum())).tolist()

    def sample_class_and_image(self) -> tuple[int, int]:
        """Return a uniformly sampled rare class, and an image index weighted by its pixel count for that class."""
        class_index = np.random.choice(self.classes)
        pixel_counts = self.pixel_counts[class_index]
        return int(class_index), int(np.random.choice(self.indices, p=pixel_counts / pixel_counts.sum()))
