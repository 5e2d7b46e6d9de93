"""Plain fine-tuning, for methods that adapt only through the data pipeline, such as FDA."""

from collections.abc import Sequence

from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from ...ops.cross_entropy import compute_hard_cross_entropy, compute_log_probs
from ..layers.logits import compute_whole_logits
from .base import TrainingAdapter


@MODELS.register_module()
class SupervisedAdapter(TrainingAdapter):
    """Minimises the cross-entropy against the train loader's labels, whatever the segmentor's head."""

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        log_probs = compute_log_probs(compute_whole_logits(self.segmentor, inputs, at_threshold=False))
        return dict(loss_source=compute_hard_cross_entropy(log_probs, labels))
