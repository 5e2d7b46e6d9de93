"""Ranks several source models on the target, without labels. This is not part of either paper."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..datasets.image_batch import ImageBatch
from ..datasets.target_images import TargetImages
from ..evaluation.iou import count_intersection_and_union
from ..io.checkpoints.checkpoint_reader import read_checkpoint
from ..models.heads.entropy_fusion import SourceSpec
from .refiners.base_refiner import Refinement, apply_refinements
from .teacher import Teacher

_SAMPLE_SIZE = 16
# A source that agrees a tenth less than the best gets under half of its weight.
_POWER = 8
_AGREEMENT_EPS = 1e-3


def compute_source_agreement(teacher: Teacher, refinements: Sequence[Refinement], images: TargetImages) -> list[float]:
    """Return each source's mIoU, from 0 to 1, against the ensemble's refined labels, over the classes that it has."""
    ensemble = teacher.ensemble

    def count_overlaps(batch: ImageBatch) -> Iterator[Tensor]:
        fused, source_probs = teacher.predict_sources(batch)
        labels = apply_refinements(batch, fused, refinements).max(1).indices
        for label, *masks in zip(labels, *(probs.max(1).indices for probs in source_probs), strict=True):
            yield torch.stack([count_intersection_and_union(m, label, ensemble.num_classes, 'A label') for m in masks])

    sample = images.select_evenly_spaced(_SAMPLE_SIZE)
    counts = torch.stack(sample.map_batches(count_overlaps, 'Ranking the sources')).sum(0)
    has_class = torch.stack([source.to_common.any(1) for source in ensemble.sources]).cpu()
    agreement = (counts[:, 0] / counts[:, 1]).where(has_class, torch.nan).nanmean(1).nan_to_num()
    return agreement.tolist()


def compute_ensemble_weights(agreement: Sequence[float]) -> list[float]:
    """Return the positive factor on each source's weight in Eq. 10."""
    return [((value + _AGREEMENT_EPS) / (max(agreement) + _AGREEMENT_EPS)) ** _POWER for value in agreement]


def select_initial_source(sources: Sequence[SourceSpec], agreement: Sequence[float]) -> int:
    """Return the index of the source that agrees best, of those with the first one's model and classes."""
    if not agreement:
        return 0
    signatures = [
        (source.model, list(source.classes or read_checkpoint(source.checkpoint).dataset_meta.get('classes', ())))
        for source in sources
    ]
    compatible = [index for index, signature in enumerate(signatures) if signature == signatures[0]]
    return max(compatible, key=agreement.__getitem__)
