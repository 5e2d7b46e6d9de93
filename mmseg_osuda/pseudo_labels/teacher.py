"""The source models as one teacher, with their norm statistics updated to the target."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from mmengine.device import get_device
from torch import Tensor

from ..datasets.image_batch import ImageBatch
from ..inference.batch_predictor import BatchPredictor
from ..models.heads.entropy_fusion import EntropyFusionHead
from ..models.layers.augmented_view import AugmentedView
from ..models.layers.logits import compute_image_logits
from ..models.layers.norm_layers import find_statistics_layers, load_statistics
from ..ops.resizing import MAX_TRAINING_VALUES, compute_output_size
from ..utils.errors import InputError
from .job import LabellingJob
from .norm_selection import NormSelection, list_norm_updates, select_norm_update
from .norm_update import update_statistics
from .teacher_selection import compute_point_accuracies, has_several_classes, select_teacher_by_sign_test

# Each refiner is fitted to the same sample of images, which is then labelled, so its probabilities are cached.
_MAX_CACHED_VALUES = 140_000_000


@dataclass(frozen=True)
class Teacher:
    """Maps an `ImageBatch` to its (B, K, H, W) probabilities.

    Args:
        notes: Messages for the user.
        ensemble_weights: A further factor on each source's weight in Eq. 10.
        selection: The first source's norm updates that were compared, if the job has candidates.
        accuracies: The percentage of the user's annotated pixels that each of those gets right, if they were scored.
        second_view: The augmentation that each source's output is averaged with.
        cache_size: How many values of its first outputs it caches.
    """

    ensemble: EntropyFusionHead
    amp: bool
    notes: list[str]
    ensemble_weights: Sequence[float] | None = None
    selection: NormSelection | None = None
    accuracies: Sequence[float] = ()
    second_view: AugmentedView | None = None
    cache_size: int = 0
    _cache: dict[str, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def predictors(self) -> list[BatchPredictor]:
        return [BatchPredictor(model, amp=self.amp) for model in self.ensemble.sources]

    def predict_sources(self, batch: ImageBatch) -> tuple[Tensor, list[Tensor]]:
        """Return the fused probabilities, and each source's own."""
        images = batch.stack_model_inputs()
        size = compute_output_size(images.shape[2:], self.ensemble.num_classes, MAX_TRAINING_VALUES)
        logits = (predictor.predict_logits(images, self.second_view) for predictor in self.predictors)
        fused, source_probs = self.ensemble.fuse_logits(logits, size, self.ensemble_weights)
        for path, is_finite in zip(batch.paths, fused.sum((1, 2, 3)).isfinite().tolist(), strict=True):
            if not is_finite:
                raise InputError(f'A source model predicts NaN for {path}. Check its checkpoint.')
        return fused, source_probs

    def __call__(self, batch: ImageBatch) -> Tensor:
        if all(path in self._cache for path in batch.paths):
            return torch.stack([self._cache[path] for path in batch.paths])
        probs = self.predict_sources(batch)[0]
        if probs.numel() + sum(cached.numel() for cached in self._cache.values()) <= self.cache_size:
            self._cache.update(zip(batch.paths, probs.clone(), strict=True))  # A refiner may work in place.
        return probs

    @property
    def class_consistency(self) -> Tensor | None:
        """(K,) a single source's view consistency for each common class, unless it is unknown or uninformative."""
        if self.selection is None or self.selection.consistency.is_collapsed or len(self.ensemble.sources) > 1:
            return None
        to_common = self.ensemble.sources[0].to_common
        return to_common @ self.selection.consistency.class_scores[self.selection.selected_index].to(to_common)

    def describe_candidates(self) -> list[dict]:
        """Return the manifest's ``teachers``. An entry's ``agreement`` is its view consistency."""
        if (selection := self.selection) is None:
            return []
        return [
            dict(name=update.name, agreement=score, chosen=index == selection.selected_index)
            | (dict(right=self.accuracies[index]) if self.accuracies else {})
            for index, (update, score) in enumerate(zip(selection.updates, selection.consistency.scores, strict=True))
        ]


def build_teacher(job: LabellingJob) -> Teacher:
    """Load the job's source models, and update their norm statistics as its settings say."""
    ensemble, settings = EntropyFusionHead([vars(source) for source in job.sources], job.classes), job.settings
    notes = []
    for number, model in enumerate(ensemble.sources, 1):
        model.to(get_device())  # Only a segmentor's own `to` moves its data preprocessor.
        if settings.prior < 1 and not find_statistics_layers(model):
            notes.append(f'Source model {number} stores no norm statistics, so it labels without an update.')
    teacher, view = Teacher(ensemble, settings.amp, notes), None

    def run_sources(images: Tensor) -> list[Tensor]:
        return [compute_image_logits(model, images, MAX_TRAINING_VALUES) for model in ensemble.sources]

    if settings.candidates:
        teacher = _select_statistics(job, teacher)
    elif settings.prior < 1 and find_statistics_layers(ensemble):
        update_statistics(ensemble, run_sources, job.images, settings.prior, settings.amp)
    if settings.second_view is not None:
        view = teacher.selection.second_view if teacher.selection else AugmentedView(**settings.second_view)
    return replace(teacher, second_view=view, cache_size=_MAX_CACHED_VALUES if job.spec.refiners else 0)


def _select_statistics(job: LabellingJob, teacher: Teacher) -> Teacher:
    """Select each source's norm update by view consistency. The user's annotations may override the first one's."""
    settings, images, annotations, models = job.settings, job.images, job.annotations, teacher.ensemble.sources
    teacher(ImageBatch([images[0]]))  # A model that predicts NaN would look consistent, and is refused here.
    view, selections = AugmentedView(**(settings.second_view or {})), []
    for model in models:
        updates = list_norm_updates(settings.candidates, settings.prior, model, len(images))
        selections.append(select_norm_update(model, images, updates, view, settings.amp))
        view = selections[-1].second_view
    selection = replace(selections[0], second_view=view)
    if not (annotations and has_several_classes(annotations, images)):
        return replace(teacher, selection=selection)
    candidate_accuracies = []
    for statistics in selection.statistics:
        load_statistics(models[0], statistics)
        candidate_accuracies.append(compute_point_accuracies(annotations, images, teacher))
    accuracies = torch.stack(candidate_accuracies)
    selection = replace(selection, selected_index=select_teacher_by_sign_test(selection.selected_index, accuracies))
    load_statistics(models[0], selection.statistics[selection.selected_index])
    return replace(teacher, selection=selection, accuracies=(100 * accuracies.mean(1)).tolist())
