"""`Predictor`: masks for a program, from arrays or files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import DefaultScope
from PIL import Image

from ..datasets.transforms.loading import MAX_COLOUR_BANDS, LoadRasterImage
from ..datasets.transforms.tracked_compose import build_transform, run_image_loader
from ..inference.batch_predictor import BatchPredictor
from ..inputs.decoding import build_loader_config
from ..inputs.image_set import ImageSet, build_image_set, check_pipeline, inspect_image
from ..inputs.read_options import ReadOptions
from ..inputs.source_model import ConfigLike, get_second_view_options
from ..io.geotiff import is_georeferenced
from ..io.image_files import ImageList, convert_to_array
from ..io.rasters import ArrayRaster, Raster
from ..models.layers.augmented_view import AugmentedView
from ..pseudo_labels.adapted_predictor import build_adapted_predictor
from ..utils.devices import use_device
from ..utils.errors import InputError
from ..utils.logger import suppress_messages
from ..utils.virtual_paths import Window
from .command_context import Device, enter_command_context
from .model_options import read_model_with_options

_ARRAY = Path('the array')
_SAMPLE_SIDE = 512


class Predictor:
    """Loads a model once, and then gives each image the mask that `predict` would give it alone.

    With ``adapt``, a large file's tiles also update the norm statistics, and a large array's do not.

    The arguments are those of `predict`. Masks number the classes from 0, as ``classes`` and ``palette`` list them.
    """

    def __init__(
        self,
        config: ConfigLike,
        checkpoint: str | Path,
        adapt: bool = False,
        device: Device = None,
        *,
        options: Mapping[str, Any] | None = None,
        scale: float | str | None = None,
        bands: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
        nodata: float | None = None,
    ) -> None:
        self._adapt, self._device, self._read_options = adapt, device, ReadOptions(scale, bands, value_range, nodata)
        with enter_command_context(device, quiet=True):
            self._source_model = read_model_with_options(config, checkpoint, options)
            self._model = self._source_model.build_model(
                view=AugmentedView(**get_second_view_options([self._source_model])) if adapt else None, amp=True
            )
            self._loader: Any = build_transform(build_loader_config(self._source_model, self._read_options))
        self.classes, self.palette = list(self._source_model.classes.names), list(self._source_model.classes.palette)
        self._predictors: dict[Any, tuple[ImageSet, BatchPredictor]] = {}

    def __call__(self, image: np.ndarray | Image.Image | str | Path, confidence: bool = False) -> Any:
        """Return the (H, W) uint8 mask of an RGB array, PIL image or path and, on request, its float32 confidence.

        An array holds what a file would, so it may also be (H, W), or have more bands or bits.
        A masked array's masked pixels are no-data.
        """
        scope = self._source_model.config.get('default_scope') or 'mmseg'
        with use_device(self._device), suppress_messages(), DefaultScope.overwrite_default_scope(scope):
            path, raster = self._open_image(image)
            images, predictor = self._get_predictor(path, raster)
            if self._adapt and path != _ARRAY and images.scale.requires_tiling(raster.shape):
                images = self._build_image_set(path, raster)
                predictor = build_adapted_predictor(
                    self._source_model, images, check_pipeline(images, self._source_model)
                )
            masks, confidences = [], []
            for strip in images.predict_strips(raster, path, predictor.predict, len(self.classes)):
                masks.append(strip.mask)
                if confidence:
                    confidences.append(strip.compute_confidence())
        return (np.vstack(masks), np.vstack(confidences)) if confidence else np.vstack(masks)

    def _open_image(self, image: np.ndarray | Image.Image | str | Path) -> tuple[Path, Raster]:
        is_standard_loader = isinstance(self._loader, LoadRasterImage)
        if isinstance(image, str | Path):
            path = Path(image).expanduser()
            if not path.is_file():
                raise InputError(f'{path} is not a file. Give one image. `predict` takes directories and videos.')
            return path, self._loader.open(path) if is_standard_loader else ArrayRaster(
                run_image_loader(self._loader, path)['img']
            )
        pixels = convert_to_array(image) if isinstance(image, Image.Image) else np.asanyarray(image)
        if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in 'uif':
            raise InputError(f'The array is {pixels.dtype}, of shape {pixels.shape}. Give (H, W, 3) RGB numbers.')
        if _is_channels_first(pixels.shape, self._source_model.channel_count):
            raise InputError(
                f'The array of shape {pixels.shape} looks channels-first. Put its channels last with '
                'np.moveaxis(array, 0, -1). If they are last, pass only the bands that the model takes.'
            )
        return _ARRAY, self._loader.open_array(pixels) if is_standard_loader else _wrap_loaded_array(pixels)

    def _get_predictor(self, path: Path, raster: Raster) -> tuple[ImageSet, BatchPredictor]:
        """Return the spec and the predictor for images like this. A uint16 image's bit depth is checked each time."""
        pixel, _ = raster.read(Window(0, 0, 1, 1))
        key = raster.shape, pixel.shape, pixel.dtype, is_georeferenced(path)
        if key not in self._predictors or pixel.dtype == np.uint16:
            images = self._build_image_set(path, raster)
            existing = next(
                (cached for spec, cached in self._predictors.values() if _has_same_pipeline(spec, images)), None
            )
            self._predictors[key] = images, existing or self._build_predictor(images, raster, path)
        return self._predictors[key]

    def _build_image_set(self, path: Path, raster: Raster) -> ImageSet:
        inspected = inspect_image(self._loader, path, raster)
        images = build_image_set(ImageList(path.parent, [path], 0), [inspected], self._source_model, self._read_options)
        if images.loader['type'] in ('LoadRasterImage', 'LoadCustomTiles'):
            return images
        return replace(images, loader=dict(type='LoadCustomTiles', loader=images.loader))

    def _build_predictor(self, images: ImageSet, raster: Raster, path: Path) -> BatchPredictor:
        corner = Window(0, 0, *(min(side, _SAMPLE_SIDE) for side in raster.shape))
        pipeline = check_pipeline(
            images, self._source_model, images.load_transform.build_results(*raster.read(corner), path)
        )
        return BatchPredictor(
            self._model,
            pipeline.tta_pipelines,
            pipeline.pack_transform,
            pipeline.tta_model,
            self._source_model.size_constraint,
        )


def _wrap_loaded_array(pixels: np.ndarray) -> Raster:
    """Return the array of a custom loader as a raster, with its values and shape unchanged."""
    valid = ~np.atleast_3d(np.ma.getmaskarray(pixels)).any(2) if np.ma.is_masked(pixels) else None
    return ArrayRaster(np.ma.getdata(pixels), None if valid is None else np.asarray(valid))


def _is_channels_first(shape: tuple[int, ...], channel_count: int) -> bool:
    """Return whether the first axis is the shortest, unless only the last has a usual channel count."""
    if len(shape) != 3 or shape[0] >= min(shape[1:]):
        return False
    return shape[0] == channel_count or (shape[2] != channel_count and shape[2] > MAX_COLOUR_BANDS)


def _has_same_pipeline(first: ImageSet, second: ImageSet) -> bool:
    """Whether one pipeline serves both."""
    return first.scale == second.scale and first.statistics[0].shape[2:] == second.statistics[0].shape[2:]
