"""Finds image files, and opens them: 8-bit images without georeferencing with Pillow, and all others with GDAL."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin
from PIL.ImageFile import ImageFile

from ..utils.digests import compute_file_digest, compute_settings_digest
from ..utils.errors import InputError
from ..utils.threads import map_in_threads
from ..utils.virtual_paths import get_backing_file
from .decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from .geotiff import GeoRaster, has_georeferencing, has_print_colour_space, open_dataset
from .pillow_limit import raise_pixel_limit
from .rasters import ArrayRaster, Raster, create_array_raster, get_full_window

_GDAL_SUFFIXES = frozenset(['.tif', '.tiff', '.jp2', '.j2k', '.vrt', '.img'])
IMAGE_SUFFIXES = _GDAL_SUFFIXES | {'.jpg', '.jpeg', '.jfif', '.png', '.bmp', '.webp', '.ppm', '.pgm', '.pnm'}
# Above the 200 megapixels of the largest phone cameras, which Pillow's default limit refuses.
MAX_PIXELS = 256_000_000
# Pillow reads these formats too. GDAL would decode most of them from the start for every window.
_PILLOW_DRIVERS = ('JPEG', 'PNG', 'BMP', 'WEBP', 'PNM', 'GIF', 'BIGGIF')
_PLAIN_PNG_KEYS = {'dpi', 'aspect', 'gamma', 'chromaticity', 'srgb', 'Software'}
_PNG_METADATA_CHUNKS = (b'eXIf', b'tEXt', b'zTXt', b'iTXt')  # Each can hold an orientation.
_OUTPUT_MARKER = '.mmseg-osuda-results'
# By EXIF orientation: the Pillow transpose, and for an array whether to swap the axes and which axes to flip then.
_ORIENTATIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, (1,)),
    3: (Image.Transpose.ROTATE_180, False, (0, 1)),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, (0,)),
    5: (Image.Transpose.TRANSPOSE, True, ()),
    6: (Image.Transpose.ROTATE_270, True, (1,)),
    7: (Image.Transpose.TRANSVERSE, True, (0, 1)),
    8: (Image.Transpose.ROTATE_90, True, (0,)),
}


class ImageList(NamedTuple):
    """The images under ``root``, sorted by name, and the number of other files there."""

    root: Path
    files: list[Path]
    skipped_count: int


def mark_output_directory(directory: Path) -> None:
    """Exclude the masks and overlays in ``directory`` from any scan that starts above it."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _OUTPUT_MARKER).touch()


def is_output_directory(directory: Path) -> bool:
    return (directory / _OUTPUT_MARKER).exists()


def _find_listed_images(paths: Sequence[str | Path], suffixes: frozenset[str] | None) -> ImageList:
    if not paths:
        raise InputError('The list of images is empty. Give at least one image or directory.')
    lists = [find_images(os.path.abspath(Path(path).expanduser()), suffixes) for path in paths]
    root = Path(os.path.commonpath([images.root for images in lists]))
    files = list(dict.fromkeys(file for images in lists for file in images.files))
    return ImageList(root, files, sum(images.skipped_count for images in lists))


def find_images(path: str | Path | Sequence[str | Path], suffixes: frozenset[str] | None = IMAGE_SUFFIXES) -> ImageList:
    """List the file at ``path``, the images in that directory tree, or those of every path in a list.

    Args:
        suffixes: The lower-case suffixes to list in a directory. None lists every visible file.
    """
    if not isinstance(path, str | os.PathLike):
        return _find_listed_images(list(path), suffixes)
    path = Path(path).expanduser()
    if get_backing_file(path).is_file():
        return ImageList(path.parent, [path], 0)
    if not path.is_dir():
        raise InputError(f'{path} does not exist. Give an image or a directory of images.')

    def raise_listing_error(error: OSError) -> None:
        raise InputError(f'{error.filename} cannot be listed ({error.strerror}). Fix its permissions or move it.')

    files, skipped_count = [], 0
    for directory_name, children, names in os.walk(path, onerror=raise_listing_error, followlinks=True):
        directory = Path(directory_name)
        is_cycle = directory.is_symlink() and any(map(directory.samefile, directory.absolute().parents))
        if directory != path and (is_cycle or is_output_directory(directory)):
            children.clear()
            continue
        is_hidden = any(part.startswith('.') or part == '__MACOSX' for part in directory.relative_to(path).parts)
        visible = [] if is_hidden else [directory / name for name in names if name[0] != '.']
        images = [file for file in visible if suffixes is None or file.suffix.lower() in suffixes]
        files += images
        skipped_count += len(names) - len(images)
    if not files:
        types = f' The types read are: {" ".join(sorted(suffixes))}.' if suffixes else ''
        raise InputError(
            f'{path} holds no {"images" if suffixes else "visible files"} ({skipped_count} other files).{types}'
        )
    return ImageList(path, sorted(files), skipped_count)


def _build_size_error(path: str | Path) -> InputError:
    return InputError(f'{path} has over {MAX_PIXELS:,} pixels. Scale it down, or save it as a GeoTIFF.')


