"""Intersection over union from exact counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from mmseg.evaluation import IoUMetric
from mmseg.registry import METRICS
from prettytable import PrettyTable
from torch import Tensor

from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list


def count_intersection_and_union(
    prediction: Tensor, label: Tensor, num_classes: int, label_name: object, ignore_index: int = IGNORE_INDEX
) -> Tensor:
    """Return the (2, K) int64 pixel counts of each class's intersection and union.

    Raises:
        InputError: If the shapes differ or a class index is out of range. The message names ``label_name``.
    """
    if prediction.shape != label.shape:
        raise InputError(
            f'{label_name} has shape {tuple(label.shape)}, but its prediction has shape {tuple(prediction.shape)}. '
            'Put LoadAnnotations after Resize, and store labels at the size of the image file.'
        )
    pair_indices = label.to(torch.int32, copy=True).mul_(num_classes).add_(prediction.int()).flatten()
    pair_counts = torch.bincount(pair_indices, minlength=(max(ignore_index, num_classes) + 1) * num_classes)
    if int(prediction.max()) >= num_classes:
        raise InputError(
            f'The model predicts class index {int(prediction.max())}, but the data set has {num_classes} classes. '
            "Make the data set's classes match the model's."
        )
    confusion = torch.nn.functional.pad(pair_counts, (0, -len(pair_counts) % num_classes)).view(-1, num_classes).cpu()
    confusion[ignore_index] = 0
    if invalid_indices := (confusion[num_classes:].sum(1).nonzero().flatten() + num_classes).tolist():
        raise InputError(
            f'{label_name} contains invalid class indices: {format_truncated_list(invalid_indices)}. '
            f'Use 0-{num_classes - 1}, or {ignore_index} to ignore a pixel.'
        )
    confusion = confusion[:num_classes]
    return torch.stack([confusion.diag(), confusion.sum(0) + confusion.sum(1) - confusion.diag()])


def compute_class_iou(counts: Tensor, classes: Sequence[str]) -> dict[str, float]:
    """Return each class's IoU in percent from (2, K) ``counts``; NaN if it is neither labelled nor predicted."""
    return dict(zip(classes, (100 * counts[0].double() / counts[1]).tolist(), strict=True))


def compute_mean_iou(ious: Mapping[str, float], classes: Sequence[str] | None = None) -> float:
    """Return the mean IoU of ``classes`` (by default all), excluding NaN."""
    values = [ious[name] for name in classes or ious if not np.isnan(ious[name])]
    return float(np.mean(values)) if values else float('nan')


def build_class_metrics(ious: Mapping[str, float]) -> dict[str, float]:
    """Return the IoUs that are not NaN, each under the metric name ``IoU.CLASS``."""
    return {f'IoU.{name}': iou for name, iou in ious.items() if not np.isnan(iou)}


@METRICS.register_module()
class ExactIoUMetric(IoUMetric):
    """MMSeg's ``IoUMetric`` with integer counts, label validation, and means over subsets of the classes.

    Args:
        means: Maps the name of each additional mean to the names of the classes that it averages.
        per_class: Also report ``IoU.CLASS`` for each class that is labelled or predicted.
    """

    def __init__(
        self, means: Mapping[str, Sequence[str]] | None = None, per_class: bool = False, **kwargs: Any
    ) -> None:
        self.computes_metrics = not kwargs.pop('format_only', False)
        # The parent class is used only to write predictions to `output_dir`.
        super().__init__(format_only=True, **kwargs)
        if self.metrics not in ('mIoU', ['mIoU']):
            raise InputError(f"ExactIoUMetric does not support iou_metrics={self.metrics}. Add MMSeg's IoUMetric.")
        self.means, self.per_class = dict(means or {}), per_class

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        classes = self.dataset_meta['classes']
        for mean, names in self.means.items():
            if unknown := [name for name in names if name not in classes]:
                raise InputError(
                    f'means.{mean} names classes that the data set does not have: {format_truncated_list(unknown)}. '
                    'Remove them from the list.'
                )
        super().process(data_batch, data_samples)
        for sample in data_samples if self.computes_metrics else ():
            prediction, label = sample['pred_sem_seg']['data'], sample['gt_sem_seg']['data']
            name = sample.get('seg_map_path', 'A label')
            self.results.append(
                count_intersection_and_union(
                    prediction, label.to(prediction.device), len(classes), name, self.ignore_index
                )
            )

    def compute_metrics(self, results: list[Tensor]) -> dict[str, float]:
        if not self.computes_metrics:
            return {}
        ious = compute_class_iou(torch.stack(results).sum(0), self.dataset_meta['classes'])
        table = PrettyTable(['Class', 'IoU'], float_format='.2', align='r')
        table.add_rows([list(row) for row in ious.items()])
        print_log(f'per class results:\n{table}', 'current')
        if absent := [name for name, iou in ious.items() if np.isnan(iou)]:
            print_log(f'Neither labelled nor predicted, so excluded from the means: {", ".join(absent)}', 'current')
        metrics = {
            'mIoU': compute_mean_iou(ious),
            **{mean: compute_mean_iou(ious, names) for mean, names in self.means.items()},
        }
        return metrics | build_class_metrics(ious) if self.per_class else metrics
