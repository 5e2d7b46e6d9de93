"""Counts where a model's masks for two views of an image overlap, for `ViewConsistency`."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..datasets.image_batch import ImageBatch
from ..datasets.target_images import TargetImages
from ..models.layers.augmented_view import AugmentedView
from ..ops.resizing import crop_maps, resize_maps

# From (B, C, H, W) images, before normalisation, to (B, K, h, w) logits. `BatchPredictor.predict_logits` is one.
PredictLogits = Callable[[Tensor], Tensor]

_VIEW_SCALE = 0.8
# Candidates are compared on as many images as have this many pixels, within these bounds.
_SAMPLE_PIXELS, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 1_500_000, 6, 16


def sample_images(images: TargetImages) -> TargetImages:
    """Return the evenly spaced images on which candidates are compared."""
    count = round(_SAMPLE_PIXELS / images[0].model_inputs[0].numel())
    return images.select_evenly_spaced(min(max(count, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE))


def _predict_view(predict: PredictLogits, images: Tensor, view: AugmentedView) -> Tensor:
    height, width = view.compute_size(images.shape[2:])
    inputs = F.interpolate(images.flip(3) if view.flip else images, (height, width), mode='bilinear', antialias=True)
    if view.needs_full_size and view.zoom < 1:
        inputs = F.pad(inputs, (0, images.shape[3] - width, 0, images.shape[2] - height), 'replicate')
    logits = crop_maps(predict(inputs), inputs.shape[2:], slice(height), slice(width))
    return logits.flip(3) if view.flip else logits


def _count_batch(predict: PredictLogits, batch: ImageBatch, view: AugmentedView) -> Tensor:
    """Return the (B, 3, K) pixel counts: the two masks' intersection and union, and the first mask's area."""
    images = batch.stack_model_inputs().float()
    logits = predict(images)
    class_count, masks = logits.shape[1], logits.max(1).indices
    view_masks = resize_maps(_predict_view(predict, images, view).float(), masks.shape[1:]).max(1).indices
    no_data = batch.compute_no_data_masks(masks)

    def count_classes(classes: Tensor, is_excluded: Tensor) -> Tensor:
        indices = classes.masked_fill(is_excluded, class_count).flatten(1)
        return indices.new_zeros(len(batch), class_count + 1).scatter_add_(1, indices, torch.ones_like(indices))

    intersection = count_classes(masks, no_data | (masks != view_masks))
    area, view_area = count_classes(masks, no_data), count_classes(view_masks, no_data)
    return torch.stack([intersection, area + view_area - intersection, area], 1)[..., :class_count].cpu()


@torch.no_grad()
def count_view_overlaps(
    predict: PredictLogits, images: TargetImages, view: AugmentedView, phase: str, scale: float = _VIEW_SCALE
) -> Tensor:
    """Return one candidate's (N, 3, K) part of `ViewConsistency.counts`. The images are sharded over the ranks.

    Args:
        view: Says whether the model may be given a flipped image, and which sizes it accepts.
        phase: The progress bar's label.
        scale: The view's size, relative to the image's.
    """
    view = replace(view, zoom=scale)
    return torch.stack(images.map_batches(lambda batch: _count_batch(predict, batch, view), phase))
