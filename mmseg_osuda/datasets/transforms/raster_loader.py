"""The base class of the loaders that read tiles, and the display image that they add to the results."""

from collections.abc import Hashable
from pathlib import Path

import numpy as np
from mmcv.transforms import BaseTransform

from ...io import tile_cache
from ...io.decode_options import ValueRange, rescale_to_uint8
from ...io.image_files import MAX_PIXELS
from ...io.rasters import ArrayRaster, Raster, fill_nodata, get_full_window
from ...utils.errors import InputError
from ...utils.virtual_paths import split_tile_path

# Data that is not 8-bit is displayed between these quantiles.
_DISPLAY_QUANTILES = (0.01, 0.99)


def convert_for_display(image: np.ndarray, value_range: ValueRange | None = None) -> np.ndarray:
    """Return the first three channels, or the first, as (H, W, 3) uint8. Values beyond 0-255 are rescaled."""
    bands = np.atleast_3d(image)
    bands = np.nan_to_num(bands[..., :3] if bands.shape[2] >= 3 else bands[..., :1].repeat(3, 2))
    low, high = value_range or (bands.min(), bands.max())
    if not (bands.dtype == np.uint8 or (low >= 0 and 1 < high <= 255)):
        bands = rescale_to_uint8(bands, value_range or np.quantile(bands, _DISPLAY_QUANTILES).tolist())
    return np.ascontiguousarray(bands if bands.dtype == np.uint8 else bands.clip(0, 255), np.uint8)


class RasterLoader(BaseTransform):
    """Loads an image or a tile. No-data pixels are filled, and the results' ``valid`` then marks the others.

    Attributes:
        cache_key: Identifies the settings that change the result of `open`.
    """

    cache_key: Hashable = None

    def open(self, path: Path) -> Raster:
        raise NotImplementedError

    def convert_pixels(self, pixels: np.ndarray, path: str) -> dict:
        """Return the pipeline results for pixels that were read from the result of `open`."""
        raise NotImplementedError

    def build_results(self, pixels: np.ndarray, valid: np.ndarray | None, path: str | Path) -> dict:
        results = dict(self.convert_pixels(fill_nodata(pixels, valid), str(path)), img_path=str(path))
        return results if valid is None else dict(results, valid=valid)

    def open_sample(self, path: Path) -> Raster:
        """Open an image or a tile."""
        image_path, window = split_tile_path(path)
        if window is None:
            return self.open(image_path)

        def decode_tile() -> list[np.ndarray]:
            image_key = tile_cache.make_cache_key(image_path, self.cache_key)
            raster = tile_cache.latest_image.get(image_key, lambda: self.open(image_path))
            return [array for array in raster.read(window) if array is not None]

        return ArrayRaster(*tile_cache.get_or_load(tile_cache.make_cache_key(path, self.cache_key), decode_tile))

    def transform(self, results: dict) -> dict:
        return results | self.load_raster(self.open_sample(Path(results['img_path'])), results['img_path'])

    def load_raster(self, raster: Raster, path: str | Path) -> dict:
        """Return the pipeline results for all of ``raster``."""
        if raster.shape[0] * raster.shape[1] > MAX_PIXELS:
            raise InputError(f'{path} has over {MAX_PIXELS:,} pixels, too many without tiles. Give --scale a number.')
        return self.build_results(*raster.read(get_full_window(raster)), path)
