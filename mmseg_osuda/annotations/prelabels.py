"""What every format's writer takes: predicted masks, and the classes as a labelling tool lists them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from ..io.mask_files import Palette
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError
from ..utils.files import write_atomically
from ..utils.virtual_paths import Window
from .annotation import Size
from .class_names import UNLABELLED_NAMES, match_name

_INVALID_XML_CHARACTER = re.compile('[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]')


class Prelabel(NamedTuple):
    """One image's predicted mask.

    Args:
        tool_path: The image's relative POSIX path in the tool.
        output_name: The relative path of the image's own output files, without a suffix.
        open_mask: Returns a function from a window to its (h, w) uint8 class indices; 255 is no-data.
    """

    image: Path
    tool_path: str
    output_name: Path
    size: Size
    open_mask: Callable[[], Callable[[Window], np.ndarray]]


class ToolClass(NamedTuple):
    name: str
    colour: Sequence[int]

    @property
    def hex_colour(self) -> str:
        return f'#{bytes(self.colour).hex()}'


ToolClasses = dict[int, ToolClass]


def build_tool_classes(names: Sequence[str], palette: Palette) -> ToolClasses:
    """Return the class of each index, under a name that is read back as that index.

    No-data is a class too, because pixels outside all shapes may be read as background.
    """
    classes = {}
    for index, (name, colour) in enumerate(zip(names, palette, strict=True)):
        trimmed = ' '.join(name.split())  # CVAT trims the names of a task's labels, and ADE20K has "bed ".
        classes[index] = ToolClass(trimmed if match_name(trimmed, names) == index else name, colour)
    no_data_name = next(name for name in UNLABELLED_NAMES if match_name(name, names) == IGNORE_INDEX)
    return classes | {IGNORE_INDEX: ToolClass(no_data_name, (0, 0, 0))}


def check_names_encodable(prelabels: Iterable[Prelabel], classes: ToolClasses) -> None:
    """Raise `InputError` if a path or a class name cannot be text in an XML file, or in a URL."""
    for name in (*(prelabel.tool_path for prelabel in prelabels), *(entry.name for entry in classes.values())):
        if _INVALID_XML_CHARACTER.search(name):
            raise InputError(f'The name {name!r} has a control character or is not UTF-8. Rename it, or omit --format.')


def check_pixel_counts(prelabels: Iterable[Prelabel], max_pixels: int, format_name: str) -> None:
    for prelabel in prelabels:
        if prelabel.size[0] * prelabel.size[1] > max_pixels:
            raise InputError(
                f'{prelabel.image} has over {max_pixels:,} pixels, too many for {format_name}. Pass --format geojson, '
                'or split the image.'
            )


@contextmanager
def open_document(path: Path) -> Iterator[TextIO]:
    """Open a text file that is written in parts, and that appears at ``path`` once it is complete."""
    with write_atomically(path) as temporary_path, temporary_path.open('w', encoding='utf-8') as stream:
        yield stream


def write_json_array(stream: TextIO, items: Iterable[str]) -> None:
    """Write JSON texts as an array, without holding more than one."""
    stream.write('[')
    for index, item in enumerate(items):
        stream.writelines([',\n' if index else '\n', item])
    stream.write('\n]')


def format_integers(values: np.ndarray, separator: str = ',') -> str:
    """Join (N,) integers. They are converted in chunks, as a string object for each would take 60 bytes."""
    chunks = np.array_split(values, len(values) // 65536 + 1)
    return separator.join(separator.join(map(str, chunk.tolist())) for chunk in chunks)
