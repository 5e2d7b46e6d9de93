"""Builds each image's label from its mask files."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...io.geotiff import GeoRaster, is_georeferenced
from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError
from ...utils.file_checks import check_files
from ...utils.virtual_paths import Window, make_tile_path
from ..annotation import Label, Size
from ..class_map import ClassList, ClassMap, find_class_list, is_tool_class_list, read_class_list
from ..class_names import find_background_class, is_background_name
from ..export import Export
from ..formats import CLASS_IDS_FORMAT, plain_masks
from ..georeferencing import FootprintIndex, read_grid, warp_label
from ..image_matching import Matches
from .detection import describe_encoding, detect_encoding, select_id_encoding
from .encoding import LabelEncoding, format_files
from .interpretations import MaskSet
from .label_statistics import MaskStatistics, compute_mask_statistics
from .stored_values import BLACK, WHITE


@dataclass(frozen=True)
class MaskLabels:
    """The labels of the images that have masks.

    Args:
        encoding: Decodes each image's one file on the image's grid. None if there is no such single encoding.
        classes: The indices that the files hold.
    """

    labels: dict[Path, Label]
    description: str
    encoding: LabelEncoding | None
    classes: set[int]


def build_mask_labels(
    matches: Matches, image_sizes: Mapping[Path, Size], export: Export, base: LabelEncoding, is_partial: bool
) -> MaskLabels:
    """Detect one encoding for the masks of each class list, and align georeferenced masks with their images."""
    annotations = list(dict.fromkeys(annotation for group in matches.values() for annotation in group))
    statistics = check_files(
        compute_mask_statistics, [annotation.file for annotation in annotations], 'Checking labels'
    )
    class_map, read_list = export.class_map, cache(read_class_list)
    groups: dict[tuple, tuple[ClassList | None, list[MaskStatistics]]] = {}
    for annotation, strips in zip(annotations, statistics, strict=True):
        class_list = class_map.class_list
        if annotation.class_list and not class_list:
            class_list = read_list(annotation.class_list, tuple(class_map.classes))
        entries = class_list.entries if class_list else ()
        groups.setdefault(entries, (class_list if entries else None, []))[1].extend(strips)
    decoders: dict[Path, tuple[LabelEncoding, Size, int]] = {}
    classes: set[int] = set()
    encodings, description = [], 'all no-data'
    for class_list, masks in groups.values():
        if masks:
            mask_set = MaskSet(masks)
            encoding, unannotated_class = _select_encoding(mask_set, class_list, export, base, is_partial)
            if class_map.declared_unannotated_class is not None:
                encoding = replace(encoding, no_data=class_map.declared_unannotated_class)
            decoders |= {mask.path: (encoding, mask.size, unannotated_class) for mask in masks}
            description, classes = (
                describe_encoding(encoding, mask_set, class_map),
                classes | mask_set.find_classes(encoding),
            )
            encodings.append(encoding)

    for file in [annotation.file for annotation in annotations if annotation.file not in decoders]:  # All no-data.
        if encodings and encodings[0].no_data != IGNORE_INDEX:
            decoders[file] = encodings[0], GeoRaster(file).shape, encodings[0].no_data
    labels, is_aligned = {}, True
    for image, group in matches.items():
        size, layers, unannotated_class, is_windowed = image_sizes[image], {}, IGNORE_INDEX, True
        for annotation in group:
            if annotation.file not in decoders:
                is_aligned = False
                continue
            encoding, mask_size, unannotated_class = decoders[annotation.file]
            mask_grid, is_georeferenced_mask = read_grid(annotation.file), is_georeferenced(annotation.file)
            read = partial(_read_window, encoding, annotation.file, is_georeferenced_mask)
            if mask_grid and (image_grid := read_grid(image)) and mask_grid != image_grid:
                if not FootprintIndex({image: image_grid}).find_images(annotation):
                    raise InputError(
                        f'{annotation.file} does not overlap {image}. Correct the georeferencing of one of them.'
                    )
                read, is_aligned = partial(warp_label, read, mask_grid, image_grid), False
            else:
                size, is_windowed = mask_size, is_georeferenced_mask
            layers[annotation.file] = read
        labels[image] = Label(size, partial(_merge_layers, layers), is_windowed, unannotated_class)
        is_aligned &= len(group) == 1
    return MaskLabels(labels, description, encodings[0] if len(encodings) == 1 and is_aligned else None, classes)


def _read_window(encoding: LabelEncoding, file: Path, is_windowed: bool, window: Window) -> np.ndarray:
    return encoding.read(make_tile_path(file, window)) if is_windowed else encoding.read(file)[window.slices]


def _merge_layers(layers: Mapping[Path, Callable[[Window], np.ndarray]], window: Window) -> np.ndarray:
    """Combine the georeferenced masks that cover parts of one image."""
    label = np.full((window.height, window.width), IGNORE_INDEX, np.uint8)
    for position, (file, read) in enumerate(layers.items()):
        layer = read(window)
        if position and ((layer != label) & (np.maximum(layer, label) != IGNORE_INDEX)).any():
            raise InputError(
                f'{file} and another of {len(layers)} overlapping masks give one pixel different classes. Keep one.'
            )
        label = np.minimum(label, layer)
    return label


def has_model_colours(files: Sequence[Path], palette: Sequence[Sequence[int]]) -> bool:
    """Whether the masks are painted as `predict` paints them."""
    allowed_colours, has_class_colour = {BLACK, WHITE, *map(tuple, palette)}, False
    for file in files:
        mask_set = MaskSet(compute_mask_statistics(file) if file.suffix.lower() in ('.png', '.tif') else [])
        if not mask_set.colours or not mask_set.colours <= allowed_colours:
            return False
        has_class_colour |= mask_set.has_colours_of(palette)
    return has_class_colour


def _select_encoding(
    mask_set: MaskSet, class_list: ClassList | None, export: Export, base: LabelEncoding, is_partial: bool
) -> tuple[LabelEncoding, int]:
    """Return the encoding, and the class that it gives to unannotated pixels."""
    class_map = export.class_map
    if export.options.label_format == CLASS_IDS_FORMAT:
        return select_id_encoding(mask_set, base, class_map), IGNORE_INDEX
    if is_partial:
        if all(mask.transparency == 'all' and len(mask.values or ()) == 1 for mask in mask_set.masks):
            paths = [mask.path for mask in mask_set.masks]
            raise InputError(
                f'{format_files(paths, "is", "are")} wholly transparent. Paint some pixels, and save again.'
            )
        # A few pixels of id 1 among 255 are scribbles, although on black they would be noise.
        mask_set = MaskSet([replace(mask, tones=None) if _has_scribbles(mask) else mask for mask in mask_set.masks])
    encoding = detect_encoding(mask_set, base, class_map, class_list, is_partial)
    if class_list is None and any(
        annotation.format_name == plain_masks.FORMAT_NAME for annotation in export.annotations
    ):
        _check_outer_class_list(mask_set, encoding, export, base, is_partial)
    return _assign_unannotated_class(mask_set, encoding, class_list, class_map, is_partial)


def _has_scribbles(mask: MaskStatistics) -> bool:
    return mask.white_fraction > 0.5 and {level for channel in mask.channels[:-1] for level in channel} - {0} == {
        1,
        255,
    }


def _check_outer_class_list(
    mask_set: MaskSet, encoding: LabelEncoding, export: Export, base: LabelEncoding, is_partial: bool
) -> None:
    """A list in the parent directory is never applied. If it fits the masks and differs, the user must choose."""
    parent, class_map, other = export.root.resolve().parent, export.class_map, encoding
    if path := find_class_list(parent, parent):
        with suppress(InputError):
            if (class_list := read_class_list(path, class_map.classes)).entries:
                other = detect_encoding(mask_set, base, class_map, class_list, is_partial)
    if any(
        value and other.get_class(value) != encoding.get_class(value)
        for value in mask_set.group_files_by_value(encoding)
    ):
        raise InputError(
            f'{path} is outside {export}, but would give its masks other classes. To apply it, pass --class-map '
            f"{path}. If the masks hold the model's ids, pass --label-format {CLASS_IDS_FORMAT}."
        )


def _assign_unannotated_class(
    mask_set: MaskSet, encoding: LabelEncoding, class_list: ClassList | None, class_map: ClassMap, is_partial: bool
) -> tuple[LabelEncoding, int]:
    """The unannotated pixels are a tool's automatic background, and transparent pixels that no id explains."""
    entries = (
        [e for e in class_list.entries if is_background_name(e.name)]
        if class_list and is_tool_class_list(class_list.path)
        else []
    )
    ids, colours = {entry.label_id for entry in entries}, {entry.colour for entry in entries}
    declared_class, classes = class_map.declared_unannotated_class, class_map.classes
    is_assumed = (
        declared_class is not None or len(classes) == 2 or encoding.transparent == find_background_class(classes)
    )
    detected_classes = [index for label_id, index in encoding.listed_ids if label_id in ids]
    if has_transparent := bool(mask_set.transparent_masks) and is_assumed:
        detected_classes += [] if encoding.transparent is None else [encoding.transparent]
    if not detected_classes:
        return encoding, IGNORE_INDEX

    def assign_class(index: int) -> LabelEncoding:
        return replace(
            encoding,
            listed_ids=tuple(
                (label_id, index if label_id in ids else other) for label_id, other in encoding.listed_ids
            ),
            listed_colours=tuple(
                (*row[:3], index if tuple(row[:3]) in colours else row[3]) for row in encoding.listed_colours
            ),
            transparent=index if has_transparent else encoding.transparent,
        )

    if declared_class is not None:
        return assign_class(declared_class), declared_class
    # Whatever a model calls its two classes, a mask in one colour shows the second on the first.
    if not is_partial or encoding.reading == 'opacity' or encoding.white_is_class:
        return encoding, encoding.apply_ignored(detected_classes[0])
    index = class_map.infer_unannotated_class(mask_set.find_classes(assign_class(IGNORE_INDEX)), is_partial)
    return assign_class(index), index
