"""Reads rasters and their georeferencing with GDAL, one window at a time, and writes GeoTIFFs."""

import errno
import glob
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError, RasterioIOError

from ..utils.errors import InputError
from ..utils.files import write_atomically
from ..utils.virtual_paths import Window
from .decode_options import DEFAULT_DECODE_OPTIONS, RGB_NAMES, DecodeOptions

_OUTPUT_PROFILE = dict(driver='GTiff', count=1, dtype='uint8', compress='deflate', bigtiff='if_safer', tiled=True)
_WRITE_ERROR = 'The file was not written completely. The disk may be full'
# By default GDAL caches written blocks in up to 5% of the machine's memory.
_CACHE_BYTES = 128 << 20
_warning_filter_lock = threading.Lock()  # `catch_warnings` is not thread-safe.


def _open_without_warning(*arguments: Any, **options: Any) -> Any:
    with _warning_filter_lock, warnings.catch_warnings():
        warnings.simplefilter('ignore', NotGeoreferencedWarning)
        return rasterio.open(*arguments, **options)


@contextmanager
def _provide_utf8_path(path: Path) -> Iterator[Path]:
    """Yield ``path``, or a link to it beside links to its sidecars if it is not UTF-8, which rasterio requires."""
    if str(path).encode(errors='ignore').decode() == str(path):
        yield path
        return
    with TemporaryDirectory() as directory:
        for sibling in path.parent.glob(f'{glob.escape(path.stem)}*'):
            Path(directory, f'raster{sibling.name.removeprefix(path.stem)}').symlink_to(sibling)
        yield Path(directory, f'raster{path.suffix}')


@contextmanager
def open_dataset(path: Path) -> Iterator[Any]:
    """Open a rasterio dataset. GDAL frees a file's block cache on closing, so open it again for each read.

    Raises:
        InputError: The file cannot be opened, or a read inside the block fails.
    """
    try:
        with (
            # These modes report no error for a truncated file.
            rasterio.Env(GDAL_ONE_BIG_READ='NO', GDAL_PNG_WHOLE_IMAGE_OPTIM='NO'),
            _provide_utf8_path(path.absolute()) as utf8_path,
            _open_without_warning(utf8_path) as dataset,
        ):
            yield dataset
    except (RasterioError, OSError) as error:
        cause = ' '.join(str(error.__cause__ or error).split())
        raise InputError(f'{path} cannot be read as an image ({cause}). Replace it or remove it.') from error


def has_georeferencing(dataset: Any) -> bool:
    # Without a world file, GDAL's PNM driver leaves the transform uninitialised.
    has_transform = not dataset.transform.is_identity and dataset.driver != 'PNM'
    return has_transform or bool(dataset.crs or dataset.gcps[0] or dataset.rpcs)


def is_georeferenced(path: Path) -> bool:
    """Return whether GDAL finds a CRS, a transform, control points or RPCs in the file or its sidecars."""
    if not path.is_file():  # A tile or a frame.
        return False
    try:
        with open_dataset(path) as dataset:
            return has_georeferencing(dataset)
    except InputError:  # Reading the pixels reports the cause.
        return False


def has_print_colour_space(dataset: Any) -> bool:
    """Return whether the bands are CMYK or CIELAB."""
    declared = dataset.tags(ns='IMAGE_STRUCTURE').get('SOURCE_COLOR_SPACE')
    return declared in ('CMYK', 'LAB') or any(colour.name == 'cyan' for colour in dataset.colorinterp)


def read_colour_table(dataset: Any) -> np.ndarray | None:
    """Return the (N, 3) RGB palette, with N >= 256, or None if the dataset has none."""
    if dataset.colorinterp[0].name != 'palette':
        return None
    colours = dataset.colormap(1)
    return np.array([colours.get(index, (0, 0, 0))[:3] for index in range(max(*colours, 255) + 1)], np.uint8)


