"""Lists the encodings that a set of masks may have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError
from ..class_map import ClassList, is_tool_class_list
from .encoding import LabelEncoding
from .label_statistics import NEAR_BLACK, MaskStatistics
from .stored_values import ALPHA, BLACK, RED, WHITE, Colour, StoredValue

CHANNEL_NAMES = ('red', 'green', 'blue', 'alpha')
_VOC_COLOUR_STEP = 64  # LabelMe displays ids in Pascal VOC's colours, whose components are multiples of this.


@dataclass(frozen=True)
class MaskSet:
    """The combined statistics of the masks that share an encoding."""

    masks: Sequence[MaskStatistics]

    @cached_property
    def uses_transparency(self) -> bool:
        """False if the alpha channel holds ids, or is 0 throughout every file."""
        transparencies = {mask.transparency for mask in self.masks}
        return 'ids' not in transparencies and transparencies != {'all'}

    @cached_property
    def transparent_masks(self) -> list[MaskStatistics]:
        return [mask for mask in self.masks if self.uses_transparency and mask.transparency != 'none']

    @cached_property
    def visible_masks(self) -> list[MaskStatistics]:
        return [mask for mask in self.masks if not self.uses_transparency or mask.transparency != 'all']

    @cached_property
    def values(self) -> set[StoredValue]:
        return {value for mask in self.visible_masks for value in mask.values or ()}

    @cached_property
    def colours(self) -> set[Colour]:
        return {value.colour for value in self.values if value.colour}

    @cached_property
    def palette_entries(self) -> set[StoredValue]:
        """The values in palette files, except index 255, whose colour is arbitrary."""
        return {value for value in self.values if value.colour and value.number not in (None, IGNORE_INDEX)}

    @cached_property
    def has_differing_palettes(self) -> bool:
        return len({value.number for value in self.palette_entries}) < len(self.palette_entries)

    @cached_property
    def channels(self) -> list[set[int]]:
        return [{level for mask in self.visible_masks for level in mask.channels[index]} for index in range(ALPHA + 1)]

    def has_colours_of(self, palette: Sequence[Sequence[int]]) -> bool:
        """Black is in too many palettes to identify one."""
        return not self.colours.isdisjoint(set(map(tuple, palette)) - {BLACK})

    def group_files_by_value(self, encoding: LabelEncoding) -> dict[StoredValue | None, list[Path]]:
        """Return the files that hold each value that ``encoding`` reads. None has those it cannot read at all."""
        files: dict[StoredValue | None, dict[Path, None]] = {}
        for mask in self.visible_masks:
            values = mask.values
            if encoding.reading == 'brightness':
                values = None if mask.tones is None else frozenset(StoredValue(255 * tone) for tone in mask.tones)
            elif encoding.channel is not None and not mask.is_jpeg:
                values = frozenset(map(StoredValue, mask.channels[encoding.channel]))
            for value in [None] if values is None else values:
                files.setdefault(value, {})[mask.path] = None
        return {value: list(paths) for value, paths in files.items()}

    def find_invalid_values(self, encoding: LabelEncoding) -> dict[StoredValue | None, list[Path]]:
        files = self.group_files_by_value(encoding)
        return {value: paths for value, paths in files.items() if value is None or encoding.get_class(value) is None}

    def find_classes(self, encoding: LabelEncoding) -> set[int]:
        """Return the classes that occur, including that of transparent pixels."""
        indices = {encoding.get_class(value) for value in self.group_files_by_value(encoding) if value is not None}
        if self.transparent_masks and encoding.transparent is not None:
            indices.add(encoding.apply_ignored(encoding.transparent))
        return {index for index in indices if index is not None and index != IGNORE_INDEX}


def list_encodings(
    mask_set: MaskSet, base: LabelEncoding, class_list: ClassList | None, is_class_map: bool
) -> Iterator[LabelEncoding]:
    """Yield the encodings that the files do not contradict, the most specific first. Their values may still not fit.

    Args:
        is_class_map: ``class_list`` is from ``--class-map``, so its ids outrank the colours of a palette.
    """
    if class_list and mask_set.has_colours_of([entry.colour for entry in class_list.entries if entry.colour]):
        yield replace(base, reading='colour')
        return
    base = replace(base, listed_colours=())
    is_indexed = mask_set.palette_entries and not mask_set.has_differing_palettes
    if class_list and is_indexed and (is_class_map or _has_labelme_colours(mask_set, class_list, base)):
        yield replace(base, reading='index')

    is_binary = len(base.palette) == 2
    if mask_set.has_colours_of(base.palette):
        yield replace(base, reading='colour')
    else:
        yield from _list_channel_encodings(mask_set, base)
    # A palette that gives two indices one colour carries no information, so its greys are not ids.
    if len(mask_set.colours) >= len({value.number for value in mask_set.values if value.colour}):
        yield replace(base, reading='grey')
    if is_binary:
        yield replace(base, reading='grey', white_is_class=True)
    if not mask_set.has_differing_palettes and not _has_reordered_colours(mask_set, base):
        yield replace(base, reading='index')
    if is_binary:
        yield replace(base, reading='brightness', white_is_class=True)
    if is_binary and _has_one_colour_on_transparency(mask_set, base):
        yield replace(base, reading='opacity')


def _has_labelme_colours(mask_set: MaskSet, class_list: ClassList, encoding: LabelEncoding) -> bool:
    """Such colours follow the list's order, even if the model has them too."""
    # With reduce_zero_label, `predict` lists "unlabelled" and then the classes, and its masks have the model's colours.
    is_model_order = [index for _, index in encoding.listed_ids] == [IGNORE_INDEX, *range(len(encoding.palette))]
    if encoding.reduce_zero_label and is_model_order and not is_tool_class_list(class_list.path):
        return False
    colours = {value.colour for value in mask_set.palette_entries if value.colour} - {BLACK}
    return bool(colours) and all(component % _VOC_COLOUR_STEP == 0 for colour in colours for component in colour)


