"""The transforms that load and rescale an image with any bands."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from ...io.decode_options import DecodeOptions, ValueRange
from ...io.image_files import open_raster
from ...io.rasters import Raster, create_array_raster
from ...io.video import read_frame
from ...utils.errors import InputError, check_choice
from ...utils.virtual_paths import parse_frame_index
from .raster_loader import RasterLoader, convert_for_display

MAX_COLOUR_BANDS = 4  # RGBA. It is also the limit of OpenCV's area interpolation.
_SUGGESTED_QUANTILES = (0.02, 0.98)


@TRANSFORMS.register_module()
class LoadRasterImage(RasterLoader):
    """``LoadImageFromFile`` for images, rasters, tiles and video frames. An unusable file raises an `InputError`.

    Args:
        color_type: ``'unchanged'`` keeps the stored values and bands.
        bits: Otherwise, the bit depth of uint16 data that has no other range. Higher values become white.
        channels: With ``'unchanged'``, the model's channel count. If that is 1 or 3, 8-bit data is converted to it.
        channel_order: The order of the first three channels.
        bands: The bands to read, numbered from 1, in the order of a file that the model takes.
        value_range: The values that become 0 and 255.
        shown_range: The range of the display image of data that is not 8-bit. The default is the image's range.
        nodata: The no-data value, in place of the one that the file declares.
        dtype_ranges: The default ``value_range`` for each dtype name.
    """

    def __init__(
        self,
        to_float32: bool = False,
        color_type: Literal['color', 'grayscale', 'unchanged'] = 'color',
        bits: int = 16,
        channels: int | None = None,
        channel_order: Literal['bgr', 'rgb'] = 'bgr',
        bands: Sequence[int] = (),
        value_range: ValueRange | None = None,
        shown_range: ValueRange | None = None,
        nodata: float | None = None,
        dtype_ranges: Mapping[str, ValueRange] | None = None,
    ) -> None:
        check_choice('color_type', color_type, ('color', 'grayscale', 'unchanged'))
        self.to_float32, self.bits, self.channel_order, self.shown_range = to_float32, bits, channel_order, shown_range
        self.channels = dict(color=3, grayscale=1).get(color_type, channels)
        self.options = DecodeOptions(
            tuple(bands), nodata, value_range, dtype_ranges or {}, color_type != 'unchanged', channels
        )
        self.cache_key = repr(self.options)

    def open(self, path: Path) -> Raster:
        if (index := parse_frame_index(path)) is None:
            return open_raster(path, self.options)
        return create_array_raster(read_frame(path.parent, index), self.options, path)

    def open_array(self, pixels: np.ndarray) -> Raster:
        """Return an (H, W) or (H, W, C) array as `open` would return a file with these pixels."""
        return create_array_raster(pixels, self.options)

    def convert_pixels(self, pixels: np.ndarray, path: str) -> dict:
        is_convertible = pixels.dtype == np.uint8 and np.atleast_3d(pixels).shape[2] <= MAX_COLOUR_BANDS
        if self.options.is_colour or (is_convertible and self.channels in (1, 3)):
            display_image = _convert_to_bgr8(pixels, self.bits, path)
            image = cv2.cvtColor(display_image, cv2.COLOR_BGR2GRAY) if self.channels == 1 else display_image
            results = dict(photo=display_image)
        else:
            image = _swap_red_and_blue(pixels)
            results = dict(photo=convert_for_display(image, self.shown_range)) if self.shown_range else {}
        if self.channel_order == 'rgb':
            image, results = _swap_red_and_blue(image), dict(photo=get_display_image(dict(results, img=image)))
        if self.to_float32:
            image = image.astype(np.float32)
        return dict(results, img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2])


def _convert_to_bgr8(pixels: np.ndarray, bits: int, path: str) -> np.ndarray:
    """Convert grey or RGB pixels to (H, W, 3) uint8 BGR. Alpha is dropped, as in MMSeg."""
    if pixels.dtype not in (np.uint8, np.uint16):
        low, high = np.quantile(np.nan_to_num(pixels.astype(np.float32)), _SUGGESTED_QUANTILES)
        raise InputError(
            f'{path} has {pixels.dtype} pixels, whose range is unknown. Give the values of black and white, '
            f'such as with --range {low:.6g} {high:.6g}.'
        )
    bands = np.atleast_3d(pixels if pixels.dtype == np.uint8 else (pixels >> (bits - 8)).clip(max=255).astype(np.uint8))
    if bands.shape[2] < 3:
        return cv2.cvtColor(bands[..., :1], cv2.COLOR_GRAY2BGR)
    return cv2.cvtColor(bands, cv2.COLOR_RGB2BGR if bands.shape[2] == 3 else cv2.COLOR_RGBA2BGR)


def _swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    if image.ndim < 3 or image.shape[2] < 3:
        return image
    return np.take(image, [2, 1, 0, *range(3, image.shape[2])], axis=2)


def get_display_image(results: Mapping[str, Any]) -> np.ndarray:
    """Return any loader's results as an (H, W, 3) uint8 BGR image, for overlays and for the encoder."""
    return results['photo'] if 'photo' in results else convert_for_display(results['img'])


@TRANSFORMS.register_module()
class RescaleBands(BaseTransform):
    """``Resize`` by ``scale_factor`` for the band counts and dtypes that OpenCV cannot resize."""

    def __init__(self, scale_factor: float, interpolation: str = 'bilinear') -> None:
        self.scale_factor, self.interpolation = scale_factor, interpolation

    def transform(self, results: dict) -> dict:
        image = results['img']
        bands = [
            mmcv.imrescale(band.astype(np.float32), self.scale_factor, interpolation=self.interpolation)
            for band in np.moveaxis(np.atleast_3d(image), 2, 0)
        ]
        resized = np.dstack(bands) if image.ndim == 3 else bands[0]
        resized = (resized if image.dtype.kind == 'f' else resized.round()).astype(image.dtype)
        return dict(results, img=resized, img_shape=resized.shape[:2])
