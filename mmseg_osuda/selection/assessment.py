"""Assesses a model on unlabelled images, with the measurements that decide whether `adapt` stops early."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..evaluation.view_consistency import ViewConsistency
from ..inference.view_overlaps import count_view_overlaps
from ..models.layers.norm_layers import load_statistics
from ..pseudo_labels.job import LabellingJob
from ..pseudo_labels.norm_selection import MIN_SHIFT_DISTANCE, NormSelection
from ..pseudo_labels.teacher import build_teacher
from ..utils.text_tables import format_score_table

_PRINTED_IMAGE_COUNT = 5


@dataclass(frozen=True)
class Assessment:
    """The label-free evidence about a model on a set of images. ``str`` formats it for a terminal.

    Args:
        should_adapt: ``False`` exactly if `adapt` would find no shift in these images, and stop early.
        shift_distance: ``None`` if the model has no norm statistics in its shallow layers.
        consistency: The view consistency on all the images, in percent.
        class_consistency: ``None`` for a class that the model rarely or never predicts.
        image_agreement: The percentage of pixels with the same class in both views, by path, from the lowest.
        is_collapsed: The model predicts almost only one class, so a high consistency is uninformative.
    """

    should_adapt: bool
    reason: str
    next_step: str
    shift_distance: float | None
    shift_threshold: float
    consistency: float
    is_collapsed: bool
    class_consistency: dict[str, float | None]
    image_agreement: dict[str, float] = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        distance = 'unknown, because the model has no norm statistics in its shallow layers'
        if self.shift_distance is not None:
            distance = f'{self.shift_distance:.4f} ({self.shift_threshold:g} or more is a shift)'
        consistency = f'View consistency (a proxy, not accuracy): {self.consistency:.1f}'
        if self.is_collapsed:
            consistency += ', which is uninformative, because the model predicts almost only one class'
        least_reliable = dict(list(self.image_agreement.items())[:_PRINTED_IMAGE_COUNT])
        paragraphs = [
            format_score_table('Class', 'Consistency', self.class_consistency, 1),
            format_score_table(
                f'Least reliable of {len(self.image_agreement)} image(s)', 'Agreement', least_reliable, 1
            ),
            f"{consistency}\nDistance from the model's domain: {distance}",
            f'Adapting is {"likely" if self.should_adapt else "unlikely"} to help: {self.reason}.\n{self.next_step}',
        ]
        return '\n\n'.join(paragraphs)


def _describe_next_step(selection: NormSelection, image_count: int) -> str:
    if not selection.shows_shift:
        return (
            'Keep the model, and inspect its masks for the least reliable images with `mmseg-osuda predict`.\n'
            'If they are wrong, answer the questions of `mmseg-osuda ask`, and pass those to `adapt --answers`.'
        )
    if image_count == 1:
        return 'Run `mmseg-osuda predict --adapt`. `adapt` needs more images, or labelled source data.'
    return 'Run `mmseg-osuda adapt` on these images, or `mmseg-osuda predict --adapt` for masks without training.'


def assess_model(job: LabellingJob, files: Sequence[Path]) -> Assessment:
    """Select the norm update of ``job``'s one source model, and score that model unchanged on all of ``files``."""
    teacher = build_teacher(job)
    selection, [predictor] = teacher.selection, teacher.predictors
    assert selection is not None
    load_statistics(predictor.model, selection.statistics[0])
    images = job.images.select_paths([str(file.absolute()) for file in files])
    counts = count_view_overlaps(predictor.predict_logits, images, selection.second_view, 'Scoring')
    consistency = ViewConsistency(counts[None])
    image_scores = zip(map(str, files), consistency.compute_pixel_agreements(0), strict=True)
    return Assessment(
        should_adapt=selection.shows_shift,
        reason=', and '.join(selection.list_shift_indicators()) or 'no domain shift shows in these images',
        next_step=_describe_next_step(selection, len(files)),
        shift_distance=selection.shift_distance,
        shift_threshold=MIN_SHIFT_DISTANCE,
        consistency=consistency.scores[0],
        is_collapsed=consistency.is_collapsed,
        class_consistency=consistency.get_class_scores(0, job.classes),
        image_agreement=dict(sorted(image_scores, key=lambda item: item[1])),
    )
