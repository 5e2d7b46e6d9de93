"""Scores a model against ground-truth labels."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_reduce
from torch import Tensor

from ..evaluation.iou import compute_class_iou, compute_mean_iou, count_intersection_and_union
from ..inference.batch_predictor import BatchPredictor
from ..inputs.labelled_set import LabelledSet
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.progress import track_progress
from ..utils.sharding import select_shard
from ..utils.threads import map_in_threads
from ..utils.virtual_paths import Window


@dataclass(frozen=True)
class Scores:
    """IoU in percent. A class that is neither labelled nor predicted has NaN, and is excluded from the mean.

    ``counts`` is (N, 2, K): each image's pixels in each class's intersection and union.
    """

    miou: float
    iou: dict[str, float]
    counts: Tensor = field(repr=False, compare=False)

    def as_json(self) -> dict[str, Any]:
        """Return the scores with ``None`` for NaN, which JSON cannot represent."""
        iou = {name: None if math.isnan(value) else value for name, value in self.iou.items()}
        return dict(miou=None if math.isnan(self.miou) else self.miou, iou=iou)


def _iterate_masks_and_labels(
    predictor: BatchPredictor, dataset: LabelledSet, class_count: int
) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
    """Yield the path, mask and label of each of this rank's images. A tiled image is yielded once for each strip."""
    images, shard = dataset.images, select_shard(dataset.pairs)
    pending: deque[tuple[Path, np.ndarray]] = deque()

    def load_images(files: Iterable[Path]) -> Iterator[dict]:
        for file, (results, label) in map_in_threads(lambda file: (file, dataset.load(file)), files):
            pending.append((file, label))
            yield dict(results, mask_size=label.shape)

    for is_tiled, group in groupby(track_progress(shard, 'Scoring', len(shard)), images.is_tiled):
        for prediction in () if is_tiled else predictor.predict(load_images(group)):
            file, label = pending.popleft()
            yield file, prediction.compute_mask(), label
        for file in group if is_tiled else ():
            for strip in images.predict_strips(images.load_transform.open(file), file, predictor.predict, class_count):
                label = dataset.load_label(file, Window(strip.top, 0, *strip.mask.shape))
                no_data = strip.mask == IGNORE_INDEX
                yield file, strip.mask * ~no_data, np.where(no_data, np.uint8(IGNORE_INDEX), label)


def compute_scores(predictor: BatchPredictor, dataset: LabelledSet, classes: Sequence[str]) -> Scores:
    """Return the IoU of ``predictor`` on ``dataset``, at the resolution of the labels."""
    counts = torch.zeros(len(dataset.pairs), 2, len(classes), dtype=torch.int64)
    image_counts = dict(zip(dataset.pairs, counts, strict=True))
    for file, mask, label in _iterate_masks_and_labels(predictor, dataset, len(classes)):
        image_counts[file] += count_intersection_and_union(
            torch.from_numpy(mask), torch.from_numpy(label), len(classes), dataset.pairs[file]
        )
    all_reduce(counts)
    iou = compute_class_iou(counts.sum(0), classes)
    return Scores(compute_mean_iou(iou), iou, counts)
