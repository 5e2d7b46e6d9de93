"""Reads any label option for a model and its images, through `annotations`."""

import filecmp
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from mmseg.datasets.transforms import LoadAnnotations

from ..annotations.class_map import read_class_map
from ..annotations.export import JPEG_SUFFIXES, MASK_SUFFIXES, Export
from ..annotations.formats import read_annotations
from ..annotations.image_matching import list_affix_splits
from ..annotations.label_options import LabelOptions
from ..annotations.label_set import LabelSet, MaskDecoder, build_label_set
from ..annotations.masks.label_statistics import compute_mask_statistics
from ..datasets.transforms.custom_label_loader import LoadCustomLabel
from ..datasets.transforms.tracked_compose import get_transform_class
from ..io.image_files import ImageList
from ..utils.errors import InputError
from ..utils.logger import logger
from .image_set import ImageSet, ImagesLike, load_first_sample
from .loader_config import get_dataset_suffixes, list_tta_pipelines
from .pipeline_spec import PipelineSpec
from .source_model import SourceModel


def open_export(labels: ImagesLike, images: ImageList, source_model: SourceModel, options: LabelOptions) -> Export:
    """Find and parse the annotations at ``labels``, which may lie among ``images`` or contain them."""
    classes, image_root = source_model.classes, images.root.resolve()
    image_files, images_by_name = set(map(Path.resolve, images.files)), defaultdict(list)
    for image in images.files:
        images_by_name[image.name].append(image)
    stem_counts = Counter(image.stem for image in images.files)

    @cache
    def is_mask_of_another_image(file: Path) -> bool:
        has_image_name = any(stem_counts[core] > (core == file.stem) for _, core, _ in list_affix_splits(file.stem))
        if file.suffix.lower() in JPEG_SUFFIXES or not has_image_name:
            return False
        with suppress(InputError):  # The check of the images reports it.
            strips = compute_mask_statistics(file)
            return all(strip.tones or 0 < len(strip.values or ()) <= len(classes.names) + 1 for strip in strips)
        return False

    def is_image(export: Export, file: Path) -> bool:
        if file.resolve() not in image_files:
            return any(
                image.is_file() and file.is_file() and filecmp.cmp(file, image, False)
                for image in images_by_name[file.name]
            )
        if file in export.paths or not image_root.is_relative_to(export.root.resolve()):
            return False
        if export.root.resolve() != image_root:
            return True
        # In the images' own directory, only the name and the content distinguish a mask.
        return not (export.has_label_suffix(file) if options.label_suffix else is_mask_of_another_image(file))

    # Only a custom loader reads other file types, such as NumPy arrays.
    has_standard_loader = LoadAnnotations in map(get_transform_class, list_tta_pipelines(source_model.config)[0])
    suffixes = (
        MASK_SUFFIXES
        if has_standard_loader
        else get_dataset_suffixes(source_model.config, 'seg_map_suffix', MASK_SUFFIXES)
    )
    class_map = read_class_map(options.class_map, classes.names, classes.label_encoding.list_ignored_classes())
    export = Export(labels, options, class_map, is_image, suffixes)
    with export.restore_error_paths():
        read_annotations(export)
    return export


def exclude_label_files(images: ImageList, exports: Iterable[Export]) -> ImageList:
    """Masks and their previews are image files too, and may lie under the images' directory."""
    label_files = {file.resolve() for export in exports for file in export.list_label_files()}
    files = [file for file in images.files if file.resolve() not in label_files] if label_files else images.files
    if not files:
        raise InputError(f'{images.root} holds only the labels. Pass the directory of the images.')
    return ImageList(images.root, files, images.skipped_count + len(images.files) - len(files))


def build_custom_loader_config(source_model: SourceModel, pipeline: PipelineSpec) -> dict:
    """Return the config of the transform that reads a mask with the config's label transforms."""
    classes = source_model.classes
    return dict(
        type='LoadCustomLabel',
        steps=pipeline.label_transforms,
        num_classes=len(classes.names),
        reduce_zero_label=classes.reduce_zero_label,
        label_map=list(classes.label_map.items()),
        ignored=classes.ignored_ids,
    )


def _build_custom_decoder(images: ImageSet, loader_config: dict) -> MaskDecoder:
    loader = LoadCustomLabel(**{key: value for key, value in loader_config.items() if key != 'type'})

    def decode_mask(image: Path, file: Path) -> np.ndarray:
        # The transforms get a tile in place of an image that is too large to load.
        results = load_first_sample(images) if images.is_tiled(image) else images.load(image)
        return loader.read_file(dict(results, seg_map_path=str(file)))

    return decode_mask


def read_label_set(
    export: Export, images: ImageSet, source_model: SourceModel, pipeline: PipelineSpec, is_partial: bool
) -> LabelSet:
    """Check the labels of ``images``, and log how they are read."""
    decoder = None
    if pipeline.label_transforms:
        decoder = _build_custom_decoder(images, build_custom_loader_config(source_model, pipeline))
    image_list = ImageList(images.root, images.files, images.skipped_count)
    sizes = {file: (shape[0], shape[1]) for file, shape in images.shapes.items()}
    with export.restore_error_paths():
        labels, message = build_label_set(
            export, image_list, sizes, source_model.classes.label_encoding, is_partial, decoder
        )
    logger.info(f'{"Target labels" if is_partial else "Labels"}: {message}')
    return labels
