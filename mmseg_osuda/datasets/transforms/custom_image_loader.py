"""Tiles of images that need a config's custom loader."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmseg.registry import TRANSFORMS

from ...io.rasters import ArrayRaster, Raster
from .raster_loader import RasterLoader, convert_for_display
from .tracked_compose import build_transform, run_image_loader


@TRANSFORMS.register_module()
class LoadCustomTiles(RasterLoader):
    """Crops tiles from the image that the transform ``loader`` returns. See `LoadRasterImage` for ``shown_range``."""

    def __init__(self, loader: dict, shown_range: Sequence[float] | None = None) -> None:
        self._loader, self.shown_range, self.cache_key = build_transform(loader), shown_range, repr(loader)

    def open(self, path: Path) -> Raster:
        return ArrayRaster(run_image_loader(self._loader, path)['img'])

    def convert_pixels(self, pixels: np.ndarray, path: str) -> dict:
        size = pixels.shape[:2]
        return dict(img=pixels, photo=convert_for_display(pixels, self.shown_range), img_shape=size, ori_shape=size)
