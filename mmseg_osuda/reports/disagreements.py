"""Samples pixels at which two models disagree, so that their true classes estimate the change in mIoU.

A class's IoU is I / U, so a small change in it is (dI - IoU * dU) / U. Only a disagreement changes I or U. The true
U and IoU are unknown, so they are approximated by the union and the IoU of the two models' masks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..evaluation.view_consistency import MIN_CLASS_FRACTION
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.placement import Placement
from .question_page import Question
from .spot_check import Disagreement

_MAX_QUESTIONS = 30


class MaskPair(NamedTuple):
    """Two models' uint8 masks of one image, of equal but arbitrary size. Excluded pixels are 255 in both.

    Args:
        shape: The (height, width) of the image file.
    """

    image: str
    shape: Sequence[int]
    source: np.ndarray
    adapted: np.ndarray

    def encode_transitions(self, class_count: int) -> np.ndarray:
        """Return each pixel's ``source * class_count + adapted``, flattened, and -1 where it is excluded."""
        return np.where(self.source == IGNORE_INDEX, -1, self.source.astype(int) * class_count + self.adapted).ravel()


def compute_pixel_effects(confusion: np.ndarray) -> np.ndarray:
    """Return the change in mIoU, in points, from one pixel at which the models disagree.

    Args:
        confusion: (K, K) pixel counts, by the source model's class and then by the adapted model's.

    Returns:
        (K, K, 3): if the adapted model is correct there, if the source model is, and if neither is.
    """
    union = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    min_union = MIN_CLASS_FRACTION * confusion.sum()
    true_positive = 100 / np.maximum(union, min_union) / (union >= min_union).sum()
    false_positive = true_positive * confusion.diagonal() / np.maximum(union, 1)
    effects = (
        true_positive[None] + false_positive[:, None],
        -true_positive[:, None] - false_positive[None],
        false_positive[:, None] - false_positive[None],
    )
    return np.stack(effects, 2)


def sample_disagreements(pairs: Sequence[MaskPair], class_count: int, seed: int = 0) -> list[Disagreement]:
    """Return up to `_MAX_QUESTIONS` disagreements in shuffled order, stratified by the pair of predicted classes.

    A stratum is sampled in proportion to its possible effect on the mIoU, not to its area.
    """
    transitions = (pair.encode_transitions(class_count) + 1 for pair in pairs)
    image_counts = np.stack([np.bincount(codes, minlength=class_count**2 + 1)[1:] for codes in transitions])
    disagreement_counts = image_counts.sum(0) * ~np.eye(class_count, dtype=bool).ravel()
    if not disagreement_counts.any():
        return []
    effects = compute_pixel_effects(image_counts.sum(0).reshape(class_count, class_count)).reshape(-1, 3)
    sampling_weights = effects[:, 0] - effects[:, 1]
    cumulative_weights, rng = (sampling_weights * disagreement_counts).cumsum(), np.random.default_rng(seed)
    # Systematic sampling: evenly spaced positions along the strata, from one uniform offset.
    strata = cumulative_weights.searchsorted(
        (np.arange(_MAX_QUESTIONS) + rng.random()) / _MAX_QUESTIONS * cumulative_weights[-1], 'right'
    )
    disagreements = {}
    for stratum in rng.permutation(strata):
        pair = pairs[rng.choice(len(pairs), p=image_counts[:, stratum] / disagreement_counts[stratum])]
        pixel = rng.choice(np.flatnonzero(pair.encode_transitions(class_count) == stratum))
        y, x = Placement().map_pixel_to_image(divmod(int(pixel), pair.source.shape[1]), pair.source.shape, pair.shape)
        # Dividing by the pixel's sampling probability makes the mean over the answers an estimate of the total change.
        estimates = tuple((effects[stratum] * cumulative_weights[-1] / sampling_weights[stratum]).tolist())
        question = Question(pair.image, x, y)
        disagreements[question] = Disagreement(question, *divmod(int(stratum), class_count), estimates)
    return list(disagreements.values())
