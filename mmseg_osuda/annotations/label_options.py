"""The options that settle ambiguous annotations."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from ..utils.errors import InputError

LabelOption = str | Path | Sequence[str | Path] | None
_ROLES = ('source', 'val', 'target')


@dataclass(frozen=True)
class LabelOptions:
    """``--label-format``, ``--class-map`` and ``--label-suffix`` for one set of labels."""

    label_format: str | None = None
    class_map: str | None = None
    label_suffix: str | None = None


def parse_label_options(
    label_format: LabelOption = None, class_map: LabelOption = None, label_suffix: LabelOption = None
) -> dict[str, LabelOptions]:
    """Return the options of the ``source``, ``val`` and ``target`` labels.

    A value applies to all three, or with a prefix such as ``val=`` to that one.
    """
    options: dict[str, dict[str, str]] = {role: {} for role in _ROLES}
    for field, values in zip(fields(LabelOptions), (label_format, class_map, label_suffix), strict=True):
        by_role: dict[str | None, str] = {}
        for value in map(str, [values] if isinstance(values, str | os.PathLike) else values or ()):
            role = next((role for role in _ROLES if value.startswith(f'{role}=')), None)
            if role in by_role:
                raise InputError(
                    f'--{field.name.replace("_", "-")} has two values for the same labels: {by_role[role]} and '
                    f'{value}. Prefix each with source=, val= or target=.'
                )
            by_role[role] = value.partition('=')[2] if role else value
        for role in _ROLES:
            if value := by_role.get(role, by_role.get(None, '')):
                options[role][field.name] = value
    return {role: LabelOptions(**values) for role, values in options.items()}
