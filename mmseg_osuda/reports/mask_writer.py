"""Writes the output directory of ``predict`` and ``label``: masks, overlays, confidence maps and a class list."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import filterfalse
from pathlib import Path

import cv2
import numpy as np

from ..inference.prediction import PredictFunction, Prediction
from ..inference.strips import Strip, convert_to_strip
from ..inputs.class_spec import ClassSpec
from ..inputs.image_set import ImageSet
from ..io.geotiff import open_geotiff_writer
from ..io.image_files import mark_output_directory, open_image
from ..io.mask_files import Palette, create_colour_table, draw_overlay, open_saved_mask, save_mask
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError
from ..utils.files import write_atomically, write_text
from ..utils.logger import logger
from ..utils.progress import show_progress
from ..utils.threads import map_in_threads
from ..utils.virtual_paths import Window

_MAX_TILED_OVERLAY_SIDE = 4096
_MAX_JPEG_SIDE = 65500
# The name and colour of id 0 if the classes are numbered from 1.
_UNLABELLED_NAME, _UNLABELLED_COLOUR = 'unlabelled', [0, 0, 0]
_RASTER_SUFFIXES = ('.png', '.tif', '.tif.aux.xml')
# Every file that one image may have in each directory. The mask is first, as it marks the image as done.
_IMAGE_OUTPUTS = {
    'masks': _RASTER_SUFFIXES,
    'confidence': _RASTER_SUFFIXES,
    'overlays': ('.jpg', '.png'),
    'geojson': ('.geojson',),
    'label-studio/images': ('.png',),
}


def compute_output_names(root: Path, files: Sequence[Path]) -> dict[Path, Path]:
    """Return each image's path relative to ``root``, without its suffix unless a.jpg and a.png would collide."""
    names = {file: file.relative_to(root).with_suffix('') for file in files}
    counts = Counter(str(name).casefold() for name in names.values())
    names |= {file: name.with_name(file.name) for file, name in names.items() if counts[str(name).casefold()] > 1}
    files_by_name: dict[Path, Path] = {}
    for file, name in names.items():
        if files_by_name.setdefault(name, file) != file:
            raise InputError(f'{files_by_name[name]} and {file} would get the same mask file. Rename one.')
    return names


def list_image_outputs(output_directory: Path, name: str | Path) -> list[Path]:
    """Return the path of every file that the image with this output ``name`` may have."""
    return [
        output_directory / directory / f'{name}{suffix}'
        for directory, suffixes in _IMAGE_OUTPUTS.items()
        for suffix in suffixes
    ]


