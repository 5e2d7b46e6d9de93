"""Sharpens the pseudo-labels of thin classes. This is not part of either paper."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from mmengine.device import get_device
from mmengine.dist import broadcast
from mmseg.registry import MODELS
from torch import Tensor

from ...datasets.image_batch import ImageBatch, group_samples
from ...ops import line_filters as ops
from ...ops.cross_entropy import IGNORE_INDEX
from ...ops.linear_probe import reweight_probabilities
from ...utils.errors import format_truncated_list
from ...utils.sharding import gather_shards, select_shard
from .base_refiner import RefinerInputs, RefinerResult

_PIXELS_PER_IMAGE = 20_000
# A class is refined if the filters alone reach the first IoU with its labels; poles in a cluttered street do not.
# Labels that they reproduce with the second IoU follow the lines already, and come from a model better than they are.
_MIN_FILTER_IOU, _MAX_FILTER_IOU = 0.2, 0.5


def _compute_features(batch: ImageBatch, device: torch.device) -> Tensor:
    return ops.compute_line_features(batch.compute_intensities(device)[:, 0])


def _sample_pixels(indices: Sequence[int], maps: Iterable[Tensor], device: torch.device) -> Tensor:
    """Return the (N, ...) values at random pixels of all ranks' (H, W, ...) ``maps``, whose images have ``indices``.

    The pixels are the same in every call.
    """
    values = []
    for index, flat in zip(indices, (image_maps.flatten(0, 1) for image_maps in maps), strict=True):
        draws = torch.randint(len(flat), (index + 1, _PIXELS_PER_IMAGE), generator=torch.Generator().manual_seed(0))
        values.append(flat[draws[index].to(flat.device)])
    return torch.cat(gather_shards(indices, values)).to(device)


def _sample_features(indices: Sequence[int], batches: Iterable[ImageBatch], device: torch.device) -> Tensor:
    return _sample_pixels(indices, (maps for batch in batches for maps in _compute_features(batch, device)), device)


@MODELS.register_module()
@dataclass(frozen=True)
class ThinClassRefiner:
    """Aligns thin classes with the image's lines, using a small classifier on each pixel's filter responses.

    It is fitted to labelled source images if there are any, and otherwise to the labels so far. It moves a class,
    and preserves its area.

    Args:
        fit_images: How many images of each domain it uses.
        power: A class's odds are multiplied by the classifier's to this power.
    """

    fit_images: int = 16
    power: float = 0.5

    @torch.no_grad()
    def fit(self, inputs: RefinerInputs) -> RefinerResult:
        device = torch.device(get_device())
        indices, shard = inputs.images.select_evenly_spaced(self.fit_images).select_rank_shard()
        batches = list(shard.iterate_batches('Looking for thin classes'))
        labels = [label for batch in batches for label in inputs.predict(batch).max(1).indices.byte()]
        is_thin = ops.find_thin_classes(gather_shards(indices, labels), len(inputs.classes)).to(device)
        if not is_thin.any():
            return RefinerResult(None, [])
        thin_classes, target_features = is_thin.nonzero()[:, 0], _sample_features(indices, batches, device)
        features, classes = target_features, _sample_pixels(indices, labels, device)
        targets = classes[:, None] == thin_classes
        if source := list(inputs.iterate_source_samples(self.fit_images)):
            source_indices = select_shard(range(len(source)))
            features = _sample_features(source_indices, group_samples(source[i][0] for i in source_indices), device)
            classes = _sample_pixels(source_indices, (source[i][1] for i in source_indices), device)
        is_labelled = classes != IGNORE_INDEX
        classifier = ops.fit_pixel_classifier(features[is_labelled], classes[is_labelled, None] == thin_classes)
        for tensor in classifier:  # Every rank has fitted one, but a GPU's sums are not deterministic.
            broadcast(tensor)
        iou = ops.compute_equal_area_iou(classifier.compute_log_odds(target_features), targets)
        broadcast(iou)
        is_refined = (iou >= _MIN_FILTER_IOU) & (iou < _MAX_FILTER_IOU)
        if not is_refined.any():
            return RefinerResult(None, [])
        refined_classes = thin_classes[is_refined]
        weight, bias = self.power * classifier.weight[is_refined], self.power * classifier.bias[is_refined]
        classifier = classifier._replace(weight=weight, bias=bias)
        all_probs = (maps for batch in batches for maps in inputs.predict(batch).movedim(1, 3))
        probs = _sample_pixels(indices, all_probs, device)
        margins = ops.compute_log_margins(probs, refined_classes) + classifier.compute_log_odds(target_features)
        classifier = classifier._replace(bias=bias - ops.compute_equal_area_threshold(margins, targets[:, is_refined]))
        broadcast(classifier.bias)
        note = f'Refined pixel by pixel: {format_truncated_list(inputs.classes[index] for index in refined_classes)}.'
        is_partial = len(refined_classes) < len(inputs.classes) - 1
        return RefinerResult(_LineRefinement(classifier, refined_classes), [note], is_partial)


@dataclass(frozen=True)
class _LineRefinement:
    classifier: ops.PixelClassifier
    classes: Tensor

    @torch.no_grad()
    def __call__(self, batch: ImageBatch, probs: Tensor) -> Tensor:
        weights, log_odds = (
            torch.ones_like(probs),
            self.classifier.compute_log_odds(_compute_features(batch, probs.device)),
        )
        weights[:, self.classes] = log_odds.movedim(3, 1).exp()
        return reweight_probabilities(probs, weights)
