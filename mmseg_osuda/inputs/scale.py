"""Selects whether images are resized as the config says, or scaled by a factor and tiled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from mmseg.datasets import ISPRSDataset, LoveDADataset, PotsdamDataset, iSAIDDataset
from mmseg.datasets.transforms import LoadSingleRSImageFromFile

from ..datasets.transforms.loading import MAX_COLOUR_BANDS
from ..datasets.transforms.tracked_compose import TrackedCompose, get_transform_class, select_image_transforms
from ..utils.dataset_configs import find_main_dataset, get_dataset_class
from ..utils.errors import InputError
from ..utils.placement import Placement
from .image_statistics import ImageStatistics
from .loader_config import list_tta_pipelines
from .pipeline_spec import PipelineSpec
from .read_options import FIT
from .source_model import SourceModel

_AERIAL_DATASETS = (PotsdamDataset, ISPRSDataset, LoveDADataset, iSAIDDataset)
_MIN_TILE_SIDE, _MIN_DOWNSCALED_TILE_SIDE = 256, 128
# If the pipeline does not resize, images with more pixels are split into tiles of this side.
_MAX_UNTILED_PIXELS, _DEFAULT_TILE_SIDE = 2048 * 2048, 1024
# Tiles are blended as probabilities, so this limits height x width x classes.
_MAX_TILE_VALUES = 40_000_000
_PROBE_SIDES = (96, 192)
_OPENCV_DTYPES = ('uint8', 'uint16', 'int16', 'float32', 'float64')


@dataclass(frozen=True)
class Scale:
    """``factor`` is None if the pipeline sets the size. ``tile`` is a tile's side, in the file's pixels."""

    factor: float | None = None
    tile: int | None = None
    reason: str = ''

    def requires_tiling(self, shape: Sequence[int]) -> bool:
        return self.tile is not None and max(shape[:2]) > self.tile

    def format_message(self) -> str:
        size = 'keep their own scale' if self.factor == 1 else f'are scaled by {self.factor:g}'
        return f'Images {size}, because {self.reason}. Large ones are split into tiles of {self.tile} pixels.'


def _probe_output_side(transforms: Sequence[dict], sample: np.ndarray, side: int) -> int | None:
    """Return the output side for a square image of ``sample``'s channels and dtype, if the transforms only resize."""
    image = np.random.default_rng(0).integers(255, size=(side, side, *sample.shape[2:]), dtype=np.uint8)
    results = dict(img=image.astype(sample.dtype), img_shape=(side, side), ori_shape=(side, side))
    try:
        results = TrackedCompose(transforms)(results)
    except InputError:  # They need a real image.
        return None
    is_only_resized = results['placement'] == Placement(mirrored=results['placement'].mirrored)
    return min(results['img'].shape[:2]) if is_only_resized else None


def _find_fixed_side(transform: dict, sample: np.ndarray) -> int | None:
    """Return the side that ``transform`` resizes every square image to, if there is one."""
    first, second = (_probe_output_side([transform], sample, side) for side in _PROBE_SIDES)
    return first if first == second else None


def _is_size_limited(transforms: Sequence[dict], sample: np.ndarray) -> bool:
    side = math.isqrt(_MAX_UNTILED_PIXELS)
    has_fixed_side = any(_find_fixed_side(transform, sample) for transform in transforms)
    return has_fixed_side or (_probe_output_side(transforms, sample, side) or 0) < side


def _is_aerial(model: SourceModel) -> bool:
    dataset_class, loader = get_dataset_class(find_main_dataset(model.config)), list_tta_pipelines(model.config)[0][0]
    is_aerial_dataset = isinstance(dataset_class, type) and issubclass(dataset_class, _AERIAL_DATASETS)
    return is_aerial_dataset or issubclass(get_transform_class(loader), LoadSingleRSImageFromFile)


def _find_native_scale_reason(model: SourceModel, statistics: Sequence[ImageStatistics]) -> str | None:
    if _is_aerial(model):
        return 'the config is for aerial images'
    examples = {image.is_georeferenced: image.path for image in statistics}
    if len(examples) > 1:
        raise InputError(
            f'{examples[True]} is georeferenced, so it would keep its own scale, but {examples[False]} is not. '
            f'Choose for all with --scale 1 or --scale {FIT}.'
        )
    return 'they are georeferenced' if True in examples else None


def choose_scale(
    model: SourceModel, requested: float | str | None, statistics: Sequence[ImageStatistics], sample: np.ndarray
) -> Scale:
    """Return the scale for ``--scale requested``. ``sample`` has the channels and the dtype of a loaded image."""
    if requested == FIT:
        return Scale()
    transforms = select_image_transforms(list_tta_pipelines(model.config)[0])[1:]
    shapes = {image.shape[:2] for image in statistics}
    max_side = max(math.isqrt(_MAX_TILE_VALUES // len(model.classes.names)), *model.crop_size)
    reason = 'you gave --scale' if requested else _find_native_scale_reason(model, statistics)
    if reason is None:
        if max(map(math.prod, shapes)) <= _MAX_UNTILED_PIXELS or _is_size_limited(transforms, sample):
            return Scale()
        return Scale(1, min(max(_DEFAULT_TILE_SIDE, *model.crop_size), max_side), 'the config does not resize them')
    fixed_sides = (_find_fixed_side(transform, sample) for transform in transforms)
    chip_side, factor = next(filter(None, fixed_sides), None) if _is_aerial(model) else None, float(requested or 1)
    if factor == 1 and shapes == {(chip_side, chip_side)}:
        return Scale()
    input_side = min(chip_side or max(_MIN_TILE_SIDE, *model.crop_size), max_side)
    # Tiles are blended at the file's resolution, so the limit holds there too, unless the input would be too small.
    return Scale(factor, round(min(input_side / factor, max(max_side, _MIN_DOWNSCALED_TILE_SIDE / factor))), reason)


def apply_scale(pipeline: PipelineSpec, scale: Scale, sample: np.ndarray) -> PipelineSpec:
    """If ``scale`` has a factor, return ``pipeline`` with it in place of the transforms that set a fixed size."""
    if scale.factor is None:
        return pipeline
    fits_opencv = np.atleast_3d(sample).shape[2] <= MAX_COLOUR_BANDS and sample.dtype.name in _OPENCV_DTYPES
    resize: dict = dict(type='Resize', keep_ratio=True) if fits_opencv else dict(type='RescaleBands')
    resize.update(scale_factor=scale.factor, **(dict(interpolation='area') if scale.factor < 1 else {}))

    def replace_resizing(transforms: Sequence[dict]) -> list[dict]:
        remaining = [transform for transform in transforms if not _find_fixed_side(transform, sample)]
        return remaining if scale.factor == 1 else [resize, *remaining]

    tta_pipelines = list(map(replace_resizing, pipeline.tta_pipelines))
    return replace(pipeline, tta_pipelines=tta_pipelines, transforms=replace_resizing(pipeline.transforms))
