"""Applies the band, range and no-data options to each image set, and stores the range in the checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from ..datasets.transforms.loading import LoadRasterImage
from ..datasets.transforms.tracked_compose import build_transform
from ..io.decode_options import DecodeOptions
from ..io.image_files import open_raster, read_band_layout
from ..utils.logger import logger
from ..utils.virtual_paths import Window
from .loader_config import resolve_image_loader
from .read_options import ReadOptions
from .source_model import SourceModel

# In a checkpoint's ``dataset_meta``: the value range that the model was adapted with, by dtype name.
_RANGES_KEY = 'value_ranges'


def build_loader_config(model: SourceModel, options: ReadOptions) -> dict:
    """Return the loader's config with ``options`` and, without ``--range``, the ranges that the checkpoint stores."""
    loader = options.apply_to_loader(resolve_image_loader(model.config, model.channel_count), model.channel_count)
    if _RANGES_KEY in model.dataset_meta and loader['type'] == 'LoadRasterImage' and not options.value_range:
        loader['dtype_ranges'] = dict(model.dataset_meta[_RANGES_KEY])
    return loader


def _get_decode_options(loader: dict) -> DecodeOptions:
    return cast(LoadRasterImage, build_transform(loader)).options


def record_value_range(model: SourceModel, loader: dict, files: Sequence[Path]) -> SourceModel:
    """Return ``model`` with the range that ``loader`` reads ``files`` with in its checkpoint metadata."""
    if 'value_range' not in loader and 'bits' not in loader:
        return model
    options, dtypes = _get_decode_options(loader), sorted({read_band_layout(file)[1] for file in files})
    ranges = {dtype: options.get_value_range(np.dtype(dtype)) for dtype in dtypes}
    if 'bits' in loader and not options.value_range:
        ranges['uint16'] = [0.0, 2.0 ** loader['bits'] - 1]
    ranges = {dtype: value_range for dtype, value_range in ranges.items() if value_range}
    return replace(model, dataset_meta=model.dataset_meta | {_RANGES_KEY: ranges}) if ranges else model


def log_nonstandard_decoding(loader: dict, file: Path) -> None:
    """Tell the user if stock MMSeg would give the adapted model other values for ``file`` than ``loader`` does."""
    if loader['type'] != 'LoadRasterImage':
        return
    options, dtype = _get_decode_options(loader), np.dtype(read_band_layout(file)[1])
    changes = [f'--bands {" ".join(map(str, options.bands))}'] if options.bands else []
    if value_range := options.get_value_range(dtype):
        changes.append('scaling from the range {:g} to {:g}, which the checkpoint stores'.format(*value_range))
    elif dtype != np.uint8 and (
        'bits' in loader or open_raster(file, options).read(Window(0, 0, 1, 1))[0].dtype != dtype
    ):
        changes.append("scaling from the files' bit depth")
    if changes:
        logger.warning(
            f'The adapted model needs preprocessing that stock MMSeg does not apply: {" and ".join(changes)}. '
            'Run it with `mmseg-osuda predict` or `Predictor`, or convert the images first.'
        )


def select_source_options(
    options: ReadOptions, source_files: Sequence[Path], target_files: Sequence[Path], channels: int
) -> ReadOptions:
    """Return ``options`` for the source images, without those that can only describe the target's sensor."""
    options = replace(options, scale=None)
    if not (options.bands or options.value_range or options.nodata is not None):
        return options
    source_counts, source_dtypes = map(set, zip(*map(read_band_layout, source_files), strict=True))
    target_counts, target_dtypes = map(set, zip(*map(read_band_layout, target_files), strict=True))
    bands = options.bands
    if bands and not source_counts & target_counts and all(n == channels or n < max(bands) for n in source_counts):
        logger.info('--bands does not apply to the source images, which have another band count than the target.')
        options = replace(options, bands=None, nodata=None)
    if source_dtypes == {'uint8'} and 'uint8' not in target_dtypes:
        logger.info('--range and --nodata do not apply to the source images, which are 8-bit unlike the target.')
        options = replace(options, value_range=None, nodata=None)
    return options
