"""Splits the labelled images into a training set and a hold-out, on which the saved model is selected.

A held-out frame whose neighbours are trained on says nothing about new images, so whole groups are held out.
"""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from torch import Tensor

from ..io.near_duplicates import compute_thumbnail, find_near_duplicates
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.sampling import select_evenly_spaced_indices
from ..utils.virtual_paths import Window, split_tile_path

_LAYOUT_SIZE = (6, 6)
# Two images are linked if their layouts are closer than this fraction of the median distance between images.
# Images that are consecutive by name are likely to be frames of one video, so they need to be less similar.
_MAX_RELATIVE_DISTANCE, _MAX_RELATIVE_DISTANCE_IF_CONSECUTIVE = 0.4, 0.7
_NEIGHBOUR_COUNT, _MEDIAN_SAMPLE_SIZE = 10, 500
# An image with less than this fraction of the mean foreground is too empty to compare models on.
_MIN_RELATIVE_FOREGROUND = 0.25


class ImageDescriptor(NamedTuple):
    """What the split needs to know about one image.

    Args:
        thumbnail: Its local detail, which identifies near-duplicates.
        layout: Its colours on a coarse grid, flattened.
        foreground_fraction: The fraction of its label that is not the label's largest class.
    """

    path: Path
    thumbnail: np.ndarray
    layout: np.ndarray
    foreground_fraction: float


def describe_image(path: str | Path, image: np.ndarray, label: Tensor) -> ImageDescriptor:
    """Return the descriptor of an (H, W, 3) uint8 ``image`` with an (h, w) ``label``."""
    areas = label.flatten().bincount(minlength=IGNORE_INDEX)[:IGNORE_INDEX]
    layout = cv2.resize(image, _LAYOUT_SIZE, interpolation=cv2.INTER_AREA).ravel()
    return ImageDescriptor(
        Path(path), compute_thumbnail(image), layout, float(1 - areas.max() / areas.sum().clamp_min(1))
    )


def _find_groups(descriptors: Sequence[ImageDescriptor], rasters: Sequence[Path]) -> np.ndarray:
    """Return (N,) group ids. A group is the tiles of one raster, or a chain of similar images such as a video's."""
    layouts, count = np.stack([descriptor.layout for descriptor in descriptors]).astype(float), len(descriptors)
    median = np.median(pdist(layouts[select_evenly_spaced_indices(count, _MEDIAN_SAMPLE_SIZE)]))
    distances, neighbours = KDTree(layouts).query(layouts, min(_NEIGHBOUR_COUNT, count))
    is_linked = distances <= _MAX_RELATIVE_DISTANCE * median
    steps = np.linalg.norm(np.diff(layouts, axis=0), axis=1)
    continued = np.flatnonzero(steps <= _MAX_RELATIVE_DISTANCE_IF_CONSECUTIVE * median)
    last_tile = {raster: index for index, raster in enumerate(rasters)}
    starts = [*is_linked.nonzero()[0], *continued, *range(count)]
    ends = [*neighbours[is_linked], *(continued + 1), *map(last_tile.get, rasters)]
    return connected_components(coo_array((np.ones(len(starts)), (starts, ends)), (count, count)), directed=False)[1]


def _are_overlapping(first: Window | None, second: Window | None) -> bool:
    if first is None or second is None:
        return False
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first.slices, second.slices, strict=True))


def _propose_hold_outs(
    groups: np.ndarray, positions: np.ndarray, is_eligible: np.ndarray, count: int
) -> Iterator[list[int]]:
    """Yield the groups of evenly spaced eligible images. Of a group that is too large, yield its two ends.

    Args:
        positions: (N,) orders a group's members: frames by time, and tiles from one corner to the opposite one.
    """
    eligible = np.flatnonzero(is_eligible)
    for group in dict.fromkeys(groups[[*eligible[select_evenly_spaced_indices(len(eligible), count)], *eligible]]):
        members = np.flatnonzero(groups == group)
        if len(members) <= min(len(groups) / 3, 3 * count):
            yield members.tolist()
            continue
        members = members[is_eligible[members]]
        members, end_length = members[positions[members].argsort(kind='stable')], (count + 1) // 2
        yield members[-end_length:].tolist()
        yield members[:end_length].tolist()


def split_hold_out(
    descriptors: Sequence[ImageDescriptor], count: int, annotated: Collection[int] = ()
) -> tuple[list[int], list[int]]:
    """Return the indices of about ``count`` images to hold out, and the indices to train on.

    Near-duplicates of a held-out image, and tiles that overlap a held-out tile, are in neither list. At least half of
    the images are trained on, so the hold-out may be empty.

    Args:
        annotated: The images for which the user gave masks. They are trained on, unless they are the majority.
    """
    total = len(descriptors)
    if not count or total < 2:
        return [], list(range(total))
    rasters, windows = zip(*(split_tile_path(descriptor.path) for descriptor in descriptors), strict=True)
    thumbnails = np.stack([descriptor.thumbnail for descriptor in descriptors])
    foreground = np.array([descriptor.foreground_fraction for descriptor in descriptors])
    is_reserved = np.isin(range(total), list(annotated) if 2 * len(annotated) <= total else [])
    is_eligible = (foreground >= _MIN_RELATIVE_FOREGROUND * foreground.mean()) & ~is_reserved
    positions = np.array([window.top + window.left if window else 0 for window in windows])

    def find_leaks(index: int) -> np.ndarray:
        overlaps = [rasters[i] == rasters[index] and _are_overlapping(windows[i], windows[index]) for i in range(total)]
        return find_near_duplicates(thumbnails[index], thumbnails) | overlaps

    held_out: set[int] = set()
    is_excluded = np.zeros(total, bool)
    for members in _propose_hold_outs(_find_groups(descriptors, rasters), positions, is_eligible, count):
        if len(held_out) >= count:
            break
        if is_excluded[members].all() or (held_out and len(held_out) + len(members) > 2 * count):
            continue
        excluded = np.any([is_excluded, *map(find_leaks, members)], 0)
        excluded[members] = True
        if 2 * excluded.sum() <= total and not (excluded & is_reserved).any():
            held_out, is_excluded = held_out.union(members), excluded
    return sorted(held_out), np.flatnonzero(~is_excluded).tolist()
