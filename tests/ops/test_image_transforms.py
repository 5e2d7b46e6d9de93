import itertools
import math
from collections import Counter

import pytest
import torch

from mmseg_osuda.models.layers.consistency_transforms import TRANSFORM_NAMES, ConsistencyTransforms
from mmseg_osuda.ops import image_transforms


def make_row(*values):
    return torch.tensor(values).view(1, 1, 1, -1)


def test_build_collage_concatenates_left_and_right_halves():
    assert image_transforms.build_collage(make_row(1, 2, 3, 4), make_row(5, 6, 7, 8)).equal(make_row(1, 2, 7, 8))


@pytest.mark.parametrize(
    'column, expected',
    [(1, (1, 1, 2, 3, 4, 5)), (2, (3, 2, 2, 3, 4, 5)), (3, (0, 1, 2, 2, 1, 0)), (4, (0, 1, 2, 3, 3, 2))],
)
def test_mirror_at_column_reflects_larger_side(column, expected):
    assert image_transforms.mirror_at_column(make_row(0, 1, 2, 3, 4, 5), column).equal(make_row(*expected))


def test_rotate_images_matches_reference_for_non_square_input():
    x, angle = torch.randn(1, 1, 7, 12).double(), math.radians(5)
    expected = torch.zeros_like(x)
    for top, left in itertools.product(range(7), range(12)):
        u = 5.5 + math.cos(angle) * (left - 5.5) - math.sin(angle) * (top - 3)
        v = 3 + math.sin(angle) * (left - 5.5) + math.cos(angle) * (top - 3)
        for i, j in itertools.product(range(7), range(12)):
            expected[0, 0, top, left] += max(1 - abs(v - i), 0) * max(1 - abs(u - j), 0) * x[0, 0, i, j]
    torch.testing.assert_close(image_transforms.rotate_images(x, 5, 'bilinear'), expected)
    assert image_transforms.rotate_images(x[..., :7], 90, 'nearest').equal(x[..., :7].rot90(1, (2, 3)))


def test_gaussian_blur_matches_reference():
    x = torch.randn(1, 2, 4, 6).double()
    expected, total = torch.zeros_like(x), 0
    for row_offset, column_offset in itertools.product(range(-2, 3), repeat=2):
        weight = math.exp(-(row_offset**2 + column_offset**2) / (2 * 1.3**2))
        total += weight
        for i, j in itertools.product(range(4), range(6)):
            expected[..., i, j] += weight * x[..., min(max(i + row_offset, 0), 3), min(max(j + column_offset, 0), 5)]
    torch.testing.assert_close(image_transforms.apply_gaussian_blur(x, 5, 1.3), expected / total)


def test_drop_blocks_zeroes_blocks_in_a_copy():
    x = torch.ones(1, 1, 3, 4)
    assert image_transforms.drop_blocks(x, [(0, 0), (1, 2)], 2)[0, 0].tolist() == [
        [0, 0, 1, 1],
        [0, 0, 0, 0],
        [1, 1, 0, 0],
    ]
    assert x.all()


@pytest.mark.parametrize('size, block, kernel, sigma', [((512, 1024), 64, 5, 2), ((256, 512), 32, 3, 1)])
def test_sample_transform_uses_paper_parameters(size, block, kernel, sigma):
    def sample_parameters(name):
        return [ConsistencyTransforms([name]).sample_transform(*size).input_transforms[0].keywords for _ in range(200)]

    assert {(parameters['size'], len(parameters['corners'])) for parameters in sample_parameters('drop_block')} == {
        (block, 26)
    }  # k = pHW / b^2
    assert {parameters['kernel_size'] for parameters in sample_parameters('blur')} == {kernel}
    assert 0.95 * sigma < max(parameters['sigma'] for parameters in sample_parameters('blur')) <= sigma
    degrees = [parameters['degrees'] for parameters in sample_parameters('rotate')]
    assert -5 <= min(degrees) < -4.5
    assert 4.5 < max(degrees) <= 5
    assert len({parameters['column'] for parameters in sample_parameters('mirror')}) > 100


def test_sample_transform_is_uniform_over_non_empty_subsets():
    counts = Counter(frozenset(ConsistencyTransforms().sample_transform(8, 8).names) for _ in range(1500))
    assert len(counts) == 15
    assert frozenset() not in counts
    assert min(counts.values()) > 65
    assert max(counts.values()) < 135


def test_composed_transform_aligns_input_and_output_in_every_order():
    """Each pixel stores its coordinates, so both outputs identify their source pixels."""
    untested_orders = {order for count in range(1, 5) for order in itertools.permutations(TRANSFORM_NAMES, count)}
    for seed in range(5000):
        torch.manual_seed(seed)
        height, width = torch.randint(40, 70, (2,)).tolist()
        transform = ConsistencyTransforms(block_size=6, reference_size=None).sample_transform(height, width)
        if tuple(transform.names) not in untested_orders:
            continue
        untested_orders.remove(tuple(transform.names))
        ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing='ij')
        coordinates = torch.stack([ys, xs, torch.ones_like(xs)])[None].float()
        image, label = transform.transform_input(coordinates)[0], transform.transform_output(coordinates)[0]
        is_valid = (image[2] > 1 - 1e-4) & (label[2] == 1)  # Not interpolated with a dropped block or padding.
        error = (image[:2] - label[:2]).abs().amax(0)[is_valid]
        assert is_valid.float().mean() > 0.3, transform.names
        assert error.median() < 0.5, transform.names
        # Blur biases the coordinates at the image border and at the mirror axis.
        assert error.max() < (2.1 if 'blur' in transform.names else 0.51), transform.names
        assert label.equal(label.round())
        assert (label[2] == 0).any() <= ('rotate' in transform.names)
    assert not untested_orders


def test_rotation_pads_input_and_output_with_zeros():
    transform = ConsistencyTransforms(['rotate'], max_degrees=40).sample_transform(64, 64)
    image, label = (
        transform.transform_input(torch.ones(1, 1, 64, 64)),
        transform.transform_output(torch.ones(1, 1, 64, 64)),
    )
    assert (image == 0).any()
    assert (label[image == 0] == 0).all()
