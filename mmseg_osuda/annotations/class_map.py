"""Maps the names, ids and colours in annotations to a model's classes: ``--class-map``, and the tools' class lists."""

import codecs
import csv
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list
from .class_names import find_background_class, make_placeholder_name, match_name, match_name_list, normalize_class_name

UNANNOTATED_KEY = '__unannotated__'
LABELME_IGNORE, LABELME_BACKGROUND = '__ignore__', '_background_'
_TOOL_LIST_NAMES = ('labelmap.txt', '_classes.csv', 'class_names.txt', 'label_names.txt')
_COLOUR_PATTERN = r'\d+\s*,\s*\d+\s*,\s*\d+'
_CVAT_LINE = re.compile(rf'(?P<name>.+?):\s*(?P<colour>{_COLOUR_PATTERN})\s*(:.*)?')
_NUMBERED_LINES = (re.compile(r'(?P<id>\d+)[\s:,=]+(?P<name>.+)'), re.compile(r'(?P<name>.+?)\s*[:,=\t]\s*(?P<id>\d+)'))
_MAX_NAMED_CLASSES = 200


class ClassEntry(NamedTuple):
    label_id: int | None
    name: str
    colour: tuple[int, ...] | None = None


@dataclass(frozen=True)
class ClassList:
    """``declares_ids`` is false for bare names, whose first line may be id 0 or id 1."""

    path: Path
    entries: tuple[ClassEntry, ...]
    declares_ids: bool = True


def is_tool_class_list(path: Path) -> bool:
    """In a tool's list, ``background`` stands for the unannotated pixels, not for a class that was painted."""
    return path.name in _TOOL_LIST_NAMES


@dataclass(frozen=True)
class ClassMap:
    """A model's classes, and what ``--class-map`` declares.

    Args:
        ignored_classes: The indices that the config ignores.
        renames: The class index, or 255, of each normalized key of ``--class-map``.
        class_list: Its ids and colours, which replace the class list of an export.
    """

    classes: Sequence[str]
    ignored_classes: Collection[int] = ()
    renames: Mapping[str, int] = field(default_factory=dict)
    class_list: ClassList | None = None

    def match_name(self, name: str) -> int | None:
        return self.renames.get(normalize_class_name(name), match_name(name, self.classes))

    def match_name_list(self, names: Sequence[str]) -> list[int | None]:
        if self.renames.keys().isdisjoint(map(normalize_class_name, names)):
            return match_name_list(names, self.classes)
        return list(map(self.match_name, names))

    @property
    def declared_unannotated_class(self) -> int | None:
        return self.renames.get(normalize_class_name(UNANNOTATED_KEY))

    def infer_unannotated_class(self, annotated_classes: Collection[int], is_partial: bool) -> int:
        """Return the model's background class if the unannotated pixels can be nothing else, and otherwise 255.

        Whoever annotates some background does not leave it implied. In partial annotations, a class that is never
        annotated may lie in the unannotated pixels.
        """
        is_unnamed_pair = list(self.classes) == [make_placeholder_name(0), make_placeholder_name(1)]
        background = 0 if is_unnamed_pair else find_background_class(self.classes)
        absent_classes = set(range(len(self.classes))).difference(self.ignored_classes, annotated_classes)
        if background is not None and background in absent_classes and (len(absent_classes) == 1 or not is_partial):
            return background
        return IGNORE_INDEX

    def get_name(self, index: int) -> str:
        return 'unlabelled' if index == IGNORE_INDEX else self.classes[index]

    def format_classes(self) -> str:
        return format_truncated_list(self.classes, _MAX_NAMED_CLASSES)


