"""Compares two models' masks on the target images. Without labels, this measures change, not improvement."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import cv2
import numpy as np
import torch

from ..annotations.masks import resize_label
from ..annotations.sparse_annotations import SparseAnnotations
from ..datasets.transforms.loading import get_display_image
from ..evaluation.collapse import detect_collapsed_classes
from ..inference.batch_predictor import BatchPredictor
from ..inputs.class_spec import ClassSpec
from ..inputs.image_set import ImageSet
from ..io.mask_files import draw_overlay
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.progress import track_progress
from ..utils.sampling import select_evenly_spaced_indices
from ..utils.sharding import gather_shards, select_shard
from ..utils.threads import map_in_threads
from .disagreements import MaskPair, sample_disagreements
from .spot_check import Disagreement

_MAX_IMAGES = 24
_MAX_EXAMPLES = 12
_MAX_SIDE = 640
# A class counts as collapsed only if the source model predicts it on at least this fraction of the pixels.
_MIN_CLASS_FREQUENCY = 1e-4


@dataclass(frozen=True)
class Example:
    """One compared image. ``panels`` are (H, W, 3) BGR: the image, and its overlays before and after."""

    file: Path
    changed_fraction: float
    panels: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Comparison:
    """Pixel fractions in [0, 1], averaged over the images. ``examples`` is in descending order of change."""

    image_count: int
    changed_fraction: float
    frequencies_before: dict[str, float]
    frequencies_after: dict[str, float]
    examples: list[Example]
    disagreements: list[Disagreement]

    @property
    def collapsed_classes(self) -> list[str]:
        before, after = (torch.tensor([*row.values()]) for row in (self.frequencies_before, self.frequencies_after))
        return list(compress(self.frequencies_before, detect_collapsed_classes(before, after, _MIN_CLASS_FREQUENCY)))

    def revert_changes(self) -> 'Comparison':
        """Return the figures of the first model compared with itself."""
        return Comparison(self.image_count, 0.0, self.frequencies_before, self.frequencies_before, [], [])


def _load_thumbnail(images: ImageSet, file: Path) -> tuple[dict, np.ndarray, np.ndarray]:
    """Return the loader's results, the image at the size of the comparison, and its mask of valid pixels."""
    sample = images.load(file)
    image = get_display_image(sample)
    size = tuple(max(round(side * min(_MAX_SIDE / max(image.shape), 1)), 1) for side in image.shape[:2])
    valid = resize_label(sample.get('valid', np.ones((1, 1), bool)).view(np.uint8), *size) > 0
    return sample, cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA) * valid[..., None], valid


def compare_models(
    before: BatchPredictor,
    after: BatchPredictor,
    images: ImageSet,
    files: Sequence[Path],
    classes: ClassSpec,
    annotations: SparseAnnotations | None = None,
) -> Comparison:
    """Compare two models on up to `_MAX_IMAGES` evenly spaced ``files`` of ``images``. The ranks share the work.

    Args:
        annotations: No disagreement is sampled at an annotated pixel.
    """
    image_count, class_count = min(len(files), _MAX_IMAGES), len(classes.names)
    selected_files = [files[index] for index in select_evenly_spaced_indices(len(files), image_count)]
    indices = select_shard(range(image_count))
    loaded = map_in_threads(lambda index: _load_thumbnail(images, selected_files[index]), indices)

    def predict_masks(sample: dict, thumbnail: np.ndarray, valid: np.ndarray) -> tuple:
        masks = [before(sample, valid.shape)]
        masks.append(masks[0] if after is before else after(sample, valid.shape))
        return masks, thumbnail, valid, sample['img'].shape[:2]

    predicted = [predict_masks(*item) for item in track_progress(loaded, 'Comparing before and after', len(indices))]
    frequencies, changed_fraction = np.zeros((2, class_count)), 0.0
    examples: list[Example] = []
    pairs = []
    for file, (masks, thumbnail, valid, image_size) in zip(
        selected_files, gather_shards(indices, predicted), strict=True
    ):
        size = valid.shape
        pixel_weight = 1 / max(valid.sum(), 1)
        frequencies += [np.bincount(mask[valid], minlength=class_count) * pixel_weight / image_count for mask in masks]
        masks = [np.where(valid, mask, np.uint8(IGNORE_INDEX)) for mask in masks]
        label = annotations.render_label(str(file.absolute()), size) if annotations else np.full(size, IGNORE_INDEX)
        unannotated = (np.where(label == IGNORE_INDEX, mask, np.uint8(IGNORE_INDEX)) for mask in masks)
        pairs.append(MaskPair(file.relative_to(images.root).as_posix(), image_size, *unannotated))
        overlays = (draw_overlay(thumbnail, mask, classes.palette) for mask in masks)
        example = Example(file, float((masks[0] != masks[1]).sum() * pixel_weight), (thumbnail, *overlays))
        changed_fraction += example.changed_fraction / image_count
        examples = heapq.nlargest(_MAX_EXAMPLES, [*examples, example], key=lambda example: example.changed_fraction)
    row_before, row_after = (dict(zip(classes.names, row, strict=True)) for row in frequencies.tolist())
    disagreements = sample_disagreements(pairs, class_count)
    return Comparison(image_count, changed_fraction, row_before, row_after, examples, disagreements)
