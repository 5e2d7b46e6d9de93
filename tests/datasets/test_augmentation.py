"""The default recipe's augmentations keep each image aligned with its label."""

import numpy as np
import pytest
import torch
from support import make_data_samples

from mmseg_osuda.datasets.transforms.augmentation import RandomColourJitter, RandomZoomedCrop
from mmseg_osuda.datasets.transforms.mixing import RareClassSampler, match_colour_statistics, paste_class


@pytest.mark.parametrize('crop_size', [(30, 40), (60, 50), (500, 500)])
def test_random_zoomed_crop_keeps_label_aligned(crop_size):
    np.random.seed(0)
    label = (np.arange(60)[:, None] // 10 + np.arange(80) // 10 * 2).astype(np.uint8) % 4
    stripe_widths = []
    for _ in range(30):
        results = RandomZoomedCrop(crop_size, 2)(dict(img=60 * label, gt_seg_map=label))
        assert results['img'].shape == results['gt_seg_map'].shape == results['img_shape']
        assert results['img_shape'] == crop_size if crop_size[0] <= 60 else 60 <= results['img_shape'][0] <= 120
        assert (np.abs(results['img'] / 60 - results['gt_seg_map']) < 0.5).mean() > 0.7
        stripe_widths.append(np.diff(np.flatnonzero(np.diff(results['gt_seg_map'][0]))).mean())
    assert 10 <= min(stripe_widths) < 13
    assert 17 < max(stripe_widths) <= 21


@pytest.mark.parametrize('channels', [(), (3,)])
@pytest.mark.parametrize('dtype', [np.uint8, np.float32])
def test_random_colour_jitter_stays_within_strength(channels, dtype):
    image = np.random.randint(256, size=(6, 7, *channels)).astype(dtype)
    assert (RandomColourJitter(0)(dict(img=image))['img'].squeeze() == image).all()
    intensities = np.array(
        [RandomColourJitter(0.3)(dict(img=np.full_like(image, 102)))['img'][0, 0, 0] for _ in range(300)]
    )
    low, high = (255 * 0.4 ** np.exp(-sign * 0.3) * np.exp(sign * 0.4) for sign in (-1, 1))
    assert intensities.dtype == dtype
    assert low - 1 < intensities.min() < 75
    assert 140 < intensities.max() < high + 1


def make_sample(label):
    return dict(inputs=(50 * label).byte().expand(3, -1, -1), data_samples=make_data_samples(label[None])[0])


@pytest.mark.parametrize('shift', [False, True])
def test_paste_class_copies_only_that_class(shift):
    np.random.seed(0)
    label = torch.ones(8, 12, dtype=torch.long)
    label[2:4, 3:6] = 4
    pasted = make_sample(torch.full((8, 12), 2))
    paste_class(pasted, make_sample(label), 4, shift)
    pasted_label = pasted['data_samples'].gt_sem_seg.data[0]
    assert pasted_label.unique().tolist() == [2, 4]
    assert (pasted_label[2:4] == 4).sum() == 6
    assert (pasted['inputs'] == 50 * pasted_label).all()
    assert (pasted_label == 4).equal(label == 4) != shift


def test_match_colour_statistics_interpolates_mean_and_std_equally():
    image, target = 100 + 20 * torch.randn(3, 40, 40), 50 + 10 * torch.randn(3, 30, 30)
    torch.manual_seed(3)
    weight, sample = torch.rand(()), dict(inputs=image)
    torch.manual_seed(3)
    match_colour_statistics(sample, target)
    for statistic in (torch.mean, torch.std):
        expected = (1 - weight) * statistic(image, (1, 2)) + weight * statistic(target, (1, 2))
        torch.testing.assert_close(statistic(sample['inputs'], (1, 2)), expected, atol=0.1, rtol=0)


def test_rare_class_sampler_weights_images_by_pixel_count():
    np.random.seed(0)
    labels = {3: [0] * 96 + [1] * 3 + [255], 5: [0] * 50 + [3] * 49 + [1], 8: [0] * 100}
    sampler = RareClassSampler(lambda index: np.array(labels[index], np.uint8), list(labels), 4)
    samples = [sampler.sample_class_and_image() for _ in range(400)]
    assert set(samples) == {(1, 3), (1, 5)}
    assert 270 < samples.count((1, 3)) < 330
