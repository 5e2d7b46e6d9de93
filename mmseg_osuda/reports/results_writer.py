"""Writes the results of ``adapt``: the model, the report and the summary."""

import time
from typing import Any

from ..annotations.sparse_annotations import StoredAnnotations
from ..engine.training import TrainingResult
from ..io.checkpoints.checkpoint_writer import save_inference_checkpoint
from ..pseudo_labels.store import PseudoLabelSet
from ..recipes.plan import Plan
from ..selection.selection_result import SelectionResult
from ..utils.files import write_json
from ..utils.ranks import run_on_ranks
from .comparison import Comparison, compare_models
from .html_report import write_report
from .model_pair import ModelPair, select_model_pair
from .provenance import describe_provenance
from .summary import build_summary


def write_results(
    plan: Plan,
    pseudo_labels: PseudoLabelSet | None,
    training: TrainingResult | None,
    selection: SelectionResult,
    note: str,
    start_time: float,
) -> dict[str, Any]:
    """Write the selected model, a rejected student if there is one, the report and the summary.

    Args:
        note: Text for the top of the report.
        start_time: The value of `time.monotonic` when the command started.

    Returns:
        The contents of ``summary.json``.
    """
    inputs, directory, model = plan.inputs, plan.run_directory, plan.inputs.source_model
    indices_by_path = {directory.model: selection.selected_index}
    if selection.student_index is not None and not selection.selected.is_student:
        indices_by_path[directory.rejected_model] = selection.student_index
    for path, index in indices_by_path.items():
        candidate = selection.candidates[index]
        provenance = describe_provenance(plan, candidate)
        save_inference_checkpoint(path, candidate.build_weights(), model.dataset_meta, provenance=provenance)
    pair = select_model_pair(selection, 'previous' if inputs.input_paths.previous else 'source')
    comparison = _compare_pair(plan, selection, pair)
    summary = build_summary(plan, pseudo_labels, training, selection, pair, comparison)
    summary.update(note=note, seconds=round(time.monotonic() - start_time, 1))
    loss_curves = training.loss_curves if training else {}
    write_report(directory, summary, pair, comparison, loss_curves, model.classes.palette, inputs.target)
    write_json(directory.summary, summary)
    return summary


def _compare_pair(plan: Plan, selection: SelectionResult, pair: ModelPair) -> Comparison:
    inputs, model = plan.inputs, plan.inputs.source_model
    pipeline, images, files = inputs.pipeline, inputs.target, inputs.usable_files
    indices = [0, pair.candidate_index] if pair.has_candidate else [0]
    all_weights = [selection.candidates[index].build_weights() for index in indices]
    annotations = StoredAnnotations(plan.run_directory.get_listing_path('known')) if inputs.annotated_files else None

    def compare_on_rank() -> Comparison:
        predictors = [model.build_predictor(pipeline, weights, amp=True) for weights in all_weights]
        return compare_models(predictors[0], predictors[-1], images, files, model.classes, annotations)

    return run_on_ranks(compare_on_rank)
