"""The report's spot check: the change in mIoU, estimated from the user's answers where the two models disagree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

from .question_page import Question, build_widget_data

CONFIDENCE = 0.9
_MIN_ANSWERS_PER_CLASS = 3
_Z_SCORE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class Disagreement:
    """A pixel, and the class index that each model predicts for it.

    Args:
        estimates: The change in mIoU that this pixel's answer implies: if it is ``adapted``, if it is ``source``, and
            if it is another class.
    """

    question: Question
    source: int
    adapted: int
    estimates: tuple[float, ...]

    def get_estimate(self, answer: int) -> float:
        return self.estimates[0 if answer == self.adapted else 1 if answer == self.source else 2]


def decide_verdict(estimates: Sequence[float]) -> Literal['adapted', 'source', 'close']:
    """Return the better model if the interval of the mean of ``estimates`` excludes 0. ``spot_check.js`` does the same.

    The variance is taken around 0, as in a sign test, so that two answers that agree are not significant.
    """
    if abs(sum(estimates)) <= _Z_SCORE * math.hypot(*estimates):
        return 'close'
    return 'adapted' if sum(estimates) > 0 else 'source'


def build_spot_check_data(
    disagreements: Sequence[Disagreement], classes: Sequence[str], load_image: Callable[[str], np.ndarray]
) -> dict[str, Any]:
    """Return the template variable ``spot_check`` of ``spot_check.html``."""
    return dict(
        widget=build_widget_data([item.question for item in disagreements], classes, load_image),
        disagreements=[
            dict(source=item.source, adapted=item.adapted, estimates=item.estimates) for item in disagreements
        ],
        zScore=_Z_SCORE,
        confidence=round(100 * CONFIDENCE),
        minAnswersPerClass=_MIN_ANSWERS_PER_CLASS,
    )
