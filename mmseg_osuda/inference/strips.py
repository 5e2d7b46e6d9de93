"""An image's prediction as strips of rows: one for a small image, and one for each row of tiles of a large one."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from mmengine.device import get_device
from torch import Tensor

from ..datasets.transforms.loading import get_display_image
from ..datasets.transforms.raster_loader import RasterLoader
from ..io.rasters import ArrayRaster, Raster
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.virtual_paths import Window, make_tile_path
from .prediction import PredictFunction, Prediction
from .tiling import blend_tile_rows


class Strip(NamedTuple):
    """The rows from ``top`` on: their uint8 classes, their BGR pixels, and a function that returns their confidence."""

    top: int
    mask: np.ndarray
    display_image: np.ndarray
    compute_confidence: Callable[[], np.ndarray]

    def exclude_no_data(self, valid: np.ndarray | None) -> 'Strip':
        """Return the strip with class 255, black and zero confidence where ``valid`` is false."""
        if valid is None:
            return self
        mask = np.where(valid, self.mask, np.uint8(IGNORE_INDEX))
        return Strip(self.top, mask, self.display_image * valid[..., None], lambda: self.compute_confidence() * valid)


def convert_to_strip(prediction: Prediction) -> Strip:
    """Return the single strip of an image that was predicted whole."""
    strip = Strip(0, prediction.compute_mask(), get_display_image(prediction.results), prediction.compute_confidence)
    return strip.exclude_no_data(prediction.results.get('valid'))


def predict_tiled_strips(
    raster: Raster, path: Path, loader: RasterLoader, tile_size: int, predict: PredictFunction, num_classes: int
) -> Iterator[Strip]:
    """Yield a strip for each row of tiles of ``raster``. A row is read at once, so a striped file is decoded once."""
    top, row_raster, display_image = 0, ArrayRaster(np.empty((0, 0))), np.empty(0)

    def load_tile(tile: Window) -> dict:
        results = loader.build_results(*row_raster.read(tile._replace(top=0)), make_tile_path(path, tile))
        display_image[:, tile.slices[1]] = get_display_image(results)
        return results

    def has_data(tile: Window) -> bool:
        return row_raster.valid is None or bool(row_raster.valid[:, tile.slices[1]].any())

    def predict_row(tiles: list[Window]) -> Iterator[Tensor]:
        nonlocal top, row_raster, display_image
        top, height, width = tiles[0].top, tiles[0].height, raster.shape[1]
        row_raster = ArrayRaster(*raster.read(Window(top, 0, height, width)))
        display_image = np.zeros((height, width, 3), np.uint8)
        predictions = predict(map(load_tile, filter(has_data, tiles)))
        for tile in tiles:
            if has_data(tile):
                yield next(predictions).compute_probabilities()
            else:
                yield torch.zeros(num_classes, height, tile.width, device=get_device())

    for rows, mask, confidence in blend_tile_rows(raster.shape, tile_size, predict_row):
        local_rows = slice(rows.start - top, rows.stop - top)
        strip = Strip(rows.start, mask, display_image[local_rows], confidence.copy)
        yield strip.exclude_no_data(None if row_raster.valid is None else row_raster.valid[local_rows])
