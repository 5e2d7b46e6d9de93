"""Reads and checks the answers to the questions of `ask`."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..annotations.annotation import parse_path, parse_size
from ..annotations.class_map import ClassMap
from ..annotations.export import translate_parse_errors
from ..annotations.label_set import has_same_aspect_ratio
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list
from ..utils.files import read_json
from ..utils.logger import logger
from .image_set import ImageSet

ANSWERS_FORMAT_VERSION = 1
MIN_ANSWER_COUNT = 50
_SAME_IMAGES_ADVICE = 'Pass the same IMAGES as to `ask`, or remove those points.'


@dataclass(frozen=True)
class Answer:
    """A pixel of the full-size image as displayed. ``label`` is the model's class index, or None for "can't tell"."""

    file: Path
    x: int
    y: int
    label: int | None


def read_answers(path: str | Path, target: ImageSet, class_map: ClassMap) -> list[Answer]:
    """Return one answer for each pixel, in the file's order, without the unanswered questions.

    Answers on a resized copy are scaled. One with a class that the config ignores counts as "can't tell".
    """
    path = Path(path).expanduser()
    points, recorded_sizes = _parse_file(path)
    files = _match_images(path, [point['image'] for point in points], target)
    indices = _match_classes(path, [point['class'] for point in points], class_map)
    answers = [Answer(files[p['image']], int(p['x']), int(p['y']), indices.get(p['class'])) for p in points]
    sizes = {file: recorded_sizes.get(name) or target.shapes[file] for name, file in files.items()}
    _check_positions(path, answers, sizes, target)
    if not indices:
        raise InputError(
            f'Every answer in {path} is "can\'t tell". Answer some questions with a class, and save again.'
        )
    _check_conflicts(path, answers, class_map.classes)
    if resized := [file for file, size in sizes.items() if size != target.shapes[file]]:
        logger.info(f'The answers in {path} are scaled to the current size of {format_truncated_list(resized)}.')
    scaled = []
    for answer in answers:
        (height, width), (old_height, old_width) = target.shapes[answer.file], sizes[answer.file]
        x, y = (2 * answer.x + 1) * width // (2 * old_width), (2 * answer.y + 1) * height // (2 * old_height)
        scaled.append(
            replace(answer, x=x, y=y, label=None if answer.label in class_map.ignored_classes else answer.label)
        )
    answers = _deduplicate_answers(scaled)
    cant_tell_count = sum(answer.label is None for answer in answers)
    cant_tell_note = f', of which {cant_tell_count} "can\'t tell"' if cant_tell_count else ''
    logger.info(f'Read {len(answers)} answer(s) from {path}{cant_tell_note}.')
    return answers


def merge_answers(answer_lists: Sequence[Sequence[Answer]]) -> list[Answer]:
    """Merge the answers of several files, and warn if fewer than `MIN_ANSWER_COUNT` of them have a class."""
    answers = _deduplicate_answers(chain.from_iterable(answer_lists))
    class_answer_count = sum(answer.label is not None for answer in answers)
    if answers and class_answer_count < MIN_ANSWER_COUNT:
        logger.warning(
            f'Warning: only {class_answer_count} answer(s) name a class, and fewer than {MIN_ANSWER_COUNT} can make '
            'the model worse. Answer more questions, or pass these --answers to `mmseg-osuda ask` for another round.'
        )
    return answers


def _deduplicate_answers(answers: Iterable[Answer]) -> list[Answer]:
    """Return one answer for each pixel. A later class replaces an earlier one; "can't tell" replaces no class."""
    merged: dict[tuple[Path, int, int], Answer] = {}
    for answer in answers:
        pixel = answer.file, answer.x, answer.y
        if answer.label is not None or pixel not in merged:
            merged[pixel] = answer
    return list(merged.values())


