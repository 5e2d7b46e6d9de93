"""Selects one of several teachers by the user's annotations."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..annotations.sparse_annotations import SparseAnnotations
from ..datasets.image_batch import ImageBatch
from ..datasets.target_images import TargetImages
from .annotated_pixels import AnnotatedPixels, map_annotated_batches

_MIN_Z_SCORE = 2.0


def compute_point_accuracies(
    annotations: SparseAnnotations, images: TargetImages, predict: Callable[[ImageBatch], Tensor]
) -> Tensor:
    """Return (N,) the accuracy at each answer, and in each quadrant of a mask, whose pixels' errors are correlated."""

    def score_batch(batch: ImageBatch, batch_pixels: list[AnnotatedPixels]) -> Iterator[Tensor]:
        for path, pixels, probs in zip(batch.paths, batch_pixels, predict(batch), strict=True):
            is_correct = (pixels.gather(probs).argmax(1).cpu() == pixels.classes).float()
            if path in annotations.mask_paths and len(is_correct):  # A mask may cover only no-data.
                quadrants = pixels.compute_quadrants(batch.size)
                is_correct = torch.stack([is_correct[quadrants == index].mean() for index in quadrants.unique()])
            yield is_correct

    return torch.cat(map_annotated_batches(score_batch, annotations, images))


def has_several_classes(annotations: SparseAnnotations, images: TargetImages) -> bool:
    """Annotations of one class would favour whichever teacher predicts the most of it."""
    all_pixels = map_annotated_batches(lambda _, batch_pixels: batch_pixels, annotations, images)
    return len(torch.cat([pixels.classes for pixels in all_pixels]).unique()) > 1


def select_teacher_by_sign_test(default_index: int, accuracies: Tensor) -> int:
    """Return the index of the most accurate teacher if it is significantly better, else ``default_index``.

    Args:
        accuracies: (teacher_count, point_count) accuracy at each annotated point.
    """
    best_index = int(accuracies.sum(1).argmax())
    differences = accuracies[best_index] - accuracies[default_index]
    wins, losses = (differences > 0).sum(), (differences < 0).sum()
    return best_index if wins - losses > _MIN_Z_SCORE * (wins + losses).sqrt() else default_index
