"""Decodes a mask file into the values that it stores, without interpreting them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags

from ...io.geotiff import is_georeferenced, open_dataset, read_colour_table
from ...io.image_files import apply_exif_orientation, open_image, read_pixels
from ...utils.errors import InputError
from ...utils.virtual_paths import Window, split_tile_path

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
RED, ALPHA = 0, 3  # Channels are numbered R, G, B, A.
MID_GREY = 128
MAX_VALUE_COUNT = 256
_KEY_SHIFTS = (32, 16, 0)  # Of R, G and B in a colour's key.
_MAX_HARD_ALPHA_LEVELS = 8  # With more levels, the edges fade out.

Colour = tuple[int, ...]


class StoredValue(NamedTuple):
    """What a pixel holds: a number, a colour or, in a palette file, both."""

    number: int | None
    colour: Colour | None = None


def find_unique_values(array: np.ndarray) -> np.ndarray:
    """Return ``np.unique(array)``, faster for a label's long runs of one value."""
    flat = array.ravel()
    return np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]]))


@dataclass(frozen=True)
class MaskPixels:
    """A mask's content, oriented as a viewer displays it.

    Args:
        stored: (H, W) numbers, or (H, W, 3) RGB.
        palette: (256, 3) colours of the numbers, in a palette file.
        alpha: (H, W) uint8, in a file with any form of transparency.
        no_data: (H, W) bool, if the file declares any. Those pixels repeat the first valid pixel's value.
    """

    stored: np.ndarray
    palette: np.ndarray | None = None
    alpha: np.ndarray | None = None
    is_jpeg: bool = False
    no_data: np.ndarray | None = None

    def compute_keys(self) -> np.ndarray:
        """Return (H, W) integers, one for each value."""
        if self.stored.ndim == 2:
            return self.stored
        keys = np.zeros(self.stored.shape[:2], np.int64)
        for channel, shift in enumerate(_KEY_SHIFTS):
            keys |= self.stored[..., channel].astype(np.int64) << shift
        return keys

    def get_colours(self, keys: np.ndarray) -> np.ndarray | None:
        """Return the (N, 3) RGB of (N,) keys; None for a file of bare numbers."""
        if self.stored.ndim == 3:
            return (keys[:, None] >> np.array(_KEY_SHIFTS)) & 0xFFFF
        return None if self.palette is None else self.palette[keys]

    def get_values(self, keys: np.ndarray) -> list[StoredValue]:
        colours = self.get_colours(keys)
        if colours is None:
            return [StoredValue(int(key)) for key in keys]
        numbers = [None] * len(keys) if self.palette is None else keys.tolist()
        return list(map(StoredValue, numbers, map(tuple, colours.tolist())))

    def find_transparent(self) -> np.ndarray:
        """Return (H, W) bool. A uniform tint is not transparent, but the fainter half of a soft edge is."""
        if self.alpha is None:
            return np.zeros(self.stored.shape[:2], bool)
        levels = find_unique_values(self.alpha)
        return self.alpha < levels[-1] / 2 if len(levels) > _MAX_HARD_ALPHA_LEVELS else self.alpha == 0

    def apply_palette(self) -> np.ndarray:
        return self.stored if self.palette is None else self.palette[self.stored]

    def select_channel(self, index: int) -> 'MaskPixels':
        """Return one channel as a mask of numbers. A mask that is one already is unchanged."""
        if index == ALPHA and self.alpha is not None:
            return MaskPixels(self.alpha)
        colours = self.apply_palette()
        return self if index == ALPHA or colours.ndim == 2 else replace(self, stored=colours[..., index], palette=None)

    def compute_brightness(self) -> np.ndarray:
        """Return (H, W) uint8, from black to white."""
        colours = self.apply_palette()
        if colours.dtype == bool:
            return colours.astype(np.uint8) * 255
        colours = (colours >> 8 if colours.max() > 255 else colours).clip(0, 255).astype(np.uint8)
        return colours if colours.ndim == 2 else cv2.cvtColor(colours, cv2.COLOR_RGB2GRAY)