def _parse_file(path: Path) -> tuple[list[dict[str, Any]], dict[str, tuple[int, int] | None]]:
    """Return the answered points, and the height and width of each image whose size the file records."""
    if path.is_dir() or path.suffix.lower() == '.html':
        raise InputError(f'{path} is not a file of answers. Pass the answers.json that the questions page saves.')
    with translate_parse_errors(path, 'JSON'):
        content = read_json(path)
    version = content.get('format') if isinstance(content, dict) else None
    if isinstance(version, int) and version > ANSWERS_FORMAT_VERSION:
        raise InputError(
            f'{path} has format {version}, and this version reads format {ANSWERS_FORMAT_VERSION}. Upgrade mmseg-osuda.'
        )
    if version != ANSWERS_FORMAT_VERSION or not isinstance(content.get('points'), list):
        raise InputError(
            f'{path} is not a file of answers, which has "format": {ANSWERS_FORMAT_VERSION} and a list of "points". '
            "Pass the answers.json that the questions page saves. A labelling tool's file goes to --target-labels."
        )
    for number, point in enumerate(content['points'], 1):
        if not _is_valid_point(point):
            raise InputError(
                f'Point {number} of {path} is {json.dumps(point, ensure_ascii=False)}. Give each point an "image" '
                'path, integers "x" and "y", and a "class" that is a name or null.'
            )
    if not (answered := [point for point in content['points'] if 'class' in point]):
        raise InputError(
            f'{path} holds no answers. Open questions.html, answer some questions, and pass the answers.json that '
            'it saves, not questions.json.'
        )
    with translate_parse_errors(path, 'JSON'):
        return answered, {
            name: parse_size(size['height'], size['width']) for name, size in content.get('image_sizes', {}).items()
        }


def _is_valid_point(point: Any) -> bool:
    if not isinstance(point, dict):
        return False
    is_pixel = all(type(point.get(axis)) in (int, float) and point[axis] % 1 == 0 for axis in 'xy')
    return is_pixel and isinstance(point.get('image'), str) and isinstance(point.get('class'), str | None)


def _normalize_path(name: str) -> str:
    return parse_path(unicodedata.normalize('NFC', name)).as_posix()


def _match_images(path: Path, names: Sequence[str], target: ImageSet) -> dict[str, Path]:
    by_name = {file.relative_to(target.root).as_posix(): file for file in target.files}
    by_normalized_name = {_normalize_path(name): file for name, file in by_name.items()}
    if unknown := [name for name in dict.fromkeys(names) if _normalize_path(name) not in by_normalized_name]:
        raise InputError(
            f'{path} has answers for {format_truncated_list(unknown)}, but the images in {target.root} are '
            f'{format_truncated_list(by_name, 3)}. {_SAME_IMAGES_ADVICE}'
        )
    return {name: by_name.get(name, by_normalized_name[_normalize_path(name)]) for name in names}


def _match_classes(path: Path, names: Sequence[str | None], class_map: ClassMap) -> dict[str, int]:
    indices = {name: class_map.match_name(name) for name in dict.fromkeys(names) if name is not None}
    matched = {name: index for name, index in indices.items() if index is not None and index != IGNORE_INDEX}
    if unknown := [f'"{name}"' for name in indices if name not in matched]:
        raise InputError(
            f"{path} answers {format_truncated_list(unknown)}, but the model's classes are "
            f'{class_map.format_classes()}. Use the model that asked the questions, or change each such answer to one '
            'of these or to null.'
        )
    return matched


def _check_positions(path: Path, answers: Sequence[Answer], sizes: Mapping[Path, Any], target: ImageSet) -> None:
    problems = [
        f'{file} was {width}x{height} and is {target.shapes[file][1]}x{target.shapes[file][0]}'
        for file, (height, width) in sizes.items()
        if not has_same_aspect_ratio((height, width), target.shapes[file])
    ]
    if problems:
        raise InputError(
            f'{path} is for images of another shape: {format_truncated_list(problems, 3)}. {_SAME_IMAGES_ADVICE}'
        )
    for answer in answers:
        height, width = sizes[answer.file]
        if not (0 <= answer.x < width and 0 <= answer.y < height):
            problems.append(f'({answer.x}, {answer.y}) in {answer.file}, which is {width}x{height}')
    if problems:
        raise InputError(
            f'{path} has points outside their image: {format_truncated_list(problems, 3)}. {_SAME_IMAGES_ADVICE}'
        )


def _check_conflicts(path: Path, answers: Sequence[Answer], classes: Sequence[str]) -> None:
    """Several rounds may ask about one pixel, but must not give it two classes."""
    indices: dict[tuple[Path, int, int], int] = {}
    for answer in answers:
        if (
            answer.label is not None
            and (other := indices.setdefault((answer.file, answer.x, answer.y), answer.label)) != answer.label
        ):
            raise InputError(
                f'{path} calls ({answer.x}, {answer.y}) in {answer.file} both {classes[other]} and '
                f'{classes[answer.label]}. Remove one of the two points.'
            )