@contextmanager
def open_image(path: str | Path) -> Iterator[ImageFile]:
    """Open a file with Pillow. A decoding error, inside the block too, is raised as an `InputError`."""
    try:
        with raise_pixel_limit(MAX_PIXELS), Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _build_size_error(path)
            yield image
    except Image.DecompressionBombError:
        raise _build_size_error(path) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f'{path} cannot be read as an image ({error}). Replace it or remove it.') from error


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Transpose as ``ImageOps.exif_transpose`` does, which fails on wrongly typed tags as it rewrites the EXIF."""
    image.load()  # Pillow transposes a TIFF here, and deletes its tag.
    orientation = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.transpose(orientation[0]) if orientation else image


def convert_to_array(image: Image.Image) -> np.ndarray:
    """Return the (H, W) or (H, W, C) pixels as displayed. Palettes and other colour spaces become RGB or RGBA."""
    file_format, image = image.format, apply_exif_orientation(image)
    if image.mode.startswith('I;16') or (image.mode == 'I' and file_format in ('PNG', 'PPM')):
        return np.asarray(image).astype(np.uint16, copy=False)
    if image.mode in ('L', 'LA', 'RGB', 'RGBA', 'I', 'F'):
        return np.asarray(image)
    return np.asarray(image.convert('L' if image.mode == '1' else 'RGBA' if image.has_transparency_data else 'RGB'))


def _decode_image(image: Image.Image, path: Path) -> np.ndarray:
    """Return `convert_to_array`'s result. OpenCV decodes a plain RGB PNG, as Pillow would retake the GIL per chunk."""
    if (image.format, image.mode) == ('PNG', 'RGB') and image.info.keys() <= _PLAIN_PNG_KEYS:
        content = path.read_bytes()
        tail = content[content.rfind(b'IDAT') :]  # `image.info` lacks the chunks that follow the pixels.
        # OpenCV would print an error for a truncated file.
        if tail[-8:-4] == b'IEND' and not any(chunk in tail for chunk in _PNG_METADATA_CHUNKS):
            bgr = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
            return convert_to_array(image) if bgr is None else cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    return convert_to_array(image)


def _read_orientation_and_max(path: Path, driver: str) -> tuple[int, int | None]:
    """Return what GDAL does not report: the EXIF orientation, and the value of white that a PNM file declares."""
    tags: Mapping[int, Any] = {}
    declared_max = None
    if driver == 'GTiff':  # Pillow cannot open every TIFF, but it can parse the tags of all except big-endian BigTIFF.
        with path.open('rb') as file:
            header = file.read(16)
            if not header.startswith(b'MM\0+'):
                tags = directory = TiffImagePlugin.ImageFileDirectory_v2(header if header[2:3] == b'+' else header[:8])
                file.seek(directory.next)
                directory.load(file)
    elif driver in ('PNG', 'PNM'):
        with open_image(path) as image:
            decoder_arguments = image.tile[0][3]
            if isinstance(decoder_arguments, tuple) and decoder_arguments[-1] < 2**16 - 1:
                declared_max = decoder_arguments[-1]
            tags = image.getexif()
    return tags.get(ExifTags.Base.Orientation, 1), declared_max


def open_raster(path: Path, options: DecodeOptions = DEFAULT_DECODE_OPTIONS) -> Raster:
    """Open any image file. Only a georeferenced one is read in windows, and only the others have an orientation."""
    try:
        with open_dataset(path) as dataset:
            driver, is_georeferenced = dataset.driver, has_georeferencing(dataset)
            suits_pillow = (driver in _PILLOW_DRIVERS and 'uint8' in dataset.dtypes) or has_print_colour_space(dataset)
    except InputError:
        if path.suffix.lower() in _GDAL_SUFFIXES:
            raise
        driver, is_georeferenced, suits_pillow = _PILLOW_DRIVERS[0], False, True
    if suits_pillow and not is_georeferenced:
        with open_image(path) as image:
            return create_array_raster(_decode_image(image, path), options, path)
    orientation, declared_max = (1, None) if is_georeferenced else _read_orientation_and_max(path, driver)
    raster = GeoRaster(path, options, declared_max)
    is_too_large = raster.shape[0] * raster.shape[1] > MAX_PIXELS
    if is_georeferenced and (is_too_large or driver not in _PILLOW_DRIVERS):
        return raster
    if is_too_large:
        raise _build_size_error(path)
    _, swaps_axes, flipped_axes = _ORIENTATIONS.get(orientation, (None, False, ()))
    arrays = [array for array in raster.read(get_full_window(raster)) if array is not None]
    arrays = [np.flip(array.swapaxes(0, 1) if swaps_axes else array, flipped_axes) for array in arrays]
    return ArrayRaster(*map(np.ascontiguousarray, arrays))


def read_pixels(path: str | Path) -> np.ndarray:
    """Return the (H, W) or (H, W, C) pixels as displayed, with the stored dtype and bands. They may be read-only."""
    raster = open_raster(Path(path))
    return raster.read(get_full_window(raster))[0]


def read_band_layout(path: Path) -> tuple[int, str]:
    """Return the stored band count and dtype name. A video frame, or a file that only Pillow opens, is 8-bit RGB."""
    with suppress(InputError, IndexError), open_dataset(path) as dataset:
        return dataset.count, dataset.dtypes[0]
    return 3, 'uint8'


def _compute_file_digests(path: Path) -> list[str]:
    """Return the content digests of a file and of those that GDAL reads with it: sidecars, and a VRT's sources."""
    with suppress(InputError), open_dataset(path) as dataset:
        return [compute_file_digest(file) for file in dataset.files if Path(file).is_file()]
    return [compute_file_digest(path)]


def compute_content_digest(paths: Iterable[Path]) -> str:
    """Return one digest of the content of the files that hold these images, tiles or frames."""
    files = dict.fromkeys(map(get_backing_file, paths))
    return compute_settings_digest(list(map_in_threads(_compute_file_digests, files)))
