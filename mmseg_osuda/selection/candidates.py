"""The models that a run may save, in order of preference."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..engine.training import TrainingResult
from ..inputs.adaptation_inputs import AdaptationInputs
from ..pseudo_labels.store import PseudoLabelSet
from ..recipes.recipe_settings import SelectionSettings

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Candidate:
    """A model that a run may save. Its weights are built on demand, so that only one copy is in memory.

    Args:
        source_fraction: For a student, the source model's fraction in its interpolated weights; otherwise ``None``.
        is_teacher: Whether labelling selected this norm update.
    """

    name: str
    build_weights: Callable[[], Weights]
    source_fraction: float | None = None
    is_teacher: bool = False

    @property
    def is_student(self) -> bool:
        return self.source_fraction is not None


def _replace_statistics(weights: Weights, statistics: Weights) -> Weights:
    replaced = copy(weights)  # `dict(weights)` would drop a state dict's `_metadata`.
    replaced.update({key: value.to(weights[key].dtype) for key, value in statistics.items() if key in weights})
    return replaced


def list_source_fractions(settings: SelectionSettings, inputs: AdaptationInputs) -> list[float]:
    """Return the source model's fraction in each candidate student, in order of preference."""
    fractions = sorted(set(settings.source_fractions), reverse=True)
    includes_trained_student = sorted({*fractions, 0.0}, reverse=True)
    can_generalise = len(inputs.usable_files) >= settings.min_images_to_generalise
    if inputs.source and can_generalise:  # It has trained on the source domain too, and any forgetting is measured.
        return includes_trained_student[::-1]
    if inputs.validation or inputs.annotated_files:
        return includes_trained_student
    if inputs.source:
        return fractions
    min_fraction = settings.min_source_fraction_without_labels
    return [fraction for fraction in fractions if can_generalise and fraction >= min_fraction] or fractions[:1]


def list_candidates(
    source: Weights, labels: PseudoLabelSet | None, trained: TrainingResult | None, source_fractions: Sequence[float]
) -> list[Candidate]:
    """Return the source model, each norm update of ``labels``, and the student at each of ``source_fractions``."""
    candidates = [Candidate('Source model', lambda: source)]
    if labels:
        for index, teacher in enumerate(labels.teachers):
            statistics = labels.candidate_statistics.get(index, {})
            if any(not value.equal(source[key].to(value)) for key, value in statistics.items() if key in source):
                build_weights = partial(_replace_statistics, source, statistics)
                candidates.append(Candidate(teacher['name'], build_weights, is_teacher=teacher['chosen']))
    if trained:
        for fraction in source_fractions:
            name = 'Student' if trained.iteration_count else 'Norm update'
            name += f', {fraction:.0%} of the way back to the source model' if fraction else ''
            candidates.append(Candidate(name, partial(trained.interpolate_weights, fraction), fraction))
    return candidates
