"""The protocol of a refiner. Refiners chain: each is fitted to, and then improves, the output of those before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import torch
from mmengine.dataset import BaseDataset
from torch import Tensor

from ...annotations.sparse_annotations import SparseAnnotations
from ...datasets.image_batch import ImageBatch, ImageSample
from ...datasets.target_images import TargetImages
from ...datasets.transforms.label_loading import load_labelled_sample
from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.sampling import select_evenly_spaced_indices
from ..encoders.feature_extractor import EncoderPool

# From a batch and its (B, K, H, W) probabilities to better ones. An image's result must not depend on its batch.
Refinement = Callable[[ImageBatch, Tensor], Tensor]


@dataclass(frozen=True)
class RefinerInputs:
    """All that a refiner may be fitted to.

    Args:
        predict: Returns a batch's (B, K, H, W) probabilities from the teacher and the preceding refiners.
        labelled_source: Source images with ground-truth labels, if there are any.
        annotations: The user's, for parts of the target images, if there are any.
        class_consistency: (K,) the teacher's view consistency for each class, in percent, if it was measured.
    """

    images: TargetImages
    predict: Callable[[ImageBatch], Tensor]
    classes: Sequence[str]
    encoders: EncoderPool
    labelled_source: BaseDataset | None = None
    annotations: SparseAnnotations | None = None
    class_consistency: Tensor | None = None

    def iterate_source_samples(self, max_count: int) -> Iterator[tuple[ImageSample, Tensor]]:
        """Yield up to ``max_count`` source images through the target's pipeline, each with its (H, W) label."""
        if self.labelled_source is None:
            return
        for index in select_evenly_spaced_indices(len(self.labelled_source), max_count):
            results, label = load_labelled_sample(self.labelled_source, index)
            sample = self.images.build_sample(results)
            warped = sample.placement.warp_array(label, sample.inputs.shape[1:], IGNORE_INDEX, cv2.INTER_NEAREST_EXACT)
            yield sample, torch.from_numpy(warped)


class RefinerResult(NamedTuple):
    """The result of `Refiner.fit`.

    Args:
        refinement: ``None`` if the refiner does not suit the domain.
        notes: Messages for the user.
        is_partial: The refinement affects too few classes to show that the labels are worth training on.
    """

    refinement: Refinement | None
    notes: list[str]
    is_partial: bool = False


class Refiner(Protocol):
    def fit(self, inputs: RefinerInputs) -> RefinerResult:
        """Every rank calls this, and must get the same result."""


def apply_refinements(batch: ImageBatch, probs: Tensor, refinements: Sequence[Refinement]) -> Tensor:
    for refinement in refinements:
        probs = refinement(batch, probs)
    return probs
