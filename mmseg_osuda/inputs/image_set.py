"""The user's images, each decoded once to validate it, with the loader and the scale that they are read with."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets.transforms.loading import LoadRasterImage
from ..datasets.transforms.tracked_compose import TrackedCompose, Transform, build_transform, run_image_loader
from ..inference.prediction import PredictFunction
from ..inference.strips import Strip, convert_to_strip, predict_tiled_strips
from ..inference.tiling import compute_tile_windows
from ..io.geotiff import GeoRaster, is_georeferenced
from ..io.image_files import ImageList, find_images
from ..io.rasters import Raster, fill_nodata, get_full_window, read_subsampled
from ..io.video import VIDEO_SUFFIXES, Video
from ..utils.errors import InputError
from ..utils.file_checks import check_files
from ..utils.logger import logger
from ..utils.virtual_paths import make_frame_path, make_tile_path
from .decoding import build_loader_config
from .image_statistics import ImageStatistics, check_bit_depth, compute_image_statistics
from .loader_config import get_image_suffixes, resolve_image_loader
from .pipeline_spec import PipelineSpec, read_pipeline_spec
from .read_options import DEFAULT_READ_OPTIONS, ReadOptions
from .scale import Scale, apply_scale, choose_scale
from .source_model import SourceModel

# A file, a directory, or a list of those.
ImagesLike = str | Path | Sequence[str | Path]
_MAX_SAMPLED_SIDE = 1024
_MIN_PIXELS_FOR_VALID_GRID = 4096 * 4096  # The grid takes up to 1 MB.


@dataclass(frozen=True)
class ImageSet:
    """Validated images.

    Args:
        root: The directory that contains ``files``, or the video whose frames they are.
        skipped_count: The number of other files under ``root``.
        loader: The config of the transform that loads them.
    """

    root: Path
    files: list[Path]
    skipped_count: int
    loader: dict
    statistics: list[ImageStatistics]
    scale: Scale = Scale()

    @property
    def bits(self) -> int:
        """The bit depth that uint16 files are read with."""
        return self.loader.get('bits', 16)

    @cached_property
    def load_transform(self) -> Any:
        """A `RasterLoader` if any image is tiled."""
        return build_transform(self.loader)

    @cached_property
    def shapes(self) -> dict[Path, tuple[int, ...]]:
        return {image.path: image.shape[:2] for image in self.statistics}

    def replace_images(self, statistics: list[ImageStatistics]) -> 'ImageSet':
        return replace(self, files=[image.path for image in statistics], statistics=statistics)

    def exclude_files(self, files: Iterable[Path]) -> 'ImageSet':
        excluded = set(map(Path.resolve, files))
        remaining = self.replace_images([image for image in self.statistics if image.path.resolve() not in excluded])
        return replace(remaining, skipped_count=self.skipped_count + len(self.files) - len(remaining.files))

    def include_all_frames(self) -> 'ImageSet':
        """For a video, list every frame without decoding it, so that annotations can be matched to any frame."""
        if not self.root.is_file():
            return self
        frames = (make_frame_path(self.root, index) for index in range(Video(self.root).frame_count))
        return self.replace_images([replace(self.statistics[0], path=frame) for frame in frames])

    def add_frames(self, frames: Iterable[Path]) -> 'ImageSet':
        """For a video, add the ``frames`` that were not sampled."""
        if not (self.root.is_file() and (missing := sorted(set(frames) - set(self.files)))):
            return self
        Video(self.root).cache_frames({int(frame.name) for frame in missing})
        added = check_files(lambda frame: inspect_image(self.load_transform, frame)[0], missing, 'Checking frames')
        return self.replace_images(sorted([*self.statistics, *added], key=lambda image: int(image.path.name)))

    def load(self, file: Path | str) -> dict:
        """Return the loader's results for an image or a tile."""
        return run_image_loader(self.load_transform, file)

    def is_tiled(self, file: Path) -> bool:
        return self.scale.requires_tiling(self.shapes[file])

    def list_tiles(self, file: Path) -> list[Path]:
        """Return the paths of an image's tiles, or its path if it is not tiled."""
        if self.scale.tile is None or not self.is_tiled(file):
            return [file]
        return [make_tile_path(file, window) for window in compute_tile_windows(self.shapes[file], self.scale.tile)]

    def predict_strips(self, raster: Raster, file: Path, predict: PredictFunction, num_classes: int) -> Iterator[Strip]:
        """Yield the prediction for an open image, which need not be in ``files``."""
        if self.scale.tile and self.scale.requires_tiling(raster.shape):
            return predict_tiled_strips(raster, file, self.load_transform, self.scale.tile, predict, num_classes)
        return map(convert_to_strip, predict([self.load_transform.load_raster(raster, file)]))


def _count_channels(image: np.ndarray) -> int:
    return np.atleast_3d(image).shape[2]


def open_if_video(path: ImagesLike) -> Video | None:
    file = Path(path).expanduser() if isinstance(path, str | Path) else None
    return Video(file) if file and file.suffix.lower() in VIDEO_SUFFIXES and file.is_file() else None


def find_input_images(path: ImagesLike, model: SourceModel) -> ImageList:
    """List the images that the model's loader can read, or evenly spaced distinct frames of a video."""
    loader = resolve_image_loader(model.config, model.channel_count)
    if not (video := open_if_video(path)):
        return find_images(path, get_image_suffixes(model.config, loader))
    if loader['type'] != 'LoadRasterImage':
        raise InputError(
            f'{model.config_path} has a custom loader, which cannot read {path}. Save the frames as images.'
        )
    return ImageList(video.path, video.select_distinct_frames(), 0)


