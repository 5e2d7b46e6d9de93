"""The bit depth check, and the screening of unsuitable images."""

import pickle
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from support import REAL_DATA, needs_real_data

from mmseg_osuda import InputError
from mmseg_osuda.apis.demo_scenes import PALETTE, ROAD, draw_scene
from mmseg_osuda.inputs.image_statistics import (
    BLANK,
    MASK,
    OUTLIER,
    check_bit_depth,
    compute_image_statistics,
    find_unsuitable_images,
)
from mmseg_osuda.io.image_files import read_pixels

DAYS, LABELS = zip(*(draw_scene(np.random.default_rng(seed), night=False) for seed in range(10)), strict=True)
NIGHTS = [draw_scene(np.random.default_rng(seed), night=True)[0] for seed in range(10, 20)]
SHAPE = DAYS[0].shape


def compute_statistics(images):
    return [compute_image_statistics(Path(str(index)), image) for index, image in enumerate(images)]


def screen_images(images, bits=16):
    return {int(path.name): reason for path, reason in find_unsuitable_images(compute_statistics(images), bits).items()}


def to_bit_depth(images, bits):
    return [image.astype(np.uint16) * 2 ** (bits - 8) for image in images]


def make_noise(mean, deviation, dtype=np.uint8):
    return np.random.default_rng(0).normal(mean, deviation, SHAPE).clip(0, np.iinfo(dtype).max).astype(dtype)


def compress_jpeg(image):
    return cv2.imdecode(cv2.imencode('.jpg', image, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], cv2.IMREAD_UNCHANGED)


def add_timestamp(image):
    return cv2.putText(image, '2031-04-09 23:59', (2, 90), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))


def add_hot_pixels(image, value):
    result = image.copy()
    result[5::20, 7::20] = value
    return result


@pytest.mark.parametrize('shape', [(1, 1), (2, 900, 2), (700, 500, 3), (40, 30, 8)])
@pytest.mark.parametrize('dtype', ['u1', 'u2', 'i2', 'f2', 'f8', 'bool'])
def test_statistics_are_finite_and_small_for_any_array(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, 99, shape).astype(dtype)
    if dtype[0] == 'f':
        pixels[0, 0] = np.nan
    statistics = compute_image_statistics(Path('a.tif'), pixels)
    assert (statistics.path, statistics.shape, statistics.dtype) == (Path('a.tif'), shape, dtype)
    assert np.isfinite([*statistics.quantiles.flat, statistics.peak, statistics.contrast]).all()
    assert len(pickle.dumps(statistics)) < 2500


@pytest.mark.parametrize('bits', [8, 10, 12, 14, 16])
def test_check_bit_depth_suggests_range_despite_distractors(bits):
    first, *rest = to_bit_depth(DAYS[:3], bits)
    with_nodata = first.copy()
    with_nodata[:, :80] = 65535
    distractors = [
        first,
        with_nodata,
        add_hot_pixels(first, 60_000),
        np.dstack([first, np.full(SHAPE[:2], 65535, np.uint16)]),
        np.full(SHAPE, 65520, np.uint16),
        make_noise(65_000, 200, np.uint16),
        make_noise(3, 1, np.uint16),
        LABELS[0].astype(np.uint16) * 10_000,
        DAYS[0],
    ]
    for image in distractors:
        with nullcontext() if bits == 16 else pytest.raises(InputError, match=f'--range 0 {2**bits - 1} '):
            check_bit_depth(compute_statistics([image, *rest]))


def test_check_bit_depth_ignores_other_dtypes_and_masks():
    check_bit_depth(compute_statistics([DAYS[0], DAYS[0].astype(np.float32), LABELS[0].astype(np.uint16)]))


@pytest.mark.parametrize('depths', [[12], [12, 16], [11, 16, 16, 16, 16, 16], [10, 16, 16]])
def test_check_bit_depth_names_ambiguous_file_whatever_its_neighbours(depths):
    images = [to_bit_depth([image], bits)[0] for image, bits in zip(DAYS, depths, strict=False)]
    with pytest.raises(InputError, match='bit depth of 0 is ambiguous'):
        check_bit_depth(compute_statistics(images))


