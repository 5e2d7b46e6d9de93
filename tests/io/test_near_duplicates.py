"""Near-duplicate detection."""

import cv2
import numpy as np
import pytest
from support import REAL_DATA, needs_real_data

from mmseg_osuda.apis.demo_scenes import draw_scene
from mmseg_osuda.io.image_files import read_pixels
from mmseg_osuda.io.near_duplicates import compute_thumbnail, find_near_duplicates


def draw_scenes(count, night=False):
    rng = np.random.default_rng(0)
    return [draw_scene(rng, night)[0] for _ in range(count)]


def add_noise(image, seed=0):
    return (image + np.random.default_rng(seed).normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8)


def compute_thumbnails(images):
    return np.stack([compute_thumbnail(image) for image in images])


CHANGES = dict(
    copy=np.copy,
    jpeg=lambda image: cv2.imdecode(cv2.imencode('.jpg', image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], cv2.IMREAD_COLOR),
    halved=lambda image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    upsampled=lambda image: cv2.resize(image, (1600, 1200)),
    brighter=lambda image: cv2.convertScaleAbs(image, alpha=1.08, beta=4),
    next_frame=lambda image: add_noise(np.roll(image, (1, -2), (0, 1))),
    twelve_bits=lambda image: image.astype(np.uint16) * 16,
    float_with_alpha=lambda image: np.dstack([image / 255, np.full(image.shape[:2], np.nan)]),
    grey=lambda image: image.mean(2).astype(np.int32),
)


def assert_only_original_matches(images, change):
    references = compute_thumbnails(images)
    matches = [
        np.flatnonzero(find_near_duplicates(compute_thumbnail(change(image)), references)).tolist() for image in images
    ]
    assert matches == [[index] for index in range(len(images))]


@pytest.mark.parametrize('night', [False, True])
@pytest.mark.parametrize('change', CHANGES)
def test_near_duplicates_match_only_the_original_scene(change, night):
    assert_only_original_matches(draw_scenes(10, night), CHANGES[change])


@needs_real_data
@pytest.mark.parametrize('domain', ['retina/drive', 'retina/chase', 'polyps/kvasir', 'cracks/cfd', 'aerial/dubai_dark'])
def test_near_duplicates_match_only_the_original_real_image(domain):
    images = [read_pixels(file) for file in sorted((REAL_DATA / domain / 'images/train').iterdir())[:20]]
    for change in 'jpeg', 'next_frame':
        assert_only_original_matches(images, CHANGES[change])


def test_near_duplicates_handle_constant_tiny_and_empty_inputs():
    flat, references = (
        compute_thumbnail(np.full((1, 1), 7)),
        compute_thumbnails([np.full((50, 70, 3), 0.1), *draw_scenes(1)]),
    )
    assert find_near_duplicates(flat, references).tolist() == [True, False]
    assert find_near_duplicates(references[1], references).tolist() == [False, True]
    assert find_near_duplicates(references[1], []).shape == (0,)