def _to_ranges(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((axis.start, axis.stop) for axis in window.slices)


def _list_band_names(dataset: Any) -> list[str]:
    """Return the bands' descriptions if they name red, green and blue, or else their colour interpretations."""
    descriptions = [(description or '').lower() for description in dataset.descriptions]
    return descriptions if set(RGB_NAMES) <= set(descriptions) else [colour.name for colour in dataset.colorinterp]


class GeoRaster:
    """A `Raster` that GDAL decodes with the band order, bit depth, no-data value and masks that the file declares.

    Args:
        declared_max: The value of white, for a format whose header GDAL does not report it from.
    """

    def __init__(
        self, path: Path, options: DecodeOptions = DEFAULT_DECODE_OPTIONS, declared_max: int | None = None
    ) -> None:
        self.path, self._options = path, options
        with open_dataset(path) as dataset:
            if not dataset.count:
                raise InputError(f'{path} has no bands. Extract one of its subdatasets with gdal_translate.')
            if dataset.dtypes[0].startswith('complex'):
                raise InputError(f'{path} holds complex numbers. Save their magnitude.')
            self.shape: tuple[int, int] = dataset.shape
            self._palette, band_names = read_colour_table(dataset), _list_band_names(dataset)
            self._indices = options.select_bands(band_names if self._palette is None else RGB_NAMES, path)
            bit_count = dataset.tags(1, 'IMAGE_STRUCTURE').get('NBITS')
            if bit_count and dataset.dtypes[0].startswith('uint') and self._palette is None:
                declared_max = 2 ** int(bit_count) - 1
            self._declared_max = declared_max
            is_inverted = dataset.tags(ns='IMAGE_STRUCTURE').get('MINISWHITE') == 'YES' and self._palette is None
            self._is_inverted = is_inverted and dataset.dtypes[0].startswith('uint')
            # GDAL declares any fourth 8-bit band as alpha, near-infrared too, so a band that the model takes is data.
            # Without georeferencing alpha is dropped, as in MMSeg.
            data_indices = self._indices[: options.channels or len(RGB_NAMES)]
            self._alpha_bands = [
                index + 1
                for index, colour in enumerate(dataset.colorinterp)
                if colour.name == 'alpha' and index not in data_indices and has_georeferencing(dataset)
            ]

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        numbers = [index + 1 for index in self._indices] if self._palette is None else [1]
        ranges = _to_ranges(window)
        with open_dataset(self.path) as dataset:
            bands = np.moveaxis(dataset.read(numbers, window=ranges), 0, 2)
            nodata_values, flags = dataset.nodatavals, dataset.mask_flag_enums
            masks = [self._options.find_valid_pixels(bands, [nodata_values[number - 1] for number in numbers])]
            # GDAL's mask is only the first of these that a file has: a mask band, a no-data value, alpha.
            masks += [dataset.read(number, window=ranges) > 0 for number in self._alpha_bands]
            masks += [
                dataset.read_masks(number, window=ranges) > 0
                for number in numbers
                if set(flags[number - 1]) <= {MaskFlags.per_dataset}
            ]
        if self._palette is not None:
            bands = self._palette[:, self._indices].take(bands[..., 0], axis=0, mode='clip')
        elif self._is_inverted:
            bands = (self._declared_max or np.iinfo(bands.dtype).max) - bands
        valid = np.all([mask for mask in masks if mask is not None], 0)
        return self._options.convert_values(bands, self._declared_max), None if valid.all() else valid


@contextmanager
def open_geotiff_writer(
    path: Path, image_path: Path, nodata: int, colours: np.ndarray | None = None
) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Yield ``write_rows(top, rows)`` for one uint8 band with the size and georeferencing of ``image_path``.

    Args:
        colours: The (256, 3) RGB palette of a mask.
    """
    with open_dataset(image_path) as image:
        profile = dict(height=image.height, width=image.width, rpcs=image.rpcs, nodata=nodata, **_OUTPUT_PROFILE)
        points, points_crs = image.gcps
        if points and image.transform.is_identity:
            profile.update(gcps=points, crs=points_crs or rasterio.CRS())
        else:
            profile.update(transform=image.transform, crs=image.crs)
    profile.update(dict(predictor=2) if colours is None else dict(photometric='palette'))
    checksums: dict[Window, int] = {}

    def write_rows(top: int, rows: np.ndarray) -> None:
        window = Window(top, 0, *rows.shape)
        checksums[window] = zlib.crc32(rows.tobytes())
        try:
            dataset.write(rows, 1, window=_to_ranges(window))
        except RasterioIOError as error:
            raise OSError(errno.EIO, _WRITE_ERROR) from error

    with (
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
        write_atomically(path) as temporary_path,
        _provide_utf8_path(path.absolute().parent) as directory,
    ):
        sidecar = Path(f'{temporary_path}.aux.xml')  # It holds a CRS that GeoTIFF tags cannot.
        temporary_path.touch()  # GDAL would report a failure to create it without the cause.
        try:
            with _open_without_warning(directory / temporary_path.name, 'w', **profile) as dataset:
                if colours is not None:
                    dataset.write_colormap(1, dict(enumerate(map(tuple, colours.tolist()))))
                yield write_rows
            _check_written(temporary_path, checksums, bool(profile['crs']))
            if sidecar.exists():  # It is renamed first, as a mask marks the image as done.
                sidecar.replace(f'{path}.aux.xml')
        finally:
            sidecar.unlink(missing_ok=True)


def _check_written(path: Path, checksums: Mapping[Window, int], has_crs: bool) -> None:
    """Raise `OSError` unless the file reads back as it was written. GDAL only logs a write error on closing."""
    with suppress(InputError), open_dataset(path) as dataset:
        stored = {window: zlib.crc32(dataset.read(1, window=_to_ranges(window))) for window in checksums}
        if stored == checksums and (dataset.crs or dataset.gcps[1] or not has_crs):
            return
    raise OSError(errno.EIO, _WRITE_ERROR)
