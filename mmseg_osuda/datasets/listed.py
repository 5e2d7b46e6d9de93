"""A data set defined by an explicit list of files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from ..utils.errors import InputError
from ..utils.files import read_json


@DATASETS.register_module()
class ListedDataset(BaseSegDataset):
    """A list of entries, each with an ``img_path`` and optionally a ``seg_map_path``.

    Args:
        ann_file: A JSON file that contains the list. A relative ``seg_map_path`` in it starts from its directory.
        data_list: The list itself, as an alternative to ``ann_file``.
    """

    def __init__(self, ann_file: str = '', data_list: Sequence[Mapping[str, Any]] | None = None, **kwargs: Any) -> None:
        if bool(ann_file) == (data_list is not None):
            raise InputError(f'ListedDataset needs exactly one of ann_file ({ann_file!r}) and data_list. Set only one.')
        self._entries = data_list  # The base class overwrites `self.data_list`.
        super().__init__(ann_file=ann_file, **kwargs)

    def load_data_list(self) -> list[dict]:
        entries = read_json(Path(self.ann_file)) if self._entries is None else list(map(dict, self._entries))
        for entry in entries:
            if 'seg_map_path' in entry:
                entry['seg_map_path'] = str(Path(self.ann_file).parent / entry['seg_map_path'])
        common_keys = dict(label_map=None, reduce_zero_label=self.reduce_zero_label)
        return [dict(common_keys, seg_fields=[], **entry) for entry in entries]
