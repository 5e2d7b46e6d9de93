"""The geometry of annotated objects: GeoJSON mappings, which GDAL rasterizes, and bitmaps.

Pixel coordinates are (x, y) from the image's top left corner, so the centre of the first pixel is (0.5, 0.5).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..io.image_files import MAX_PIXELS

MAX_COORDINATE = 10**8  # Beyond any image, and any map projection in metres.
_ELLIPSE_VERTEX_COUNT = 360


class Bitmap(NamedTuple):
    """A patch with its corner at ``left`` and ``top``. ``decode`` returns its (h, w) bool pixels on demand."""

    decode: Callable[[], np.ndarray]
    left: int = 0
    top: int = 0


Geometry = dict[str, Any] | Bitmap


def is_area(geometry: Geometry | None) -> bool:
    return isinstance(geometry, Bitmap) or (geometry is not None and geometry['type'] == 'Polygon')


def parse_points(coordinates: Any) -> np.ndarray:
    """Return (N, 2) points from pairs, or from one flat list."""
    points = np.array(coordinates, float).reshape(-1, 2)
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError('a coordinate is not a position in an image')
    return points


def make_polygon(*rings: np.ndarray) -> Geometry | None:
    """Return the polygon with this (N, 2) outline and these holes. GDAL needs closed rings of at least 4 points."""
    closed_rings = [ring.tolist() + [ring[0].tolist()] * max(1, 4 - len(ring)) for ring in rings if len(ring)]
    return dict(type='Polygon', coordinates=closed_rings) if closed_rings else None


def make_points(points: np.ndarray, is_line: bool = False) -> Geometry | None:
    """Return (N, 2) points, or the line through them. Both are one pixel wide, so as to stay inside a thin object."""
    geometry_type = 'LineString' if is_line and len(points) > 1 else 'MultiPoint'
    return dict(type=geometry_type, coordinates=points.tolist()) if len(points) else None


def make_box(corners: np.ndarray, degrees: float = 0, pivot: np.ndarray | None = None) -> Geometry | None:
    """Return the box with two opposite ``corners``, rotated clockwise about ``pivot``, by default its centre."""
    (left, top), (right, bottom) = corners
    ring = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    return make_polygon(_rotate_points(ring, corners.mean(axis=0) if pivot is None else pivot, degrees))


def make_ellipse(centre: np.ndarray, radii: np.ndarray, degrees: float = 0) -> Geometry | None:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    ring = centre + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return make_polygon(_rotate_points(ring, centre, degrees))


def _rotate_points(points: np.ndarray, pivot: np.ndarray, degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return parse_points(pivot + (points - pivot) @ np.array([[cos, sin], [-sin, cos]]))


def decode_runs(lengths: Sequence[int], shape: tuple[int, int], values: np.ndarray | None = None) -> np.ndarray:
    """Expand run lengths along the rows of ``shape``. By default the runs' ``values`` alternate, from False."""
    pixel_count = shape[0] * shape[1]
    if sum(lengths) != pixel_count:
        raise ValueError(f"a mask's runs cover {sum(lengths)} pixels, but its size is {pixel_count}")
    if pixel_count > MAX_PIXELS:
        raise ValueError(f'a run-length mask has over {MAX_PIXELS:,} pixels')
    return np.repeat(np.arange(len(lengths)) % 2 == 1 if values is None else values, lengths).reshape(shape)
