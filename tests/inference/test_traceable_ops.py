import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mmseg_osuda.inference.exporting.traceable_ops import pool_adaptively, resize_like_opencv


@pytest.mark.parametrize('size', [(64, 93), (35, 51), (300, 411), (1, 3)])
def test_resize_equals_opencv(size):
    image = np.random.default_rng(0).integers(256, size=(70, 102, 3), dtype=np.uint8)
    resized = resize_like_opencv(torch.from_numpy(image).int().permute(2, 0, 1)[None], torch.tensor(size))
    np.testing.assert_array_equal(resized[0].permute(1, 2, 0), cv2.resize(image, size[::-1]))


@pytest.mark.parametrize('output_size', [1, 6, (3, None), (None, 20)])
def test_adaptive_pooling_equals_torch(output_size):
    maps = torch.randn(2, 3, 7, 13)
    torch.testing.assert_close(pool_adaptively(maps, output_size), F.adaptive_avg_pool2d(maps, output_size))
