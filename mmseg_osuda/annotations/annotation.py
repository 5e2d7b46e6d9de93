"""The result type of every format, and the label that it becomes for one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.virtual_paths import Window
from .geometry import MAX_COORDINATE, Geometry

Size = tuple[int, int]  # Height and width.


class Shape(NamedTuple):
    """An object. ``geometry`` is None if the file does not declare its pixels, as for a skeleton."""

    class_name: str
    geometry: Geometry | None


@dataclass(frozen=True, eq=False)
class Annotation:
    """What a file declares about one image.

    Args:
        image_paths: The paths that the image may have, most specific first. If empty, the image is found by the
            name of ``file``, or by coordinates.
        shapes: From the bottom layer up. None if ``file`` is a mask.
        size: Of the image that was annotated, if the file declares it.
        class_names: The tool's classes, in its order.
        class_list: The file that names a mask's ids or colours.
        has_void: The format declares the pixels outside all shapes to be unlabelled, not background.
        is_spatial: The shapes are in map coordinates if the image is georeferenced.
        crs: Of those coordinates, if the file declares it.
    """

    file: Path
    format_name: str
    image_paths: Sequence[PurePath] = ()
    shapes: Sequence[Shape] | None = None
    size: Size | None = None
    class_names: Sequence[str] = ()
    class_list: Path | None = None
    has_void: bool = False
    is_spatial: bool = False
    crs: str | None = None

    @property
    def is_mask(self) -> bool:
        return self.shapes is None

    def __str__(self) -> str:
        if self.is_mask or not self.image_paths:
            return str(self.file)
        path = self.image_paths[0]
        return f'{path.name if path.is_absolute() else path} in {self.file}'


class Label(NamedTuple):
    """The classes of one image's pixels.

    Args:
        size: The label's resolution, which may differ from the image's.
        read: Returns the (h, w) uint8 class indices in a window at that resolution; 255 is unlabelled.
        is_windowed: Reading a window costs less than reading everything.
        unannotated_class: The class of the pixels on which nothing was drawn.
    """

    size: Size
    read: Callable[[Window], np.ndarray]
    is_windowed: bool = False
    unannotated_class: int = IGNORE_INDEX


def parse_path(text: str) -> Path:
    """Parse a path that any operating system wrote."""
    return Path(PureWindowsPath(text).as_posix())


def parse_size(height: Any, width: Any) -> Size | None:
    """Return None if a tool omitted the size, or wrote 0 or -1."""
    size = int(height or 0), int(width or 0)
    if max(size) > MAX_COORDINATE:
        raise ValueError(f'{width}x{height} is not an image size')
    return size if min(size) > 0 else None
