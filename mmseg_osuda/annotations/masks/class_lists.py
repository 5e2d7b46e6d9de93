"""Applies a class list to the encoding of a set of masks."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError
from ..class_map import LABELME_BACKGROUND, LABELME_IGNORE, ClassEntry, ClassList, ClassMap
from ..class_names import find_background_class, has_same_order, is_object_name
from .encoding import LabelEncoding
from .stored_values import StoredValue


def number_entries(
    class_list: ClassList, encoding: LabelEncoding, classes: Sequence[str], stored_ids: Collection[int]
) -> ClassList | None:
    """Return the list with the ids that the masks use; None if it only repeats the model's classes."""
    if class_list.declares_ids:
        return class_list
    names = [entry.name for entry in class_list.entries]
    repeats_model = has_same_order(names, classes)
    has_background = find_background_class(classes) is not None or len(classes) == len(names) + 1 == 2
    omits_background = has_background and not repeats_model and all(map(is_object_name, names))
    starts_at_one = omits_background or (encoding.reduce_zero_label and (repeats_model or is_object_name(names[0])))
    fits_only_from_zero = len(names) > 1 and {0, len(names) - 1} <= set(stored_ids) and len(names) not in stored_ids
    if starts_at_one and fits_only_from_zero:
        raise InputError(
            f'{class_list.path} does not say whether {names[0]} is id 0 or id 1, and the labels fit both. '
            f'Start each line with its id, as in "1 {names[0]}".'
        )
    if repeats_model:
        return None
    if not starts_at_one:
        return class_list
    names.insert(0, LABELME_IGNORE if encoding.reduce_zero_label else LABELME_BACKGROUND)
    return replace(class_list, entries=tuple(map(ClassEntry, range(len(names)), names)))


def apply_class_list(class_list: ClassList, encoding: LabelEncoding, class_map: ClassMap) -> LabelEncoding:
    """Return the model's ``encoding`` with the class of each entry that has one."""
    entries = class_list.entries
    indices = dict(zip(entries, class_map.match_name_list([entry.name for entry in entries]), strict=True))
    # A config that keeps some of a data set's classes has already declared the others ignored.
    configured = {entry: encoding.get_class(StoredValue(entry.label_id)) for entry in entries}
    if all(index in (None, configured[entry]) for entry, index in indices.items()):
        indices |= {entry: IGNORE_INDEX for entry in entries if configured[entry] == IGNORE_INDEX}
    matched = [(entry, index) for entry, index in indices.items() if index is not None]
    return replace(
        encoding,
        class_list=class_list.path.name,
        listed_ids=tuple((entry.label_id, index) for entry, index in matched if entry.label_id is not None),
        listed_colours=tuple((*entry.colour, index) for entry, index in matched if entry.colour),
    )
