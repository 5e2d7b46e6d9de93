"""Splits a large image into overlapping tiles, and blends their predictions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils.virtual_paths import Window

# Adjacent tiles overlap by at least this fraction of a tile, and are blended linearly over that distance.
_OVERLAP_FRACTION = 1 / 8


class TileSpan(NamedTuple):
    """Along one axis: a tile's pixels, and the slice of them that its prediction is used for."""

    start: int
    size: int
    used: slice


def _compute_half_overlap(tile_size: int) -> int:
    return math.ceil(tile_size * _OVERLAP_FRACTION / 2)


def compute_tile_spans(length: int, tile_size: int) -> list[TileSpan]:
    """Return the fewest evenly spaced tiles that cover ``length``. Adjacent ones share the pixels around their seam."""
    if length <= tile_size:
        return [TileSpan(0, length, slice(0, length))]
    margin = _compute_half_overlap(tile_size)
    seam_count = math.ceil((length - tile_size) / (tile_size - 2 * margin))
    starts = [index * (length - tile_size) // seam_count for index in range(seam_count + 1)]
    seams = [(first + tile_size + second) // 2 for first, second in pairwise(starts)]
    lows, highs = [0, *(seam - margin for seam in seams)], [*(seam + margin for seam in seams), length]
    return [
        TileSpan(start, tile_size, slice(low - start, high - start))
        for start, low, high in zip(starts, lows, highs, strict=True)
    ]


def compute_tile_windows(shape: Sequence[int], tile_size: int) -> list[Window]:
    """Return the tiles of an image of this (height, width), row by row."""
    rows, columns = compute_tile_spans(shape[0], tile_size), compute_tile_spans(shape[1], tile_size)
    return [Window(row.start, column.start, row.size, column.size) for row in rows for column in columns]


def _blend_overlap(maps: Tensor, previous: Tensor, axis: int) -> None:
    """Blend the start of (K, H, W) ``maps`` with ``previous``, the end of the adjacent tile's, in place."""
    length = previous.shape[axis]
    ramp = (torch.arange(length, device=maps.device) + 0.5) / length
    overlap = maps.narrow(axis, 0, length)
    overlap.copy_(previous.to(overlap).lerp(overlap, ramp[:, None] if axis == 1 else ramp))


def blend_tile_rows(
    shape: Sequence[int], tile_size: int, predict_row: Callable[[list[Window]], Iterable[Tensor]]
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield ranges of rows from the top, each with its uint8 classes and their confidence. Only overlaps are retained.

    Args:
        predict_row: Returns the (K, height, width) probabilities of each window in one row of tiles.
    """
    rows, columns = compute_tile_spans(shape[0], tile_size), compute_tile_spans(shape[1], tile_size)
    overlap = 2 * _compute_half_overlap(tile_size)
    upper_overlaps: dict[int, Tensor] = {}
    for row in rows:
        masks, confidences, left_overlap = [], [], None
        windows = [Window(row.start, column.start, row.size, column.size) for column in columns]
        for column, predicted in zip(columns, predict_row(windows), strict=True):
            probs = predicted[:, row.used, column.used].clone()
            if left_overlap is not None:
                _blend_overlap(probs, left_overlap, 2)
            if column != columns[-1]:
                probs, left_overlap = probs[:, :, :-overlap], probs[:, :, -overlap:]
            if column.start in upper_overlaps:
                _blend_overlap(probs, upper_overlaps[column.start], 1)
            if row != rows[-1]:
                probs, upper_overlaps[column.start] = probs[:, :-overlap], probs[:, -overlap:].half()
            confidence, classes = probs.max(0)
            masks.append(classes.byte())
            confidences.append(confidence)
        top = row.start + row.used.start
        yield (
            slice(top, top + len(masks[0])),
            torch.cat(masks, 1).cpu().numpy(),
            torch.cat(confidences, 1).cpu().numpy(),
        )
