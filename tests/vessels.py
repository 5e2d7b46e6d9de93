"""Images of thin dark lines, and coarse predictions for them."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image


def write_vessels(root, count=4, visible=True):
    """Write ``root/images`` and ``root/labels``, and return the (N, H, W) labels."""
    generator, labels = np.random.default_rng(0), []
    for subdirectory in ('images', 'labels'):
        (root / subdirectory).mkdir(parents=True)
    for index in range(count):
        label = np.zeros((96, 128), np.uint8)
        for _ in range(3):
            cv2.line(label, (0, int(generator.integers(96))), (127, int(generator.integers(96))), 1, 2)
        grey = generator.normal(150, 8, label.shape) - 40 * label * visible
        Image.fromarray(grey.clip(0, 255).astype(np.uint8)).convert('RGB').save(root / f'images/{index:03d}.png')
        Image.fromarray(label).save(root / f'labels/{index:03d}.png')
        labels.append(label)
    return torch.from_numpy(np.stack(labels)).long()


def make_coarse_probabilities(label, shift=1, grow=0):
    """Blur an (H, W) label into (1, 2, H, W) probabilities, ``shift`` rows down and dilated by ``grow`` pixels."""
    shifted = F.max_pool2d(label.roll(shift, 0).float()[None, None], 2 * grow + 1, 1, grow)
    probability = F.avg_pool2d(shifted, 5, 1, 2).clamp(0.01, 0.99)
    return torch.cat([1 - probability, probability], 1)
