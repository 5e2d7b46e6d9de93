"""Unlabelled target images. Only their paths are taken from a data set, so no label can be read."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np
import torch.nn.functional as F
from mmseg.datasets import PackSegInputs
from mmseg.registry import DATASETS
from torch.utils.data import Dataset

from ..io.image_files import find_images
from ..io.mask_files import create_default_palette
from ..ops.resizing import MAX_TRAINING_VALUES, compute_output_size
from ..utils.errors import InputError
from ..utils.placement import Placement
from ..utils.progress import track_progress
from ..utils.sampling import select_evenly_spaced_indices
from ..utils.sharding import ShardAssigner, gather_shards
from ..utils.threads import map_in_threads
from .image_batch import ImageBatch, ImageSample, group_samples
from .transforms.label_loading import ignore_no_data
from .transforms.loading import get_display_image
from .transforms.tracked_compose import (
    TrackedCompose,
    attach_label,
    build_transform,
    expand_tta_pipeline,
    run_transform,
    select_image_transforms,
)

T = TypeVar('T')
# A file or directory, a list of those, or the config of a data set.
ImageSource = str | Path | Sequence[str | Path] | dict


def list_image_paths(source: ImageSource | Dataset) -> list[str]:
    """Return the distinct image paths of ``source``."""
    if isinstance(source, dict):
        source = DATASETS.build(source)
    if isinstance(source, Dataset):
        paths = [source.get_data_info(index)['img_path'] for index in range(len(source))]
    else:
        roots = [source] if isinstance(source, str | Path) else source
        paths = [str(file) for root in roots for file in find_images(root).files]
    return list(dict.fromkeys(paths))


def read_metainfo(source: ImageSource | Dataset, metainfo: dict | None, dataset_name: str) -> dict:
    """Return the ``classes`` and ``palette`` of ``metainfo``, or else of the data set ``source``."""
    metainfo = dict(metainfo or getattr(source, 'metainfo', {}))
    if 'classes' not in metainfo:
        raise InputError(f'{dataset_name} needs the class names. Set metainfo=dict(classes=...).')
    metainfo.setdefault('palette', create_default_palette(len(metainfo['classes'])))
    return metainfo


def select_base_view(tta_pipelines: Sequence[list[dict]], results: dict) -> list[dict]:
    """Return the augmentation that gives ``results`` the median size, unflipped if there is a choice."""
    outputs = [TrackedCompose(transforms)(results) for transforms in tta_pipelines]
    unflipped = [index for index, output in enumerate(outputs) if not any(output['placement'].mirrored)]
    by_size = sorted(unflipped or range(len(outputs)), key=lambda index: outputs[index]['img'].size)
    return tta_pipelines[by_size[(len(by_size) - 1) // 2]]


class TargetImages(Dataset):
    """The images of ``source``, each as an `ImageSample`.

    Args:
        pipeline: The test pipeline that loads them. By default they keep their size.
        num_classes: Bounds the size of an image's pseudo-label, and of a batch.
    """

    def __init__(
        self, source: ImageSource | Dataset, pipeline: Sequence[dict] | None = None, num_classes: int = 0
    ) -> None:
        self.paths, self.num_classes = list_image_paths(source), num_classes
        pipelines = list(map(select_image_transforms, expand_tta_pipeline(pipeline or [dict(type='LoadRasterImage')])))
        self.transforms = select_base_view(pipelines, dict(img_path=self.paths[0])) if pipelines[1:] else pipelines[0]
        self._loader, self._pipeline = build_transform(self.transforms[0]), TrackedCompose(self.transforms[1:])
        self._assigner = ShardAssigner()  # Subsets share it.

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> ImageSample:
        return self.build_sample(self._read_image(index))

    def _read_image(self, index: int) -> dict[str, Any]:
        return run_transform(self._loader, dict(img_path=self.paths[index]))

    def build_sample(self, loaded: dict) -> ImageSample:
        """Return the sample for the loader's results of any image."""
        results = self._pipeline(loaded)
        placement = results['placement']
        display_image = get_display_image(dict(img=results['img']) if placement.untracked_transform else loaded)
        if not placement.untracked_transform and placement != Placement():
            spans = zip(display_image.shape[:2], placement.spans, strict=True)
            size = tuple(round(side / (stop - start)) for side, (start, stop) in spans)
            display_image = placement.warp_array(display_image, size, 0, cv2.INTER_LINEAR)
        inputs = model_inputs = PackSegInputs()(results)['inputs']
        size = compute_output_size(inputs.shape[1:], self.num_classes, MAX_TRAINING_VALUES)
        if size != inputs.shape[1:]:
            inputs = F.adaptive_avg_pool2d(inputs.float(), size)
        return ImageSample(loaded['img_path'], inputs, model_inputs, display_image, placement, loaded.get('valid'))

    def load(self, index: int) -> dict[str, Any]:
        """Return the image as pipeline results, for further transforms."""
        return self._pipeline(self._read_image(index))

    def load_with_placeholder(self, index: int) -> dict[str, Any]:
        """Return the result of `load` with a label that is 255 at padding and no-data, and otherwise 0."""
        loaded = self._read_image(index)
        label = ignore_no_data(np.zeros(loaded['img'].shape[:2], np.uint8), loaded)
        return self._pipeline(attach_label(loaded, label))

    def select_paths(self, paths: Sequence[str]) -> 'TargetImages':
        subset = copy.copy(self)
        subset.paths = list(paths)
        return subset

    def select_evenly_spaced(self, max_count: int) -> 'TargetImages':
        return self.select_paths([self.paths[index] for index in select_evenly_spaced_indices(len(self), max_count)])

    def build_samples(self, images: Iterable[dict]) -> Iterator[ImageSample]:
        """Yield the result of `build_sample` for each of ``images``, as in `TrackedCompose.map_items`."""
        return self._pipeline.map_items(self.build_sample, images)

    def iterate_loaded(self) -> Iterator[dict[str, Any]]:
        """Yield the result of `load` for each image."""
        return self._pipeline.map_items(self._pipeline, map_in_threads(self._read_image, range(len(self))))

    def iterate_batches(self, phase: str) -> Iterator[ImageBatch]:
        """Yield all the images in order, with a progress bar labelled ``phase``."""
        samples = self.build_samples(map_in_threads(self._read_image, range(len(self))))
        return group_samples(track_progress(samples, phase, len(self)), self.num_classes)

    def select_rank_shard(self) -> tuple[list[int], 'TargetImages']:
        """Return the indices of this rank's images, and those images. Every rank must call this."""
        indices = self._assigner.select_indices(self.paths)
        return indices, self.select_paths([self.paths[index] for index in indices])

    def map_batches(self, function: Callable[[ImageBatch], Iterable[T]], phase: str) -> list[T]:
        """Return the value that ``function`` gives each image of a batch. The ranks' results are all-gathered."""
        indices, shard = self.select_rank_shard()
        return gather_shards(indices, [value for batch in shard.iterate_batches(phase) for value in function(batch)])
