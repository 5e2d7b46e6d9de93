"""Matches class names, however they are spelled."""

import unicodedata
from collections.abc import Sequence

from ..ops.cross_entropy import IGNORE_INDEX

_BACKGROUND_NAMES = frozenset(['background', 'back ground', 'bg'])
UNLABELLED_NAMES = (
    'unlabelled', 'no data', 'nodata', 'unlabeled', 'ignore', 'ignored', 'void', 'unknown', 'undefined', 'none'
)  # fmt: skip


def normalize_class_name(name: str) -> str:
    """Return one spelling for names that differ only in case, Unicode form, spaces, ``_`` and ``-``."""
    return ' '.join(unicodedata.normalize('NFC', name).casefold().replace('_', ' ').replace('-', ' ').split())


def make_placeholder_name(index: int) -> str:
    """Return the name of a class that neither the checkpoint nor the config names."""
    return f'class {index}'


def is_background_name(name: str) -> bool:
    return normalize_class_name(name) in _BACKGROUND_NAMES


def is_unlabelled_name(name: str) -> bool:
    return normalize_class_name(name) in UNLABELLED_NAMES


def is_object_name(name: str) -> bool:
    return not (is_background_name(name) or is_unlabelled_name(name))


def find_background_class(classes: Sequence[str]) -> int | None:
    for index, name in enumerate(classes):
        if is_background_name(name):
            return index
    # A model with one output channel names only its foreground.
    if len(classes) == 2 and classes[0] == make_placeholder_name(0) and classes[1] != make_placeholder_name(1):
        return 0
    return None


def has_same_order(names: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether ``names`` are ``classes``. An unnamed class matches any name, and a repeated one ends in its index."""
    return len(names) == len(classes) and all(
        class_name == make_placeholder_name(index)
        or normalize_class_name(name) == normalize_class_name(class_name.removesuffix(f' ({index})'))
        for index, (name, class_name) in enumerate(zip(names, classes, strict=True))
    )


def match_name(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of the class ``name``, or 255 for a name such as ``void``; None if there is no such class."""
    if name in classes:
        return classes.index(name)
    normalized_name, *normalized_classes = map(normalize_class_name, (name, *classes))
    if normalized_name in normalized_classes:
        return normalized_classes.index(normalized_name)
    if is_background_name(name):
        if (background := find_background_class(classes)) is not None:
            return background
        return next((index for index, other in enumerate(classes) if is_unlabelled_name(other)), IGNORE_INDEX)
    return IGNORE_INDEX if is_unlabelled_name(name) else None


def match_name_list(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return `match_name` of each name in a tool's complete list, whose order also identifies unnamed classes."""
    for is_class in (lambda name: True, lambda name: not is_unlabelled_name(name), is_object_name):
        positions = [position for position, name in enumerate(names) if is_class(name)]
        if has_same_order([names[position] for position in positions], classes):
            return [positions.index(p) if p in positions else IGNORE_INDEX for p in range(len(names))]
    indices = [match_name(name, classes) for name in names]
    # "Background and one object" is the same pair of classes if the two sides agree on either name.
    if len(names) == len(classes) == 2 and not is_object_name(names[0]) and (indices[0] == 0 or indices[1] == 1):
        return [0, 1]
    return indices
