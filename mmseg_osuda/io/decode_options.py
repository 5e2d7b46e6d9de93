"""Selects an image's bands, finds its no-data pixels and maps its values to 8 bits, for files and arrays alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..utils.errors import InputError

ValueRange = Sequence[float]
RGB_NAMES = ('red', 'green', 'blue')


def rescale_to_uint8(pixels: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map ``value_range`` linearly to 0-255, and clip the values outside it."""
    low, high = map(float, value_range)
    scaled = (np.nan_to_num(pixels.astype(np.float32)) - low) * (255 / (high - low or 1))
    return scaled.clip(0, 255).round().astype(np.uint8)


@dataclass(frozen=True)
class DecodeOptions:
    """The settings that take precedence over what a file declares.

    Args:
        bands: The bands to read, numbered from 1.
        nodata: The no-data value.
        value_range: The values that become 0 and 255.
        dtype_ranges: The default ``value_range`` for each dtype name.
        is_colour: Whether the model takes 8-bit RGB or grey. Otherwise it takes the stored bands and values.
        channels: The number of stored bands that the model takes.
    """

    bands: tuple[int, ...] = ()
    nodata: float | None = None
    value_range: ValueRange | None = None
    dtype_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    is_colour: bool = False
    channels: int | None = None

    def select_bands(self, band_names: Sequence[str], path: str | Path) -> list[int]:
        """Return the indices of the bands to read, given each band's declared colour, such as 'red' or 'alpha'."""
        if self.bands:
            if max(self.bands) > len(band_names):
                raise InputError(f'{path} has {len(band_names)} band(s), so no band {max(self.bands)}. Change --bands.')
            return [band - 1 for band in self.bands]
        if not self.is_colour:
            return list(range(len(band_names)))
        if set(RGB_NAMES) <= set(band_names):
            return list(map(band_names.index, RGB_NAMES))
        indices = [index for index, name in enumerate(band_names) if name != 'alpha']
        if len(indices) not in (1, 3):
            raise InputError(
                f'{path} has {len(band_names)} bands, and does not declare which are red, green and blue. '
                'Name them with --bands, such as --bands 1 2 3, or name one band for grey.'
            )
        return indices

    def find_valid_pixels(self, bands: np.ndarray, declared_nodata: Sequence[float | None] = ()) -> np.ndarray | None:
        """Return the (H, W) mask of the finite pixels of (H, W, C) ``bands`` that are not no-data; None means all."""
        valid = np.isfinite(bands).all(2) if bands.dtype.kind == 'f' else None
        values = declared_nodata if self.nodata is None else [self.nodata] * bands.shape[2]
        matches = [bands[..., index] == value for index, value in enumerate(values) if value is not None]
        if not matches:
            return valid
        # A dark or bright pixel can have a value from 0 to 255 in some bands. No measurement has one such as -9999.
        is_nodata = np.all(matches, 0) if values[0] in range(256) else np.any(matches, 0)
        return ~is_nodata if valid is None else valid & ~is_nodata

    def get_value_range(self, dtype: np.dtype) -> ValueRange | None:
        """Return the range that is configured for ``dtype``. One that exceeds 0-255 does not apply to 8-bit data."""
        value_range = self.value_range or self.dtype_ranges.get(dtype.name)
        return (
            None if value_range and dtype == np.uint8 and (value_range[0] < 0 or value_range[1] > 255) else value_range
        )

    def convert_values(self, bands: np.ndarray, declared_max: int | None = None) -> np.ndarray:
        """Rescale (H, W, C) ``bands`` if their range is configured or declared. A single band is returned as (H, W)."""
        declared_range = (0, declared_max) if declared_max and self.is_colour else None
        if value_range := self.get_value_range(bands.dtype) or declared_range:
            bands = rescale_to_uint8(bands, value_range)
        return np.ascontiguousarray(bands[..., 0] if bands.shape[2] == 1 else bands)


DEFAULT_DECODE_OPTIONS = DecodeOptions()
