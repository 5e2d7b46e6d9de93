"""The equations of DACS, DAFormer, MIC and FDA, against literal calculations."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from mmseg_osuda.ops import image_transforms, mean_teacher


def test_class_mix_selects_half_of_the_present_classes():
    labels, keys = torch.randint(7, (3, 9, 11)), torch.rand(3, 8)
    labels[0] %= 4
    labels[1, :2], labels[2] = 255, 255
    for mask, label, key in zip(mean_teacher.compute_class_mix_masks(labels, keys), labels, keys, strict=True):
        present = sorted(set(label.flatten().tolist()) - {255}, key=lambda index: key[index])
        np.testing.assert_array_equal(mask, np.isin(label, present[: math.ceil(len(present) / 2)]))


def test_label_quality_counts_confident_valid_pixels():
    confidence = torch.tensor([[[0.99, 0.5, 0.97, 0.99]], [[0.99, 0.99, 0.99, 0.99]]])
    is_valid = torch.tensor([[[True, True, True, False]], [[False] * 4]])
    quality = mean_teacher.compute_label_quality(confidence, is_valid, 0.968)
    assert quality.flatten().tolist() == pytest.approx([2 / 3, 0])


def test_rare_class_probabilities_match_daformer():
    terms = [math.exp((1 - frequency) / 0.1) for frequency in (0.7, 0.25, 0.05)]
    probabilities = mean_teacher.compute_rare_class_probabilities(torch.tensor([140.0, 50, 10]), 0.1)
    assert probabilities.tolist() == pytest.approx([term / sum(terms) for term in terms], rel=1e-5)


def test_patches_are_masked_up_to_the_edge():
    images, is_masked = torch.rand(2, 3, 7, 8) + 1, torch.rand(2, 3, 3) < 0.5
    masked = mean_teacher.mask_patches(images, is_masked, 3)
    for index, row, column in np.ndindex(2, 7, 8):
        expected = images[index, :, row, column] * ~is_masked[index, row // 3, column // 3]
        assert masked[index, :, row, column].equal(expected)


def test_colour_jitter_matches_sequence_of_operations():
    images = torch.rand(2, 3, 4, 5, dtype=torch.float64)
    factors = torch.tensor([[1.2, 0.9], [0.8, 1.1], [1.1, 0.85], [0.1, -0.2]], dtype=torch.float64)
    outputs = image_transforms.jitter_colours(images, factors)
    for output, image, (brightness, contrast, saturation, hue) in zip(outputs, images, factors.T.tolist(), strict=True):
        pixels = image.numpy().reshape(3, -1).T * brightness
        pixels = contrast * pixels + (1 - contrast) * pixels.mean()
        pixels = saturation * pixels + (1 - saturation) * pixels.mean(1, keepdims=True)
        expected = Rotation.from_rotvec(2 * np.pi * hue * np.ones(3) / np.sqrt(3)).apply(pixels)
        np.testing.assert_allclose(output.reshape(3, -1).T, expected)


@pytest.mark.parametrize('beta, radius', [(0, 0), (0.2, 2)])
def test_fda_swaps_central_amplitudes(beta, radius):
    source, target = np.random.default_rng(0).random((2, 3, 11, 14))
    spectrum, target_spectrum = (np.fft.fftshift(np.fft.fft2(image), (1, 2)) for image in (source, target))
    amplitude, centre = np.abs(spectrum), np.s_[:, 5 - radius : 6 + radius, 7 - radius : 8 + radius]
    amplitude[centre] = np.abs(target_spectrum)[centre]
    expected = np.fft.ifft2(np.fft.ifftshift(amplitude * np.exp(1j * np.angle(spectrum)), (1, 2))).real
    output = image_transforms.transfer_low_frequencies(torch.tensor(source), torch.tensor(target), beta)
    np.testing.assert_allclose(output, expected, atol=1e-12)
