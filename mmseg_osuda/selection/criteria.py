"""The criteria that select a candidate. To add one, write a `Criterion` and insert it in `CRITERIA`.

Its settings are fields of `SelectionSettings`, and its scores are fields of `SelectionResult`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..datasets.target_images import TargetImages
from ..evaluation.view_consistency import ViewConsistency
from ..inference.batch_predictor import BatchPredictor
from ..inference.view_overlaps import PredictLogits, count_view_overlaps, sample_images
from ..inputs.adaptation_inputs import AdaptationInputs
from ..inputs.labelled_set import LabelledSet
from ..inputs.source_model import SourceModel, get_second_view_options
from ..models.layers.augmented_view import AugmentedView
from ..pseudo_labels.store import PseudoLabelSet
from ..utils.ranks import run_on_ranks
from ..utils.sampling import select_evenly_spaced_indices
from .candidates import Candidate
from .label_agreement import measure_label_agreement
from .labelled_scores import Scores, compute_scores
from .selection_result import SelectionResult

# In points of mIoU. Pseudo-labels derive from the source model, so a sound student may agree with them slightly less.
_MAX_AGREEMENT_LOSS = 10.0


@dataclass(frozen=True)
class SelectionData:
    """The data on which a criterion can score the candidates.

    Args:
        pseudo_labels: ``None`` if the run's adapter uses none.
        target_pipeline: The transforms that load the pseudo-labelled images.
    """

    inputs: AdaptationInputs
    pseudo_labels: PseudoLabelSet | None
    target_pipeline: Sequence[dict]


# From the result so far to a revised one. A criterion that does not apply to the run returns the result unchanged.
Criterion = Callable[[SelectionResult, SelectionData], SelectionResult]


def score_candidates(source_model: SourceModel, candidates: Sequence[Candidate], dataset: LabelledSet) -> list[Scores]:
    def score_candidate(candidate: Candidate) -> Scores:
        predictor = source_model.build_predictor(dataset.pipeline, candidate.build_weights())
        return compute_scores(predictor, dataset, source_model.classes.names)

    return run_on_ranks(lambda: list(map(score_candidate, candidates)))


def _list_scored_images(labels: PseudoLabelSet, pipeline: Sequence[dict], max_hold_out_count: int) -> TargetImages:
    """Return the hold-out and a sample of the training images. A few groups alone may not represent the target."""
    indices = select_evenly_spaced_indices(len(labels.hold_out_paths), max_hold_out_count)
    training_paths = sample_images(TargetImages(labels.training_paths, pipeline)).paths
    return TargetImages([*(labels.hold_out_paths[index] for index in indices), *training_paths], pipeline)


def _build_predict_function(source_model: SourceModel, candidate: Candidate) -> PredictLogits:
    return BatchPredictor(source_model.build_padded_segmentor(candidate.build_weights()), amp=True).predict_logits


def _get_teacher_index(candidates: Sequence[Candidate]) -> int:
    return next((index for index, candidate in enumerate(candidates) if candidate.is_teacher), 0)


def _get_fallback_index(candidates: Sequence[Candidate], data: SelectionData) -> int:
    """Return the model that is saved if no student is: the previous round's, or else the teacher."""
    return 0 if data.inputs.input_paths.previous else _get_teacher_index(candidates)


def _measure_consistency(
    source_model: SourceModel, candidates: Sequence[Candidate], images: TargetImages
) -> ViewConsistency:
    view, counts = AugmentedView(**get_second_view_options([source_model])), []
    for candidate in candidates:
        predict = _build_predict_function(source_model, candidate)
        counts.append(count_view_overlaps(predict, images, view, 'Scoring a candidate'))
    return ViewConsistency(torch.stack(counts))


