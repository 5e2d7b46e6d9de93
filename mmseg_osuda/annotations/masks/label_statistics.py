"""Records what a mask file holds, in little enough memory to keep for every file of a set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from ...io.geotiff import GeoRaster, is_georeferenced
from ...io.rasters import list_row_windows
from ...utils.virtual_paths import make_tile_path
from .stored_values import MAX_VALUE_COUNT, MID_GREY, MaskPixels, StoredValue, find_unique_values, read_mask_pixels

NEAR_BLACK = 32  # A lower level looks black, so it may be an id or noise, but was not chosen as a colour.
_NEAR_WHITE = 224
_MIN_PEAK_BRIGHTNESS = 192
_MAX_TINT = 48  # How far apart compression may push the R, G and B of a grey.
_MAX_EDGE_FRACTION = 1 / 3
_MAX_NOISE_FRACTION = 0.01
_MAX_SPECK_PIXELS = 16
_MAX_FLAT_RANGE = 10
_KERNEL = np.ones((5, 5), np.uint8)


@dataclass(frozen=True)
class MaskStatistics:
    """What a mask, or a strip of one, holds. If ``transparency`` is ``'part'``, transparent pixels are excluded.

    Args:
        size: Of the file, as displayed.
        values: None if there are too many for a label, or the file is a JPEG.
        channels: The levels of R, G, B and A.
        transparency: How much is transparent; or ``'ids'`` if the alpha channel holds ids instead.
        transparent_zero: The value of index or grey 0, if exactly that is transparent.
        tones: Which of black (0) and white (1) occur; None if the mask is not even nearly black and white.
    """

    path: Path
    size: tuple[int, int]
    values: frozenset[StoredValue] | None
    channels: tuple[frozenset[int], ...]
    transparency: Literal['none', 'part', 'all', 'ids']
    transparent_zero: StoredValue | None
    tones: frozenset[int] | None
    white_fraction: float
    is_jpeg: bool
    has_16bit_colour: bool


def compute_mask_statistics(path: Path) -> list[MaskStatistics]:
    """Return the statistics of a file; of a georeferenced one, those of each strip that is not all no-data."""
    if is_georeferenced(path):
        size = GeoRaster(path).shape
        strips = (read_mask_pixels(make_tile_path(path, window)) for window in list_row_windows(size))
    else:
        pixels = read_mask_pixels(path)
        size, strips = (pixels.stored.shape[0], pixels.stored.shape[1]), (strip for strip in [pixels])
    return [_describe_pixels(path, size, strip) for strip in strips if strip.no_data is None or not strip.no_data.all()]


def _describe_pixels(path: Path, size: tuple[int, int], pixels: MaskPixels) -> MaskStatistics:
    alpha_levels = np.array([255]) if pixels.alpha is None else find_unique_values(pixels.alpha)
    is_transparent, partial_levels = pixels.find_transparent(), alpha_levels[(alpha_levels > 0) & (alpha_levels < 255)]
    transparency: Literal['none', 'part', 'all', 'ids'] = 'ids'
    if not len(partial_levels) or partial_levels.max() >= NEAR_BLACK:
        transparency = 'all' if is_transparent.all() else 'part' if is_transparent.any() else 'none'
    is_visible = ~is_transparent if transparency == 'part' else np.ones_like(is_transparent)
    keys = find_unique_values(pixels.compute_keys()[is_visible])
    colours = pixels.get_colours(keys)
    channels = [keys, keys, keys] if colours is None else list(colours.T)
    is_zero_transparent = transparency == 'part' and np.array_equal(is_transparent, pixels.stored == 0)
    tones, white_fraction = None, 0.0
    if colours is None or np.ptp(colours, axis=1).max() <= _MAX_TINT:
        brightness = np.where(is_visible, pixels.compute_brightness(), 0).astype(np.uint8)
        white_fraction = np.count_nonzero(brightness >= MID_GREY) / brightness.size
        if not _has_third_tone(brightness, pixels.is_jpeg):
            tones = frozenset(map(int, find_unique_values(brightness[is_visible] >= MID_GREY)))
    return MaskStatistics(
        path=path,
        size=size,
        values=frozenset(pixels.get_values(keys)) if len(keys) <= MAX_VALUE_COUNT and not pixels.is_jpeg else None,
        # All the levels if they could be class ids, and otherwise enough to show that they are not.
        channels=tuple(frozenset(map(int, np.unique(c)[-MAX_VALUE_COUNT - 1 :])) for c in (*channels, alpha_levels)),
        transparency=transparency,
        transparent_zero=pixels.get_values(np.array([0]))[0] if is_zero_transparent else None,
        tones=tones,
        white_fraction=white_fraction,
        is_jpeg=pixels.is_jpeg,
        has_16bit_colour=pixels.stored.ndim == 3 and pixels.stored.dtype != np.uint8,
    )


def _has_third_tone(brightness: np.ndarray, is_jpeg: bool) -> bool:
    """Whether the levels between black and white mark a region, and are not noise from smoothing or compression."""
    levels = find_unique_values(brightness)
    is_soft = is_jpeg or ((levels >= NEAR_BLACK) & (levels < 255)).any()
    low, high = (NEAR_BLACK, _NEAR_WHITE) if is_soft else (1, NEAR_BLACK)  # Greys, or small ids beside 0 and 255.
    is_between = (brightness >= low) & (brightness < high)
    if not (fraction := is_between.mean()):
        return False
    is_uniform = fraction > _MAX_NOISE_FRACTION and len(find_unique_values(brightness[is_between])) <= 2
    if fraction > _MAX_EDGE_FRACTION or is_uniform:
        return True
    if is_soft:
        is_flat = cv2.morphologyEx(brightness, cv2.MORPH_GRADIENT, _KERNEL) <= _MAX_FLAT_RANGE
        return bool(levels[-1] < _MIN_PEAK_BRIGHTNESS or np.count_nonzero(is_between & is_flat) > _MAX_SPECK_PIXELS)
    is_beside_white = cv2.dilate(brightness, _KERNEL) == 255
    _, _, regions, _ = cv2.connectedComponentsWithStats((is_between & ~is_beside_white).astype(np.uint8))
    return bool((regions[1:, cv2.CC_STAT_AREA] > _MAX_SPECK_PIXELS).any())
