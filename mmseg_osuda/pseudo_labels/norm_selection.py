"""Selects a norm update without labels, and detects a domain shift. This is not part of either paper.

The update corrects a change of light or colour. But it also takes a change of content for one of style: if the target
has fewer polyps than the source, the updated model finds polyps where there are none.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from mmseg.models import BaseSegmentor
from torch import Tensor, nn

from ..datasets.target_images import TargetImages
from ..evaluation.view_consistency import WEAK_CLASS_SCORE, ViewConsistency
from ..inference.batch_predictor import BatchPredictor
from ..inference.view_overlaps import count_view_overlaps, sample_images
from ..models.layers.augmented_view import AugmentedView
from ..models.layers.norm_layers import (
    check_source_statistics_weight,
    copy_statistics,
    find_shallow_layers,
    get_running_statistics,
    load_statistics,
)
from ..ops.norm_statistics import compute_mean_distance
from .norm_update import update_statistics

# The deep statistics of fewer images than this describe their content, not their domain.
MIN_IMAGES_FOR_EVERY_LAYER = 4
# In `compute_mean_distance`'s unit. docs/default_recipe.md gives the values that lie on either side of it.
MIN_SHIFT_DISTANCE = 0.006
# The image count from which the distance is not discounted for sampling noise.
_FULL_SAMPLE_SIZE = 16
# Up to this distance, an update has little to correct, so it must have a margin of this many standard errors.
_MAX_SMALL_DISTANCE, _MAX_STANDARD_ERRORS = 0.008, 2.0
# If a model is this much less consistent with an upsampled view than a downsampled one, upsampling takes the images
# further from the scale that it was trained at.
_MAX_UPSAMPLING_SCORE_DROP = 5.0


@dataclass(frozen=True)
class NormUpdate:
    """Source-free Eq. 1's lambda, and the fraction of the norm layers, from the first, that it applies to."""

    prior: float = 0.0
    depth: float = 1.0

    def __post_init__(self) -> None:
        check_source_statistics_weight(self.prior)

    @property
    def name(self) -> str:
        if self.prior == 1:
            return 'No norm update'
        layers = 'every layer' if self.depth == 1 else f'the first {self.depth:.0%} of the layers'
        return f'{1 - self.prior:.0%} target statistics in {layers}'


@dataclass(frozen=True)
class NormSelection:
    """The result of `select_norm_update`.

    Args:
        updates: The candidates, in order of preference.
        statistics: Each candidate's.
        shift_distance: Between the stored and the target's statistics in the shallow layers, if there are any.
        second_view: The one that was asked for, without its zoom if that does not suit the images.
    """

    updates: list[NormUpdate]
    statistics: list[dict[str, Tensor]]
    consistency: ViewConsistency
    shift_distance: float | None
    selected_index: int
    second_view: AugmentedView = AugmentedView()

    @property
    def is_updated(self) -> bool:
        return self.updates[self.selected_index].prior < 1

    def list_shift_indicators(self) -> list[str]:
        """Describe each measurement that shows a shift. Without shallow statistics, a weak or lost class is one."""
        index, indicators = self.selected_index, []
        if self.shift_distance is None:
            if self.consistency.is_collapsed:
                indicators.append('the model predicts almost only one class')
            elif self.consistency.get_min_class_score(index) < WEAK_CLASS_SCORE:
                indicators.append(f"a class's view consistency is below {WEAK_CLASS_SCORE:g} on a sample of the images")
        elif self.shift_distance >= MIN_SHIFT_DISTANCE:
            indicators.append("the images' feature statistics differ from those of the model's domain")
        if self.is_updated:
            indicators.append('a norm update makes the masks more consistent')
        return indicators

    @property
    def shows_shift(self) -> bool:
        return bool(self.list_shift_indicators())


def list_norm_updates(
    candidates: Sequence[Mapping[str, float]], min_prior: float, model: nn.Module, image_count: int
) -> list[NormUpdate]:
    """Return the distinct ``candidates`` that apply to ``model``, in order of preference.

    No update comes first. Of two that are equally consistent, the deeper one removes more of the style.

    Args:
        min_prior: No candidate relies on the target's statistics more than this allows.
    """
    updates = []
    for candidate in (NormUpdate(**arguments) for arguments in candidates):
        has_images = candidate.depth < 1 or image_count >= MIN_IMAGES_FOR_EVERY_LAYER
        prior = max(candidate.prior, min_prior)
        is_possible = find_shallow_layers(model, candidate.depth) and has_images and prior < 1
        updates.append(NormUpdate(prior, candidate.depth) if is_possible else NormUpdate(1))
    return sorted(dict.fromkeys(updates), key=lambda update: (-update.depth, -update.prior))


def compute_noise_factor(image_count: int) -> float:
    """Return what the shift distance is divided by. The statistics of a few images differ even without a shift."""
    return math.sqrt(_FULL_SAMPLE_SIZE / min(max(image_count, MIN_IMAGES_FOR_EVERY_LAYER), _FULL_SAMPLE_SIZE))


def compute_required_standard_errors(shift_distance: float | None) -> float:
    """Return the margin that an update needs. The larger the shift, the likelier it helps, so the less it needs."""
    if shift_distance is None:
        return 1.0
    return _MAX_STANDARD_ERRORS * _MAX_SMALL_DISTANCE / max(shift_distance, _MAX_SMALL_DISTANCE)


@torch.no_grad()
def select_norm_update(
    model: BaseSegmentor, images: TargetImages, updates: list[NormUpdate], second_view: AugmentedView, amp: bool
) -> NormSelection:
    """Compare the view consistency of ``updates`` on a sample of ``images``, and apply the selected one to ``model``.

    Args:
        second_view: The view that predictions are to be averaged with. If it is mirrored, so is the reduced view.
    """
    noise_factor = compute_noise_factor(len(images))
    images, predict, source_statistics = (
        sample_images(images),
        BatchPredictor(model, amp=amp).predict_logits,
        copy_statistics(model),
    )
    shallow = find_shallow_layers(model, AugmentedView.depth)
    before, statistics, counts, shift_distance = list(map(get_running_statistics, shallow)), [], [], None
    for update in updates:
        if update.prior < 1:
            update_statistics(model, predict, images, update.prior, amp, find_shallow_layers(model, update.depth))
        if shallow and update.prior < 1 and update.depth >= AugmentedView.depth:
            distances = map(compute_mean_distance, before, map(get_running_statistics, shallow))
            shift_distance = float(torch.stack(list(distances)).mean()) / (1 - update.prior) ** 2 / noise_factor
        statistics.append(copy_statistics(model))
        counts.append(count_view_overlaps(predict, images, second_view, 'Scoring a norm update'))
        load_statistics(model, source_statistics)
    deep_indices = [index for index, update in enumerate(updates) if index and update.depth > AugmentedView.depth]
    consistency = ViewConsistency(torch.stack(counts), deep_indices)
    index = consistency.select_candidate(standard_errors=compute_required_standard_errors(shift_distance))
    load_statistics(model, statistics[index])
    if second_view.zoom != 1:
        zoomed_counts = count_view_overlaps(predict, images, second_view, 'Scoring the zoom', second_view.zoom)
        reduced, zoomed = ViewConsistency(torch.stack([counts[index], zoomed_counts])).scores
        if zoomed < reduced - _MAX_UPSAMPLING_SCORE_DROP:
            second_view = replace(second_view, zoom=1)
    return NormSelection(updates, statistics, consistency, shift_distance, index, second_view)