@pytest.mark.parametrize('deviation', [10, 20, 40])
def test_screening_keeps_fine_texture(deviation):
    texture = make_noise(130, deviation)
    for image in texture, texture[..., 0], texture / 255:
        assert screen_images([image]) == {}


BLANKS = dict(
    white=np.full(SHAPE, 255, np.uint8),
    black=np.zeros(SHAPE[:2], np.uint8),
    blue=np.full(SHAPE, (0, 0, 255), np.uint8),
    lens_cap=make_noise(8, 5),
    compressed_lens_cap=compress_jpeg(make_noise(8, 3)),
    hot_pixels=add_hot_pixels(make_noise(4, 1), 255),
    timestamp=compress_jpeg(add_timestamp(make_noise(6, 2))),
    fog=make_noise(245, 4),
    static=np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8),
)


@pytest.mark.parametrize('name', BLANKS)
def test_screening_excludes_blank_frames(name):
    assert screen_images([BLANKS[name], *NIGHTS[:2]]) == {0: BLANK}


def test_screening_uses_configured_bit_depth():
    images = [*to_bit_depth(NIGHTS[:2], 10), make_noise(30, 8, np.uint16), *to_bit_depth([DAYS[0] // 2 + 100], 16)]
    assert screen_images(images, bits=10) == {2: BLANK, 3: BLANK}
    assert screen_images([NIGHTS[0] / 255, np.ones(SHAPE)]) == {1: BLANK}


MASKS = dict(
    ids=lambda label: label,
    deep_ids=lambda label: label.astype(np.uint16),
    colours=lambda label: np.array(PALETTE, np.uint8)[label],
    binary=lambda label: (label == ROAD) * np.uint8(255),
    jpeg=lambda label: compress_jpeg((label == ROAD) * np.uint8(255)),
)


@pytest.mark.parametrize('name', MASKS)
def test_screening_excludes_masks_that_are_the_majority(name):
    assert screen_images([*map(MASKS[name], LABELS[:6]), *NIGHTS[:2]]) == dict.fromkeys(range(6), MASK)


def test_screening_keeps_flat_images_without_photographs():
    assert screen_images([*map(MASKS['colours'], LABELS[:3]), BLANKS['lens_cap']]) == {3: BLANK}


def test_screening_keeps_low_detail_images():
    blobs = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)).resize((64, 48))
    cells = np.zeros(SHAPE[:2])
    cells[30::40, 20::40] = 9000
    dim = compress_jpeg(DAYS[0][..., 1] // 8)
    for image in np.asarray(blobs), cv2.GaussianBlur(cells, (0, 0), 2.5).astype(np.uint8), dim:
        assert screen_images([image, DAYS[1]]) == {}


@pytest.mark.parametrize('outlier', [DAYS[0], 255 - NIGHTS[9] // 2], ids=['day', 'whitish'])
def test_screening_excludes_brightness_outlier(outlier):
    images = [outlier, *NIGHTS[:5]]
    assert (
        screen_images(images)
        == screen_images(to_bit_depth(images, 12), 12)
        == screen_images([image / 255 for image in images])
        == {0: OUTLIER}
    )
    assert screen_images(images + [BLANKS['white']] * 9) == {0: OUTLIER} | dict.fromkeys(range(6, 15), BLANK)


def test_screening_keeps_outliers_above_a_fifth_of_set():
    assert screen_images([*DAYS[:2], *NIGHTS[:8]]) == {0: OUTLIER, 1: OUTLIER}
    assert screen_images([*DAYS[:3], *NIGHTS[:7]]) == screen_images([DAYS[0], *NIGHTS[:2]]) == {}


def test_screening_keeps_outlier_in_large_set():
    assert screen_images([DAYS[0], *NIGHTS * 16]) == {}


@needs_real_data
@pytest.mark.parametrize('domain', ['streets/dusk', 'retina/drive', 'cracks/cfd', 'roadlines/shanghai'])
def test_screening_separates_real_images_from_masks(domain):
    images, labels = (sorted((REAL_DATA / domain / name / 'train').iterdir()) for name in ('images', 'labels'))
    reasons = find_unsuitable_images(
        [compute_image_statistics(file, read_pixels(file)) for file in images + labels[:10]], 16
    )
    assert list(reasons) == labels[:10]
