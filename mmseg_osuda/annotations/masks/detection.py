"""Selects the one encoding that fits a set of masks, or raises an error that names the option which settles it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError, format_truncated_list
from ..class_map import ClassList, ClassMap
from ..class_names import find_background_class
from .class_lists import apply_class_list, number_entries
from .encoding import LabelEncoding, format_files
from .interpretations import CHANNEL_NAMES, MaskSet, list_encodings
from .stored_values import BLACK, MID_GREY, RED, WHITE, StoredValue

_MAX_EXPLAINED_VALUES = 3
_MAX_WHITE_FRACTION = 0.9
_BLACK_AND_WHITE = frozenset([StoredValue(0), StoredValue(255), StoredValue(None, BLACK), StoredValue(None, WHITE)])
_CLASS_IDS_ADVICE = "If they are the model's ids, with 255 for unlabelled, pass --label-format class-ids."


def detect_encoding(
    mask_set: MaskSet, base: LabelEncoding, class_map: ClassMap, class_list: ClassList | None, is_partial: bool = False
) -> LabelEncoding:
    """Return the model's encoding ``base``, adapted to the masks.

    Args:
        is_partial: The masks may mark a single class, and leave the other pixels unlabelled.
    """
    classes, has_class_list = class_map.classes, class_list is not None
    is_class_map = has_class_list and class_list is class_map.class_list
    _check_jpegs(mask_set, len(classes))
    # A class that the config ignores is still evidence of how the files are written.
    id_map = [pair for pair in base.id_map if pair[0] >= len(classes) or base.apply_ignored(pair[0]) != IGNORE_INDEX]
    initial = replace(base, id_map=id_map, transparent=IGNORE_INDEX if mask_set.uses_transparency else None)
    if class_list:
        stored_ids = {value.number for value in mask_set.values if value.number is not None} or mask_set.channels[RED]
        class_list = number_entries(
            class_list, initial, classes, () if mask_set.has_colours_of(base.palette) else stored_ids
        )
    if class_list:
        initial = apply_class_list(class_list, initial, class_map)

    candidates = list(list_encodings(mask_set, initial, class_list, is_class_map))
    valid = [
        _assign_transparent_background(mask_set, c, classes) for c in candidates if not mask_set.find_invalid_values(c)
    ]
    is_partly_painted = is_partial and mask_set.colours - {BLACK, WHITE} and any(c.reading == 'colour' for c in valid)
    if len(classes) == 2 and not is_partly_painted:  # Two values are the two classes, not one class and "ignore".
        valid.sort(key=lambda candidate: len(mask_set.find_classes(candidate)) < 2)
    if not valid or (valid[0].reading == 'brightness' and len(mask_set.find_classes(valid[0])) < 2):
        raise InputError(_explain_invalid_values(mask_set, initial, candidates, class_list, class_map))
    encoding = _assign_transparent_zero(mask_set, valid[0], classes)
    if len(classes) == 2 and not is_class_map:
        _check_meaning_of_255(mask_set, encoding)
    encoding = replace(encoding, id_map=base.id_map)
    if is_partial and not encoding.class_list:
        _check_black_and_white(mask_set, encoding, classes)
    if not has_class_list:
        _check_first_id(mask_set, encoding, classes, is_partial)
    return encoding


def select_id_encoding(mask_set: MaskSet, base: LabelEncoding, class_map: ClassMap) -> LabelEncoding:
    """Return the encoding of ``--label-format class-ids``: numbers, palette indices or grey levels, as in MMSeg."""
    _check_jpegs(mask_set, class_count=0)
    candidates = [replace(base, reading='index'), replace(base, reading='grey')]
    for candidate in candidates:
        if not mask_set.find_invalid_values(candidate):
            return candidate
    raise InputError(_explain_invalid_values(mask_set, base, candidates, None, class_map))


def describe_encoding(encoding: LabelEncoding, mask_set: MaskSet, class_map: ClassMap) -> str:
    """Return the end of a sentence about the masks, such as "read as ids"."""
    content = 'black and white' if encoding.white_is_class else 'ids'
    description = f'read as {dict(opacity="a drawing", colour="colours").get(encoding.reading, content)}'
    if encoding.channel is not None:
        description += f' in the {CHANNEL_NAMES[encoding.channel]} channel'
    if encoding.class_list and (encoding.reading != 'colour' or encoding.listed_colours):
        description += f', named by {encoding.class_list}'
    if mask_set.transparent_masks and encoding.transparent is not None:
        description += f', with transparent pixels as {class_map.get_name(encoding.transparent)}'
    return description


def _check_jpegs(mask_set: MaskSet, class_count: int) -> None:
    is_binary = class_count == 2 and any(mask.tones and 1 in mask.tones for mask in mask_set.masks)
    if paths := [mask.path for mask in mask_set.masks if mask.is_jpeg and not (is_binary and mask.tones is not None)]:
        raise InputError(
            f'{format_files(paths, "is a JPEG", "are JPEGs")}, whose compression changes ids and colours at every '
            'edge. Only a black and white mask for a two-class model survives that. Export the labels again as PNG.'
        )


def _assign_transparent_background(mask_set: MaskSet, encoding: LabelEncoding, classes: Sequence[str]) -> LabelEncoding:
    """Transparent pixels are the background if the model has one and the files never paint it."""
    if not mask_set.transparent_masks or (encoding.reduce_zero_label and not encoding.class_list):
        return encoding
    background = find_background_class(classes)
    if (
        background is None
        and len(classes) == 2
        and (encoding.reading == 'opacity' or encoding.get_class(StoredValue(0)) == 0)
    ):
        background = 0
    if background is None or background in mask_set.find_classes(encoding):
        return encoding
    return replace(encoding, transparent=background)


def _assign_transparent_zero(mask_set: MaskSet, encoding: LabelEncoding, classes: Sequence[str]) -> LabelEncoding:
    """Id 0 is often transparent only so that the mask can be overlaid on its image. It then keeps its class."""
    zeros = {mask.transparent_zero for mask in mask_set.transparent_masks if mask.transparency == 'part'}
    if encoding.transparent != IGNORE_INDEX or len(zeros) != 1 or (zero := zeros.pop()) is None:
        return encoding
    zero_class, visible_classes = encoding.get_class(zero), mask_set.find_classes(encoding)
    if zero_class is None or zero_class == IGNORE_INDEX or zero_class in visible_classes:
        return encoding
    if (
        encoding.class_list
        or (encoding.reading == 'colour' and zero.colour)
        or len(visible_classes) == len(classes) - 1
    ):
        return replace(encoding, transparent=zero_class)
    raise InputError(
        f'{format_files([mask.path for mask in mask_set.transparent_masks], "makes", "make")} id 0 transparent, which '
        f'may mean {classes[zero_class]} or "unlabelled". Name the class of each id in a --class-map file.'
    )


def _check_first_id(mask_set: MaskSet, encoding: LabelEncoding, classes: Sequence[str], is_partial: bool) -> None:
    """Masks that hold neither id 0 nor transparent pixels may count the classes from 1."""
    indices = mask_set.find_classes(encoding)
    holds_ids = encoding.reading in ('index', 'grey') and not encoding.white_is_class and not mask_set.transparent_masks
    is_renumbered = encoding.reduce_zero_label or any(source < len(classes) for source, _ in encoding.id_map)
    # Partial labels often omit a background, or several classes. So do scribbles on 255.
    has_255 = IGNORE_INDEX in mask_set.channels[RED] | {value.number for value in mask_set.values}
    omits_classes = has_255 or find_background_class(classes) == 0 or len(indices) < len(classes) - 1
    if holds_ids and len(indices) > 1 and 0 not in indices and not is_renumbered and not (is_partial and omits_classes):
        raise InputError(
            f'{mask_set.masks[0].path} and the other labels never hold the id 0, so id 1 may be {classes[0]} or '
            f'{classes[1]}. {_CLASS_IDS_ADVICE} Otherwise, name the class of each id in a --class-map file.'
        )


def _check_meaning_of_255(mask_set: MaskSet, encoding: LabelEncoding) -> None:
    """For two classes, 255 is "ignore" only if the second class is clearly marked by another value."""
    if encoding.reading not in ('grey', 'index') or encoding.get_class(StoredValue(255)) != IGNORE_INDEX:
        return
    files = {value: paths for value, paths in mask_set.group_files_by_value(encoding).items() if value is not None}
    with_255 = sorted({path for value, paths in files.items() if value.number == 255 for path in paths})
    with_1 = sorted({path for value, paths in files.items() if encoding.get_class(value) == 1 for path in paths})
    if with_255 and with_1 and set(with_255).isdisjoint(with_1):
        raise InputError(
            f'{with_1[0]} marks the second class as 1, but {format_files(with_255, "has", "have")} 255 and no 1, which '
            f'may be that class or "ignore". {_CLASS_IDS_ADVICE}'
        )
    if with_255 and with_1 and not mask_set.colours and all(mask.tones for mask in mask_set.visible_masks):
        raise InputError(
            f'{format_files(with_1, "has", "have")} only specks of 1 beside 0 and 255, so the second class may be 1 or '
            f'255. {_CLASS_IDS_ADVICE} Otherwise, name the class of each id in a --class-map file.'
        )


def _check_black_and_white(mask_set: MaskSet, encoding: LabelEncoding, classes: Sequence[str]) -> None:
    """Partial masks of 0 and 255 may show an object on black, or the first class on "unlabelled"."""
    if mask_set.transparent_masks or not mask_set.values or not mask_set.values <= _BLACK_AND_WHITE:
        return
    paths = list(dict.fromkeys(mask.path for mask in mask_set.masks))
    min_white_fraction = min(mask.white_fraction for mask in mask_set.masks)
    advice = f'{_CLASS_IDS_ADVICE} Otherwise, pass a --class-map file such as {{"0": null, "255": "{classes[-1]}"}}.'
    if encoding.white_is_class and min_white_fraction > _MAX_WHITE_FRACTION:
        raise InputError(
            f'{format_files(paths, "is", "are")} nearly all white, which may mean {classes[1]} or "unlabelled". '
            f'{advice}'
        )
    is_black_a_class = encoding.get_class(StoredValue(0)) not in (None, IGNORE_INDEX)
    if len(classes) > 2 and is_black_a_class and mask_set.values != {StoredValue(0)} and min_white_fraction < 0.5:
        raise InputError(
            f'{format_files(paths, "holds", "hold")} only black and white, which does not say which of the '
            f'{len(classes)} classes is annotated. {advice}'
        )


def _explain_invalid_values(
    mask_set: MaskSet,
    initial: LabelEncoding,
    candidates: Sequence[LabelEncoding],
    class_list: ClassList | None,
    class_map: ClassMap,
) -> str:
    """Return one line on the encoding that fits best, which names every file that does not fit it."""
    exact = [candidate for candidate in candidates if candidate.reading != 'opacity' and not candidate.white_is_class]
    encoding = min(
        exact, key=lambda c: len(mask_set.find_invalid_values(c)), default=replace(initial, reading='colour')
    )
    advice = 'Name the class of each id, colour or name, or null to ignore it, in a --class-map file.'
    has_binary_masks = any(mask.tones == {0, 1} for mask in mask_set.visible_masks)
    has_greys = any(MID_GREY <= (encoding.get_id(value) or 0) < 255 for value in mask_set.values)
    is_binary = len(class_map.classes) == 2 and encoding.reading != 'colour' and (has_binary_masks or has_greys)
    if is_binary and (paths := [mask.path for mask in mask_set.visible_masks if mask.tones is None]):
        return f'{format_files(paths, "holds", "hold")} more than black and white, which is ambiguous. {advice}'

    causes: dict[str, tuple[StoredValue | None, set[Path]]] = {}  # A colour may have another index in each file.
    invalid = mask_set.find_invalid_values(encoding)
    for value in sorted(invalid, key=lambda value: (value.number or 0, value.colour or ()) if value else (-1, ())):
        causes.setdefault(encoding.format_value(value) if value else '', (value, set()))[1].update(invalid[value])
    sentences = (
        ["The labels' palettes differ from file to file, so they are read by colour."]
        if mask_set.has_differing_palettes
        else []
    )
    for description, (value, files) in list(causes.items())[:_MAX_EXPLAINED_VALUES]:
        label_id, entries = value and encoding.get_id(value), class_list.entries if class_list and value else ()
        names = [
            e.name
            for e in entries
            if value and (e.colour == value.colour if label_id is None else e.label_id == label_id)
        ]
        if class_list and names:
            sentences.append(
                f'{format_files(sorted(files), "holds", "hold")} {description}, which {class_list.path} names '
                f'"{names[0]}", but the model\'s classes are {class_map.format_classes()}.'
            )
        else:
            sentences.append(encoding.explain_invalid_value(value, sorted(files)))
    if others := list(causes)[_MAX_EXPLAINED_VALUES:]:
        paths = sorted({path for description in others for path in causes[description][1]})
        sentences.append(f'Likewise {format_files(paths, "holds", "hold")} {format_truncated_list(others)}.')
    return ' '.join([*sentences, advice])
