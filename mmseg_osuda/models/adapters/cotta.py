"""CoTTA: adaptation with a mean teacher, augmentation-averaged pseudo-labels and stochastic restoration."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mmengine.dist import broadcast
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from ...ops.cross_entropy import IGNORE_INDEX, compute_log_probs, compute_soft_cross_entropy
from ...ops.mean_teacher import restore_weights, update_moving_average
from ...ops.resizing import resize_maps
from ..layers.augmented_view import AugmentedView
from ..layers.logits import compute_inference_logits, compute_whole_logits, convert_to_head_output
from ..layers.norm_layers import check_source_statistics_weight, find_statistics_layers, use_mixed_statistics
from ..layers.parameter_copy import ParameterCopy
from .base import InferenceAdapter, TrainingAdapter


class _CoTTAMixin:
    """The arguments and the pseudo-labels of both CoTTA adapters.

    Args:
        momentum: The teacher's.
        restore_probability: For each weight and step.
        confidence_threshold: Where the source model is less confident, the teacher's views are averaged.
        scales, flip, size_multiple: The views: each scale factor, also mirrored, with its sides rounded.
        prior: The weight of the stored norm statistics against the input's.
    """

    def __init__(
        self,
        segmentor: dict,
        momentum: float = 0.999,
        restore_probability: float = 0.01,
        confidence_threshold: float = 0.69,
        scales: Sequence[float] = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0),
        flip: bool = True,
        size_multiple: int = 1,
        prior: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(segmentor, **kwargs)  # type: ignore[call-arg]
        check_source_statistics_weight(prior)
        self.momentum, self.prior = momentum, prior
        self.restore_probability, self.confidence_threshold = restore_probability, confidence_threshold
        self.views = [
            AugmentedView(prior=1, zoom=scale, flip=is_flipped, size_multiple=size_multiple)
            for scale in scales
            for is_flipped in {False, flip}
        ]

    def predict_log_probs(self, model: BaseSegmentor, images: Tensor) -> Tensor:
        with use_mixed_statistics(find_statistics_layers(model) if self.prior < 1 else [], self.prior):
            return compute_log_probs(compute_inference_logits(model, images))

    @torch.no_grad()
    def compute_pseudo_labels(self, teacher: BaseSegmentor, images: Tensor, source_log_probs: Tensor) -> Tensor:
        """Return the ``teacher``'s (B, K, H, W) probabilities."""
        infer = partial(self.predict_log_probs, teacher)
        probs = infer(images).exp()
        total = sum(resize_maps(view.predict(teacher, infer, images).exp(), probs.shape[2:]) for view in self.views)
        is_confident = source_log_probs.amax(1, keepdim=True).exp() >= self.confidence_threshold
        return probs.where(is_confident, total / len(self.views))

    def update_weights(self, student: Sequence[Tensor], teacher: Sequence[Tensor], source: Sequence[Tensor]) -> None:
        """Move the ``teacher`` towards the ``student`` that has taken a step, and then restore some of the latter."""
        update_moving_average(teacher, student, self.momentum)
        restore_weights(student, source, map(torch.rand_like, student), self.restore_probability)


class _StreamState(NamedTuple):
    student: ParameterCopy
    teacher: ParameterCopy
    optimizer: torch.optim.Optimizer


@MODELS.register_module()
class CoTTAAdapter(_CoTTAMixin, InferenceAdapter):
    """For each image: predicts with an EMA teacher, trains the student on that, and restores some source weights.

    Args:
        lr: Adam's learning rate.
    """

    def __init__(self, segmentor: dict, lr: float = 7.5e-6, **kwargs: Any) -> None:
        super().__init__(segmentor, **kwargs)
        self.lr = lr

    def _create_state(self) -> _StreamState:
        parameters = list(self.parameters())
        return _StreamState(ParameterCopy(parameters), ParameterCopy(parameters), torch.optim.Adam(parameters, self.lr))

    def adapt_and_infer(self, image: Tensor) -> Tensor:
        student, teacher, optimizer = self.stream_state = self.stream_state or self._create_state()
        with torch.no_grad():
            source_log_probs = self.predict_log_probs(self.segmentor, image)
        with teacher.activate():
            probs = self.compute_pseudo_labels(self.segmentor, image, source_log_probs)
        with student.activate(), torch.enable_grad():
            student.take_step(optimizer, -(probs * self.predict_log_probs(self.segmentor, image)).sum(1).mean())
        self.update_weights(student.values, teacher.values, student.tensors)
        return convert_to_head_output(self.segmentor, probs.clamp_min(torch.finfo(probs.dtype).tiny).log()).to(image)


@MODELS.register_module()
class CoTTATrainingAdapter(_CoTTAMixin, TrainingAdapter):
    """CoTTA on crops of a set of images, as a training run that saves the student."""

    def __init__(self, segmentor: dict, **kwargs: Any) -> None:
        super().__init__(segmentor, **kwargs)
        for name in ('source', 'ema'):
            self.register_teacher(name, copy.deepcopy(self.segmentor))

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        """``labels`` only marks the padding, as 255."""
        source, teacher = self.teachers['source'], self.teachers['ema']
        if self.step == 0:  # The source weights are loaded after the teachers are built.
            for model in (source, teacher):
                model.load_state_dict(self.segmentor.state_dict())
        self.update_weights(*(list(model.parameters()) for model in (self.segmentor, teacher, source)))
        for parameter in self.parameters():  # Each rank has restored other weights.
            broadcast(parameter.data)
        probs = self.compute_pseudo_labels(teacher, inputs, self.predict_log_probs(source, inputs))
        log_probs = compute_log_probs(compute_whole_logits(self.segmentor, inputs))
        return dict(loss_consistency=compute_soft_cross_entropy(log_probs, probs, labels != IGNORE_INDEX))
