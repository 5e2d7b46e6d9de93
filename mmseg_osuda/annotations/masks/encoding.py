"""Converts a mask file to class indices, by the encoding that was detected for its set."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError, format_truncated_list
from .stored_values import (
    BLACK,
    MAX_VALUE_COUNT,
    MID_GREY,
    WHITE,
    Colour,
    MaskPixels,
    StoredValue,
    find_unique_values,
    read_mask_pixels,
)

_MAX_NAMED_FILES = 50
_BINARY_IDS = {0: 0, 255: 1, 65535: 1}


def format_files(paths: Collection[str | Path], singular_verb: str, plural_verb: str) -> str:
    """Return the start of a message: the files, and the verb that agrees with them."""
    return f'{format_truncated_list(paths, _MAX_NAMED_FILES)} {singular_verb if len(paths) == 1 else plural_verb}'


@dataclass(frozen=True)
class LabelEncoding:
    """How a set of mask files represents a model's classes. The fields are the config keys of ``LoadLabel``.

    Args:
        palette: The model's colours, one for each class.
        reading: Whether a pixel's colour is a class's ``'colour'``, is a ``'grey'`` whose level
            is the id, or is only for display while its palette ``'index'`` is the id. For two classes,
            the second may also be the pixels of more than half ``'brightness'``, or those with any ``'opacity'``.
        reduce_zero_label: Id 0 is ignored and id 1 is the first class, as in MMSeg.
        id_map: Pairs of an id, after that shift, and its class or 255; for the ids that are not their class.
        white_is_class: The files are black and white, so 255 is the second class, not "ignore".
        channel: Which of R, G, B and A holds the ids, if only one does.
        transparent: The class of transparent pixels, or 255. With None, transparency is disregarded.
        no_data: The class of the pixels that the file declares as no-data, or 255.
        class_list: The name of the file that declared the next two. It replaces the shift and the renumbering.
        listed_ids: Pairs of an id, as it is stored, and its class or 255.
        listed_colours: R, G, B and the class or 255. These replace ``palette``.
    """

    palette: Sequence[Sequence[int]]
    reading: Literal['colour', 'grey', 'index', 'brightness', 'opacity'] = 'index'
    reduce_zero_label: bool = False
    id_map: Sequence[Sequence[int]] = ()
    white_is_class: bool = False
    channel: int | None = None
    transparent: int | None = None
    class_list: str = ''
    listed_ids: Sequence[Sequence[int]] = ()
    listed_colours: Sequence[Sequence[int]] = ()
    no_data: int = IGNORE_INDEX

    def read(self, path: str | Path) -> np.ndarray:
        """Return the (H, W) uint8 class indices of a file, or of a tile of a georeferenced one."""
        pixels = read_mask_pixels(path)
        label, no_data = np.full(pixels.stored.shape[:2], self.no_data, np.uint8), pixels.no_data
        if no_data is not None and no_data.all():
            return label
        if self.reading == 'brightness':
            pixels = MaskPixels((pixels.compute_brightness() >= MID_GREY) * np.uint8(255), alpha=pixels.alpha)
        elif self.channel is not None:
            pixels = pixels.select_channel(self.channel)
        if self.transparent is None or pixels.alpha is None:
            label = self._decode_keys(pixels.compute_keys(), pixels, path)
        else:
            is_visible = ~pixels.find_transparent()
            label[:] = self.apply_ignored(self.transparent)
            label[is_visible] = self._decode_keys(pixels.compute_keys()[is_visible], pixels, path)
        if no_data is not None:
            label[no_data] = self.no_data
        return label

    def _decode_keys(self, keys: np.ndarray, pixels: MaskPixels, path: str | Path) -> np.ndarray:
        unique_keys = find_unique_values(keys)
        if len(unique_keys) > MAX_VALUE_COUNT:
            raise InputError(self.explain_invalid_value(None, [path]))
        values = pixels.get_values(unique_keys)
        classes = list(map(self.get_class, values))
        if None in classes:
            raise InputError(self.explain_invalid_value(values[classes.index(None)], [path]))
        if keys.dtype != np.uint8:
            return np.array(classes, np.uint8)[np.searchsorted(unique_keys, keys)]
        table = np.zeros(MAX_VALUE_COUNT, np.uint8)
        table[unique_keys] = np.array(classes, np.uint8)
        return table[keys]

    def get_class(self, value: StoredValue) -> int | None:
        """Return the class index, or 255; None for an invalid value."""
        if self.reading == 'opacity':
            index: int | None = 1
        elif value.colour is not None and self.reading == 'colour':
            index = self._get_class_by_colour(value.colour, value.number)
        else:
            index = self._get_class_by_id(self.get_id(value))
        return None if index is None else self.apply_ignored(index)

    def get_id(self, value: StoredValue) -> int | None:
        """Return the number that identifies the value's class; None if its colour does, or it has no such number."""
        if value.colour is None or self.reading == 'index':
            return value.number
        return value.colour[0] if self.reading == 'grey' and len(set(value.colour)) == 1 else None

    def apply_ignored(self, class_index: int) -> int:
        """Return 255 for a class whose id the config ignores, as with ``ignore_index=0``; else ``class_index``."""
        targets = {label_id: target for label_id, target in self.id_map}
        has_another_id = class_index in targets.values()  # A subset of classes is renumbered.
        return IGNORE_INDEX if targets.get(class_index) == IGNORE_INDEX and not has_another_id else class_index

    def list_ignored_classes(self) -> list[int]:
        return [index for index in range(len(self.palette)) if self.apply_ignored(index) != index]

    def _get_class_by_id(self, label_id: int | None) -> int | None:
        if label_id is not None and self.white_is_class:
            label_id = _BINARY_IDS.get(label_id)
            if not self.class_list:
                return label_id
        if label_id is None:
            return None
        for listed_id, class_index in self.listed_ids:
            if listed_id == label_id:
                return class_index
        if label_id == IGNORE_INDEX or (label_id == 0 and self.reduce_zero_label):
            return IGNORE_INDEX
        label_id -= self.reduce_zero_label
        default = label_id if 0 <= label_id < len(self.palette) else None
        index = next((target for source, target in self.id_map if source == label_id), default)
        return None if self.class_list and index != IGNORE_INDEX else index

    def _get_class_by_colour(self, colour: Colour, palette_index: int | None) -> int | None:
        if self.listed_colours:
            matches = {row[3] for row in self.listed_colours if tuple(row[:3]) == colour}
        else:
            matches = {index for index, class_colour in enumerate(self.palette) if tuple(class_colour) == colour}
        by_index = self._get_class_by_id(palette_index)
        if by_index in matches:
            return by_index
        # A short palette is padded with black, which some models also use for a class.
        if colour == BLACK and by_index == IGNORE_INDEX and (palette_index == IGNORE_INDEX or not self.class_list):
            return IGNORE_INDEX
        if not matches:
            return IGNORE_INDEX if colour in (BLACK, WHITE) else None
        return matches.pop() if len(matches) == 1 else None

    def format_value(self, value: StoredValue) -> str:
        label_id = self.get_id(value)
        return f'the colour {value.colour}' if label_id is None else f'the id {label_id}'

    def explain_invalid_value(self, value: StoredValue | None, paths: Collection[str | Path]) -> str:
        """Return why the files that hold ``value`` cannot be read. None stands for too many values."""
        files = format_files(paths, 'holds', 'hold')
        if value is None:
            return f'{files} too many colours or numbers for a label. Save labels without smoothing or compression.'
        if self.get_id(value) is None:
            cause = f'which is not that of one class in {self.class_list if self.listed_colours else "the palette"}'
        elif self.class_list:
            cause = f'but {self.class_list} gives it no class'
        else:
            first_id = int(self.reduce_zero_label)
            cause = f'but the classes are {first_id}-{first_id + len(self.palette) - 1}'
        return f'{files} {self.format_value(value)}, {cause}.'


def resize_label(label: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (h, w) uint8 to (height, width), by nearest pixel centre."""
    if label.shape == (height, width):
        return label
    return np.array(Image.fromarray(label).resize((width, height), Image.Resampling.NEAREST))