def inspect_image(loader: Transform, file: Path, raster: Raster | None = None) -> tuple[ImageStatistics, np.ndarray]:
    """Return the statistics of an image, which may already be open as ``raster``, and one pixel as it is loaded."""
    valid = None
    if isinstance(loader, LoadRasterImage):
        raster = loader.open_sample(file) if raster is None else raster
        if isinstance(raster, GeoRaster):
            pixels, valid = read_subsampled(raster, _MAX_SAMPLED_SIDE)
        else:
            pixels, valid = raster.read(get_full_window(raster))
        pixels, shape = fill_nodata(pixels, valid), raster.shape
        row_stride, column_stride = (math.ceil(side / _MAX_SAMPLED_SIDE) for side in pixels.shape[:2])
        image = loader.convert_pixels(pixels[::row_stride, ::column_stride], str(file))['img']
    else:
        pixels = run_image_loader(loader, file)['img'] if raster is None else raster.read(get_full_window(raster))[0]
        image, shape = pixels, pixels.shape[:2]
    if pixels.dtype == np.uint16 and not (isinstance(loader, LoadRasterImage) and loader.options.is_colour):
        pixels = pixels.astype(np.float32)  # The model takes the stored values, so they have no bit depth.
    is_large = isinstance(raster, GeoRaster) and math.prod(shape) > _MIN_PIXELS_FOR_VALID_GRID
    statistics = replace(
        compute_image_statistics(file, pixels),
        shape=(*shape, *pixels.shape[2:]),
        is_georeferenced=is_georeferenced(file),
        valid_fraction=1.0 if valid is None else float(valid.mean()),
        valid_grid=valid if is_large and valid is not None and not valid.all() else None,
    )
    return statistics, image[:1, :1].copy()


def check_images(
    images: ImageList, model: SourceModel, noun: str = 'image(s)', options: ReadOptions = DEFAULT_READ_OPTIONS
) -> ImageSet:
    """Decode every image, and raise one `InputError` for all that cannot be used."""
    skipped = f'; passed over {images.skipped_count} hidden or other file(s)' if images.skipped_count else ''
    logger.info(
        f'{len(images.files)} {"sampled frame(s)" if images.root.is_file() else noun} in {images.root}{skipped}'
    )
    loader = build_transform(build_loader_config(model, options))
    inspected = check_files(lambda file: inspect_image(loader, file), images.files, 'Checking images')
    return build_image_set(images, inspected, model, options)


def build_image_set(
    images: ImageList, inspected: Sequence[tuple[ImageStatistics, np.ndarray]], model: SourceModel, options: ReadOptions
) -> ImageSet:
    """Check the results of `inspect_image` for a common channel count and a known range, and select the scale."""
    statistics = [image for image, _ in inspected]
    counts = {image.path: _count_channels(pixel) for image, pixel in inspected}
    expected = (
        model.channel_count if model.channel_count in counts.values() else Counter(counts.values()).most_common(1)[0][0]
    )
    if mismatches := ', '.join(f'{file} has {count}' for file, count in counts.items() if count != expected):
        raise InputError(f'The other images have {expected} channel(s), but {mismatches}. Save all with {expected}.')
    if all(image.dtype != np.uint16 for image in statistics):
        options = replace(options, bits=None)
    elif not options.bits:
        check_bit_depth(statistics)
    loader, scale = build_loader_config(model, options), choose_scale(model, options.scale, statistics, inspected[0][1])
    if any(scale.requires_tiling(image.shape) for image in statistics):
        is_custom = loader['type'] != 'LoadRasterImage'
        loader = dict(type='LoadCustomTiles', loader=loader) if is_custom else loader
        if is_custom or statistics[0].dtype.kind in 'if':  # Otherwise every tile would be displayed in its range.
            low, high = min(image.quantiles.min() for image in statistics), max(image.peak for image in statistics)
            loader['shown_range'] = [float(low), float(high)]
    return ImageSet(images.root, images.files, images.skipped_count, loader, statistics, scale)


def load_first_sample(images: ImageSet) -> dict:
    return images.load(images.list_tiles(images.files[0])[0])


def check_pipeline(images: ImageSet, model: SourceModel, sample: dict | None = None) -> PipelineSpec:
    """Return the model's test pipeline at the images' scale, after running it on ``sample`` or the first image."""
    sample = sample or load_first_sample(images)
    pipeline = apply_scale(read_pipeline_spec(model.config, sample), images.scale, sample['img'])
    results = TrackedCompose(pipeline.transforms)(sample)
    if (channels := _count_channels(results['img'])) != model.channel_count and pipeline.is_pack_lossless:
        raise InputError(
            f'The pipeline of {model.config_path} gives {images.files[0]} {channels} channel(s), but its model takes '
            f"{model.channel_count}. Give images like its training images, or set --bands or the loader's color_type."
        )
    for name in pipeline.removed_transforms:
        logger.info(f'The transform {name} crops or rotates the image. It is skipped, so that the masks are aligned.')
    unpadded = results['img'][results['placement'].get_content_slices(results['img'].shape[:2])]
    before, after = sample['img'].shape[:2], unpadded.shape[:2]
    if images.scale.factor:
        logger.info(images.scale.format_message())
    elif before != after:
        change = f'from {before[1]}x{before[0]} to {after[1]}x{after[0]}'
        logger.info(f'Images are resized as the config says, the first {change}. --scale 1 keeps their own scale.')
    return pipeline
