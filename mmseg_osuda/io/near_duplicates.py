"""Detects copies and near-identical frames, so that a hold-out set is not trained on."""

from collections.abc import Sequence

import cv2
import numpy as np

_SIDE = 32
# Larger images are subsampled first. A thumbnail pixel still averages at least 12 x 12 samples.
_SAMPLED_SIDE = 12 * _SIDE
# A band-pass filter, in thumbnail pixels. The fine blur tolerates small shifts. Structure above the coarse one, such
# as a bright sky over a dark road, is common to all images of a domain.
_FINE_SIGMA, _COARSE_SIGMA = 0.7, 1.2
# The response is divided by its local magnitude, so that no single strong edge dominates.
_NORMALISATION_SIGMA = 1.5
# Added to that magnitude, as a fraction of the image's RMS, so that noise on a uniform background is not amplified.
_MIN_MAGNITUDE_FRACTION = 0.1
# The border has less weight: it holds what distinct images share, such as a retina's outline, and a shift changes it.
_RADII = np.hypot(*(np.indices((_SIDE, _SIDE)) - (_SIDE - 1) / 2))
_WEIGHTS = np.interp(_RADII, [9, 14], [1, 0.2])
# In thumbnail pixels, of which one is two pixels of a 64-pixel image.
_SHIFTS = np.linspace(-1, 1, 7).tolist()
# Distinct retinas correlate by up to 0.82. A small image and its copy shifted by two pixels rarely fall below 0.87.
_MIN_CORRELATION = 0.85


def select_colour_bands(pixels: np.ndarray) -> np.ndarray:
    """Return an (H, W, 1) view of grey pixels, with or without alpha, or an (H, W, 3) view of the first bands."""
    pixels = np.atleast_3d(pixels)
    return pixels[..., :1] if pixels.shape[2] < 3 else pixels[..., :3]


def _subsample_grey(pixels: np.ndarray) -> np.ndarray:
    row_stride, column_stride = (max(1, side // _SAMPLED_SIDE) for side in pixels.shape[:2])
    bands = np.moveaxis(select_colour_bands(pixels)[::row_stride, ::column_stride], 2, 0).astype(np.float64, order='C')
    return np.nan_to_num(bands.mean(0), copy=False, posinf=0, neginf=0)


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def compute_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return the (32, 32) int8 local detail of an (H, W) or (H, W, C) image, invariant to size and brightness."""
    grey = _subsample_grey(pixels)
    resized = cv2.resize(grey - grey.min(), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    detail = _blur_image(resized, _FINE_SIGMA) - _blur_image(resized, _COARSE_SIGMA)
    if not detail.any():
        return np.zeros((_SIDE, _SIDE), np.int8)
    magnitude = np.sqrt(_blur_image(detail**2, _NORMALISATION_SIGMA))
    normalised = _WEIGHTS * detail / (magnitude + _MIN_MAGNITUDE_FRACTION * np.sqrt(np.mean(detail**2)))
    return (normalised / np.abs(normalised).max() * np.iinfo(np.int8).max).round().astype(np.int8)


def _to_unit_vectors(thumbnails: np.ndarray) -> np.ndarray:
    vectors = thumbnails.reshape(-1, _SIDE * _SIDE).astype(np.float32)
    vectors /= np.sqrt(np.einsum('ij,ij->i', vectors, vectors)).clip(min=1)[:, None]
    return vectors


def find_near_duplicates(query: np.ndarray, thumbnails: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """Return the (N,) mask of the ``thumbnails`` that correlate with the thumbnail ``query`` at some small shift."""
    stack = np.asarray(thumbnails).reshape(-1, _SIDE, _SIDE)
    if not query.any():  # A constant image correlates with nothing, not even its copy.
        return np.count_nonzero(stack, axis=(1, 2)) == 0
    image, centre = query.astype(np.float32), (_SIDE - 1) / 2
    shifted = [cv2.getRectSubPix(image, (_SIDE, _SIDE), (centre + x, centre + y)) for x in _SHIFTS for y in _SHIFTS]
    return (_to_unit_vectors(stack) @ _to_unit_vectors(np.stack(shifted)).T).max(1) >= _MIN_CORRELATION
