"""Draws toy street scenes, by day and by night, with their labels."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..io.mask_files import save_mask

CLASSES = ('sky', 'building', 'road', 'tree', 'car')
PALETTE = [[70, 130, 180], [150, 110, 70], [128, 64, 128], [107, 142, 35], [220, 20, 60]]
HEIGHT, WIDTH = 96, 128
SKY, BUILDING, ROAD, TREE, CAR = range(len(CLASSES))


def draw_scene(rng: np.random.Generator, night: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return an (H, W, 3) RGB image and its (H, W) label."""
    image, label = np.zeros((HEIGHT, WIDTH, 3)), np.zeros((HEIGHT, WIDTH), np.uint8)
    y, x = np.mgrid[:HEIGHT, :WIDTH]

    def paint(
        mask: np.ndarray, class_id: int, colour: tuple[int, int, int], colour_std: float, noise_std: float = 0
    ) -> None:
        image[mask] = colour + rng.normal(0, colour_std, 3) + rng.normal(0, noise_std, (mask.sum(), 1))
        label[mask] = class_id

    def make_box(left: float, top: float, width: float, height: float) -> np.ndarray:
        return (x >= left) & (x < left + width) & (y >= top) & (y < top + height)

    horizon = int(rng.integers(45, 65))
    paint(y < horizon, SKY, (150, 190, 235), 8)
    paint(y >= horizon, ROAD, (105, 105, 110), 5, noise_std=6)
    paint(make_box(0, (horizon + HEIGHT) / 2, WIDTH, 2) & (x % 24 < 12), ROAD, (225, 225, 215), 3)
    for _ in range(rng.integers(2, 5)):
        height = rng.uniform(18, 42)
        wall = make_box(rng.uniform(-10, WIDTH - 15), horizon - height, rng.uniform(20, 40), height)
        paint(wall, BUILDING, (175, 150, 130), 14, noise_std=3)
        paint(wall & (x % 8 < 4) & (y % 8 < 4), BUILDING, (70, 80, 100), 8)
    for _ in range(rng.integers(1, 4)):
        radius = rng.uniform(8, 14)
        paint(np.hypot(x - rng.uniform(0, WIDTH), y - horizon + radius) < radius, TREE, (60, 125, 55), 8, noise_std=20)
    for _ in range(rng.integers(1, 4)):
        left, top, size = rng.uniform(0, WIDTH - 25), rng.uniform(horizon + 4, HEIGHT - 14), rng.uniform(9, 13)
        body = make_box(left, top, 2.6 * size, size) | make_box(left + 0.6 * size, top - 0.6 * size, 1.4 * size, size)
        paint(body, CAR, (170, 70, 70), 28)
        for wheel in (0.6, 2.0):
            paint(np.hypot(x - left - wheel * size, y - top - size) < 0.3 * size, CAR, (25, 25, 25), 2)
    if night:
        image = image * rng.uniform(0.85, 1.15) * (0.3, 0.33, 0.45) + (4, 4, 14)
    image = cv2.GaussianBlur(image, (3, 3), 0.6) + rng.normal(0, 3 if night else 2, image.shape)
    return image.clip(0, 255).astype(np.uint8), label


def write_scenes(directory: Path, count: int, seed: int, night: bool, labelled: bool = True) -> None:
    """Fill ``directory/images`` and, if ``labelled``, ``directory/labels``."""
    rng = np.random.default_rng(seed)
    (directory / 'images').mkdir(parents=True)
    for index in range(count):
        image, label = draw_scene(rng, night)
        Image.fromarray(image).save(directory / 'images' / f'{index:03d}.png')
        if labelled:
            save_mask(directory / 'labels' / f'{index:03d}.png', label, PALETTE)
