"""How closely a model reproduces a run's pseudo-labels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..datasets.image_batch import ImageBatch
from ..datasets.target_images import TargetImages
from ..evaluation.iou import count_intersection_and_union
from ..evaluation.view_consistency import MIN_CLASS_FRACTION
from ..inference.view_overlaps import PredictLogits
from ..ops.resizing import resize_maps
from ..pseudo_labels.store import PseudoLabelSet


@torch.no_grad()
def measure_label_agreement(predict: PredictLogits, images: TargetImages, labels: PseudoLabelSet) -> float:
    """Return the mIoU against the pseudo-labels of ``images``, in percent, over the classes that are not negligible."""
    is_scored = torch.tensor(labels.class_frequencies) >= MIN_CLASS_FRACTION

    def count_batch(batch: ImageBatch) -> Iterator[Tensor]:
        masks = resize_maps(predict(batch.stack_model_inputs()).float(), batch.size).max(1).indices
        for path, mask in zip(batch.paths, masks.cpu(), strict=True):
            label = torch.from_numpy(labels.read_label(path))
            yield count_intersection_and_union(mask, label, len(is_scored), 'A pseudo-label')

    intersection, union = torch.stack(images.map_batches(count_batch, 'Checking the student')).sum(0)
    return 100 * float((intersection / union)[is_scored].nanmean())
