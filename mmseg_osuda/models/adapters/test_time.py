"""Test-time adaptation by a loss on each image: episodic, with a reset after the prediction, or online."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from mmengine.logging import print_log
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...ops import thresholds as threshold_ops
from ...ops.cross_entropy import compute_hard_cross_entropy, compute_log_probs
from ...ops.entropy import compute_entropy, compute_likelihood_ratio_loss
from ...utils.errors import InputError, check_choice
from ..layers.logits import build_image_metas, convert_to_class_logits, get_last_head
from ..layers.norm_layers import (
    check_source_statistics_weight,
    collect_affine_parameters,
    find_statistics_layers,
    use_mixed_statistics,
)
from ..layers.parameter_copy import ParameterCopy
from .base import InferenceAdapter

# The names of the classifier layer in MMSeg's heads and in DeepLabV2Head.
_CLASSIFIER_NAMES = ('fc_seg', 'conv_seg', 'branches', 'cls_embed', 'cls_emb')


def _compute_pseudo_label_loss(log_probs: Tensor) -> Tensor:
    """Return Eq. 5 against the image's pseudo-labels, with the Eq. 2 thresholds computed from that image."""
    classes, bins = threshold_ops.quantize_predictions(log_probs.detach().exp())
    histogram = threshold_ops.compute_confidence_histogram(classes, bins, log_probs.shape[1])
    thresholds = threshold_ops.compute_class_thresholds(histogram, 0.9)
    return compute_hard_cross_entropy(log_probs, threshold_ops.apply_thresholds(classes, bins, thresholds))


LOSSES: dict[str, Callable[[Tensor], Tensor]] = dict(
    pseudo_label=_compute_pseudo_label_loss,
    entropy=lambda log_probs: compute_entropy(log_probs).mean(),
    likelihood_ratio=lambda log_probs: compute_likelihood_ratio_loss(log_probs).mean(),
)


_OPTIMIZERS = dict(sgd=torch.optim.SGD, adam=torch.optim.Adam)


@dataclass(frozen=True)
class MethodSettings:
    prior: float
    learn: Sequence[str] = ()
    loss: str = 'pseudo_label'
    episodic: bool = True
    optimizer: str = 'sgd'
    lr: float = 1e-3


# The columns of Table 5. The recommended prior of `bn` weights the source as 16 images and the target as one.
METHODS = dict(
    pseudo_label=MethodSettings(0.8, ('prior', 'classifier')),
    ptn=MethodSettings(0.0),
    bn=MethodSettings(16 / 17),
    tent=MethodSettings(0.0, ('norm_affine',), 'entropy', episodic=False, optimizer='adam', lr=1e-4),
    entropy=MethodSettings(0.8, ('prior', 'classifier'), 'entropy'),
    likelihood_ratio=MethodSettings(0.8, ('prior', 'classifier'), 'likelihood_ratio'),
)


@MODELS.register_module()
class TestTimeAdapter(InferenceAdapter):
    """For each image: mixes in its norm statistics (Eq. 1), takes gradient steps, and predicts.

    Args:
        method: A column of Table 5. The paper proposes ``'pseudo_label'``.
        prior: Overrides the method's initial lambda, the weight of the source statistics.
        learn: Overrides the method's trainable parameters: any of ``'prior'``, ``'classifier'``, ``'norm_affine'``.
        loss: Overrides the method's loss: a key of `LOSSES`.
        lr, optimizer: Override the method's learning rate for the weights, and its ``'sgd'`` or ``'adam'``.
        prior_lr: The learning rate of lambda.
        episodic: Overrides whether the method starts afresh for each image. If not, as in TENT, the prediction is that
            of the last step's forward pass, and its update serves the next image.
        steps: The number of gradient steps for each image.
        classifier: The name of the classifier module or parameter, if it is not detected.
    """

    __test__ = False  # pytest would collect the class because of its name.

    def __init__(
        self,
        segmentor: dict,
        method: str = 'pseudo_label',
        prior: float | None = None,
        learn: Sequence[str] | None = None,
        loss: str | None = None,
        lr: float | None = None,
        prior_lr: float = 1.0,
        classifier: str | None = None,
        episodic: bool | None = None,
        steps: int = 1,
        optimizer: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(segmentor, **kwargs)
        check_choice('method', method, METHODS)
        overrides: dict[str, Any] = dict(prior=prior, learn=[learn] if isinstance(learn, str) else learn, loss=loss)
        overrides.update(lr=lr, episodic=episodic, optimizer=optimizer)
        self.settings = replace(
            METHODS[method], **{key: value for key, value in overrides.items() if value is not None}
        )
        check_source_statistics_weight(self.settings.prior)
        check_choice('loss', self.settings.loss, LOSSES)
        for parameter_group in self.settings.learn:
            check_choice('learn', parameter_group, ('prior', 'classifier', 'norm_affine'))
        check_choice('optimizer', self.settings.optimizer, _OPTIMIZERS)
        if steps < 1:
            raise InputError(f"steps={steps} is out of range. Set at least 1, or use method='ptn' for no step.")
        self.prior_lr, self.classifier, self.steps = prior_lr, classifier, steps
        has_trainable_weights = bool(self._collect_trainable_weights())
        if not find_statistics_layers(self):
            if not has_trainable_weights:
                raise InputError(f"method={method!r} needs norm statistics, but the model has none. Use method='tent'.")
            print_log('The model has no norm statistics, so only its weights are adapted.', 'current', logging.WARN)

    def _collect_trainable_weights(self) -> list[nn.Parameter]:
        weights = collect_affine_parameters(self) if 'norm_affine' in self.settings.learn else []
        if 'classifier' not in self.settings.learn:
            return weights
        root, names = (
            (self, [self.classifier]) if self.classifier else (get_last_head(self.segmentor), _CLASSIFIER_NAMES)
        )
        for name in names:
            if parameters := [p for key, p in root.named_parameters() if f'{key}.'.startswith(f'{name}.')]:
                return weights + parameters
        raise InputError(f"The model has no classifier named {' or '.join(names)}. Set classifier='decode_head.NAME'.")

    def _create_state(self, image: Tensor) -> tuple[Tensor, ParameterCopy, torch.optim.Optimizer | None]:
        """Return lambda, a copy of all that is trained, and its optimizer."""
        prior = torch.full((), float(self.settings.prior), dtype=image.dtype, device=image.device)
        groups: list[dict[str, Any]] = [dict(params=self._collect_trainable_weights(), lr=self.settings.lr)]
        groups.append(dict(params=[prior] if 'prior' in self.settings.learn else [], lr=self.prior_lr))
        tensors = [tensor for group in groups for tensor in group['params']]
        optimizer = _OPTIMIZERS[self.settings.optimizer](groups, self.settings.lr) if tensors else None
        return prior, ParameterCopy(tensors), optimizer

    def adapt_and_infer(self, image: Tensor) -> Tensor:
        prior, trained, optimizer = state = self.stream_state or self._create_state(image)
        self.stream_state = None if self.settings.episodic else state
        infer = partial(self.segmentor.inference, image, build_image_metas(image))
        with trained.activate(), use_mixed_statistics(find_statistics_layers(self), prior):
            for _ in range(self.steps if optimizer else 0):
                with torch.enable_grad():
                    output = infer()
                    log_probs = compute_log_probs(convert_to_class_logits(self.segmentor, output))
                    trained.take_step(optimizer, LOSSES[self.settings.loss](log_probs))
                prior.data.clamp_(0, 1)
            if self.settings.episodic or not optimizer:
                with torch.no_grad():
                    output = infer()
        return output.detach().to(image.dtype)
