"""The teacher and the refiners, fitted to the target."""

from dataclasses import dataclass, field, replace
from functools import partial

from mmseg.registry import MODELS
from torch import Tensor

from ..datasets.image_batch import ImageBatch
from .annotated_pixels import apply_annotations
from .job import LabellingJob
from .refiners.base_refiner import Refinement, Refiner, RefinerInputs, apply_refinements
from .source_ranking import compute_ensemble_weights, compute_source_agreement
from .teacher import Teacher

_NO_SHIFT_NOTE = (
    'No domain shift shows in these images, so nothing is refined or trained. '
    'To do so regardless, add --cfg-options model.labelling.only_refined=False.'
)


@dataclass(frozen=True)
class Labeller:
    """Maps an `ImageBatch` of the target domain to its refined (B, K, H, W) probabilities.

    Args:
        notes: Messages for the user.
        refiner_declined: Nothing shows that the labels are better than the selected norm update's own predictions.
        agreement: Each source's agreement with the refined labels, if the sources were ranked.
    """

    teacher: Teacher
    refinements: list[Refinement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    refiner_declined: bool = False
    agreement: list[float] = field(default_factory=list)

    def __call__(self, batch: ImageBatch) -> Tensor:
        return apply_refinements(batch, self.teacher(batch), self.refinements)


def fit_labeller(job: LabellingJob, teacher: Teacher) -> Labeller:
    """Fit the job's refiners to ``teacher``, unless there is no shift to correct."""
    # Further source models and the user's annotations have something to teach even without a shift.
    may_stop = job.settings.only_refined and len(job.sources) == 1 and not job.annotations
    if may_stop and teacher.selection and not teacher.selection.shows_shift:
        return Labeller(teacher, notes=[*teacher.notes, _NO_SHIFT_NOTE], refiner_declined=True)
    labeller = _fit_refiners(job, teacher)
    if labeller.refinements and len(job.sources) > 1:
        agreement = compute_source_agreement(teacher, labeller.refinements, job.images)
        teacher = replace(teacher, ensemble_weights=compute_ensemble_weights(agreement))
        if job.labelled_source is None:  # The refiners were fitted to the ensemble, which has now improved.
            labeller = _fit_refiners(job, teacher)
        labeller = replace(labeller, teacher=teacher, agreement=agreement)
    if job.annotations:
        return replace(labeller, refinements=[*labeller.refinements, partial(apply_annotations, job.annotations)])
    return labeller


def _fit_refiners(job: LabellingJob, teacher: Teacher) -> Labeller:
    labeller, is_refined = Labeller(teacher, notes=teacher.notes), False
    inputs = RefinerInputs(
        job.images, labeller, job.classes, job.encoders, job.labelled_source, job.annotations, teacher.class_consistency
    )
    for config in job.spec.refiners:
        refiner: Refiner = MODELS.build(config)
        result = refiner.fit(replace(inputs, predict=labeller))
        is_refined |= result.refinement is not None and not result.is_partial
        added = [result.refinement] if result.refinement else []
        labeller = Labeller(teacher, labeller.refinements + added, labeller.notes + result.notes)
    is_updated = teacher.selection is not None and teacher.selection.is_updated
    is_improved = is_refined or is_updated or bool(job.annotations and job.annotations.mask_paths)
    return replace(labeller, refiner_declined=bool(job.spec.refiners) and not is_improved)