class MaskWriter:
    """Writes each image's files. A mask is written after the others, so it marks the image as done.

    Args:
        names: The name of each file's outputs. It is empty for a video, whose masks get no overlay files.
        confidence: Also write the probability of each pixel's class, times 255. It is 0 only for no-data.
    """

    def __init__(
        self,
        output_directory: Path,
        classes: ClassSpec,
        images: ImageSet,
        names: Mapping[Path, Path],
        confidence: bool = False,
    ) -> None:
        self._writes_confidence = confidence
        self.directory, self.classes, self.images, self.names = output_directory, classes, images, names
        self._georeferenced_files = {
            names[i.path]: i.path for i in images.statistics if i.is_georeferenced and i.path in names
        }
        self.class_count = len(classes.names)
        self._palette = [_UNLABELLED_COLOUR, *classes.palette] if classes.reduce_zero_label else classes.palette

    def write_class_list(self) -> None:
        """Write ``classes.txt``, and mark the directory as one that holds no input images."""
        class_names = self.classes.names
        if self.classes.reduce_zero_label:
            logger.info('The config sets reduce_zero_label, so the masks number the classes from 1, as its labels do.')
            class_names = [_UNLABELLED_NAME, *class_names]
        mark_output_directory(self.directory)
        write_text(self.directory / 'classes.txt', ''.join(' '.join(name.split()) + '\n' for name in class_names))

    def get_mask_path(self, name: Path) -> Path:
        return self._get_raster_path('masks', name)

    def _get_raster_path(self, directory_name: str, name: Path) -> Path:
        return self.directory / directory_name / f'{name}{".tif" if name in self._georeferenced_files else ".png"}'

    def list_mask_paths(self) -> list[Path]:
        return list(map(self.get_mask_path, self.names.values()))

    def list_pending_files(self) -> list[Path]:
        return [file for file, name in self.names.items() if not self.get_mask_path(name).exists()]

    def open_mask(self, file: Path) -> Callable[[Window], np.ndarray]:
        """Return a function from a window of the image ``file`` to the class indices in its saved mask."""
        read = open_saved_mask(self.get_mask_path(self.names[file]), self.images.shapes[file], self._palette)
        if not self.classes.reduce_zero_label:
            return read
        return lambda window: (ids := read(window)) - (ids != IGNORE_INDEX)  # Id 0 wraps to 255.

    def load_overlay(self, name: Path, display_image: np.ndarray) -> np.ndarray:
        with open_image(self.get_mask_path(name)) as mask:
            return draw_overlay(display_image, np.array(mask), self._palette)

    def write_mask(self, name: Path, shape: Sequence[int], strips: Iterable[Strip]) -> None:
        """Write one image's mask and overlay. The overlay is downscaled if there are several strips."""
        height, width = shape
        with ExitStack() as stack:
            write_rows = stack.enter_context(self._open_writer('masks', name, shape, IGNORE_INDEX, self._palette))
            if self._writes_confidence:
                write_confidence = stack.enter_context(self._open_writer('confidence', name, shape, 0, None))
            parts = []
            for strip in strips:
                mask = strip.mask + (strip.mask != IGNORE_INDEX) if self.classes.reduce_zero_label else strip.mask
                write_rows(strip.top, mask)
                if self._writes_confidence:
                    write_confidence(strip.top, cv2.convertScaleAbs(strip.compute_confidence(), alpha=255))
                factor = 1 if len(mask) == height else min(_MAX_TILED_OVERLAY_SIDE / max(shape), 1)
                row_count = math.ceil((strip.top + len(mask)) * factor) - math.ceil(strip.top * factor)
                if row_count and self.names:
                    part = draw_overlay(strip.display_image, mask, self._palette)
                    size = math.ceil(width * factor), row_count
                    parts.append(part if factor == 1 else cv2.resize(part, size, interpolation=cv2.INTER_AREA))
            if parts:
                self._write_overlay(name, parts[0] if len(parts) == 1 else np.vstack(parts))

    def _open_writer(
        self, directory_name: str, name: Path, shape: Sequence[int], nodata: int, palette: Palette | None
    ) -> AbstractContextManager[Callable[[int, np.ndarray], None]]:
        path = self._get_raster_path(directory_name, name)
        if file := self._georeferenced_files.get(name):
            return open_geotiff_writer(path, file, nodata, create_colour_table(palette) if palette else None)
        return _open_png_writer(path, shape, palette)

    def _write_overlay(self, name: Path, overlay: np.ndarray) -> None:
        suffix = '.jpg' if max(overlay.shape) <= _MAX_JPEG_SIDE else '.png'
        with write_atomically(self.directory / 'overlays' / f'{name}{suffix}') as temporary_path:
            temporary_path.write_bytes(cv2.imencode(suffix, overlay)[1])

    def write_untiled(self, samples: Iterable[tuple[Path, dict]], predict: PredictFunction) -> None:
        """Predict each name's loaded image. The files are written in threads, while the model runs on others."""
        names: deque[Path] = deque()

        def iterate_images() -> Iterator[dict]:
            for name, results in samples:
                names.append(name)
                yield results

        def write_prediction(item: tuple[Path, Prediction]) -> None:
            strip = convert_to_strip(item[1])
            self.write_mask(item[0], strip.mask.shape, [strip])

        started = (prediction.start_mask(self._writes_confidence) for prediction in predict(iterate_images()))
        list(map_in_threads(write_prediction, ((names.popleft(), prediction) for prediction in started)))

    def write_images(self, files: Sequence[Path], predict: PredictFunction, phase: str) -> None:
        images = self.images
        with show_progress(phase, sum(len(images.list_tiles(file)) for file in files)) as advance:

            def predict_with_progress(samples: Iterable[dict]) -> Iterator[Prediction]:
                for prediction in predict(samples):
                    advance()
                    yield prediction

            untiled = filterfalse(images.is_tiled, files)
            samples = map_in_threads(lambda file: (self.names[file], images.load(file)), untiled)
            self.write_untiled(samples, predict_with_progress)
            for file in filter(images.is_tiled, files):
                raster = images.load_transform.open(file)
                strips = images.predict_strips(raster, file, predict_with_progress, self.class_count)
                self.write_mask(self.names[file], raster.shape, strips)


@contextmanager
def _open_png_writer(
    path: Path, shape: Sequence[int], palette: Palette | None
) -> Iterator[Callable[[int, np.ndarray], None]]:
    mask = np.empty(shape, np.uint8)
    yield lambda top, rows: np.copyto(mask[top : top + len(rows)], rows)
    save_mask(path, mask, palette)
