"""The labels of a set of images, from an export in any format."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ..io.geotiff import is_georeferenced
from ..io.image_files import ImageList
from ..io.rasters import list_row_windows
from ..io.tile_cache import SingleEntryCache
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list
from ..utils.file_checks import check_files
from ..utils.virtual_paths import Window
from .annotation import Annotation, Label, Size
from .class_map import UNANNOTATED_KEY, is_tool_class_list
from .export import JPEG_SUFFIXES, Export
from .formats import plain_masks
from .georeferencing import read_grid
from .image_matching import Matches, match_images
from .masks import LabelEncoding
from .masks.mask_labels import build_mask_labels, has_model_colours
from .masks.stored_values import find_unique_values
from .vector_labels import build_vector_labels

# Returns the (H, W) uint8 class indices of a mask file, given the image and that file.
MaskDecoder = Callable[[Path, Path], np.ndarray]
_MAX_ASPECT_DIFFERENCE = 0.02
_MAX_NAMED_FILES = 50
_SIDECAR_SUFFIXES = ('.aux.xml', '.ovr', '.msk', '.prj', '.wld', '.tfw', '.pgw', '.jgw')


@dataclass(frozen=True, eq=False)
class LabelSet:
    """The label of each image that has one.

    Args:
        files: For each image, the file that holds its label.
        encoding: If that alone decodes each of ``files`` on its image's grid.
        is_custom: The custom decoder reads ``files``.
    """

    export: Export
    labels: dict[Path, Label]
    files: dict[Path, Path]
    image_sizes: Mapping[Path, Size]
    encoding: LabelEncoding | None = None
    is_custom: bool = False
    _cache: SingleEntryCache = field(default_factory=SingleEntryCache, repr=False)

    def read(self, image: Path, window: Window | None = None) -> np.ndarray:
        """Return uint8 class indices: in a ``window`` of the image's pixels, or else all, at the label's resolution."""
        label, image_size = self.labels[image], self.image_sizes[image]
        read_all = partial(label.read, Window(0, 0, *label.size))
        if window is None:
            return read_all()
        if label.is_windowed and label.size == image_size:
            return label.read(window)
        rows, columns = (
            (2 * np.arange(part.start, part.stop) + 1) * label_side // (2 * image_side)
            for part, label_side, image_side in zip(window.slices, label.size, image_size, strict=True)
        )
        return self._cache.get(image, read_all)[rows][:, columns]

    def count_pixels(self, image: Path) -> tuple[int, set[int]]:
        """Return the number of labelled pixels, and their classes."""
        pixel_count, classes = 0, set()
        windows = list_row_windows(self.labels[image].size) if self.labels[image].is_windowed else None
        for label in map(self.labels[image].read, windows) if windows else [self.read(image)]:
            pixel_count += int(np.count_nonzero(label != IGNORE_INDEX))
            classes.update(find_unique_values(label).tolist())
        return pixel_count, classes - {IGNORE_INDEX}


def build_label_set(
    export: Export,
    images: ImageList,
    image_sizes: Mapping[Path, Size],
    base: LabelEncoding,
    is_partial: bool,
    custom_decoder: MaskDecoder | None = None,
) -> tuple[LabelSet, str]:
    """Match, decode and check the annotations of ``export``. Return the labels, and a message on how they are read.

    Args:
        base: The model's colours and numbering.
        is_partial: Only some images and pixels need be annotated. Otherwise every image must have a label.
        custom_decoder: Reads the masks for which nothing declares another encoding.
    """
    matches, notes = _match_annotations(export, images, is_partial)
    masks = {image: group for image, group in matches.items() if group[0].is_mask}
    # An export also lists the images that nobody has annotated yet.
    vectors = {
        i: group for i, group in matches.items() if i not in masks and (not is_partial or any(a.shapes for a in group))
    }
    _check_aspect_ratios([(a, a.size, image) for image, group in vectors.items() for a in group if a.size], image_sizes)
    labels, sentences = build_vector_labels(vectors, image_sizes, export.class_map, is_partial) if vectors else ({}, [])
    files = {image: group[0].file for image, group in matches.items()}
    encoding, classes, is_custom = (
        None,
        set(),
        bool(masks and custom_decoder and _needs_custom_decoder(export, masks, base, is_partial)),
    )
    if masks:
        if is_custom and custom_decoder:
            labels |= _build_custom_labels({image: files[image] for image in masks}, custom_decoder)
            description = "read by the config's label transforms"
        else:
            mask_labels = build_mask_labels(masks, image_sizes, export, base, is_partial)
            labels, description = labels | mask_labels.labels, mask_labels.description
            encoding, classes = None if vectors else mask_labels.encoding, mask_labels.classes
        _check_aspect_ratios([(files[image], labels[image].size, image) for image in masks], image_sizes)
        image = next(iter(masks))
        sentences.append(f'Masks, such as {files[image].name} for {image.name}, are {description}.')
    labels = {image: labels[image] for image in matches if image in labels}
    label_set = LabelSet(export, labels, files, image_sizes, encoding, is_custom and not vectors)

    scope = f'{len(labels)} image(s)'
    if is_partial or not ((encoding and encoding.no_data == IGNORE_INDEX) or label_set.is_custom):
        counts = dict(zip(labels, check_files(label_set.count_pixels, list(labels), 'Reading labels'), strict=True))
        for image, (_, image_classes) in list(counts.items()) if is_partial else ():
            if image_classes <= {labels[image].unannotated_class}:  # Nothing shows that it is all background.
                del counts[image], labels[image]
        classes = {index for _, image_classes in counts.values() for index in image_classes}
        scope = f'{sum(pixel_count for pixel_count, _ in counts.values()):,} pixel(s) in {len(labels)} image(s)'
    unannotated_class = min((label.unannotated_class for label in labels.values()), default=IGNORE_INDEX)
    if vectors or unannotated_class != IGNORE_INDEX:
        sentences.append(f'Unannotated pixels are {export.class_map.get_name(unannotated_class)}.')
    details = ' '.join(sentences + notes)
    if not labels:
        raise InputError(
            f"{export} gives no pixel of the images one of the model's classes. {details} Annotate some pixels, and "
            'export again.'
        )
    if len(classes) < 2 and not is_partial and not is_custom:
        raise InputError(
            f'The labels in {export} hold fewer than two classes. {details} Transparent and no-data pixels are '
            f'unlabelled. To give unannotated pixels a class, pass a --class-map file such as {{"{UNANNOTATED_KEY}": '
            f'"{export.class_map.classes[0]}"}}.'
        )
    class_names = format_truncated_list(map(export.class_map.get_name, sorted(classes)), 20)
    return label_set, export.restore_paths(f'{scope}{f", of {class_names}" if classes else ""}. {details}')


def _match_annotations(export: Export, images: ImageList, is_partial: bool) -> tuple[Matches, list[str]]:
    """Return each image's annotations, and sentences that name the files and annotations which are not used."""
    annotations, suffix = export.annotations, export.options.label_suffix
    # JPEGs among other labels are previews, unless some image has no other label.
    jpegs = {annotation for annotation in annotations if annotation.file.suffix.lower() in JPEG_SUFFIXES}
    annotations = [annotation for annotation in annotations if annotation not in jpegs] or annotations
    is_single_pair = len(images.files) == len(annotations) == 1 and export.paths == [annotations[0].file]
    matches = match_images(annotations, images, suffix)
    if is_single_pair and (annotations[0].is_mask or annotations[0].is_spatial):
        matches = {images.files[0]: annotations}
    if jpegs and not is_partial and len(matches) < len(images.files):
        stems = {annotation.file.with_suffix('') for annotation in annotations}
        jpeg_masks = [a for a in export.annotations if a in jpegs and a.file.with_suffix('') not in stems]
        matches = max(matches, match_images([*annotations, *jpeg_masks], images, suffix), key=len)
    if not matches:
        image_names = (file.relative_to(images.root) for file in images.files)
        raise InputError(
            f'No label in {export} is for an image in {images.root}. The labels are '
            f'{format_truncated_list(annotations, 3)}, and the images {format_truncated_list(image_names, 3)}. Pass '
            'the images that were annotated, under the names that they had then, or pass --label-suffix.'
        )
    used = {annotation for group in matches.values() for annotation in group}
    unused = [annotation for annotation in export.annotations if annotation not in used and annotation.shapes != []]
    if not is_partial:
        if missing := [image for image in images.files if image not in matches]:
            raise InputError(
                f'No label in {export} for {format_truncated_list(missing, 3)}. Add one with the same name, or move '
                'the image away.'
            )
        extra = [
            a
            for a in unused
            if a.format_name == plain_masks.FORMAT_NAME and a not in jpegs and not is_georeferenced(a.file)
        ]
        if extra and len(images.files) > 1 and all(annotation.is_mask for annotation in used):
            raise InputError(
                f'No image in {images.root} for the label {format_truncated_list(extra, 3)}. Add it, move the label '
                'away, or select the labels with --label-suffix.'
            )
    class_lists = {annotation.class_list for annotation in export.annotations}
    unread = [
        f'{file} ({export.unsupported_files[file]})' if file in export.unsupported_files else str(file)
        for file in export.list_unclaimed_files()
        if Path(os.path.abspath(file)) not in class_lists
        and not file.name.lower().endswith(_SIDECAR_SUFFIXES)
        and not export.is_image(export, file)
    ]
    skipped = {f'label(s) for no image in {images.root}': list(map(str, unused)), 'other file(s)': unread}
    return matches, [
        f'Skipped {len(names)} {noun}: {format_truncated_list(names, _MAX_NAMED_FILES)}.'
        for noun, names in skipped.items()
        if names
    ]


