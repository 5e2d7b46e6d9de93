"""The interface for windowed reads from a file, a video frame or an array."""

import math
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from scipy.ndimage import distance_transform_edt

from ..utils.virtual_paths import Window
from .decode_options import DEFAULT_DECODE_OPTIONS, RGB_NAMES, DecodeOptions

_ROWS_PER_READ = 512
_ARRAY_BAND_NAMES = {2: ('gray', 'alpha'), 4: (*RGB_NAMES, 'alpha')}


class Raster(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Height and width."""

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (H, W) or (H, W, C) pixels and, if any is no-data, the (H, W) mask of the valid ones."""


class ArrayRaster(NamedTuple):
    pixels: np.ndarray
    valid: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[:2]

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        valid = None if self.valid is None else self.valid[window.slices]
        return self.pixels[window.slices], None if valid is None or valid.all() else valid


def create_array_raster(
    pixels: np.ndarray, options: DecodeOptions = DEFAULT_DECODE_OPTIONS, path: str | Path = 'The array'
) -> ArrayRaster:
    """Decode grey or RGB ``pixels``, with or without alpha, or other bands. A masked array's mask is no-data."""
    bands = np.atleast_3d(pixels)
    band_count = bands.shape[2]
    indices = options.select_bands(_ARRAY_BAND_NAMES.get(band_count, ('undefined',) * band_count), path)
    if indices != list(range(band_count)):
        bands = bands.take(indices, axis=2)
    valid = options.find_valid_pixels(np.ma.getdata(bands))
    if np.ma.is_masked(bands):
        valid = np.logical_and(~np.ma.getmaskarray(bands).any(2), True if valid is None else valid)
    return ArrayRaster(options.convert_values(np.ma.getdata(bands)), valid)


def get_full_window(raster: Raster) -> Window:
    return Window(0, 0, *raster.shape)


def list_row_windows(shape: tuple[int, ...], row_count: int = _ROWS_PER_READ) -> list[Window]:
    height, width = shape[:2]
    return [Window(top, 0, min(row_count, height - top), width) for top in range(0, height, row_count)]


def read_subsampled(raster: Raster, max_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Decode all of ``raster``, and return a grid of at most ``max_side`` pixels a side with its validity mask."""
    stride = math.ceil(max(raster.shape) / max_side)
    samples, masks = [], []
    for window in list_row_windows(raster.shape, stride * math.ceil(_ROWS_PER_READ / stride)):
        pixels, valid = raster.read(window)
        samples.append(pixels[::stride, ::stride].copy())
        masks.append(np.ones(samples[-1].shape[:2], bool) if valid is None else valid[::stride, ::stride].copy())
    return np.concatenate(samples), np.concatenate(masks)


def fill_nodata(pixels: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Reflect the valid pixels into the no-data area, so that a model sees no false edge or colour at its border."""
    if valid is None or valid.all():
        return pixels
    if not valid.any():
        return np.zeros_like(pixels)
    invalid = np.array(np.nonzero(~valid))
    nearest = distance_transform_edt(~valid, return_distances=False, return_indices=True)[:, ~valid]
    reflected = (2 * nearest - invalid).clip(0, np.array(valid.shape)[:, None] - 1)
    pixels = pixels.copy()
    pixels[~valid] = pixels[tuple(np.where(valid[tuple(reflected)], reflected, nearest))]
    return pixels
