"""View consistency: the label-free criterion for model selection. It is not part of either paper.

It is the mIoU between a model's masks for an image and for a downscaled, mirrored copy. Errors vary with the
augmentation, and correct predictions do not. It uses no pseudo-label or encoder, and no student trains on downscaled
images.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

# A class is scored if any candidate predicts it at this fraction of the pixels. A candidate without it scores 0 on it.
MIN_CLASS_FRACTION = 0.002
# In points of mIoU. A smaller difference in consistency does not predict accuracy, regardless of the image count.
MIN_MARGIN = 1.0
# A class with a lower consistency is weak: the model's predictions of it are no better than a linear probe's.
WEAK_CLASS_SCORE = 70.0


@dataclass(frozen=True)
class ViewConsistency:
    """The view consistency of M candidates on the same N images, in percent.

    Args:
        counts: (M, N, 3, K) pixel counts for each class: the intersection and union of the two masks, and the area.
        untrusted_indices: Candidates that may predict a class which is absent from the images, such as a norm update
            of every layer. A class that only they predict is scored only if it reaches `WEAK_CLASS_SCORE`.
    """

    counts: Tensor
    untrusted_indices: Collection[int] = ()

    @cached_property
    def _is_scored(self) -> Tensor:
        areas = self.counts[:, :, 2].sum(1)
        is_predicted = areas >= MIN_CLASS_FRACTION * areas.sum(1, keepdim=True)
        for index in self.untrusted_indices:
            is_predicted[index] &= self.class_scores[index] >= WEAK_CLASS_SCORE
        return is_predicted.any(0)

    @property
    def is_collapsed(self) -> bool:
        """Whether fewer than two classes are scored. Consistency is then trivially perfect."""
        return int(self._is_scored.sum()) < 2

    @staticmethod
    def _compute_ious(totals: Tensor) -> Tensor:
        return 100 * totals[..., 0, :].double() / totals[..., 1, :].clamp_min(1)

    @property
    def class_scores(self) -> Tensor:
        """The (M, K) IoUs between the two masks."""
        return self._compute_ious(self.counts.sum(1))

    @property
    def scores(self) -> list[float]:
        return self.class_scores[:, self._is_scored].mean(1).tolist()

    def get_class_scores(self, index: int, classes: Sequence[str]) -> dict[str, float | None]:
        """Return one candidate's score for each of ``classes``; ``None`` for a class that is too rare to be scored."""
        rows = zip(classes, self.class_scores[index].tolist(), self._is_scored.tolist(), strict=True)
        return {name: score if is_scored else None for name, score, is_scored in rows}

    def compute_pixel_agreements(self, index: int) -> list[float]:
        """Return the percentage of each image's pixels that have the same class in one candidate's two masks.

        It ranks images better than their mIoU, which a few pixels of a rare class dominate.
        """
        intersections, _, areas = self.counts[index].sum(2).unbind(1)
        return (100 * intersections.double() / areas.clamp_min(1)).tolist()

    def get_min_class_score(self, index: int) -> float:
        return float(self.class_scores[index, self._is_scored].min())

    def estimate_standard_errors(self, baseline_index: int) -> list[float]:
        """Return the jackknife standard error of each candidate's margin over the baseline; 0 if N is 1."""
        leave_one_out_ious = self._compute_ious(self.counts.sum(1, keepdim=True) - self.counts)
        leave_one_out_scores = leave_one_out_ious[..., self._is_scored].mean(2)
        margins = leave_one_out_scores - leave_one_out_scores[baseline_index]
        return (margins.var(1, correction=0) * (margins.shape[1] - 1)).sqrt().tolist()

    def select_candidate(
        self, default_index: int = 0, standard_errors: float = 1, penalties: Sequence[float] | None = None
    ) -> int:
        """Return the index of the selected candidate. The candidates must be in order of preference.

        A candidate replaces the default only if its margin exceeds both `MIN_MARGIN` and ``standard_errors`` times its
        standard error. Of those, the first within `MIN_MARGIN` of the best is selected.

        Args:
            penalties: Subtracted from the scores before they are compared.
        """
        scores = [
            score - penalty for score, penalty in zip(self.scores, penalties or [0] * len(self.counts), strict=True)
        ]
        errors = self.estimate_standard_errors(default_index)
        margins = {index: score - scores[default_index] for index, score in enumerate(scores)}
        margins = {
            index: margin
            for index, margin in margins.items()
            if margin > max(MIN_MARGIN, standard_errors * errors[index])
        }
        return next(
            (index for index, margin in margins.items() if margin >= max(margins.values()) - MIN_MARGIN), default_index
        )
