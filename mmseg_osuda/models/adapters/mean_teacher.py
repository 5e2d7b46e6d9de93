"""DACS, with MIC's masked consistency as an option."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from ...ops import mean_teacher as ops
from ...ops.cross_entropy import IGNORE_INDEX, compute_log_probs, compute_masked_mean, compute_pixel_cross_entropy
from ...utils.errors import InputError
from ..layers.logits import compute_whole_logits
from ..layers.norm_layers import find_statistics_layers, use_mixed_statistics
from ..layers.strong_augmentation import PatchMasking, StrongAugmentation
from .base import TrainingAdapter


@MODELS.register_module()
class MeanTeacherAdapter(TrainingAdapter):
    """Trains on source crops, and on target crops with an EMA teacher's labels and half of the source's classes pasted.

    The train loader's data set is a `DomainPairDataset`. If that has no source data, the classes are pasted from other
    target crops, by the teacher's labels.

    Args:
        momentum: The teacher's, which starts as the student.
        momentum_warm_up: As in DACS, limit the momentum at step t to t / (t + 1). In a short run, the teacher then
            forgets the source model quickly.
        threshold: A crop's pseudo-labels are weighted by the fraction of them that is more confident than this.
        augmentation: Arguments of `StrongAugmentation`.
        masking: Arguments of `PatchMasking`, to add MIC's loss.
    """

    def __init__(
        self,
        segmentor: dict,
        momentum: float = 0.999,
        threshold: float = 0.968,
        augmentation: dict | None = None,
        masking: dict | None = None,
        momentum_warm_up: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(segmentor, **kwargs)
        self.momentum, self.momentum_warm_up, self.threshold = momentum, momentum_warm_up, threshold
        self.augmentation = StrongAugmentation(**(augmentation or {}))
        self.masking = None if masking is None else PatchMasking(**masking)
        self.register_teacher('ema', copy.deepcopy(self.segmentor))

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        if 'is_source' not in samples[0]:
            raise InputError('MeanTeacherAdapter trains on a DomainPairDataset. Make train_dataloader.dataset one.')
        self._update_teacher()
        (donors, targets), (donor_labels, target_placeholders) = inputs.chunk(2), labels.chunk(2)
        target_labels, target_weights = self._compute_pseudo_labels(targets, target_placeholders)
        losses, donor_weights = {}, torch.ones_like(target_weights)
        if samples[0].is_source:
            losses['loss_source'] = self._compute_loss(donors, donor_labels, donor_weights)
        else:
            donor_labels, donor_weights = self._compute_pseudo_labels(donors, donor_labels)
        class_keys = torch.rand(len(donors), self.num_classes, device=donors.device)
        is_pasted = ops.compute_class_mix_masks(donor_labels, class_keys)
        losses['loss_mixed'] = self._compute_loss(
            self.augmentation(donors.where(is_pasted[:, None], targets), self.data_preprocessor),
            donor_labels.where(is_pasted, target_labels),
            donor_weights.where(is_pasted, target_weights),
        )
        if self.masking:
            masked = self.masking(self.augmentation(targets, self.data_preprocessor))
            losses['loss_masked'] = self._compute_loss(masked, target_labels, target_weights)
        return losses

    def _update_teacher(self) -> None:
        teacher, momentum = self.teachers['ema'], self.momentum
        if self.momentum_warm_up or self.step == 0:  # The source weights are loaded after the teacher is built.
            momentum = min(self.step / (self.step + 1), momentum)
        ops.update_moving_average(teacher.parameters(), self.segmentor.parameters(), momentum)
        for teacher_buffer, buffer in zip(teacher.buffers(), self.segmentor.buffers(), strict=True):
            teacher_buffer.copy_(buffer)

    @torch.no_grad()
    def _compute_pseudo_labels(self, images: Tensor, placeholders: Tensor) -> tuple[Tensor, Tensor]:
        """Return the teacher's (B, H, W) labels and their (B, 1, 1) weights. ``placeholders`` is 255 at padding."""
        teacher, is_valid = self.teachers['ema'], placeholders != IGNORE_INDEX
        with use_mixed_statistics(find_statistics_layers(teacher) if self.norm_stats == 'batch' else [], 0.0):
            log_confidence, classes = compute_log_probs(compute_whole_logits(teacher, images)).max(1)
        weights = ops.compute_label_quality(log_confidence.exp(), is_valid, self.threshold)
        return classes.masked_fill(~is_valid, IGNORE_INDEX), weights

    def _compute_loss(self, images: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        log_probs = compute_log_probs(compute_whole_logits(self.segmentor, images, at_threshold=False))
        pixel_losses = compute_pixel_cross_entropy(log_probs, labels, IGNORE_INDEX, None)
        return compute_masked_mean(weights * pixel_losses, labels != IGNORE_INDEX)
