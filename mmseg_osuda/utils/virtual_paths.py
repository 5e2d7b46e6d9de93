"""Virtual paths for the tiles and frames of a file, accepted wherever an image path is.

``big.tif/448_0_512x512`` is a tile (top, left, height, width). ``clip.mp4/000123`` is a video frame.
"""

import re
from pathlib import Path
from typing import NamedTuple

_TILE_PATTERN, _FRAME_PATTERN = re.compile(r'(\d+)_(\d+)_(\d+)x(\d+)'), re.compile(r'\d{6,}')


class Window(NamedTuple):
    """A rectangle in pixel coordinates."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def intersect(self, other: 'Window') -> 'Window | None':
        top, left = max(self.top, other.top), max(self.left, other.left)
        height = min(self.top + self.height, other.top + other.height) - top
        width = min(self.left + self.width, other.left + other.width) - left
        return Window(top, left, height, width) if height > 0 and width > 0 else None

    def shift_origin(self, outer: 'Window') -> 'Window':
        """Return this window in the coordinates of ``outer``."""
        return self._replace(top=self.top - outer.top, left=self.left - outer.left)


def make_tile_path(image: Path, window: Window) -> Path:
    return image / '{}_{}_{}x{}'.format(*window)


def make_frame_path(video: Path, frame_index: int) -> Path:
    return video / f'{frame_index:06d}'


def parse_frame_index(path: Path) -> int | None:
    """Return the frame index in a virtual frame path, or ``None`` for any other path."""
    return int(path.name) if _FRAME_PATTERN.fullmatch(path.name) and path.parent.is_file() else None


def parse_tile_path(path: str | Path) -> tuple[Path, Window | None]:
    """Do what `split_tile_path` does, by the name alone. The file need not exist."""
    path = Path(path)
    match = _TILE_PATTERN.fullmatch(path.name)
    return (path.parent, Window(*map(int, match.groups()))) if match else (path, None)


def split_tile_path(path: str | Path) -> tuple[Path, Window | None]:
    """Split ``path`` into the full image's path and the tile's window, which is ``None`` if it is not a tile."""
    image, window = parse_tile_path(path)
    return (image, window) if window and get_backing_file(image).is_file() else (Path(path), None)


def get_backing_file(path: str | Path) -> Path:
    """Return the file on disk that contains the image, tile or frame at ``path``."""
    image, _ = split_tile_path(path)
    return image if parse_frame_index(image) is None else image.parent
