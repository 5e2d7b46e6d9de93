"""The source model's class names, palette and label encoding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.config import Config

from ..annotations.class_names import make_placeholder_name
from ..annotations.masks import LabelEncoding
from ..io.mask_files import create_default_palette
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.dataset_configs import find_main_dataset, get_dataset_class, get_dataset_default


@dataclass(frozen=True)
class ClassSpec:
    """One unique name and one palette colour for each class, and the mapping from label ids to classes.

    As in MMSeg, label ids are decremented if ``reduce_zero_label``, and then remapped by ``label_map``.
    Resulting ids that are in ``ignored_ids`` belong to no class.
    """

    names: list[str]
    palette: list[list[int]]
    reduce_zero_label: bool
    label_map: dict[int, int]
    ignored_ids: list[int]

    @property
    def label_encoding(self) -> LabelEncoding:
        id_map = dict.fromkeys(self.ignored_ids, IGNORE_INDEX)
        for label_id, class_index in self.label_map.items():
            id_map[label_id] = IGNORE_INDEX if class_index in self.ignored_ids else class_index
        return LabelEncoding(self.palette, reduce_zero_label=self.reduce_zero_label, id_map=list(id_map.items()))


def _select_class_values(candidates: Sequence[Any], defaults: list[Any], is_sigmoid: bool) -> list[Any]:
    """Return the first candidate as long as ``defaults``, or else the first shorter one padded from ``defaults``."""
    lists = [list(values) for values in candidates if not isinstance(values, str | None) and len(values)]
    complete = [values for values in lists if len(values) == len(defaults)]
    incomplete = [values for values in lists if len(values) < len(defaults)]
    selected = next(iter(complete + incomplete), defaults)
    if is_sigmoid and len(selected) == 1:  # A single value describes the foreground.
        return [defaults[0], selected[0]]
    return selected + defaults[len(selected) :]


def _find_reduce_zero_label(dataset: Mapping[str, Any], checkpoint_meta: Mapping[str, Any]) -> bool:
    for settings in (dataset, *dataset.get('pipeline', ()), checkpoint_meta):
        if settings.get('reduce_zero_label') is not None:
            return bool(settings['reduce_zero_label'])
    return get_dataset_default(dataset, 'reduce_zero_label') is True


def _build_label_map(all_names: Sequence[str], subset: Sequence[str], ignore_index: int) -> dict[int, int]:
    """Return the remapping that MMSeg applies when ``metainfo`` selects a ``subset`` of a data set's classes."""
    if not subset or subset == all_names or not set(subset) <= set(all_names):
        return {}
    label_map = {index: subset.index(name) if name in subset else IGNORE_INDEX for index, name in enumerate(all_names)}
    return label_map | {ignore_index: IGNORE_INDEX}


def _iterate_metrics(evaluator: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the metric configs of ``evaluator``: one metric, a list of metrics, or a dict with ``metrics``."""
    if isinstance(evaluator, Mapping) and 'metrics' not in evaluator:
        yield evaluator
    elif evaluator:
        for child in [evaluator['metrics']] if isinstance(evaluator, Mapping) else evaluator:
            yield from _iterate_metrics(child)


def _find_ignored_ids(
    config: Config, dataset_ignore_index: int, head_ignore_index: int | None, class_count: int
) -> list[int]:
    metrics = list(_iterate_metrics(config.get('test_evaluator') or config.get('val_evaluator')))
    ignored_ids = {dataset_ignore_index, *(metric.get('ignore_index') for metric in metrics)}
    # MMSeg scores a class that only the loss ignores, so for a valid class index the evaluator takes precedence.
    if not metrics or head_ignore_index not in range(class_count):
        ignored_ids.add(head_ignore_index)
    return sorted(label_id for label_id in ignored_ids if label_id is not None and label_id != IGNORE_INDEX)


def read_class_spec(
    out_channels: int, head_ignore_index: int | None, checkpoint_meta: Mapping[str, Any], config: Config
) -> ClassSpec:
    """Read the classes from the checkpoint's ``dataset_meta``, falling back to the data set in ``config``.

    Args:
        out_channels: The decode head's output channels. 1 means a sigmoid head with two classes.
    """
    class_count, is_sigmoid, dataset = max(out_channels, 2), out_channels == 1, find_main_dataset(config)
    config_meta, builtin_meta = dataset.get('metainfo') or {}, getattr(get_dataset_class(dataset), 'METAINFO', {})
    metas = checkpoint_meta, config_meta, builtin_meta
    placeholders = [make_placeholder_name(index) for index in range(class_count)]
    names = list(map(str, _select_class_values([meta.get('classes') for meta in metas], placeholders, is_sigmoid)))
    palettes = [meta.get('palette') for meta in metas]
    palette = _select_class_values(palettes, create_default_palette(class_count), is_sigmoid)
    ignore_index = dataset.get('ignore_index', IGNORE_INDEX)  # An id in the label files, before any remapping.
    all_names, subset = (list(meta.get('classes') or ()) for meta in (builtin_meta, config_meta))
    label_map = _build_label_map(all_names, subset, ignore_index)
    ignored_ids = _find_ignored_ids(config, IGNORE_INDEX if label_map else ignore_index, head_ignore_index, class_count)
    return ClassSpec(
        names=[f'{name} ({index})' if names.count(name) > 1 else name for index, name in enumerate(names)],
        palette=np.asarray(palette).astype(int).tolist(),
        reduce_zero_label=_find_reduce_zero_label(dataset, checkpoint_meta),
        label_map=label_map,
        ignored_ids=ignored_ids,
    )