def _check_aspect_ratios(
    labels: Sequence[tuple[Annotation | Path, Size, Path]], image_sizes: Mapping[Path, Size]
) -> None:
    """``labels`` has the name, size and image of each label."""
    messages = [
        f'{name} is {size[1]}x{size[0]}, but {image} is displayed at {image_sizes[image][1]}x{image_sizes[image][0]}.'
        for name, size, image in labels
        if not has_same_aspect_ratio(size, image_sizes[image])
    ]
    if messages:
        raise InputError(
            f'{" ".join(messages)} Save each label in the shape of its image as displayed, after any EXIF rotation.'
        )


def has_same_aspect_ratio(size: Sequence[int], other_size: Sequence[int]) -> bool:
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) <= _MAX_ASPECT_DIFFERENCE


def _needs_custom_decoder(export: Export, masks: Matches, base: LabelEncoding, is_partial: bool) -> bool:
    """A config's label transforms would misread a tool's export, the masks of `predict`, and a mask on another grid."""
    annotations = [annotation for group in masks.values() for annotation in group]
    if export.class_map.class_list or any(a.class_list and is_tool_class_list(a.class_list) for a in annotations):
        return False
    if any(
        (grid := read_grid(a.file)) and read_grid(image) not in (None, grid)
        for image, group in masks.items()
        for a in group
    ):
        return False
    # Target labels in the model's colours are corrected predictions. A data set's masks may have those colours too.
    return not (is_partial and has_model_colours([annotation.file for annotation in annotations], base.palette))


def _build_custom_labels(files: Mapping[Path, Path], decode: MaskDecoder) -> dict[Path, Label]:
    sizes = check_files(lambda image: decode(image, files[image]).shape, list(files), 'Checking labels')

    def read_window(image: Path, window: Window) -> np.ndarray:
        return decode(image, files[image])[window.slices]

    return {
        image: Label((size[0], size[1]), partial(read_window, image)) for image, size in zip(files, sizes, strict=True)
    }
