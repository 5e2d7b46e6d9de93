"""Builds the config of the transform that loads the user's images."""

from pathlib import Path

import cv2
from mmcv.transforms import LoadImageFromFile
from mmengine.config import Config
from mmseg.datasets.transforms import LoadImageFromNDArray, LoadSingleRSImageFromFile
from mmseg.datasets.transforms.loading import InferencerLoader

from ..datasets.transforms.loading import MAX_COLOUR_BANDS
from ..datasets.transforms.tracked_compose import (
    expand_tta_pipeline,
    get_transform_class,
    select_image_transforms,
)
from ..io.image_files import IMAGE_SUFFIXES
from ..utils.dataset_configs import find_main_dataset, find_test_pipeline, get_dataset_default

# `LoadRasterImage` replaces exactly these classes. A subclass may behave differently.
STANDARD_IMAGE_LOADERS = (LoadImageFromFile, LoadImageFromNDArray, InferencerLoader)
_COLOUR_TYPES = {
    'color': 'color',
    'grayscale': 'grayscale',
    'unchanged': 'unchanged',
    cv2.IMREAD_COLOR: 'color',
    cv2.IMREAD_GRAYSCALE: 'grayscale',
    cv2.IMREAD_UNCHANGED: 'unchanged',
}


def list_tta_pipelines(config: Config) -> list[list[dict]]:
    """Return the test pipeline as one plain pipeline for each test-time augmentation."""
    return expand_tta_pipeline(find_test_pipeline(config) or [dict(type='LoadRasterImage')])


def resolve_image_loader(config: Config, channels: int) -> dict:
    """Return the config of `LoadRasterImage` for a standard MMSeg loader, and any other loader's config unchanged."""
    original = dict(select_image_transforms(list_tta_pipelines(config)[0])[0])
    if get_transform_class(original) is LoadSingleRSImageFromFile:  # It needs `osgeo`, and cannot read windows.
        original = dict(
            type=LoadImageFromFile, imdecode_backend='tifffile', to_float32=original.get('to_float32', True)
        )
    if get_transform_class(original) not in STANDARD_IMAGE_LOADERS:
        return original
    colour_type = _COLOUR_TYPES.get(original.get('color_type', 'color'))
    loader = dict(type='LoadRasterImage', color_type=colour_type, to_float32=original.get('to_float32', False))
    if original.get('imdecode_backend') == 'tifffile':  # It returns the stored bands, whatever the colour type.
        loader.update(color_type='unchanged', channel_order='rgb')
    if loader['color_type'] == 'unchanged':
        return dict(loader, channels=channels, **(dict(channel_order='rgb') if channels > MAX_COLOUR_BANDS else {}))
    return loader if loader['color_type'] and channels <= MAX_COLOUR_BANDS else original


def get_dataset_suffixes(config: Config, key: str, default_suffixes: frozenset[str]) -> frozenset[str]:
    """Return the file suffixes for a custom loader: the defaults, ``.npy``, and that in the data set's ``key``."""
    dataset = find_main_dataset(config)
    ending = dataset.get(key) or get_dataset_default(dataset, key) or ''
    return default_suffixes | {'.npy'} | {suffix.lower() for suffix in Path(f'name{ending}').suffixes[-1:]}


def get_image_suffixes(config: Config, loader: dict) -> frozenset[str]:
    is_custom = loader['type'] != 'LoadRasterImage'
    return get_dataset_suffixes(config, 'img_suffix', IMAGE_SUFFIXES) if is_custom else IMAGE_SUFFIXES
