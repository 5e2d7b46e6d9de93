"""Writes inference checkpoints: weights and class metadata, in types that ``weights_only=True`` accepts."""

import io
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...utils.files import write_atomically
from .unpickling import is_placeholder


class _UnsupportedTypeError(Exception):
    pass


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        value = value.tolist()
    if isinstance(value, Mapping) and not is_placeholder(value):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(_to_builtin, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise _UnsupportedTypeError


def filter_builtin_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Convert ``entries`` to built-in types, omitting those that contain another object or a placeholder."""
    converted = {}
    for key, value in entries.items():
        with suppress(_UnsupportedTypeError):
            converted[_to_builtin(key)] = _to_builtin(value)
    return converted


def save_inference_checkpoint(
    path: Path, weights: Mapping[str, Tensor], dataset_meta: Mapping[str, Any], **meta: Any
) -> None:
    """Save ``weights`` atomically. ``meta`` has extra entries for the checkpoint's ``meta``, in built-in types."""
    state_dict: Any = OrderedDict((key, value.detach().cpu().contiguous()) for key, value in weights.items())
    # Without its version in _metadata, a module may assume an older layout and convert the weights.
    state_dict._metadata = filter_builtin_entries(getattr(weights, '_metadata', {}))
    buffer = io.BytesIO()  # If the disk is full, torch.save to a file hides the OSError.
    torch.save(dict(meta=dict(meta, dataset_meta=filter_builtin_entries(dataset_meta)), state_dict=state_dict), buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
