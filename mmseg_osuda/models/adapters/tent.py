"""TENT on a set of images, as a training run. `TestTimeAdapter` applies it to a stream."""

from collections.abc import Sequence
from typing import Any

from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from ...ops.cross_entropy import IGNORE_INDEX, compute_log_probs, compute_masked_mean
from ...ops.entropy import compute_entropy
from ...utils.errors import InputError
from ..layers.logits import compute_whole_logits
from ..layers.norm_layers import collect_affine_parameters
from .base import TrainingAdapter


@MODELS.register_module()
class TentAdapter(TrainingAdapter):
    """Minimises the entropy of the predictions by training only the norm layers' weights and biases."""

    def __init__(self, segmentor: dict, **kwargs: Any) -> None:
        super().__init__(segmentor, **kwargs)
        if not (parameters := collect_affine_parameters(self)):
            raise InputError('TENT trains the weights of norm layers, but the model has none. Use another method.')
        self.requires_grad_(False)
        for parameter in parameters:
            parameter.requires_grad_(True)

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        """``labels`` only marks the padding, as 255."""
        entropy = compute_entropy(compute_log_probs(compute_whole_logits(self.segmentor, inputs)))
        return dict(loss_entropy=compute_masked_mean(entropy, labels != IGNORE_INDEX))
