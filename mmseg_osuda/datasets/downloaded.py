"""The base class and label loader for data sets in their original download layout."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.logging import print_log
from mmseg.datasets import BaseSegDataset
from mmseg.registry import TRANSFORMS

from ..annotations.masks import resize_label
from ..io.image_files import open_image
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list

_UNDEFINED_ID = 254  # The id table entry for an id that the data set does not define.


class SampleFiles(NamedTuple):
    """The files of one sample. ``id_table[label_id]`` is the class index of an id in the label file."""

    image_path: Path
    label_path: Path
    id_table: bytes


def build_id_table(class_ids: Sequence[int], num_ids: int) -> bytes:
    """Return a table that maps ``class_ids[k]`` to class k, and ignores 255 and the other ids below ``num_ids``."""
    table = bytearray([IGNORE_INDEX] * num_ids + [_UNDEFINED_ID] * (255 - num_ids) + [IGNORE_INDEX])
    for class_index, label_id in enumerate(class_ids):
        table[label_id] = class_index
    return bytes(table)


@TRANSFORMS.register_module()
class LoadDownloadedLabel(BaseTransform):
    """Loads a `DownloadedDataset` label as class indices, resized to the size of its image file."""

    def transform(self, results: dict) -> dict:
        path, table = results['seg_map_path'], np.frombuffer(results['id_table'], np.uint8)
        ids = self._read_ids(path, results['ids_in_red'])
        label = table[np.minimum(ids, np.uint16(len(table) - 1))]
        if ids.max() >= len(table) or (label == _UNDEFINED_ID).any():
            undefined_ids = np.unique(ids[(ids >= len(table)) | (label == _UNDEFINED_ID)])
            raise InputError(
                f'{path} contains ids that its data set does not define: {format_truncated_list(undefined_ids)}. '
                'Download it again.'
            )
        results['gt_seg_map'] = resize_label(label, *results['ori_shape'])
        results['seg_fields'].append('gt_seg_map')
        return results

    @staticmethod
    def _read_ids(path: str, is_red_channel: bool) -> np.ndarray:
        if is_red_channel:  # Pillow would keep only the high byte of 16-bit colour, which is all zeros.
            data = np.fromfile(path, np.uint8)
            bgr = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if len(data) else None
            if bgr is None or bgr.ndim != 3 or bgr.dtype != np.uint16:
                raise InputError(f'{path} is not a 16-bit, 3-channel PNG. Use the original label file.')
            return bgr[..., 2]
        with open_image(path) as image:
            if len(image.getbands()) > 1:
                raise InputError(f'{path} contains colours, not ids. Use the original label file.')
            return np.asarray(image)


def _replace_label_loader(node: Any) -> Any:
    """Return a pipeline config with every ``LoadAnnotations`` replaced, also inside ``TestTimeAug``."""
    if isinstance(node, list | tuple):
        return type(node)(map(_replace_label_loader, node))
    if not isinstance(node, dict):
        return node
    if 'LoadAnnotations' in str(node.get('type')):
        return dict(type='LoadDownloadedLabel')
    return {key: _replace_label_loader(value) for key, value in node.items()}


class DownloadedDataset(BaseSegDataset):
    """A data set in its original download layout. It requires only ``data_root`` and ``split``.

    The stock ``LoadAnnotations`` would misread these labels, so `LoadDownloadedLabel` replaces it in ``pipeline``.
    Without that transform, the label files need not exist.
    """

    LAYOUT: str
    IDS_IN_RED = False
    ALLOW_MISSING_LABELS = False  # If true, images without a label are skipped with a warning.

    def __init__(self, data_root: str, split: str = 'train', pipeline: Sequence[Any] = (), **kwargs: Any) -> None:
        self.root, self.split = Path(data_root).expanduser(), split
        pipeline = _replace_label_loader(list(pipeline))
        self.loads_labels = 'LoadDownloadedLabel' in str(pipeline)
        super().__init__(data_root=data_root, pipeline=pipeline, **kwargs)

    def iterate_samples(self) -> Iterator[SampleFiles]:
        """Yield every image with its expected label path."""
        raise NotImplementedError

    def make_layout_error(self, cause: str) -> InputError:
        layout = self.LAYOUT.format(split=self.split)
        return InputError(f'{type(self).__name__}: {cause}. Set data_root to a directory that contains {layout}.')

    def load_data_list(self) -> list[dict]:
        if not self.root.is_dir():
            raise self.make_layout_error(f'{self.root} does not exist')
        samples = sorted(sample for sample in self.iterate_samples() if not sample.image_path.name.startswith('.'))
        if not samples:
            raise self.make_layout_error(f'{self.root} has no images')
        missing_paths = {
            sample.label_path for sample in samples if self.loads_labels and not sample.label_path.is_file()
        }
        if missing_paths and (len(missing_paths) == len(samples) or not self.ALLOW_MISSING_LABELS):
            raise self.make_layout_error(f'labels are missing ({format_truncated_list(sorted(missing_paths), 2)})')
        if missing_paths:
            print_log(
                f'Skipped {len(missing_paths)} image(s) with no label: {format_truncated_list(sorted(missing_paths))}',
                'current',
                logging.WARN,
            )
        # MMSeg's label_map is set when `metainfo` selects a subset of the classes.
        label_map = bytes((self.label_map or {}).get(index, index) for index in range(256))
        return [
            dict(
                img_path=str(sample.image_path),
                seg_map_path=str(sample.label_path),
                id_table=sample.id_table.translate(label_map),
                ids_in_red=self.IDS_IN_RED,
                reduce_zero_label=False,
                seg_fields=[],
            )
            for sample in samples
            if sample.label_path not in missing_paths
        ]