def find_class_list(directory: Path, root: Path) -> Path | None:
    """Return the class list nearest to ``directory``, from there up to ``root``."""
    directory = Path(os.path.abspath(directory))
    directories = [path for path in (directory, *directory.parents) if path.is_relative_to(os.path.abspath(root))]
    candidates = (path / name for path in directories for name in (*_TOOL_LIST_NAMES, 'classes.txt'))
    return next((file for file in candidates if os.path.isfile(file) and file.stat().st_size), None)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f'{path} cannot be read ({error.strerror}). Check its path and permissions.') from error
    encoding = 'utf-16' if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else 'utf-8-sig'
    return data.decode(encoding, errors='replace')


def read_class_list(path: Path, classes: Sequence[str]) -> ClassList:
    """Parse a class list. A line that is one of the model's ``classes`` is a name, whatever it resembles."""
    class_names = set(map(normalize_class_name, classes))
    lines = [line.strip() for line in _read_text(path).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith('#') or normalize_class_name(line) in class_names]
    if path.suffix.lower() == '.csv':
        rows = [
            row
            for row in csv.reader((line.replace('\0', '') for line in lines), skipinitialspace=True)
            if len(row) == 2
        ]
        return ClassList(
            path, tuple(ClassEntry(int(row[0]), row[1].strip()) for row in rows if row[0].strip().isdecimal())
        )
    for pattern in (_CVAT_LINE, *_NUMBERED_LINES) if class_names.isdisjoint(map(normalize_class_name, lines)) else ():
        rows_by_line = [match.groupdict() for match in map(pattern.fullmatch, lines) if match]
        if len(rows_by_line) == len(lines):
            entries = (
                ClassEntry(int(row.get('id', index)), row['name'], _parse_colour(row.get('colour', '')))
                for index, row in enumerate(rows_by_line)
            )
            return ClassList(path, tuple(entries))
    if lines[:2] == [LABELME_IGNORE, LABELME_BACKGROUND]:  # LabelMe counts these from -1, which it saves as 255.
        lines = lines[1:]
    return ClassList(
        path, tuple(map(ClassEntry, range(len(lines)), lines)), declares_ids=lines[:1] == [LABELME_BACKGROUND]
    )


def _parse_colour(text: str) -> tuple[int, ...] | None:
    if re.fullmatch('#[0-9a-fA-F]{6}', text):
        return tuple(bytes.fromhex(text[1:]))
    return tuple(map(int, text.split(','))) if re.fullmatch(_COLOUR_PATTERN, text) else None


def read_class_map(path: str | Path | None, classes: Sequence[str], ignored_classes: Collection[int] = ()) -> ClassMap:
    """Read ``--class-map``: a class list, or a JSON object from names, ids and colours to class names or null."""
    class_map = ClassMap(classes, ignored_classes)
    if path is None:
        return class_map
    path = Path(path).expanduser()
    if path.suffix.lower() != '.json':
        class_list = read_class_list(path, classes)
        if all(index is None for index in match_name_list([entry.name for entry in class_list.entries], classes)):
            raise InputError(
                f"--class-map {path} lists none of the model's classes: {class_map.format_classes()}. To rename "
                'classes, pass a .json file.'
            )
        return replace(class_map, class_list=class_list)
    try:
        items = json.loads(_read_text(path)).items()
    except (ValueError, AttributeError) as error:
        raise InputError(
            f'--class-map {path} is not a JSON object such as {{"1": "{classes[0]}"}} ({error}).'
        ) from error
    renames, entries = {}, []
    for key, name in items:
        index = IGNORE_INDEX if name is None else match_name(name, classes) if isinstance(name, str) else None
        if index is None:
            raise InputError(
                f'--class-map {path} maps "{key}" to {json.dumps(name)}. Map it to null, or to the name of one of '
                f"the model's classes: {class_map.format_classes()}."
            )
        renames[normalize_class_name(key)] = index
        entries.append(ClassEntry(int(key) if key.isdecimal() else None, key, _parse_colour(key)))
    entries = [entry for entry in entries if entry.label_id is not None or entry.colour]
    return replace(class_map, renames=renames, class_list=ClassList(path, tuple(entries)) if entries else None)
