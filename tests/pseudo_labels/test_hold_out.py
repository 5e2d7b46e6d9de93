import cv2
import numpy as np
import pytest
import torch

from mmseg_osuda.inference.tiling import compute_tile_windows
from mmseg_osuda.pseudo_labels.hold_out import describe_image, split_hold_out
from mmseg_osuda.utils.virtual_paths import make_tile_path


def draw_image(seed, height=48, width=64):
    blobs = np.random.default_rng(seed).integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)
    return cv2.resize(blobs, (width, height))


def describe_images(images, foreground_pixels=None, paths=None):
    labels = [
        torch.tensor([1] * count + [0] * (100 - count) + [255] * 200).byte()
        for count in foreground_pixels or [9] * len(images)
    ]
    return list(map(describe_image, paths or [f'{index}.png' for index in range(len(images))], images, labels))


def draw_video(seed, frame_count):
    """A slow pan. Its frames are similar, but most are not near-duplicates."""
    scene = draw_image(seed, 48, 64 + 3 * frame_count)
    return [scene[:, 3 * index : 3 * index + 64] for index in range(frame_count)]


@pytest.mark.parametrize('total, count, expected', [(20, 2, [5, 15]), (20, 0, []), (5, 1, [2]), (1, 1, [])])
def test_distinct_images_are_held_out_evenly(total, count, expected):
    held_out, trained_on = split_hold_out(describe_images(list(map(draw_image, range(total)))), count)
    assert held_out == expected
    assert sorted(held_out + trained_on) == list(range(total))


@pytest.mark.parametrize(
    'foreground_pixels, annotated, expected',
    [
        ([9, 9, 4, 9, 9], [], [2]),
        ([0, 9, 0, 0, 0], [], [1]),
        ([0, 0, 0, 0, 0], [], [2]),
        ([9, 9, 9, 9, 9], [2], [3]),
        ([9, 9, 9, 9, 9], [1, 2, 3], [2]),
    ],
)
def test_hold_out_avoids_empty_and_annotated_images(foreground_pixels, annotated, expected):
    descriptors = describe_images(list(map(draw_image, range(5))), foreground_pixels)
    assert split_hold_out(descriptors, 1, annotated) == (
        expected,
        [index for index in range(5) if index not in expected],
    )


def test_hold_out_takes_a_complete_video():
    frames = [frame for seed in range(4) for frame in draw_video(seed, 10)]
    held_out, trained_on = split_hold_out(describe_images(frames), 4)
    assert held_out == list(range(10))
    assert trained_on == list(range(10, 40))


def test_hold_out_takes_the_ends_of_a_single_video():
    held_out, trained_on = split_hold_out(describe_images(draw_video(0, 40)), 4)
    assert held_out == [0, 1, 38, 39]
    assert len(trained_on) >= 30


def test_duplicates_are_held_out_together():
    assert split_hold_out(describe_images(list(map(draw_image, [*range(6), *range(6)]))), 1) == (
        [0, 6],
        [1, 2, 3, 4, 5, 7, 8, 9, 10, 11],
    )


def test_identical_images_give_no_hold_out():
    assert split_hold_out(describe_images([draw_image(0)] * 6), 2) == ([], list(range(6)))


@pytest.mark.parametrize('side', [160, 400])
def test_held_out_tiles_share_no_pixel_with_trained_tiles(side, tmp_path):
    (tmp_path / 'a.tif').touch()
    raster, tiles = draw_image(0, side, side), compute_tile_windows((side, side), 64)
    paths = [make_tile_path(tmp_path / 'a.tif', tile) for tile in tiles]
    splits = split_hold_out(
        describe_images([raster[tile.slices] for tile in tiles], paths=paths), max(len(tiles) // 10, 1)
    )
    coverage = np.zeros((2, side, side), bool)
    for covered, indices in zip(coverage, splits, strict=True):
        for index in indices:
            covered[tiles[index].slices] = True
    assert len(splits[0]) >= 1
    assert 2 * len(splits[1]) >= len(tiles)
    assert not coverage.all(0).any()
