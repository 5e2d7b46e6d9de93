"""Finds validation images whose pixels are also trained on."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..io.geotiff import open_dataset
from ..io.near_duplicates import find_near_duplicates
from ..utils.virtual_paths import Window, split_tile_path
from .image_set import ImageSet

# Of the smaller image. Neighbouring chips often share a margin.
_MIN_OVERLAP_FRACTION = 0.15
# Another acquisition of the same area correlates less.
_MIN_CORRELATION = 0.95
_POINTS_PER_SIDE = 16


class _Footprint(NamedTuple):
    """``low`` and ``high`` are the (x, y) corners of the bounding box of an image or a tile."""

    path: Path
    crs: Any
    low: np.ndarray
    high: np.ndarray


def _read_footprints(paths: Iterable[Path]) -> list[_Footprint]:
    footprints = []
    for path in paths:
        file, window = split_tile_path(path)
        with open_dataset(file) as dataset:
            top, left, height, width = window or Window(0, 0, *dataset.shape)
            corners = np.array([dataset.transform * (x, y) for x in (left, left + width) for y in (top, top + height)])
            footprints.append(_Footprint(path, dataset.crs, corners.min(0), corners.max(0)))
    return footprints


def _has_shared_pixels(first: _Footprint, second: _Footprint) -> bool:
    low, high = np.maximum(first.low, second.low), np.minimum(first.high, second.high)
    min_area = _MIN_OVERLAP_FRACTION * min((first.high - first.low).prod(), (second.high - second.low).prod())
    if (high - low).clip(min=0).prod() < min_area or first.crs != second.crs:
        return False
    fractions = (np.indices((_POINTS_PER_SIDE,) * 2).reshape(2, -1).T + 0.5) / _POINTS_PER_SIDE
    samples = []
    for footprint in (first, second):
        with open_dataset(split_tile_path(footprint.path)[0]) as dataset:
            samples.append(np.ma.concatenate(list(dataset.sample(low + fractions * (high - low), 1, masked=True))))
    values = np.ma.compress_cols(np.ma.masked_invalid(np.ma.stack(samples).astype(np.float64)))
    return bool(values.size and values.std(1).all() and np.corrcoef(values)[0, 1] >= _MIN_CORRELATION)


def find_near_duplicate_images(images: ImageSet, others: ImageSet) -> dict[Path, Path]:
    """Map each of ``images`` whose thumbnail matches that of one of ``others`` to that one."""
    thumbnails, duplicates = np.stack([image.thumbnail for image in others.statistics]), {}
    for image in images.statistics:
        if (is_duplicate := find_near_duplicates(image.thumbnail, thumbnails)).any():
            duplicates[image.path] = others.files[is_duplicate.argmax()]
    return duplicates


def find_duplicates(images: ImageSet, training_images: ImageSet, training_samples: Sequence[Path]) -> dict[Path, Path]:
    """Map each of ``images`` that is trained on to the training image or tile that has its pixels.

    Args:
        training_images: Compared by thumbnail.
        training_samples: The ones, or the tiles of them, that are trained on. Compared by coordinates.
    """
    duplicates = find_near_duplicate_images(images, training_images)
    georeferenced = {
        image.path for image in (*images.statistics, *training_images.statistics) if image.is_georeferenced
    }
    footprints = _read_footprints(path for path in training_samples if split_tile_path(path)[0] in georeferenced)
    for footprint in _read_footprints(
        path for path in images.files if path in georeferenced and path not in duplicates
    ):
        if match := next((other for other in footprints if _has_shared_pixels(footprint, other)), None):
            duplicates[footprint.path] = match.path
    return duplicates
