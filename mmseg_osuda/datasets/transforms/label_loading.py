"""The transform that loads a mask file as a label."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.dataset import BaseDataset
from mmseg.registry import TRANSFORMS

from ...annotations.masks import LabelEncoding, resize_label
from ...io import tile_cache
from ...io.geotiff import is_georeferenced
from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError
from ...utils.virtual_paths import split_tile_path
from .loading import get_display_image


def ignore_no_data(label: np.ndarray, results: Mapping[str, Any]) -> np.ndarray:
    """Return ``label`` with 255 wherever the image in the loader's ``results`` has no data."""
    if 'valid' not in results:
        return label
    return np.where(resize_label(results['valid'].view(np.uint8), *label.shape), label, np.uint8(IGNORE_INDEX))


@TRANSFORMS.register_module()
class LoadLabel(BaseTransform):
    """Loads a label, or a tile of one, at the size of its image. The arguments are those of `LabelEncoding`."""

    def __init__(self, **encoding: Any) -> None:
        self.encoding, self.cache_key = LabelEncoding(**encoding), repr(encoding)

    def can_read_windows(self, file: Path) -> bool:
        return is_georeferenced(file)

    def read_file(self, results: dict) -> np.ndarray:
        """Return the (H, W) uint8 class indices of ``results['seg_map_path']``, at the file's resolution."""
        return self.encoding.read(results['seg_map_path'])

    def transform(self, results: dict) -> dict:
        file, window = split_tile_path(results['seg_map_path'])
        if window is None or self.can_read_windows(file):
            label = self.read_file(results)
        else:
            key, file_results = tile_cache.make_cache_key(file, self.cache_key), dict(results, seg_map_path=str(file))
            [label] = tile_cache.get_or_load(
                (key, window),
                lambda: [tile_cache.latest_label.get(key, lambda: self.read_file(file_results))[window.slices]],
            )
        results['gt_seg_map'] = resize_label(ignore_no_data(label, results), *results['ori_shape'])
        results['seg_fields'] = ['gt_seg_map']
        return results


def load_unaugmented_sample(dataset: BaseDataset, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the 8-bit image and the label of a labelled data set's sample, before any augmentation."""
    results, label = load_labelled_sample(dataset, index)
    return get_display_image(results), label


def load_labelled_sample(dataset: BaseDataset, index: int) -> tuple[dict, np.ndarray]:
    """Run a labelled data set's loading transforms. Return their results without the label, and the label."""
    results = dataset.get_data_info(index)
    for transform in dataset.pipeline.transforms:
        results = transform(results)
        if 'img' in results and 'gt_seg_map' in results:
            label = np.array(results.pop('gt_seg_map'))
            return dict(results, seg_fields=[]), label
    raise InputError('The pipeline of the labelled data set loads no label. Add LoadAnnotations to it.')
