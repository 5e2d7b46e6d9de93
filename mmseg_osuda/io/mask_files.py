"""Palettes, mask files and overlays."""

import colorsys
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..utils.errors import InputError
from ..utils.files import write_atomically
from ..utils.virtual_paths import Window
from .geotiff import open_dataset, read_colour_table
from .image_files import open_image

Palette = Sequence[Sequence[int]]


def create_default_palette(num_classes: int) -> list[list[int]]:
    """Return distinct colours for a model that has no palette."""
    hues = (colorsys.hsv_to_rgb(index * 0.618 % 1, 0.8, 0.95 - 0.25 * (index % 3)) for index in range(num_classes))
    return [[round(255 * channel) for channel in colour] for colour in hues]


def create_colour_table(palette: Palette) -> np.ndarray:
    """Return (256, 3) RGB colours, with black for the ids that the palette lacks, such as 255."""
    table = np.zeros((256, 3), np.uint8)
    table[: len(palette)] = palette
    return table


def save_mask(path: Path, mask: np.ndarray, palette: Palette | None) -> None:
    """Write (H, W) uint8 class ids as a palette PNG or, without a ``palette``, any values as a greyscale PNG."""
    image = Image.fromarray(mask)
    if palette is not None:
        image.putpalette(create_colour_table(palette).tobytes())
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=1)


def open_saved_mask(path: Path, shape: Sequence[int], palette: Palette) -> Callable[[Window], np.ndarray]:
    """Return a function from a window to the ids of a mask that was saved with ``palette``. Only a PNG is read whole.

    Raises:
        InputError: An editor has changed the file's size or encoding, or a window has an id that is not in ``palette``.
    """
    error = InputError(
        f'{path} no longer has the size, the palette or the ids that it was written with. Move it away, and add '
        '--resume to predict it again.'
    )
    colours: np.ndarray | None
    if path.suffix == '.png':
        with open_image(path) as image:
            ids, colours = np.asarray(image), np.reshape(image.getpalette() or [], (-1, 3))
            is_intact = ids.shape == tuple(shape) and ids.dtype == np.uint8
    else:
        with open_dataset(path) as dataset:
            ids, colours = None, read_colour_table(dataset)
            is_intact = dataset.shape == tuple(shape) and dataset.dtypes == ('uint8',)
    stored_palette = [] if colours is None else colours[: len(palette)].tolist()
    if not is_intact or stored_palette != create_colour_table(palette)[: len(stored_palette)].tolist():
        raise error

    def read_window(window: Window) -> np.ndarray:
        if ids is None:
            with open_dataset(path) as dataset:
                part = dataset.read(1, window=window.slices)
        else:
            part = ids[window.slices]
        if (part + np.uint8(1)).max() > len(palette):  # No-data, 255, wraps to 0.
            raise error
        return part

    return read_window


def draw_overlay(image: np.ndarray, mask: np.ndarray, palette: Palette) -> np.ndarray:
    """Blend the (H, W, 3) BGR image with the colours of the (H, W) uint8 mask, in equal parts."""
    colours = cv2.applyColorMap(mask, np.ascontiguousarray(create_colour_table(palette)[:, None, ::-1]))
    return cv2.addWeighted(image, 0.5, colours, 0.5, 0)
