import math

import numpy as np
import torch
from scipy import ndimage

from mmseg_osuda.ops import line_filters


def apply_gaussian(image, sigma):
    return ndimage.gaussian_filter(image, sigma, mode='nearest', radius=math.ceil(3 * sigma))


def test_line_features_match_reference():
    grey = np.random.default_rng(0).uniform(0, 255, (30, 41))
    detail = grey - apply_gaussian(grey, 8)
    contrast = np.sqrt(apply_gaussian(detail**2, 24))
    detail, expected = detail / (contrast + 0.3 * contrast.mean() + 1e-6), []
    for sigma in (1, 2, 4):
        smoothed = apply_gaussian(detail, sigma)
        dy, dx = np.gradient(smoothed)
        (dyy, dyx), dxx = np.gradient(dy), np.gradient(dx, axis=1)
        low, high = np.linalg.eigvalsh(np.array([[dyy, dyx], [dyx, dxx]]).transpose(2, 3, 0, 1)).transpose(2, 0, 1)
        expected += [smoothed, sigma * np.sqrt(dy**2 + dx**2), sigma**2 * high, sigma**2 * low]
    np.testing.assert_allclose(
        line_filters.compute_line_features(torch.from_numpy(np.stack([grey, grey**2])))[0],
        np.stack(expected, 2),
        atol=1e-9,
    )


def test_class_is_thin_if_the_square_does_not_fit_in_most_of_it():
    label = torch.zeros(60, 160, dtype=torch.uint8)
    label[:, 20:36], label[:, 60:77], label[:, 100] = 1, 2, 3
    assert line_filters.find_thin_classes([label], 5).tolist() == [False, True, False, True, False]


def test_equal_area_threshold_and_iou_match_reference():
    scores = torch.tensor([[5.0, 0], [4, 1], [3, 2], [2, 3], [1, 4]])
    targets = torch.tensor([[1, 0], [0, 0], [1, 0], [0, 0], [0, 0]]).bool()
    assert line_filters.compute_equal_area_threshold(scores, targets).tolist() == [3, 4]
    torch.testing.assert_close(line_filters.compute_equal_area_iou(scores, targets), torch.tensor([1 / 3, 0]))


def test_log_margin_is_relative_to_the_best_other_class():
    probs = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])
    expected = torch.tensor([[0.5 / 0.3, 0.2 / 0.5], [0.1 / 0.8, 0.8 / 0.1]]).log()
    torch.testing.assert_close(line_filters.compute_log_margins(probs, torch.tensor([0, 2])), expected)
