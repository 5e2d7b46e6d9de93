"""Compares an exported graph in ONNX Runtime with the predictor of ``predict``."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...utils.errors import InputError
from ...utils.logger import logger
from ..prediction import Prediction

_MIN_MASK_AGREEMENT = 0.999
# The mean absolute error of the class scores, relative to their standard deviation. A mask of one class would match
# whatever the graph computes, and the scores would not.
_MAX_SCORE_ERROR = 0.01
# (height, width) as multiples of the training crop's: landscape, portrait, square and panoramic for a square crop.
# The first is traced. A branch that a layer takes only if it must pad is recorded only at such an irregular size.
_SIZE_FACTORS = ((1.09, 1.58), (1.83, 0.92), (1, 1), (0.39, 2.3))
_NOISE_GRID_SIZE = (6, 8)


class CheckImage(NamedTuple):
    """An (H, W, 3) uint8 RGB image, and its name in messages."""

    name: str
    pixels: np.ndarray

    def resize(self, size: Sequence[int]) -> 'CheckImage':
        return CheckImage(self.name, cv2.resize(self.pixels, (size[1], size[0])))


class Reference(NamedTuple):
    """What ``predict`` gives for ``image``."""

    image: CheckImage
    mask: np.ndarray
    scores: np.ndarray


class GraphMismatchError(Exception):
    """The graph's output differs from a `Reference`."""


def generate_check_image() -> CheckImage:
    """Return coloured noise, which `CheckImage.resize` turns into smooth regions."""
    return CheckImage(
        'a generated image', np.random.default_rng(0).integers(256, size=(*_NOISE_GRID_SIZE, 3), dtype='u1')
    )


def format_size(image: CheckImage) -> str:
    return f'{image.pixels.shape[1]}x{image.pixels.shape[0]}'


def compute_references(predict: Callable[[CheckImage], Prediction], images: Sequence[CheckImage]) -> list[Reference]:
    return [
        Reference(image, prediction.compute_mask(), prediction.scores.numpy())
        for image, prediction in zip(images, map(predict, images), strict=True)
    ]


def compute_resized_references(
    predict: Callable[[CheckImage], Prediction], images: Sequence[CheckImage], crop_size: Sequence[int]
) -> list[Reference]:
    """Return the references for ``images`` at several sizes around ``crop_size``, except those that the model rejects.

    Raises:
        InputError: It accepts fewer than two, which could not show that the graph is valid for any size.
    """
    references, errors = [], []
    for image, factors in zip(cycle(images), _SIZE_FACTORS):
        resized = image.resize([math.ceil(side * factor) for side, factor in zip(crop_size, factors, strict=True)])
        try:
            references += compute_references(predict, [resized])
        except InputError as error:
            errors.append(error)
            logger.info(f'The model does not accept a {format_size(resized)} image, so that size is not checked.')
    if len(references) < 2:
        raise InputError(f'{errors[0]} If it takes only one image size, pass that as --size WIDTH HEIGHT.')
    return references


def compare_with_reference(session: Any, reference: Reference) -> float:
    """Return the fraction of the mask's pixels that ``session`` gives the reference's class.

    Raises:
        GraphMismatchError: The masks or the class scores differ by more than rounding.
    """
    mask, scores = session.run(['mask', 'scores'], dict(image=reference.image.pixels))
    subject = f'on {reference.image.name} at {format_size(reference.image)}'
    if (mask.shape, scores.shape) != (reference.mask.shape, reference.scores.shape):
        raise GraphMismatchError(f'{subject}, the output has another size than that of `predict`')
    if (agreement := float(np.mean(mask == reference.mask))) < _MIN_MASK_AGREEMENT:
        raise GraphMismatchError(f"{subject}, {1 - agreement:.2%} of the mask's pixels differ from those of `predict`")
    if not np.abs(scores - reference.scores).mean() <= _MAX_SCORE_ERROR * reference.scores.std():  # NaN fails too.
        raise GraphMismatchError(f'{subject}, the class scores differ from those of `predict`')
    return agreement