def select_by_consistency(result: SelectionResult, data: SelectionData) -> SelectionResult:
    """Select the default candidate unless another has a clearly higher view consistency, net of source-domain loss.

    The default is the teacher's norm update, which has been compared with the source model on a larger sample, or the
    previous round's model. If the run adds annotations, it is the least interpolated student, because
    consistency cannot measure their effect.
    """
    settings, candidates = result.settings, result.candidates
    if data.pseudo_labels is None or not settings.by_consistency:
        return result
    default_index = _get_fallback_index(candidates, data)
    student_indices = [index for index, candidate in enumerate(candidates) if candidate.is_student]
    if not student_indices:
        reason = f'"{candidates[default_index].name}" was selected by view consistency, and nothing was trained'
        return replace(result, selected_index=default_index, reason=reason, chosen_by='guard')
    # The other norm updates have already scored below the teacher's, and could now win only by chance.
    indices, paths = sorted({0, _get_teacher_index(candidates), *student_indices}), data.inputs.input_paths
    if data.inputs.annotated_files and (paths.answers or paths.target_labels):
        default_index = min(student_indices, key=lambda index: candidates[index].source_fraction or 0)
    images = _list_scored_images(data.pseudo_labels, data.target_pipeline, settings.max_hold_out_images)
    compared = [candidates[index] for index in indices]
    consistency = run_on_ranks(partial(_measure_consistency, data.inputs.source_model, compared, images))
    mious = [scores.miou for scores in result.source_domain]
    penalties = [settings.source_domain_weight * (mious[0] - mious[index]) for index in indices] if mious else None
    standard_errors = 0 if paths.previous and default_index else 1  # A student's deficit need not be significant.
    index = indices[consistency.select_candidate(indices.index(default_index), standard_errors, penalties=penalties)]
    scores = dict(zip(indices, consistency.scores, strict=True))
    reason = 'no other candidate is clearly more consistent across views'
    if index:
        reason = f'"{candidates[index].name}" has a view consistency of {scores[index]:.1f}, against {scores[0]:.1f}'
    return replace(
        result, selected_index=index, reason=reason, chosen_by='guard', consistency=scores, image_count=len(images)
    )


def reject_failed_student(result: SelectionResult, data: SelectionData) -> SelectionResult:
    """Reject a student if it reproduces its own training labels worse than the source model does.

    Training has then failed. View consistency cannot show that, because a degenerate model may be very consistent.
    """
    labels, source_model = data.pseudo_labels, data.inputs.source_model
    if labels is None or not (result.settings.by_consistency and result.selected.is_student):
        return result
    images = sample_images(TargetImages(labels.training_paths, data.target_pipeline))
    compared = result.candidates[0], result.selected
    source_miou, student_miou = run_on_ranks(
        lambda: [
            measure_label_agreement(_build_predict_function(source_model, model), images, labels) for model in compared
        ]
    )
    if not student_miou < source_miou - _MAX_AGREEMENT_LOSS:
        return result
    reason = (
        f'training failed: the student has an mIoU of {student_miou:.1f} against its own pseudo-labels, '
        f'and the model that it started from {source_miou:.1f}'
    )
    return replace(result, selected_index=_get_fallback_index(result.candidates, data), reason=reason)


def select_by_validation(result: SelectionResult, data: SelectionData) -> SelectionResult:
    """Select the candidate with the highest mIoU on the validation labels. A tie keeps the selected candidate."""
    if not data.inputs.validation:
        return result
    validation = score_candidates(data.inputs.source_model, result.candidates, data.inputs.validation)
    mious = [scores.miou for scores in validation]
    index = max([result.selected_index, *range(len(mious))], key=mious.__getitem__)
    if index == result.selected_index:
        return replace(result, validation=validation)
    reason = (
        f'on the validation labels, "{result.candidates[index].name}" scores {mious[index]:.2f} mIoU '
        f'and "{result.selected.name}" {mious[result.selected_index]:.2f}'
    )
    return replace(result, selected_index=index, reason=reason, chosen_by='validation', validation=validation)


# Applied in this order, so a later criterion overrides an earlier one.
CRITERIA: tuple[Criterion, ...] = (select_by_consistency, reject_failed_student, select_by_validation)
