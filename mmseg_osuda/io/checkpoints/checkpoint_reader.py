"""Reads checkpoints without executing code from them."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...utils.errors import InputError
from .checkpoint_writer import filter_builtin_entries
from .unpickling import SAFE_PICKLE, TRUST_ENVIRONMENT_VARIABLE
from .unwrapping import extract_weights


def load_checkpoint_safely(filename: str | Path, map_location: Any = 'cpu') -> Any:
    """Load tensors, built-in types and MMEngine's message hub, which ``weights_only=True`` rejects."""
    path = Path(filename).expanduser()
    if not path.is_file():
        raise InputError(f'{filename} does not exist. Pass the path of a local checkpoint file.')
    try:
        if path.suffix == '.safetensors':
            return load_file(path)
        if os.environ.get(TRUST_ENVIRONMENT_VARIABLE) == '1':
            return torch.load(path, map_location, weights_only=False)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith('constants.pkl') for name in archive.namelist()):
                    raise ValueError('it is a TorchScript program')
        return torch.load(path, map_location, pickle_module=SAFE_PICKLE, weights_only=False)
    except Exception as error:  # Unpickling corrupt data can raise any exception.
        raise InputError(f'{path} cannot be read as a checkpoint ({error}). Copy or download it again.') from error


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    dataset_meta: dict[str, Any]


def _get_mapping(content: Any, key: str) -> Mapping[str, Any]:
    value = content.get(key) if isinstance(content, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Return the unwrapped model's weights, and the class metadata in built-in types."""
    content = load_checkpoint_safely(path)
    meta = _get_mapping(content, 'meta')
    # MMSeg 0.x wrote CLASSES and PALETTE.
    stored_meta = _get_mapping(meta, 'dataset_meta') or dict(classes=meta.get('CLASSES'), palette=meta.get('PALETTE'))
    dataset_meta = {key: value for key, value in filter_builtin_entries(stored_meta).items() if value is not None}
    return Checkpoint(extract_weights(content, path), dataset_meta)


def read_provenance(path: str | Path) -> Mapping[str, Any]:
    """Return the record of how `adapt` made the checkpoint. It is empty for any other file."""
    return _get_mapping(_get_mapping(load_checkpoint_safely(path), 'meta'), 'provenance')
