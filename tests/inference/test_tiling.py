import numpy as np
import pytest
import torch

from mmseg_osuda.inference.tiling import blend_tile_rows, compute_tile_spans, compute_tile_windows
from mmseg_osuda.io.rasters import fill_nodata

SHAPES = [(20, 20), (33, 32), (32, 100), (90, 61), (5, 200), (61, 1)]


@pytest.mark.parametrize('shape', SHAPES)
def test_tiles_cover_the_image_and_overlap(shape):
    covered = np.zeros(shape, int)
    for window in compute_tile_windows(shape, 32):
        assert covered[window.slices].shape == (window.height, window.width) == tuple(min(side, 32) for side in shape)
        covered[window.slices] += 1
    assert covered.min() == 1
    starts = [span.start for span in compute_tile_spans(max(shape), 32)]
    assert all(step <= 28 for step in np.diff(starts))


def compute_reference_weights(length, side, overlap=4):
    """For each tile along an axis, its weight at each pixel: a straight ramp across the middle of each overlap."""
    starts, centres, weights = [span.start for span in compute_tile_spans(length, side)], np.arange(length) + 0.5, []
    for index, start in enumerate(starts):
        weight = np.ones(length)
        if index:
            seam = (starts[index - 1] + side + start) // 2
            weight *= np.clip((centres - seam) / overlap + 0.5, 0, 1)
        if index + 1 < len(starts):
            seam = (start + side + starts[index + 1]) // 2
            weight *= np.clip((seam - centres) / overlap + 0.5, 0, 1)
        weights.append(weight)
    return dict(zip(starts, weights, strict=True))


@pytest.mark.parametrize('shape', SHAPES)
def test_blending_is_a_weighted_mean(shape):
    predicted = {window: torch.rand(3, window.height, window.width) for window in compute_tile_windows(shape, 32)}
    expected, (row_weights, column_weights) = (
        np.zeros((3, *shape)),
        (compute_reference_weights(length, 32) for length in shape),
    )
    for window, probs in predicted.items():
        weight = np.outer(row_weights[window.top], column_weights[window.left])
        expected[(slice(None), *window.slices)] += weight[window.slices] * probs.numpy()
    classes, confidences = np.full(shape, 9), np.zeros(shape)
    for rows, *strip in blend_tile_rows(shape, 32, lambda row: map(predicted.get, row)):
        classes[rows], confidences[rows] = strip
    np.testing.assert_allclose(confidences, expected.max(0), atol=1e-3)
    np.testing.assert_allclose(np.take_along_axis(expected, classes[None], 0)[0], expected.max(0), atol=1e-3)


def test_no_data_is_filled_by_mirroring():
    pixels = np.array([[1, 2, 3, 4, 99, 99]] * 2)
    assert fill_nodata(pixels, pixels < 99).tolist() == [[1, 2, 3, 4, 3, 2]] * 2