def _has_reordered_colours(mask_set: MaskSet, encoding: LabelEncoding) -> bool:
    """Whether the palette has the model's colours at other indices. One colour may match by chance."""
    by_colour, by_index = replace(encoding, reading='colour'), replace(encoding, reading='index')
    values = [value for value in mask_set.palette_entries if value.colour not in (BLACK, WHITE)]
    values = [value for value in values if by_colour.get_class(value) not in (None, IGNORE_INDEX)]
    return len(values) > 1 and any(by_index.get_class(value) != by_colour.get_class(value) for value in values)


def _list_channel_encodings(mask_set: MaskSet, base: LabelEncoding) -> Iterator[LabelEncoding]:
    encodings = {index: replace(base, reading='index', channel=index) for index in range(ALPHA + 1)}
    varying = [index for index in range(ALPHA) if len(mask_set.channels[index]) > 1]
    if not varying and not mask_set.uses_transparency:
        varying = [ALPHA]
    has_16bit_colour = any(mask.has_16bit_colour for mask in mask_set.visible_masks)
    if len(varying) == 1:
        levels = mask_set.channels[varying[0]]
        if any(0 < level < NEAR_BLACK for level in levels):
            yield encodings[varying[0]]
        elif len(base.palette) == 2 and levels == {0, 255} and BLACK in mask_set.colours:
            yield replace(encodings[varying[0]], white_is_class=True)
    elif RED in varying and _has_instance_ids(mask_set, has_16bit_colour):
        valid_names = [CHANNEL_NAMES[index] for index in varying if not mask_set.find_invalid_values(encodings[index])]
        if len(valid_names) > 1 and not has_16bit_colour:
            raise InputError(
                f'{mask_set.visible_masks[0].path} and the other labels could have their class ids in the '
                f'{" or the ".join(valid_names)} channel. Save that channel alone.'
            )
        yield encodings[RED]


def _has_instance_ids(mask_set: MaskSet, has_16bit_colour: bool) -> bool:
    """Whether red holds the class while green and blue identify its objects, as in SYNTHIA and CARLA."""
    reds = mask_set.channels[RED]
    is_grey = all(len(set(colour)) == 1 for colour in mask_set.colours) and reds == mask_set.channels[RED + 1]
    if is_grey or mask_set.palette_entries:
        return False
    has_more_colours = len(mask_set.colours) > len(reds) or any(mask.values is None for mask in mask_set.visible_masks)
    return has_16bit_colour or (has_more_colours and max(reds - {IGNORE_INDEX}) < NEAR_BLACK)


def _has_one_colour_on_transparency(mask_set: MaskSet, encoding: LabelEncoding) -> bool:
    """Whether the files have one visible colour, which is not the first class's."""
    colours = {value.colour or (value.number,) * 3 for value in mask_set.values}
    if not mask_set.transparent_masks or len(colours) != 1 or encoding.get_class(StoredValue(0)) != 0:
        return False
    return colours.isdisjoint([BLACK, tuple(encoding.palette[0])])
