"""Builds ``summary.json``, which the report also displays."""

import platform
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..engine.training import TrainingResult
from ..inputs.adaptation_inputs import AdaptationInputs
from ..inputs.duplicates import find_near_duplicate_images
from ..inputs.source_model import get_config_name
from ..pseudo_labels.store import PseudoLabelSet
from ..recipes.plan import Plan
from ..selection.selection_result import SelectionResult
from ..selection.significance import compute_change_interval, list_degraded_images
from ..utils.errors import format_truncated_list
from ..utils.files import read_json
from ..utils.installation import get_installed_versions, get_stack_versions
from ..utils.version import VERSION
from .comparison import Comparison
from .model_pair import ModelPair

SUMMARY_FORMAT_VERSION = 1


def build_summary(
    plan: Plan,
    pseudo_labels: PseudoLabelSet | None,
    training: TrainingResult | None,
    selection: SelectionResult,
    pair: ModelPair,
    comparison: Comparison,
) -> dict[str, Any]:
    """Return the contents of ``summary.json``, except ``note`` and ``seconds``.

    Args:
        comparison: Of the models of ``pair``.
    """
    inputs, versions = plan.inputs, {'mmseg-osuda': VERSION} | get_installed_versions('torch') | get_stack_versions()
    change, rejected = _describe_change(inputs, selection, pair, comparison), None
    if pair.is_rejected:
        rejected = dict(name=selection.candidates[pair.candidate_index].name, **change)
        saved_pair = replace(pair, candidate_index=selection.selected_index, is_rejected=False)
        change = _describe_change(inputs, selection, saved_pair, comparison.revert_changes())
    return dict(
        format=SUMMARY_FORMAT_VERSION,
        method=plan.recipe.name,
        reason=plan.recipe.reason,
        seed=plan.options.get('randomness.seed', plan.seed),
        iterations=training.iteration_count if training else 0,
        encoder=plan.encoder,
        refiner_notes=pseudo_labels.notes if pseudo_labels else [],
        teachers=pseudo_labels.teachers if pseudo_labels else [],
        selection=selection.as_json(),
        guard=_describe_guard(selection) if selection.settings.by_consistency else None,
        versions=dict(versions, python=platform.python_version()),
        files=_describe_files(plan, pseudo_labels),
        left_out={str(file.relative_to(inputs.target.root)): reason for file, reason in inputs.excluded_files.items()},
        **change,
        rejected=rejected,
    )


def _describe_change(
    inputs: AdaptationInputs, selection: SelectionResult, pair: ModelPair, comparison: Comparison
) -> dict[str, Any]:
    """Return the figures of the baseline (``before``) and of the candidate (``after``) of ``pair``."""
    return dict(
        proxies=dict(
            images=comparison.image_count,
            changed_pixels=comparison.changed_fraction,
            vanished_classes=comparison.collapsed_classes,
            class_shares=dict(before=comparison.frequencies_before, after=comparison.frequencies_after),
        ),
        validation=_describe_validation(inputs, selection, pair),
        source_domain=_describe_source_domain(selection, pair),
    )


def _describe_guard(selection: SelectionResult) -> dict[str, Any]:
    """Return the view consistency of the source model (``before``) and of the selected one (``after``)."""
    scores, record = selection.consistency, selection.as_json()
    before, after = scores.get(0), scores.get(selection.selected_index)
    return dict(kept=record['kept'], reason=record['reason'], images=selection.image_count, before=before, after=after)


def _describe_source_domain(selection: SelectionResult, pair: ModelPair) -> dict[str, Any] | None:
    scores = selection.source_domain
    if not scores:
        return None
    before, after = scores[0], scores[pair.candidate_index]
    return dict(images=len(before.counts), before=before.miou, after=after.miou)


def _format_input(value: Any) -> str:
    """Format a Config as its name, and a path or a list of paths as absolute paths."""
    if isinstance(value, Config):
        return str(get_config_name(value))
    if isinstance(value, str | PathLike):
        return str(Path(value).expanduser().absolute())
    return format_truncated_list(map(_format_input, value))


def _describe_files(plan: Plan, pseudo_labels: PseudoLabelSet | None) -> dict[str, Any]:
    """Return the input paths. Of the ``usable_count`` target images or tiles, ``image_count`` were trained on."""
    inputs, paths = plan.inputs, vars(plan.inputs.input_paths)
    images = pseudo_labels.training_paths if pseudo_labels else read_json(plan.run_directory.get_listing_path('target'))
    return dict(
        {
            name: _format_input(path)
            for name, path in paths.items()
            if path is not None and name not in ('teachers', 'previous_annotations')
        },
        teachers=[list(map(_format_input, pair)) for pair in inputs.input_paths.teachers],
        image_count=len(images),
        usable_count=len(inputs.usable_files),
        passed_over=inputs.target.skipped_count,
    )


def _describe_validation(
    inputs: AdaptationInputs, selection: SelectionResult, pair: ModelPair
) -> dict[str, Any] | None:
    """Return the scores of ``pair``, and those of the best student (``adapted``)."""
    if inputs.validation is None:
        return None
    before, after = selection.validation[0], selection.validation[pair.candidate_index]
    student = None if selection.student_index is None else selection.validation[selection.student_index]
    names = [file.relative_to(inputs.validation.images.root) for file in inputs.validation.pairs]
    return dict(
        images=len(inputs.validation.pairs),
        among_target=len(find_near_duplicate_images(inputs.validation.images, inputs.untiled_target)),
        before=before.as_json(),
        after=after.as_json(),
        adapted=student and student.as_json(),
        interval=compute_change_interval(before.counts, after.counts),
        worse=list_degraded_images(before.counts, after.counts, names),
    )
