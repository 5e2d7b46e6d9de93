"""Images that all have a label: those of `evaluate`, and the source and validation sets."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from ..annotations.export import MASK_SUFFIXES
from ..annotations.label_options import LabelOptions
from ..annotations.label_set import LabelSet
from ..annotations.masks import LabelEncoding
from ..annotations.masks.label_statistics import compute_mask_statistics
from ..datasets.transforms.label_loading import ignore_no_data
from ..io.mask_files import save_mask
from ..utils.errors import InputError
from ..utils.file_checks import ErrorCollector, check_files
from ..utils.virtual_paths import Window, make_tile_path, split_tile_path
from .image_set import ImageSet, ImagesLike, check_images, check_pipeline, find_input_images, open_if_video
from .label_reading import build_custom_loader_config, exclude_label_files, open_export, read_label_set
from .pipeline_spec import PipelineSpec
from .read_options import DEFAULT_READ_OPTIONS, ReadOptions
from .source_model import SourceModel
from .tile_sampling import sample_tiles


@dataclass(frozen=True)
class LabelledSet:
    """Checked images and their labels.

    Args:
        pairs: For each image or tile, the file that holds its label.
        label_loader: The config of the transform that loads the files of `save_labels`.
        needs_conversion: That transform cannot load the user's own files.
    """

    images: ImageSet
    labels: LabelSet
    pairs: dict[Path, Path]
    label_loader: dict
    needs_conversion: bool
    pipeline: PipelineSpec

    def load(self, file: Path) -> tuple[dict, np.ndarray]:
        """Return the loader's results for an image or a tile, and its class indices at the label's resolution."""
        results = self.images.load(file)
        return results, ignore_no_data(self.load_label(*split_tile_path(file)), results)

    def load_label(self, file: Path, window: Window | None = None) -> np.ndarray:
        return self.labels.read(file, window)

    def split_into_tiles(self) -> 'LabelledSet':
        tiles, pairs = sample_tiles(self.images), {}
        for tile in tiles.files:
            file, window = split_tile_path(tile)
            pairs[tile] = make_tile_path(self.pairs[file], window) if window else self.pairs[file]
        return replace(self, images=tiles, pairs=pairs)

    def save_labels(self, files: Iterable[Path], directory: Path | None = None) -> dict[Path, Path]:
        """Return the file that ``label_loader`` reads for each of ``files``.

        Args:
            directory: Where converted labels are written; by default a temporary one.
        """
        if not self.needs_conversion:
            return {file: self.pairs[file] for file in files}
        directory = directory or self.labels.export.make_temporary_directory()
        paths, palette = (
            {file: directory / f'{index:06d}.png' for index, file in enumerate(files)},
            self.label_loader['palette'],
        )
        check_files(
            lambda file: save_mask(paths[file], self.load_label(*split_tile_path(file)), palette),
            list(paths),
            'Converting labels',
        )
        return paths


def read_labelled_set(
    images: ImagesLike,
    labels: ImagesLike,
    source_model: SourceModel,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    label_options: LabelOptions | None = None,
) -> LabelledSet:
    """Check the images and their labels. An error names every damaged file of both."""
    if open_if_video(images):
        raise InputError(f'{images} is a video. Save its labelled frames as images.')
    image_list, errors = find_input_images(images, source_model), ErrorCollector()
    export = open_export(labels, image_list, source_model, label_options or LabelOptions())
    with errors.collect_errors():
        image_set = check_images(
            exclude_label_files(image_list, [export]), source_model, 'labelled image(s)', read_options
        )
    if errors.messages:
        with errors.collect_errors(), export.restore_error_paths():
            masks = [a.file for a in export.annotations if a.is_mask and a.file.suffix.lower() in MASK_SUFFIXES]
            check_files(compute_mask_statistics, masks, 'Checking labels')
        errors.raise_if_any()
    pipeline = check_pipeline(image_set, source_model)
    label_set = read_label_set(export, image_set, source_model, pipeline, is_partial=False)

    has_scaled_tiles = any(
        image_set.is_tiled(file) and label.size != image_set.shapes[file] for file, label in label_set.labels.items()
    )
    needs_conversion = bool(export.archive) or has_scaled_tiles or not (label_set.encoding or label_set.is_custom)
    encoding = LabelEncoding(source_model.classes.palette) if needs_conversion else label_set.encoding
    loader = (
        dict(type='LoadLabel', **asdict(encoding)) if encoding else build_custom_loader_config(source_model, pipeline)
    )
    pairs = {file: export.archive or label_set.files[file] for file in image_set.files}
    return LabelledSet(image_set, label_set, pairs, loader, needs_conversion, pipeline)