def read_mask_pixels(path: str | Path) -> MaskPixels:
    """Read a file, or a tile of a georeferenced one."""
    file, window = split_tile_path(path)
    if is_georeferenced(file) or _requires_gdal(file):
        return _read_with_gdal(file, window)
    with open_image(path) as opened:
        is_jpeg = opened.format in ('JPEG', 'MPO')
        if opened.mode == 'RGB' and not opened.has_transparency_data:
            return MaskPixels(_remove_padding_bits(read_pixels(path)[..., :3]), is_jpeg=is_jpeg)
        image = apply_exif_orientation(opened)
        if image.mode in ('RGB', 'RGBA'):  # Pillow keeps only the high byte of 16-bit colours.
            stored = np.atleast_3d(read_pixels(path))
            stored = stored[..., :3] if stored.shape[2] >= 3 else stored[..., 0]
        elif image.mode in ('PA', 'LA') or len(image.getbands()) == 1:
            stored = _convert_to_integers(np.atleast_3d(np.asarray(image))[..., 0], path)
        else:
            stored = np.asarray(image.convert('RGB'))
        return MaskPixels(_remove_padding_bits(stored), _read_palette(image), _read_alpha(image, stored), is_jpeg)


def _requires_gdal(file: Path) -> bool:
    """Pillow reads no VRT, no no-data value and no 64-bit TIFF, and it scales 2-bit and 4-bit ids to 255."""
    if file.suffix.lower() not in ('.tif', '.tiff'):
        return file.suffix.lower() in ('.vrt', '.img')
    with open_dataset(file) as dataset:
        bit_count = dataset.tags(1, 'IMAGE_STRUCTURE').get('NBITS', '1')
        return dataset.nodata is not None or dataset.dtypes[0].endswith('64') or bit_count != '1'


def _read_with_gdal(file: Path, window: Window | None) -> MaskPixels:
    ranges = window and tuple((part.start, part.stop) for part in window.slices)
    with open_dataset(file) as dataset:
        bands, palette, is_jpeg = dataset.read(window=ranges), read_colour_table(dataset), dataset.driver == 'JPEG'
        has_alpha = dataset.colorinterp[-1] == ColorInterp.alpha and bands.dtype == np.uint8
        no_data = np.isnan(bands).any(axis=0) if bands.dtype.kind == 'f' else np.zeros(bands.shape[1:], bool)
        if {MaskFlags.all_valid, MaskFlags.alpha}.isdisjoint(dataset.mask_flag_enums[0]):
            no_data |= dataset.dataset_mask(window=ranges) == 0
    if no_data.any():
        bands = np.where(no_data, np.nan_to_num(bands.reshape(len(bands), -1)[:, no_data.argmin(), None, None]), bands)
    stored = bands[0] if len(bands) < 3 else np.moveaxis(bands[:3], 0, 2)
    stored = np.zeros(stored.shape, np.uint8) if no_data.all() else _convert_to_integers(stored, file)
    return MaskPixels(stored, palette, bands[-1] if has_alpha else None, is_jpeg, no_data if no_data.any() else None)


def _remove_padding_bits(stored: np.ndarray) -> np.ndarray:
    """Return 8-bit colours if the 16-bit ones are only those widened."""
    if stored.ndim == 2 or stored.dtype != np.uint16:
        return stored
    high, low = stored >> 8, stored & 0xFF
    return high.astype(np.uint8) if not low.any() or np.array_equal(high, low) else stored


def _convert_to_integers(numbers: np.ndarray, path: str | Path) -> np.ndarray:
    if numbers.dtype.kind in 'biu':
        return numbers
    if numbers.dtype.kind != 'f' or not np.isfinite(numbers).all() or (numbers % 1).any():
        raise InputError(f'{path} does not hold class ids. Save one integer for each pixel.')
    return numbers.astype(np.int64)


def _read_palette(image: Image.Image) -> np.ndarray | None:
    components = image.getpalette() if image.mode in ('P', 'PA') else None
    if not components:
        return None
    palette = np.zeros((MAX_VALUE_COUNT, 3), np.uint8)
    palette.flat[: len(components)] = components
    return palette


def _read_alpha(image: Image.Image, stored: np.ndarray) -> np.ndarray | None:
    if not image.has_transparency_data:
        return None
    if 'A' in image.getbands():
        return np.asarray(image.getchannel('A'))
    if image.mode == 'P' or 'transparency' not in image.info:
        return np.asarray(image.convert('RGBA').getchannel('A'))
    is_transparent = np.atleast_3d(stored == np.array(image.info['transparency']).astype(stored.dtype)).all(axis=2)
    return np.where(is_transparent, 0, 255).astype(np.uint8)
