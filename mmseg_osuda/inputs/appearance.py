"""Measures one image from a sample of its pixels, in the units of its values."""

import math
from typing import NamedTuple

import cv2
import numpy as np

_SAMPLED_SIDE = 192
_QUANTILE_COUNT = 32
_UINT16_MAX = 2**16 - 1  # No-data or saturation, so it is no evidence of the bit depth.
_PEAK_QUANTILE = 0.999

_CELLS_PER_SIDE = 16
_TIMESTAMP_ROWS = 4  # The rows of cells, at the top and at the bottom, in which cameras print the time.
# The fraction of cells that may deviate in a blank frame: in the central rows, and in all rows.
_MAX_CENTRAL_OUTLIERS, _MAX_TOTAL_OUTLIERS = 0.005, 0.2
# The largest deviation of a cell's mean that noise explains, in standard errors.
_MAX_NOISE_DEVIATION = 4

_COLOUR_KEY_WEIGHTS = np.array([1, 2.0**16, 2.0**32])
_MAX_MASK_COLOURS = 256
_MIN_FLAT_FRACTION = 0.75  # Of a mask's pixels, equal to a neighbour. Masks of thin lines have the lowest.
# A dark, strongly compressed image has flat regions too, but most differ from the next by one or two levels. Class ids
# may as well, but there are few of them, and few pixels lie on their edges.
_MAX_SMALL_DIFFERENCE, _MIN_STRONG_EDGE_FRACTION = 2, 0.35
_MAX_ID_COUNT, _MAX_ID_EDGE_FRACTION = 12, 0.1
# After JPEG or smoothing, a binary mask's values are within an eighth of its range of black or white, except at edges.
_BINARY_MARGIN, _MIN_BINARY_FRACTION = 1 / 8, 0.9


class PixelSample(NamedTuple):
    """(h, w, 1 or 3) float64 pixels on a regular grid, and their direct neighbours in the full image."""

    centre: np.ndarray
    right: np.ndarray
    below: np.ndarray

    def remove_hot_pixels(self) -> np.ndarray:
        """Return the median of each pixel and its two neighbours, which preserves thin lines."""
        return np.clip(self.centre, np.minimum(self.right, self.below), np.maximum(self.right, self.below))


def sample_pixels(bands: np.ndarray) -> PixelSample:
    height, width = bands.shape[:2]
    # The last row and column lack a neighbour, so they are sampled only if there is no other.
    rows, columns = (np.arange(0, max(side - 1, 1), math.ceil(side / _SAMPLED_SIDE)) for side in (height, width))

    def sample_grid(row_offset: int, column_offset: int) -> np.ndarray:
        values = bands[np.ix_((rows + row_offset).clip(max=height - 1), (columns + column_offset).clip(max=width - 1))]
        return np.nan_to_num(values.astype(np.float64), copy=False, posinf=0, neginf=0)

    return PixelSample(sample_grid(0, 0), sample_grid(0, 1), sample_grid(1, 0))


def compute_quantiles(sample: PixelSample) -> np.ndarray:
    """Return (3, 32) float32 means of equal parts of each band's sorted values."""
    ordered = np.sort(sample.centre.reshape(-1, sample.centre.shape[2]).T)
    quantiles = cv2.resize(ordered, (_QUANTILE_COUNT, len(ordered)), interpolation=cv2.INTER_AREA)
    return np.broadcast_to(quantiles, (3, _QUANTILE_COUNT)).astype(np.float32)


def compute_peak(sample: PixelSample) -> float:
    """Return the highest value, excluding hot pixels, whose neighbours are darker, and 65535."""
    minima = np.minimum.reduce(sample)
    measurements = minima[minima != _UINT16_MAX]
    return float(np.quantile(measurements, _PEAK_QUANTILE)) if measurements.size else 0.0


def compute_noise(sample: PixelSample) -> float:
    """Return the median difference between neighbours. For Gaussian noise it approximates the standard deviation."""
    return float(np.median(np.abs(sample.centre - sample.right)))


def compute_contrast(sample: PixelSample, noise: float) -> float:
    """Return the deviation of regions from the image's median, beyond what ``noise`` or a timestamp explains."""
    if sample.centre.min() == sample.centre.max():
        return 0.0
    height, width = sample.centre.shape[:2]
    pixels = sample.remove_hot_pixels()
    cells = np.atleast_3d(cv2.resize(pixels - pixels[0, 0], (_CELLS_PER_SIDE,) * 2, interpolation=cv2.INTER_AREA))
    deviations = np.abs(cells - np.median(cells, axis=(0, 1))).max(2)
    central_deviation = np.quantile(deviations[_TIMESTAMP_ROWS:-_TIMESTAMP_ROWS], 1 - _MAX_CENTRAL_OUTLIERS)
    total_deviation = np.quantile(deviations, 1 - _MAX_TOTAL_OUTLIERS)
    standard_error = noise / math.sqrt(height * width / _CELLS_PER_SIDE**2)
    return max(float(max(central_deviation, total_deviation) - _MAX_NOISE_DEVIATION * standard_error), 0.0)


def is_mask_like(sample: PixelSample) -> bool:
    """Return whether the image consists of two or more regions of constant colour."""
    return sample.centre.min() < sample.centre.max() and (_is_piecewise_constant(sample) or _is_nearly_binary(sample))


def _is_piecewise_constant(sample: PixelSample) -> bool:
    differences = np.stack([np.abs(sample.centre - other).max(2).ravel() for other in (sample.right, sample.below)])
    is_flat = (differences == 0).any(0)
    if is_flat.mean() < _MIN_FLAT_FRACTION:
        return False
    keys = sample.centre @ _COLOUR_KEY_WEIGHTS[: sample.centre.shape[2]]
    _, colour_indices, counts = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    # A photograph can have a flat background too, such as the black around stained cells.
    is_foreground = colour_indices != counts.argmax()
    if not 2 <= len(counts) <= _MAX_MASK_COLOURS or is_flat[is_foreground].mean() < _MIN_FLAT_FRACTION:
        return False
    edge_fraction, strong_fraction = (differences > 0).mean(), (differences > _MAX_SMALL_DIFFERENCE).mean()
    has_few_ids = len(counts) <= _MAX_ID_COUNT and edge_fraction < _MAX_ID_EDGE_FRACTION
    return bool(has_few_ids or strong_fraction > _MIN_STRONG_EDGE_FRACTION * edge_fraction)


def _is_nearly_binary(sample: PixelSample) -> bool:
    pixels = sample.remove_hot_pixels()
    if (maximum := pixels.max()) <= 0:
        return False
    is_black, is_white = pixels.max(2) <= _BINARY_MARGIN * maximum, pixels.min(2) >= (1 - _BINARY_MARGIN) * maximum
    is_grey = ~(is_black | is_white)
    # Bright spots on black, or dark ones on white, fade out, so they have more grey pixels than saturated ones.
    return bool(is_grey.mean() <= 1 - _MIN_BINARY_FRACTION and is_grey.sum() < min(is_black.sum(), is_white.sum()))
