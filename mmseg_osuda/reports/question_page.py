"""Writes questions about single pixels as JSON, and as an HTML page that collects the answers."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..inputs.answers import ANSWERS_FORMAT_VERSION
from ..utils.files import write_json, write_text
from .templates import TEMPLATES, encode_data_url

_MAX_OVERVIEW_SIDE, _OVERVIEW_QUALITY = 512, 70
# A close-up is never resampled. Its radius is a fraction of the image's longer side, clipped to a range in pixels.
_RADIUS_FRACTION, _MIN_RADIUS, _MAX_RADIUS = 1 / 12, 12, 112
# Brightening amplifies JPEG artefacts, so a dark close-up is encoded at a higher quality.
_CLOSE_UP_QUALITY, _DARK_CLOSE_UP_QUALITY = 85, 97
# A close-up is dark if its median intensity is below the first. Its gamma maps that median to the second.
_DARK_INTENSITY, _BRIGHTENED_INTENSITY = 50, 105
_MIN_GAMMA, _MAX_GAMMA = 0.3, 0.6


@dataclass(frozen=True)
class Question:
    """A query point.

    Args:
        image: A POSIX path relative to the image directory.
        x, y: Pixel coordinates in the full-resolution image, as displayed.
    """

    image: str
    x: int
    y: int

    def as_json(self) -> dict[str, Any]:
        return dict(image=self.image, x=int(self.x), y=int(self.y))  # NumPy integers are not JSON serializable.


def _build_overview(image: np.ndarray) -> dict[str, Any]:
    """Return a downsampled copy of ``image``, with its original size."""
    height, width = image.shape[:2]
    scale = min(1, _MAX_OVERVIEW_SIDE / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    downsampled = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return dict(url=encode_data_url(downsampled, _OVERVIEW_QUALITY), width=width, height=height)


def _measure_intensity(crop: np.ndarray) -> float:
    """Return the median of each pixel's brightest channel. Black pixels are excluded, because they may be no-data."""
    intensities = crop.max(2)
    return float(np.median(intensities[intensities > 0])) if intensities.any() else 1.0


def _build_close_up(image: np.ndarray, question: Question) -> dict[str, Any]:
    """Return the crop around ``question``, clipped to the image, with its bounding box and brightening gamma."""
    height, width = image.shape[:2]
    x, y = int(question.x), int(question.y)
    if not (0 <= x < width and 0 <= y < height):
        raise ValueError(f'({x}, {y}) lies outside {question.image}, which is {width} x {height}.')
    radius = int(np.clip(_RADIUS_FRACTION * max(height, width), _MIN_RADIUS, _MAX_RADIUS))
    left, top = max(0, x - radius), max(0, y - radius)
    crop = image[top : y + radius + 1, left : x + radius + 1]
    intensity = _measure_intensity(crop)
    is_dark = intensity < _DARK_INTENSITY
    gamma = math.log(_BRIGHTENED_INTENSITY / 256, intensity / 256)
    quality = _DARK_CLOSE_UP_QUALITY if is_dark else _CLOSE_UP_QUALITY
    return dict(
        url=encode_data_url(crop, quality, chroma_subsampling='4:4:4'),  # Preserves the colour of single pixels.
        left=left,
        top=top,
        width=crop.shape[1],
        height=crop.shape[0],
        radius=radius,
        isDark=is_dark,
        gamma=round(float(np.clip(gamma, _MIN_GAMMA, _MAX_GAMMA)), 2),
    )


def build_widget_data(
    questions: Sequence[Question],
    classes: Sequence[str],
    load_image: Callable[[str], np.ndarray],
    tile_questions: Mapping[Question, Question] | None = None,
) -> dict[str, Any]:
    """Return the ``data`` argument of ``QuestionWidget`` in ``question_widget.js``.

    Args:
        load_image: Returns the full-resolution (H, W, 3) BGR pixels of an image or tile. Called once per name.
        tile_questions: Maps a question about a large image to the same pixel in the tile that is displayed for it.
    """
    displayed = [(tile_questions or {}).get(question, question) for question in questions]
    questions_by_image: dict[str, list[Question]] = {}
    for question in displayed:
        questions_by_image.setdefault(question.image, []).append(question)

    overviews: list[dict[str, Any]] = []
    views = {}
    for name, image_questions in questions_by_image.items():
        image = load_image(name)
        for question in image_questions:
            close_up = _build_close_up(image, question)
            views[question] = dict(overviewIndex=len(overviews), closeUp=close_up, displayedPoint=question.as_json())
        overviews.append(_build_overview(image))
        del image  # Otherwise two images are in memory while the next one loads.

    points = [question.as_json() for question in questions]
    return dict(
        pageId=uuid.uuid4().hex,  # In Chromium, all file:// pages share one localStorage.
        classes=list(classes),
        overviews=overviews,
        questions=[dict(views[question], point=point) for question, point in zip(displayed, points, strict=True)],
    )


def write_questions(
    output_directory: Path,
    questions: Sequence[Question],
    classes: Sequence[str],
    load_image: Callable[[str], np.ndarray],
    previous_answers: Sequence[dict] = (),
    tile_questions: Mapping[Question, Question] | None = None,
    image_sizes: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Write ``questions.json`` and ``questions.html``.

    Args:
        load_image, tile_questions: As in `build_widget_data`.
        previous_answers: The points of earlier rounds. They are not asked again, and are saved with the new answers.
        image_sizes: Each image's height and width, by which answers are scaled if the image is resized later.
    """
    answered = {Question(point['image'], point['x'], point['y']) for point in previous_answers}
    unanswered = [question for question in dict.fromkeys(questions) if question not in answered]
    header: dict[str, Any] = dict(format=ANSWERS_FORMAT_VERSION, classes=list(classes))
    if image_sizes:
        header['image_sizes'] = {
            name: dict(width=width, height=height) for name, (height, width) in image_sizes.items()
        }
    page = TEMPLATES.get_template('questions.html').render(
        widget=build_widget_data(unanswered, classes, load_image, tile_questions),
        previous_answers=dict(header, points=list(previous_answers)),
    )
    points = [question.as_json() for question in unanswered]
    write_json(output_directory / 'questions.json', dict(header, points=points))
    write_text(output_directory / 'questions.html', page)
