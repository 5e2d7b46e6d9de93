"""Finds the image of each annotation: by the path that it declares, by its file's name, or by coordinates."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, takewhile
from os.path import commonprefix
from pathlib import Path, PurePath

from ..io.image_files import ImageList
from ..utils.errors import InputError, format_truncated_list
from .annotation import Annotation
from .export import translate_parse_errors
from .georeferencing import FootprintIndex, read_grid

Matches = dict[Path, list[Annotation]]
_Candidates = dict[Annotation, tuple[PurePath, list[Path]]]  # The path that is compared, and the images of its name.
_TOKEN = re.compile(r'\d+|[^\W\d_]+|.', re.DOTALL)
_ISOLATED_NUMBER = re.compile(r'(?<![^\W_])\d+(?![^\W_])')
_PROBE_COUNT = 5  # Several files suggest the affixes, so that one without an image does not hide them.


def normalize_file_name(name: str) -> str:
    return unicodedata.normalize('NFC', name).casefold()


def _strip_punctuation(stem: str) -> str:
    return ' '.join(re.findall(r'[^\W_]+', normalize_file_name(stem)))


def match_images(annotations: Sequence[Annotation], images: ImageList, label_suffix: str | None = None) -> Matches:
    """Return the annotations of each image that has any, in the images' order.

    An image has several only if they are aligned by coordinates.

    Raises:
        InputError: An annotation fits several images, or an image several annotations.
    """
    by_name, by_words = defaultdict(list), defaultdict(list)
    for image in images.files:
        by_words[_strip_punctuation(image.stem)].append(image)
        for name in {image.name, image.stem}:
            by_name[normalize_file_name(name)].append(image)

    candidates: _Candidates = {}
    unnamed = defaultdict(list)
    for annotation in annotations:
        paths = annotation.image_paths
        # The tool may have had a copy in another format. A tool that renames files also changes their punctuation.
        lookups = [
            (path, by_name[normalize_file_name(path.name)] + by_name[normalize_file_name(path.stem)]) for path in paths
        ]
        lookups += [(path, by_words[_strip_punctuation(path.stem)]) for path in paths[1:] if not path.is_absolute()]
        if lookup := next((lookup for lookup in lookups if lookup[1]), None):
            candidates[annotation] = lookup
        elif not paths:
            unnamed[annotation.format_name].append(annotation)

    matches = defaultdict(list)
    for group in unnamed.values():
        named = _match_file_names(group, images.files, by_name, label_suffix)
        # A file with exactly its image's name needs no coordinates.
        others = [a for a in group if a not in named or not by_name[_remove_label_suffix(a, label_suffix)]]
        if located := [annotation for annotation in others if annotation.is_spatial or read_grid(annotation.file)]:
            index = FootprintIndex({image: read_grid(image) for image in images.files})
            for image, annotation in _match_coordinates(located, named, index):
                matches[image].append(annotation)
        candidates |= named
    for image, image_annotations in _resolve_directories(candidates, images.root, images.files).items():
        matches[image] += image_annotations
    for image, image_annotations in matches.items():
        _check_one_format(image, image_annotations)
    return {image: matches[image] for image in images.files if image in matches}


def _check_one_format(image: Path, annotations: Sequence[Annotation]) -> None:
    if len({annotation.format_name for annotation in annotations}) > 1:
        raise InputError(
            f'{image} has labels in several formats: {format_truncated_list(annotations)}. Select one with '
            '--label-format.'
        )


def _remove_label_suffix(annotation: Annotation, label_suffix: str | None) -> str:
    suffix = normalize_file_name(label_suffix or '').removesuffix(annotation.file.suffix.lower())
    return normalize_file_name(annotation.file.stem).removesuffix(suffix)


def _match_coordinates(
    annotations: Sequence[Annotation], named: _Candidates, index: FootprintIndex
) -> list[tuple[Path, Annotation]]:
    """Pair ``annotations`` with the images that they overlap and that no file is named after.

    An annotation stays in ``named`` only if its coordinates agree with its name: survey_v2 is not for tile_2 alone.
    """
    overlaps = {}
    for annotation in annotations:
        with translate_parse_errors(annotation.file, annotation.format_name):
            images = index.find_images(annotation)
            if annotation not in named or (images and not index.is_within(annotation, named[annotation][1])):
                named.pop(annotation, None)
                overlaps[annotation] = images
    named_images = {image for _, images in named.values() for image in images}
    return [(image, a) for a, images in overlaps.items() for image in images if image not in named_images]


def _match_file_names(
    annotations: Sequence[Annotation], images: Sequence[Path], by_name: dict[str, list[Path]], label_suffix: str | None
) -> _Candidates:
    """Match files that are named after their images, with at most one prefix and one suffix for the whole set."""
    stems = {annotation: _remove_label_suffix(annotation, label_suffix) for annotation in annotations}
    pairings = [(0, {annotation: by_name[stem] for annotation, stem in stems.items() if by_name[stem]})]
    if len(pairings[0][1]) < min(len(annotations), len(images)):
        pairings += _list_affix_pairings(stems, images)
        count = max(len(pairing) for _, pairing in pairings)
        pairings = (
            pairings[:1] if len(pairings[0][1]) == count else [entry for entry in pairings if len(entry[1]) == count]
        )
    # The shortest affixes leave the longest name: cam_left_mask is for cam_left, not for cam.
    best: dict[Annotation, list[Path]] = {}
    shortest_length = min(length for length, _ in pairings)
    for length, pairing in sorted(pairings, key=lambda entry: entry[0]):
        others = [annotation for annotation in pairing if annotation not in best]
        if best and others and others[0].is_mask:
            raise InputError(
                f'{pairing[others[0]][0]} could pair with {others[0].file} or with files like {next(iter(best)).file}. '
                "Pass the end of the labels' names as --label-suffix."
            )
        for annotation in pairing if length == shortest_length else others:
            best[annotation] = best.get(annotation, []) + pairing[annotation]
    return {a: (Path(os.path.abspath(a.file)).with_suffix(''), files) for a, files in best.items()}


def list_affix_splits(stem: str) -> list[tuple[str, str, str]]:
    """Return each prefix, core and suffix that ``stem`` splits into without splitting a word or a number."""
    boundaries = accumulate(map(len, _TOKEN.findall(stem)), initial=0)
    return [(stem[:start], stem[start:end], stem[end:]) for start, end in combinations(boundaries, 2)]


def _list_affix_pairings(
    stems: dict[Annotation, str], images: Sequence[Path]
) -> Iterator[tuple[int, dict[Annotation, list[Path]]]]:
    """Yield the length of each prefix and suffix that the ``stems`` may have, and the images that it gives them."""
    image_stems = [normalize_file_name(image.stem) for image in images]
    probes = list(stems.values())[:: max(len(stems) // _PROBE_COUNT, 1)]
    splits = {split for stem in probes for split in list_affix_splits(stem)}
    for trim in _list_trims(image_stems):
        by_core = defaultdict(list)
        for image, stem in zip(images, image_stems, strict=True):
            by_core[stem[trim]].append(image)
        for prefix, suffix in sorted({(p, s) for p, core, s in splits if core.strip('_-. ') and core in by_core}):
            expected = {prefix + core + suffix: files for core, files in by_core.items()}
            pairing = {annotation: expected[stem] for annotation, stem in stems.items() if stem in expected}
            # A number names another image, unless every image has it: a_2_mask is not for a.
            if not _ISOLATED_NUMBER.search(f'{prefix} {suffix}') or len(pairing) == len(images) > 1:
                yield len(prefix + suffix), pairing


def _list_trims(stems: Sequence[str]) -> Iterator[slice]:
    """Yield each way to cut off tokens that all ``stems`` start or end with, such as ``_leftImg8bit``."""
    tokens = [_TOKEN.findall(stem) for stem in stems]
    start, end = commonprefix(tokens), commonprefix([stem[::-1] for stem in tokens])
    if len(stems) == 1:  # All its tokens are common, but its number identifies it.
        start, end = [], list(takewhile(lambda token: not token.isdigit(), end))
    for left in range(len(start) + 1):
        for right in range(len(end) + 1):
            if not (right and end[right - 1].isalnum()):  # The R of 12R is not a separate word.
                yield slice(sum(map(len, start[:left])), -sum(map(len, end[:right])) or None)


def _score_path(path: PurePath, image: Path, root: Path) -> tuple[int, ...]:
    """Return a sort key that starts with the number of trailing directories in both ``path`` and ``image``."""
    parents = (path.parent, Path(os.path.abspath(image)).parent)
    shared_count = len(commonprefix([[normalize_file_name(part) for part in reversed(p.parts)] for p in parents]))
    has_all_directories = shared_count >= len(image.parent.relative_to(root).parts)
    has_same_suffix = normalize_file_name(path.name) == normalize_file_name(image.name)
    return shared_count, has_all_directories, path.name == image.name, has_same_suffix, -len(path.parts)


def _resolve_directories(candidates: _Candidates, root: Path, images: Sequence[Path]) -> Matches:
    """Tell apart images and annotations of the same name by their directories."""
    choices = []
    for annotation, (path, files) in candidates.items():
        scores = {image: _score_path(path, image, root) for image in files}
        image, *tied = [image for image, score in scores.items() if score == max(scores.values())]
        if tied:
            raise InputError(
                f'{annotation} could be the label of any of {format_truncated_list([image, *tied])}. Name it after its '
                "image's subdirectory and complete file name, or rename the images."
            )
        choices.append((scores[image], image, annotation, normalize_file_name(path.parent.name)))
    named_directories = {image.parent for score, image, _, _ in choices if score[0]}
    subdirectory_names = {normalize_file_name(image.parent.name) for image in images if image.parent != root}
    scores_by_image: dict[Path, dict[Annotation, tuple[int, ...]]] = defaultdict(dict)
    for score, image, annotation, directory_name in choices:
        # day/1.jpg is not night/1.jpg if other annotations say "night", or the images have a directory "day".
        is_elsewhere = directory_name and (image.parent in named_directories or directory_name in subdirectory_names)
        if score[0] or not is_elsewhere:
            scores_by_image[image][annotation] = score
    matches = {}
    for image, annotation_scores in scores_by_image.items():
        _check_one_format(image, list(annotation_scores))
        best_score = max(annotation_scores.values())
        matches[image] = [annotation for annotation, score in annotation_scores.items() if score == best_score]
        if len(matches[image]) > 1 and not matches[image][0].is_spatial:
            raise InputError(f'{image} has several labels: {format_truncated_list(matches[image])}. Keep one.')
    return matches
