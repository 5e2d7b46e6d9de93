"""Finds the runs of each class in a mask, which is read a strip at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..io.rasters import list_row_windows
from ..utils.virtual_paths import Window
from .annotation import Size


class ClassRuns(NamedTuple):
    """The (N,) row, first column and length of the horizontal runs of one class, in row-major order."""

    class_index: int
    rows: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray

    @property
    def area(self) -> int:
        return int(self.lengths.sum())

    def compute_bounding_box(self) -> Window:
        top, left = int(self.rows[0]), int(self.columns.min())
        return Window(top, left, int(self.rows[-1]) + 1 - top, int((self.columns + self.lengths).max()) - left)

    def encode(self, window: Window) -> np.ndarray:
        """Return the lengths that `decode_runs` expands to the class's pixels in a ``window`` that contains them."""
        starts = (self.rows.astype(np.int64) - window.top) * window.width + self.columns - window.left
        ends = starts + self.lengths
        has_gap = starts[1:] > ends[:-1]  # A run may continue in the next row.
        edges = np.column_stack([starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]]).ravel()
        return np.trim_zeros(np.diff(edges, prepend=0, append=window.height * window.width), 'b')


def find_class_runs(read: Callable[[Window], np.ndarray], size: Size) -> list[ClassRuns]:
    """Return the runs of each class that occurs, from the largest area down.

    Args:
        read: Returns the (h, w) uint8 classes in a window of the mask.
    """
    parts: dict[int, list[np.ndarray]] = {}
    for window in list_row_windows(size):
        strip = read(window)
        is_start = np.ones(strip.shape, bool)
        np.not_equal(strip[:, 1:], strip[:, :-1], out=is_start[:, 1:])
        starts = np.flatnonzero(is_start)
        rows, columns = np.divmod(starts, window.width)
        runs = np.array([rows + window.top, columns, np.diff(starts, append=strip.size)], np.int32)
        classes = strip[rows, columns]
        run_counts = np.bincount(classes)
        for index, part in enumerate(np.split(runs[:, classes.argsort(kind='stable')], run_counts.cumsum()[:-1], 1)):
            if part.size:
                parts.setdefault(index, []).append(part)
    class_runs = [ClassRuns(index, *np.hstack(parts[index])) for index in sorted(parts)]
    return sorted(class_runs, key=lambda runs: -runs.area)
