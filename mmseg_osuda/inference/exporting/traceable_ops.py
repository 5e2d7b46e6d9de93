"""Resizing, padding, pooling, attention and sliding windows whose traces hold for every input size.

A size is a (2,) int64 tensor of (height, width).
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# OpenCV's 8-bit bilinear weights are integers with this many fractional bits.
_WEIGHT_BITS = 11


def get_size(maps: Tensor) -> Tensor:
    """Return the size of (B, C, H, W) ``maps``."""
    return torch._shape_as_tensor(maps)[2:]


def divide_rounding_up(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Return the ceiling of the quotient of non-negative integers."""
    return (dividend + divisor - 1) // divisor


def round_up(size: Tensor, multiple: int) -> Tensor:
    return divide_rounding_up(size, multiple) * multiple


def pad_to_size(maps: Tensor, size: Tensor, value: float = 0) -> Tensor:
    """Pad the bottom and the right of (B, C, H, W) ``maps`` to at least ``size``."""
    padding = (size - get_size(maps)).clamp_min(0)
    return F.pad(maps, [0, padding[1], 0, padding[0]], value=value)


def resize_bilinear(maps: Tensor, size: Tensor, align_corners: bool = False) -> Tensor:
    return F.interpolate(maps, [size[0], size[1]], mode='bilinear', align_corners=align_corners)


def _select_weighted_neighbours(maps: Tensor, dim: int, length: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the two neighbours along ``dim`` of each of ``length`` output positions, with their integer weights."""
    input_length = get_size(maps)[dim - 2]
    scale = 1 / (length.double() / input_length.double())
    positions = ((torch.arange(length).double() + 0.5) * scale - 0.5).float()
    indices, fractions = positions.floor().long(), positions - positions.floor()
    return [
        (
            maps.index_select(dim, (indices + offset).clamp_min(0).minimum(input_length - 1)),
            (weights * 2**_WEIGHT_BITS).round().int().view(-1, *[1] * (3 - dim)),
        )
        for offset, weights in enumerate((1 - fractions, fractions))
    ]


def resize_like_opencv(images: Tensor, size: Tensor) -> Tensor:
    """Resize (B, C, H, W) int32 ``images`` in 0-255 with the fixed-point rounding of ``cv2.INTER_LINEAR``.

    Floating-point interpolation differs by one level in some pixels, which changes the mask at its boundaries.
    """
    (left, left_weight), (right, right_weight) = _select_weighted_neighbours(images, 3, size[1])
    rows = (left * left_weight + right * right_weight) // 2**4
    upper, lower = (row * weight // 2**16 for row, weight in _select_weighted_neighbours(rows, 2, size[0]))
    return (upper + lower + 2) // 4


def _build_pooling_matrix(input_length: Tensor, length: int) -> Tensor:
    """Return the (length, input_length) weights of adaptive average pooling along one axis."""
    bounds, indices = torch.arange(length + 1)[:, None] * input_length, torch.arange(input_length)
    weights = ((indices >= bounds[:-1] // length) & (indices < divide_rounding_up(bounds[1:], length))).float()
    return weights / weights.sum(1, keepdim=True)


def pool_adaptively(maps: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """``F.adaptive_avg_pool2d``, which ONNX has only for an output size that divides a constant input size."""
    height, width = (output_size, output_size) if isinstance(output_size, int) else output_size
    if (height, width) == (1, 1):
        return maps.mean((2, 3), keepdim=True)
    size = get_size(maps)
    maps = maps if height is None else _build_pooling_matrix(size[0], height) @ maps
    return maps if width is None else maps @ _build_pooling_matrix(size[1], width).t()


def project_attention_inputs(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    """``F._in_projection_packed`` without ``unflatten``, whose export fixes the number of tokens."""
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return list(map(F.linear, (query, key, value), weight.chunk(3), biases))


def _list_window_indices(side: Tensor, window: int, stride: int) -> Tensor:
    """Return the (window_count, window_side) pixel indices of MMSeg's sliding windows along one axis."""
    last_start = (side - window).clamp_min(0)
    starts = (torch.arange(divide_rounding_up(last_start, stride) + 1) * stride).minimum(last_start)
    return starts[:, None] + torch.arange(side - last_start)


def _average_overlaps(maps: Tensor, dim: int, indices: Tensor, side: Tensor) -> Tensor:
    """Return (K, h, w) ``maps`` with ``side`` entries along ``dim``, each the mean of those with its index."""
    maps = maps.transpose(0, dim)
    totals = maps.new_zeros(side, *maps.shape[1:]).scatter_add(0, indices.view(-1, 1, 1).expand_as(maps), maps)
    counts = (torch.arange(side)[:, None] == indices.view(1, -1)).float().sum(1)
    return (totals / counts.view(-1, 1, 1)).transpose(0, dim)


def run_sliding_windows(
    network: Callable[[Tensor], Tensor], image: Tensor, window: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """Return MMSeg's ``slide_inference`` for a (1, C, H, W) ``image``. A trace has no loop, so it runs one batch."""
    size = get_size(image)
    rows, columns = (_list_window_indices(size[axis], window[axis], stride[axis]) for axis in (0, 1))
    (row_count, height), (column_count, width) = rows.shape, columns.shape
    grid = image[0].index_select(1, rows.view(-1)).index_select(2, columns.view(-1))
    windows = grid.view(-1, row_count, height, column_count, width).permute(1, 3, 0, 2, 4)
    outputs = network(windows.reshape(-1, int(image.shape[1]), height, width))
    grid = outputs.reshape(row_count, column_count, -1, height, width).permute(2, 0, 3, 1, 4)
    grid = grid.reshape(-1, row_count * height, column_count * width)
    return _average_overlaps(_average_overlaps(grid, 1, rows, size[0]), 2, columns, size[1])[None]
