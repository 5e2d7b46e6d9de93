"""Selects the model that a run saves: lists the candidates, and applies the criteria of ``criteria.py`` to them."""

from dataclasses import replace

from mmengine.config import Config

from ..engine.training import TrainingResult
from ..inputs.labelled_set import LabelledSet
from ..pseudo_labels.store import PseudoLabelSet
from ..recipes.plan import Plan
from ..recipes.recipe_settings import read_selection_settings
from ..utils.files import read_json, write_json
from .candidates import list_candidates, list_source_fractions
from .criteria import CRITERIA, SelectionData, score_candidates
from .selection_result import SelectionResult


def _read_source_hold_out(plan: Plan) -> LabelledSet | None:
    """Return the labelled source images that the saved run excluded from training, if any."""
    source = plan.inputs.source
    if source is None:
        return None
    paths = set(read_json(plan.run_directory.get_listing_path('source_held_out')))
    pairs = {image: label for image, label in source.pairs.items() if str(image.resolve()) in paths}
    return replace(source, pairs=pairs) if pairs else None


def select_model(
    plan: Plan, config: Config, labels: PseudoLabelSet | None, trained: TrainingResult | None
) -> SelectionResult:
    """Select a candidate with the settings in ``config.selection``, and record the result in the work directory.

    Args:
        labels: ``None`` if the run's adapter uses no pseudo-labels.
        trained: ``None`` if training was skipped.
    """
    inputs, source_model = plan.inputs, plan.inputs.source_model
    settings = read_selection_settings(config)
    if labels is not None and settings.by_consistency:
        is_interpolated = (config.default_hooks.get('blend') or {}).get('share')  # By `SourceBlendHook`, in training.
        fractions = [0.0] if is_interpolated else list_source_fractions(settings, inputs)
        candidates = list_candidates(source_model.weights, labels, trained, fractions)
    else:
        candidates = list_candidates(source_model.weights, None, trained, [0.0])
    reason = (
        'this method saves its result without comparing it with the source model'
        if trained
        else 'there were no labels to train on'
    )
    result = SelectionResult(settings, candidates, len(candidates) - 1, reason)
    if source_hold_out := _read_source_hold_out(plan):
        result = replace(result, source_domain=score_candidates(source_model, candidates, source_hold_out))
    data = SelectionData(inputs, labels, config.train_dataloader.dataset.get('load_pipeline', ()))
    for criterion in CRITERIA:
        result = criterion(result, data)
    write_json(plan.run_directory.selection_record, result.as_json())
    return result
