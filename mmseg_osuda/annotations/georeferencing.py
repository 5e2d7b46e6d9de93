"""Aligns georeferenced labels with their images by coordinates."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio import Affine, features, warp
from rasterio.crs import CRS

from ..io.geotiff import is_georeferenced, open_dataset
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.virtual_paths import Window
from .annotation import Annotation, Size

Bounds = tuple[float, float, float, float]  # The minimum x and y, and the maximum x and y.
_MAX_WARPED_PIXELS = 2**25
_MAX_OVERHANG = 0.4  # An outline may cross the edge of its tile.
_UNDECLARED_CRS = 'EPSG:3857'  # GDAL needs a CRS to warp. Any one serves if both sides have it.


class Grid(NamedTuple):
    """``transform`` maps pixel coordinates to map coordinates. ``crs`` is None for a world file or a local grid."""

    crs: CRS | None
    transform: Affine
    size: Size


def read_grid(path: Path) -> Grid | None:
    """Return None unless the file has an affine geotransform. With control points alone, labels align by pixels."""
    if not is_georeferenced(path):
        return None
    with open_dataset(path) as dataset:
        has_transform = not (dataset.transform.is_identity or dataset.transform.is_degenerate)
        is_on_earth = dataset.crs and (dataset.crs.is_geographic or dataset.crs.is_projected)
        return Grid(dataset.crs if is_on_earth else None, dataset.transform, dataset.shape) if has_transform else None


def compute_bounds(transform: Affine, window: Window) -> Bounds:
    rows, columns = window.slices
    xs, ys = zip(
        *(transform * (x, y) for x in (columns.start, columns.stop) for y in (rows.start, rows.stop)), strict=True
    )
    return min(xs), min(ys), max(xs), max(ys)


def compute_shape_bounds(geometries: Iterable[object]) -> np.ndarray:
    """Return (N, 4) bounds. Those of a bitmap are infinite."""
    unbounded = -np.inf, -np.inf, np.inf, np.inf
    return np.reshape([features.bounds(g) if isinstance(g, dict) else unbounded for g in geometries], (-1, 4))


def find_intersections(all_bounds: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Return the indices of the (N, 4) ``all_bounds`` that intersect or touch ``bounds``."""
    return np.flatnonzero(((all_bounds[:, :2] <= bounds[2:]) & (all_bounds[:, 2:] >= bounds[:2])).all(axis=1))


def _transform_bounds(bounds: Bounds, source_crs: CRS | None, target_crs: CRS | None) -> Bounds:
    if source_crs and target_crs and source_crs != target_crs:
        return warp.transform_bounds(source_crs, target_crs, *bounds)
    return bounds


def get_shape_crs(annotation: Annotation, bounds: np.ndarray) -> CRS | None:
    """Return the declared CRS, or GeoJSON's default, WGS 84. None, the image's, if (N, 4) ``bounds`` rule that out."""
    if annotation.crs:
        return CRS.from_user_input(annotation.crs)
    return CRS.from_epsg(4326) if (np.abs(bounds) <= (180, 90, 180, 90)).all() else None


class FootprintIndex:
    """Finds the georeferenced images that an annotation overlaps."""

    def __init__(self, grids: Mapping[Path, Grid | None]) -> None:
        self._footprints: dict[CRS | None, dict[Path, Bounds]] = {}
        for image, grid in grids.items():
            if grid:  # Half a pixel is cut off, so that adjacent rasters do not overlap.
                inner = Window(0, 0, grid.size[0] - 1, grid.size[1] - 1)
                bounds = compute_bounds(grid.transform * Affine.translation(0.5, 0.5), inner)
                self._footprints.setdefault(grid.crs, {})[image] = bounds

    def find_images(self, annotation: Annotation) -> list[Path]:
        images = []
        for footprints, bounds in self._iterate_bounds(annotation):
            indices = find_intersections(np.array(list(footprints.values())), bounds)
            images += np.array(list(footprints))[indices].tolist()
        return images

    def is_within(self, annotation: Annotation, images: Iterable[Path]) -> bool:
        """Return whether ``annotation`` extends beyond one of ``images`` by at most `_MAX_OVERHANG` of its sides."""
        for footprints, bounds in self._iterate_bounds(annotation):
            for low, high in (np.reshape(footprints[image], (2, 2)) for image in images if image in footprints):
                if (np.maximum(low - bounds[:2], bounds[2:] - high) <= _MAX_OVERHANG * (high - low)).all():
                    return True
        return False

    def _iterate_bounds(self, annotation: Annotation) -> Iterator[tuple[dict[Path, Bounds], Bounds]]:
        """Yield the footprints of each CRS, and the bounds of ``annotation`` in that CRS."""
        if annotation.is_mask and (grid := read_grid(annotation.file)):
            crs, bounds = grid.crs, compute_bounds(grid.transform, Window(0, 0, *grid.size))
        elif geometries := [shape.geometry for shape in annotation.shapes or () if shape.geometry]:
            all_bounds = compute_shape_bounds(geometries)
            crs, bounds = get_shape_crs(annotation, all_bounds), (*all_bounds[:, :2].min(0), *all_bounds[:, 2:].max(0))
        else:
            return
        for image_crs, footprints in self._footprints.items():
            yield footprints, _transform_bounds(bounds, crs, image_crs)


def warp_label(read: Callable[[Window], np.ndarray], label_grid: Grid, image_grid: Grid, window: Window) -> np.ndarray:
    """Return the classes at the pixel centres of an image's ``window``; 255 outside the label.

    Args:
        read: Returns the (h, w) uint8 classes in a window of the label.
    """
    bounds = _transform_bounds(compute_bounds(image_grid.transform, window), image_grid.crs, label_grid.crs)
    corners = np.array([~label_grid.transform * (x, y) for x in bounds[::2] for y in bounds[1::2]])
    limits = np.nan_to_num([np.floor(corners.min(0)) - 1, np.ceil(corners.max(0)) + 1]).clip(0, label_grid.size[::-1])
    (left, top), (right, bottom) = limits.astype(int).tolist()
    pixel_count = (right - left) * (bottom - top)
    if pixel_count > _MAX_WARPED_PIXELS and max(window.height, window.width) > 1:  # The label is finer than the image.
        axis, start, length = (0, 'top', 'height') if window.height > window.width else (1, 'left', 'width')
        half = getattr(window, length) // 2
        second = {start: getattr(window, start) + half, length: getattr(window, length) - half}
        halves = window._replace(**{length: half}), window._replace(**second)
        return np.concatenate([warp_label(read, label_grid, image_grid, part) for part in halves], axis)
    label = np.full((window.height, window.width), IGNORE_INDEX, np.uint8)
    if pixel_count:
        warp.reproject(
            read(Window(top, left, bottom - top, right - left)),
            label,
            src_transform=label_grid.transform * Affine.translation(left, top),
            dst_transform=image_grid.transform * Affine.translation(window.left, window.top),
            src_crs=label_grid.crs or image_grid.crs or _UNDECLARED_CRS,
            dst_crs=image_grid.crs or label_grid.crs or _UNDECLARED_CRS,
            src_nodata=IGNORE_INDEX,
        )
    return label
