"""Checks a set of images from per-image statistics: for an ambiguous bit depth, and for files not to adapt on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..io.near_duplicates import compute_thumbnail, select_colour_bands
from ..utils.errors import InputError, format_truncated_list
from ..utils.virtual_paths import Window
from . import appearance

# Runs store these reasons.
BLANK, MASK, OUTLIER = 'blank', 'a mask', 'far from the rest in brightness or contrast'

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MAX_BLANK_CONTRAST = 2  # Of 255.
# Differences between neighbours, of 255. Less is sensor noise, and more is a lost signal: uniform noise has 75.
_MIN_TEXTURE, _MAX_TEXTURE = 6, 64
_MIN_ID_CONTRAST = 0.9  # A mask of small ids looks blank, but its regions differ by at least 1.
# An outlier adds as much to the pooled variance as a quarter of the set would, and as 10 typical images.
# A day scene among the demo's night scenes adds at least as much as 12 of them.
_OUTLIER_SET_FRACTION, _OUTLIER_IMAGE_COUNT = 0.25, 10


@dataclass(frozen=True, eq=False, slots=True)
class ImageStatistics:
    """The statistics of one image. `appearance` defines the fields from ``quantiles`` to ``is_mask_like``."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    thumbnail: np.ndarray
    quantiles: np.ndarray
    peak: float
    noise: float
    contrast: float
    is_mask_like: bool
    is_georeferenced: bool = False
    valid_fraction: float = 1.0
    valid_grid: np.ndarray | None = None  # A large raster's validity mask, subsampled with one stride for both axes.

    def may_have_data(self, window: Window) -> bool:
        """Return False if all samples of ``valid_grid`` in and around ``window`` are no-data."""
        if self.valid_grid is None:
            return True
        stride = math.ceil(max(self.shape[:2]) / max(self.valid_grid.shape))
        rows, columns = (slice(axis.start // stride, axis.stop // stride + 1) for axis in window.slices)
        return bool(self.valid_grid[rows, columns].any())


def compute_image_statistics(path: str | Path, pixels: np.ndarray) -> ImageStatistics:
    """Measure an (H, W) or (H, W, C) array of any numeric dtype."""
    sample = appearance.sample_pixels(select_colour_bands(pixels))
    noise = appearance.compute_noise(sample)
    return ImageStatistics(
        path=Path(path),
        shape=pixels.shape,
        dtype=pixels.dtype,
        thumbnail=compute_thumbnail(pixels),
        quantiles=appearance.compute_quantiles(sample),
        peak=appearance.compute_peak(sample),
        noise=noise,
        contrast=appearance.compute_contrast(sample, noise),
        is_mask_like=appearance.is_mask_like(sample),
    )


def check_bit_depth(statistics: Sequence[ImageStatistics]) -> None:
    """Raise an `InputError` for uint16 images whose values fit fewer than 16 bits, so that their range is ambiguous.

    Masks and blank images are exempt if there are other images.
    """
    depths = {image: next((bits for bits in _BIT_DEPTHS if image.peak < 2**bits), 16) for image in statistics}
    informative = [image for image in statistics if not (image.is_mask_like or _is_blank(image, depths[image]))]
    images = [image for image in informative or statistics if image.dtype == np.uint16]
    if ambiguous := [image.path for image in images if depths[image] < 16 and image.quantiles.any()]:
        bits = max(map(depths.__getitem__, images))
        raise InputError(
            f'The bit depth of {format_truncated_list(ambiguous)} is ambiguous: the 16-bit values also fit 14 bits or '
            f'fewer, and no depth is declared. Give the values of black and white, such as --range 0 {2**bits - 1} for '
            f'{bits}-bit data. Images of different depths need separate runs.'
        )


def _get_8bit_divisor(image: ImageStatistics, bits: int) -> int | None:
    """Return the divisor that maps the image's values to 0-255, or None if its dtype has no known range."""
    return 1 if image.dtype == np.uint8 else 2 ** (bits - 8) if image.dtype == np.uint16 else None


def _is_blank(image: ImageStatistics, bits: int) -> bool:
    divisor = _get_8bit_divisor(image, bits)
    if divisor is None:
        return image.contrast == image.noise == 0
    is_saturated = image.quantiles.min() >= 255 * divisor
    has_texture = _MIN_TEXTURE <= image.noise / divisor <= _MAX_TEXTURE
    return is_saturated or (image.contrast < _MAX_BLANK_CONTRAST * divisor and not has_texture)


def _scale_quantiles(image: ImageStatistics, bits: int) -> np.ndarray:
    divisor, quantiles = _get_8bit_divisor(image, bits), image.quantiles.astype(np.float64)
    return quantiles if divisor is None else (quantiles / divisor).clip(max=255)


def _find_outliers(images: Sequence[ImageStatistics], bits: int) -> list[ImageStatistics]:
    """Return the images that would dominate pooled norm statistics: at most a fifth of the set, or one of four."""
    if len(images) < 4:
        return []
    quantiles = np.stack([_scale_quantiles(image, bits) for image in images])  # (N, 3, 32)
    median_colour = np.median(quantiles.mean(2, keepdims=True), axis=0)
    variances = ((quantiles - median_colour) ** 2).mean((1, 2))
    threshold = max(_OUTLIER_SET_FRACTION * len(images), _OUTLIER_IMAGE_COUNT) * np.median(variances)
    outliers = [image for image, variance in zip(images, variances, strict=True) if variance > threshold]
    return outliers if len(outliers) <= max(len(images) // 5, 1) else []


def find_unsuitable_images(statistics: Sequence[ImageStatistics], bits: int = 16) -> dict[Path, str]:
    """Return the reason for each file that adaptation should exclude, in input order. That may be every file."""
    reasons = {image.path: BLANK for image in statistics if _is_blank(image, bits)}
    # If there are no other images, those with constant regions are the user's data.
    if any(not image.is_mask_like and image.path not in reasons for image in statistics):
        masks = [image for image in statistics if image.is_mask_like]
        reasons |= {mask.path: MASK for mask in masks if mask.path not in reasons or mask.contrast > _MIN_ID_CONTRAST}
    remaining = [image for image in statistics if image.path not in reasons]
    reasons |= {image.path: OUTLIER for image in _find_outliers(remaining, bits)}
    return {image.path: reasons[image.path] for image in statistics if image.path in reasons}
