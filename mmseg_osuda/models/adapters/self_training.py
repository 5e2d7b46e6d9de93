"""Source-free adaptation: a student learns from source models' labels and from its own consistency."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from ...ops.cross_entropy import compute_hard_cross_entropy, compute_log_probs
from ...ops.resizing import MAX_TRAINING_VALUES
from ...ops.thresholds import CONFIDENCE_BINS
from ...utils.errors import check_choice
from ..layers.logits import compute_whole_logits
from ..layers.preprocessing import denormalize_images
from .base import TrainingAdapter
from .labelling_spec import LabellingSpec
from .run_context import RunContext, TrainingSetup

# Added to each class's frequency, so that an absent class's weight stays bounded.
_FREQUENCY_EPSILON = 1e-3


@MODELS.register_module()
class SelfTrainingAdapter(TrainingAdapter):
    """Source-free Eq. 5-9. The train loader's data set is a `PseudoLabelDataset`.

    Args:
        segmentor: The student.
        sources: Arguments of `SourceSpec`, for each source model. By default there is one:
            the student's architecture with the weights in ``load_from``.
        student_init: ``'source'`` fine-tunes the weights in ``load_from``; so does ``'best_source'``, unless a
            refiner ranks several sources: then the best with the first one's model and classes is fine-tuned.
            ``'imagenet'`` initialises the student as its config says, as in the paper.
        labelling: Arguments of `LabellingSettings`.
        refiner: The config of a label refiner, such as `FeatureProbeRefiner`, or a list of them.
        more_refiners: Refiners that follow ``refiner``, if that is set.
        class_balance: Weight Eq. 5 by each class's frequency in the pseudo-labels to the power of minus this.
        balance_below: A more frequent class is weighted as if it had this frequency.
        transforms: Arguments of `ConsistencyTransforms`. With no ``names``, only Eq. 5 is trained.
        consistency: Arguments of `TransformConsistencyLoss`.
        consistency_target: What Eq. 8 compares with. Table 11's "constraints using M_s" is
            ``'source'``, and its "PL + augment" is ``'source_on_transformed'``. These two
            keep the source models in memory and run them at every step.
    """

    def __init__(
        self,
        segmentor: dict,
        sources: Sequence[dict] | None = None,
        student_init: Literal['imagenet', 'source', 'best_source'] = 'source',
        labelling: dict | None = None,
        refiner: dict | Sequence[dict] | None = None,
        more_refiners: Sequence[dict] = (),
        class_balance: float = 0.0,
        transforms: dict | None = None,
        consistency: dict | None = None,
        consistency_target: Literal['student', 'source', 'source_on_transformed'] = 'student',
        balance_below: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(segmentor, **kwargs)
        check_choice('student_init', student_init, ('imagenet', 'source', 'best_source'))
        check_choice('consistency_target', consistency_target, ('student', 'source', 'source_on_transformed'))
        self.student_init, self.consistency_target = student_init, consistency_target
        criterion = {'type': 'TransformConsistencyLoss', 'transforms': transforms, **(consistency or {})}
        self.criterion = MODELS.build(criterion)
        self.transforms = self.criterion.transforms
        self.labelling_spec = LabellingSpec.from_arguments(sources, labelling, refiner, more_refiners)
        self.class_balance, self.balance_below = class_balance, balance_below
        self.teacher: Callable[[Tensor], Tensor] | None = None
        self.thresholds: Tensor | None = None
        self.class_weights: Tensor | None = None

    @property
    def needs_source_weights(self) -> bool:
        return self.student_init != 'imagenet'

    @property
    def needs_live_teacher(self) -> bool:
        return self.consistency_target != 'student'

    def prepare(self, context: RunContext) -> TrainingSetup:
        """Have the target labelled, and start the student as the teacher that was selected."""
        spec = self.labelling_spec.with_default_source(self.segmentor_cfg, context.load_from)
        labels = context.label_target(spec, self.num_classes, self.needs_live_teacher)
        if labels is None:
            return TrainingSetup(None, skip_training=True)
        self.configure_losses(labels.thresholds, labels.class_frequencies, labels.teacher)
        if not self.needs_source_weights:
            return TrainingSetup(None, dataset=labels.dataset)
        starts_from_best = self.student_init == 'best_source' and labels.are_sources_ranked
        checkpoint = labels.best_checkpoint if starts_from_best else context.load_from
        statistics = labels.statistics if checkpoint == labels.best_checkpoint else {}
        return TrainingSetup(checkpoint, statistics, labels.dataset)

    def configure_losses(
        self,
        thresholds: Sequence[float],
        class_frequencies: Sequence[float],
        teacher: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """Set what the losses take from the pseudo-labels. The arguments are those of `LabelledTarget`."""
        device = self.data_preprocessor.device
        bins = [round(threshold * CONFIDENCE_BINS) for threshold in thresholds]
        self.thresholds, self.teacher = torch.tensor(bins, device=device), teacher
        if self.class_balance:
            frequencies = torch.tensor(class_frequencies, device=device)
            weights = (frequencies.clamp(max=self.balance_below) + _FREQUENCY_EPSILON) ** -self.class_balance
            self.class_weights = weights / (weights * frequencies).sum()

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        max_values = math.inf if self.transforms.names else MAX_TRAINING_VALUES
        log_probs = compute_log_probs(compute_whole_logits(self.segmentor, inputs, max_values=max_values))
        if labels.shape[1:] != log_probs.shape[2:]:
            labels = F.interpolate(labels[None].float(), log_probs.shape[2:], mode='nearest-exact')[0].long()
        losses = dict(loss_pseudo_label=compute_hard_cross_entropy(log_probs, labels, self.class_weights))
        if not self.transforms.names:
            return losses
        reference: Tensor | Callable[[Tensor], Tensor] = self._run_teacher
        if self.consistency_target != 'source_on_transformed':
            with torch.no_grad():
                reference = self._run_teacher(inputs) if self.needs_live_teacher else log_probs.exp()
        losses[self.criterion.loss_name] = self.criterion.run_transformed_pass(
            self.segmentor, inputs, samples, reference, self.thresholds
        )
        return losses

    def _run_teacher(self, inputs: Tensor) -> Tensor:
        assert self.teacher is not None
        return self.teacher(denormalize_images(self.data_preprocessor, inputs))
