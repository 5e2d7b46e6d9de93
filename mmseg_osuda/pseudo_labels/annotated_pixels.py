"""A sample of the target pixels that the user has annotated."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..annotations.sparse_annotations import SparseAnnotations
from ..datasets.image_batch import ImageBatch, ImageSample
from ..datasets.target_images import TargetImages
from ..ops.cross_entropy import IGNORE_INDEX
from ..ops.thresholds import overwrite_with_one_hot
from ..utils.sampling import select_evenly_spaced_indices

T = TypeVar('T')
# Masks contribute about this many pixels in all, from at most this many images.
_MASK_PIXELS, _MAX_MASKS = 1500, 48
# A class's fraction of the sample is proportional to its area to this power, so that small classes count.
_AREA_POWER = 0.5


class AnnotatedPixels(NamedTuple):
    """N pixels of one image. Each tensor is (N,)."""

    rows: Tensor
    columns: Tensor
    classes: Tensor

    def compute_quadrants(self, size: Sequence[int]) -> Tensor:
        """Return (N,) the quadrant of an image of this (height, width) that each lies in."""
        return 2 * (2 * self.rows // size[0]) + 2 * self.columns // size[1]

    def gather(self, maps: Tensor) -> Tensor:
        """Return the (N, K) values of (K, H, W) ``maps``."""
        return maps[:, self.rows, self.columns].T


def gather_tokens(features: Tensor, rows: Tensor, columns: Tensor, size: Sequence[int]) -> Tensor:
    """Return the (N, C) tokens of (h, w, C) ``features`` that cover N pixels of an image of this ``size``."""
    return features[rows * features.shape[0] // size[0], columns * features.shape[1] // size[1]]


def render_annotation(annotations: SparseAnnotations, sample: ImageSample) -> Tensor:
    """Return the sample's (H, W) annotated classes, and 255 elsewhere."""
    label = torch.from_numpy(annotations.render_label(sample.path, sample.inputs.shape[1:], sample.placement))
    return label.masked_fill(sample.compute_no_data_mask(label.shape), IGNORE_INDEX)


def sample_pixels_by_class(label: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of up to ``count`` random pixels of an (H, W) ``label`` that are not ignored."""
    rows, columns = (label != IGNORE_INDEX).nonzero(as_tuple=True)
    classes = label[rows, columns].long()
    weights = classes.bincount()[classes] ** (_AREA_POWER - 1)
    keys = weights / torch.empty_like(weights).exponential_(generator=generator)
    indices = keys.topk(min(count, len(rows))).indices
    return rows[indices], columns[indices]


def map_annotated_batches(
    function: Callable[[ImageBatch, list[AnnotatedPixels]], Iterable[T]],
    annotations: SparseAnnotations,
    images: TargetImages,
) -> list[T]:
    """Return the value that ``function`` gives each annotated image, as in `TargetImages.map_batches`.

    It gets a batch, and a sample of each image's mask or all of its points. The sample is the same in every call.
    """
    all_mask_paths = annotations.mask_paths
    mask_paths = [all_mask_paths[index] for index in select_evenly_spaced_indices(len(all_mask_paths), _MAX_MASKS)]
    paths = mask_paths + [path for path in annotations.paths if path not in all_mask_paths]

    def sample_image(sample: ImageSample) -> AnnotatedPixels:
        label = render_annotation(annotations, sample)
        count = _MASK_PIXELS // len(mask_paths) if sample.path in mask_paths else label.numel()
        rows, columns = sample_pixels_by_class(label, count, torch.Generator().manual_seed(paths.index(sample.path)))
        return AnnotatedPixels(rows, columns, label[rows, columns].long())

    return images.select_paths(paths).map_batches(
        lambda batch: function(batch, list(map(sample_image, batch.samples))), 'Reading your labels'
    )


def apply_annotations(annotations: SparseAnnotations, batch: ImageBatch, probs: Tensor) -> Tensor:
    """Return (B, K, H, W) ``probs``, one-hot at the annotated pixels."""
    if not set(batch.paths).intersection(annotations.paths):
        return probs
    labels = torch.stack([render_annotation(annotations, sample) for sample in batch.samples])
    return overwrite_with_one_hot(probs, labels[:, None])
