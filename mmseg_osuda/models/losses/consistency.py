"""The source-free paper's consistency loss."""

from collections.abc import Callable, Sequence

import torch
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ...ops.cross_entropy import IGNORE_INDEX, compute_hard_cross_entropy, compute_log_probs, compute_soft_cross_entropy
from ...ops.thresholds import (
    apply_thresholds,
    compute_class_thresholds,
    compute_confidence_histogram,
    quantize_predictions,
)
from ...utils.errors import build_unconnected_error
from ..layers.consistency_transforms import ConsistencyTransforms
from ..layers.logits import compute_whole_logits
from ..layers.norm_layers import find_statistics_layers, override_attributes


@MODELS.register_module()
class TransformConsistencyLoss(nn.Module):
    """Source-free Eq. 8: soft and hard cross-entropy against the transformed prediction of the original image.

    In a stock head's ``loss_decode``, it reads no label, and `ComponentTraining` runs the transformed pass.

    Args:
        soft_weight, hard_weight: The weights of the two terms; 0 disables a term (Table 11).
        threshold: The maximum of the Eq. 2 thresholds, which are computed per batch unless the caller passes them.
        per_class: False uses ``threshold`` for every class (Table 11, uniform thresholds).
        transforms: Arguments of `ConsistencyTransforms`.

    Attributes:
        head_logits: Collects the logits of each call while `ComponentTraining` runs a head's losses.
    """

    def __init__(
        self,
        soft_weight: float = 1.0,
        hard_weight: float = 1.0,
        threshold: float = 0.9,
        loss_weight: float = 1.0,
        loss_name: str = 'loss_consistency',
        per_class: bool = True,
        transforms: dict | None = None,
    ) -> None:
        super().__init__()
        self.soft_weight, self.hard_weight = soft_weight, hard_weight
        self.threshold, self.per_class = threshold, per_class
        self.loss_weight, self.loss_name = loss_weight, loss_name
        self.transforms = ConsistencyTransforms(**(transforms or {}))
        self.head_logits: list[Tensor] | None = None

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = IGNORE_INDEX,
        thresholds: Tensor | None = None,
    ) -> Tensor:
        """Return the scalar loss.

        Args:
            logits: (B, K, H, W) logits of the transformed images.
            target: (B, K, H, W) probabilities; all 0 at pixels that are excluded from the loss.
            weight, ignore_index: Ignored. MMSeg's heads pass them to every loss.
            thresholds: (K,) confidence bins.
        """
        if self.head_logits is not None:
            self.head_logits.append(logits)
            return logits.new_zeros((), dtype=torch.float32)
        if target.dim() != 4 or not target.is_floating_point():  # A label map, from a head.
            raise build_unconnected_error('TransformConsistencyLoss')
        log_probs, target = compute_log_probs(logits), target.detach()
        is_valid = target.sum(1) > 0
        loss = log_probs.new_zeros(())
        if self.soft_weight:
            loss = loss + self.soft_weight * compute_soft_cross_entropy(log_probs, target, is_valid)
        if self.hard_weight:
            classes, bins = quantize_predictions(target)
            if thresholds is None:
                class_count = target.shape[1]
                rows = classes.masked_fill(~is_valid, class_count)  # Excluded pixels are counted in an extra row.
                histogram = compute_confidence_histogram(rows, bins, class_count + 1)
                thresholds = compute_class_thresholds(histogram[:-1], self.threshold, self.per_class)
            labels = apply_thresholds(classes, bins, thresholds).masked_fill(~is_valid, IGNORE_INDEX)
            loss = loss + self.hard_weight * compute_hard_cross_entropy(log_probs, labels)
        return self.loss_weight * loss

    def run_transformed_pass(
        self,
        segmentor: BaseSegmentor,
        inputs: Tensor,
        samples: Sequence[SegDataSample],
        reference: Tensor | Callable[[Tensor], Tensor],
        thresholds: Tensor | None = None,
    ) -> Tensor:
        """Sample a transform, run ``segmentor`` on the transformed (B, 3, H, W) ``inputs``, and return Eq. 8.

        Args:
            reference: The (B, K, H, W) probabilities of ``inputs``, or a teacher to run on the transformed images.
        """
        transform = self.transforms.sample_transform(*inputs.shape[2:])
        with torch.no_grad():
            transformed = transform.transform_input(inputs)
            valid_mask = torch.zeros_like(inputs[:, :1])
            for mask, sample in zip(valid_mask, samples, strict=True):
                mask[:, : sample.img_shape[0], : sample.img_shape[1]] = 1
            if isinstance(reference, Tensor):
                target = transform.transform_output(reference * valid_mask)
            else:
                target = reference(transformed) * transform.transform_output(valid_mask)
        # Dropped blocks and zero padding would bias the running statistics.
        with override_attributes(find_statistics_layers(segmentor), momentum=0.0):
            logits = compute_whole_logits(segmentor, transformed)
        return self(logits, target, thresholds=thresholds)
