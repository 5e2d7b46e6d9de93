"""Writes ``--format``: the saved masks, as the files that a labelling tool imports."""

import os
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ..annotations.formats import PRELABEL_FORMATS, label_studio
from ..annotations.prelabels import Prelabel, build_tool_classes
from ..datasets.transforms.loading import get_display_image
from ..inputs.image_set import ImageSet, ImagesLike, open_if_video
from ..io.rasters import list_row_windows
from ..utils.errors import InputError, check_choice
from ..utils.files import write_atomically
from ..utils.logger import logger
from ..utils.progress import track_progress
from .mask_writer import MaskWriter

_BROWSER_SUFFIXES = frozenset(['.bmp', '.jpeg', '.jpg', '.png', '.webp'])


def check_format_option(format_name: str | None, images: ImagesLike) -> None:
    """Raise `InputError` for what is wrong with ``--format`` before any image is read."""
    if format_name is not None:
        check_choice('--format', format_name, PRELABEL_FORMATS)
        if open_if_video(images):
            raise InputError(
                f'--format {format_name} needs image files, but {images} is a video. Save its frames as images, or '
                'omit --format.'
            )


class PrelabelWriter:
    """Converts the masks of ``mask_writer`` once they exist. Construction checks that the format suits them."""

    def __init__(self, mask_writer: MaskWriter, format_name: str) -> None:
        self._format, self._directory = PRELABEL_FORMATS[format_name], mask_writer.directory / format_name
        self._classes = build_tool_classes(mask_writer.classes.names, mask_writer.classes.palette)
        self._images = images = mask_writer.images
        self._needs_copies = self._format is label_studio and not all(
            image.path.suffix.lower() in _BROWSER_SUFFIXES and image.dtype == np.uint8
            for image in images.statistics
            if image.path in mask_writer.names
        )
        self._image_directory = Path(os.path.abspath(self._directory / 'images' if self._needs_copies else images.root))
        # Label Studio serves files from the subdirectories of its document root.
        prefix = Path(self._image_directory.name if self._format is label_studio else '')
        self._prelabels = [
            Prelabel(
                file,
                (prefix / (f'{name}.png' if self._needs_copies else file.relative_to(images.root))).as_posix(),
                name,
                (images.shapes[file][0], images.shapes[file][1]),
                partial(mask_writer.open_mask, file),
            )
            for file, name in mask_writer.names.items()
        ]
        self._format.check_prelabels(self._prelabels, self._classes)

    def write_prelabels(self) -> None:
        if self._needs_copies:
            for prelabel in track_progress(self._prelabels, 'Copying images', len(self._prelabels)):
                if not (path := self._directory / prelabel.tool_path).exists():
                    _save_display_image(path, self._images, prelabel.image)
        self._format.write_prelabels(self._directory, self._prelabels, self._classes)
        logger.info(f'The pre-labels are in {self._directory}.')
        if self._format is label_studio:
            logger.info(
                f'Start Label Studio with LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={self._image_directory.parent}, and '
                f'add {self._image_directory} as local storage.'
            )


def _save_display_image(path: Path, images: ImageSet, file: Path) -> None:
    """Save an image as the 8-bit PNG that its overlay is drawn on."""
    if images.is_tiled(file):
        loader, pixels = images.load_transform, np.empty((*images.shapes[file], 3), np.uint8)
        raster = loader.open(file)
        for window in list_row_windows(raster.shape):
            pixels[window.slices] = _draw_valid_pixels(loader.build_results(*raster.read(window), file))
    else:
        pixels = _draw_valid_pixels(images.load(file))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode('.png', pixels)[1])


def _draw_valid_pixels(results: dict) -> np.ndarray:
    """The loader fills no-data with reflected pixels, which must not be annotated."""
    image = get_display_image(results)
    return image * results['valid'][..., None] if 'valid' in results else image
