"""Loads the labels that only a config's custom transforms can read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmseg.registry import TRANSFORMS

from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError, format_error, format_truncated_list
from .label_loading import LoadLabel
from .tracked_compose import build_transform


@TRANSFORMS.register_module()
class LoadCustomLabel(LoadLabel):
    """Reads a label as MMSeg's test loop would, with a custom loader or id mapping.

    Args:
        steps: The configs of the loader, and of each later transform that changes the label's ids.
        reduce_zero_label, label_map: What the data set would pass to those transforms; the map as pairs.
        ignored: The ids, after those transforms, that are no class.
    """

    def __init__(
        self,
        steps: Sequence[dict],
        num_classes: int,
        reduce_zero_label: bool = False,
        label_map: Sequence[Sequence[int]] = (),
        ignored: Sequence[int] = (),
    ) -> None:
        self.transforms = list(map(build_transform, steps))
        self.num_classes, self.ignored_ids = num_classes, [IGNORE_INDEX, *ignored]
        self.settings = dict(
            reduce_zero_label=reduce_zero_label, label_map={old: new for old, new in label_map} or None
        )
        self.cache_key = repr([steps, self.settings, ignored])

    def can_read_windows(self, file: Path) -> bool:
        return False

    def read_file(self, results: dict) -> np.ndarray:
        path, results = (
            results['seg_map_path'],
            dict(results, **self.settings, img=results['img'].copy(), seg_fields=[]),
        )
        for transform in self.transforms:
            try:
                results = transform(results)
                ids = np.asarray(results['gt_seg_map'])
            except Exception as error:  # A custom transform can fail in any way.
                raise InputError(
                    f'The transform {type(transform).__name__} fails on {path} ({format_error(error)}). '
                    'Save the label as that transform expects it.'
                ) from error
        is_ignored = np.isin(ids, self.ignored_ids)
        invalid_ids = np.unique(ids[~is_ignored & ~np.isin(ids, range(self.num_classes))])
        if ids.ndim != 2 or len(invalid_ids):
            content = f'the ids {format_truncated_list(invalid_ids)}' if ids.ndim == 2 else f'the shape {ids.shape}'
            raise InputError(
                f"After the config's label transforms, {path} has {content}. Save it as those transforms expect, "
                f'so that they return one id from 0 to {self.num_classes - 1} for each pixel.'
            )
        return np.where(is_ignored, np.uint8(IGNORE_INDEX), ids.astype(np.uint8))
