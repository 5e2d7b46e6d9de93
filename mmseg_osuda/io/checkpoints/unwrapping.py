"""Extracts a model's weights from the containers, prefixes and auxiliary entries that training tools add."""

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...utils.errors import InputError, format_truncated_list
from .unpickling import TRUST_ENVIRONMENT_VARIABLE, is_placeholder

# In order of preference. MMEngine's EMAHook swaps weights on saving: `state_dict` has the averaged weights,
# which its test loop uses, and `ema_state_dict` the raw ones. `module` is DeepSpeed's.
_CONTAINER_KEYS = ('state_dict', 'module', 'model', 'model_state_dict')
# torch.compile, FSDP, activation checkpointing and Lightning wrap modules at any depth.
_WRAPPER_NAMES = {
    '_orig_mod',
    '_fsdp_wrapped_module',
    '_fpw_module',
    '_checkpoint_wrapped_module',
    '_forward_module',
    '_original_module',
}
# mmcv's EMA buffers, the counters of torch's and MMEngine's averaged models, and thop's counts.
_AUXILIARY_ENTRY_PATTERN = re.compile(r'ema_[^.]*|n_averaged|steps|(.*\.)?total_(ops|params)')
# Auxiliary copies of the trained model, such as DAFormer's `ema_model.` and `imnet_model.`.
_AUXILIARY_MODEL_PATTERN = re.compile(r'(?<![a-z])(ema|swa|imnet)(?![a-z])')
_HEAD_PREFIX_PATTERN = re.compile(r'((?:[^.]+\.)*?)decode_head\.')
_ARRAY_TYPES = (Tensor, np.ndarray, np.generic)


def extract_weights(content: Any, checkpoint_name: object) -> dict[str, Tensor]:
    """Extract the weights of a loaded checkpoint, under the unwrapped model's keys.

    Args:
        content: The unpickled checkpoint.
        checkpoint_name: The checkpoint's name in error messages.

    Returns:
        A state dict, with the module versions in ``_metadata`` if the checkpoint has them.
    """
    state_dict = _find_state_dict(content, checkpoint_name)
    prefix = _find_segmentor_prefix([_strip_wrappers(key) for key in state_dict], checkpoint_name)
    weights: Any = OrderedDict()
    unsupported_keys = []
    for stored_key, value in state_dict.items():
        key = _get_relative_key(prefix, stored_key)
        if key is None or _AUXILIARY_ENTRY_PATTERN.fullmatch(key) or _is_metadata_entry(key, value):
            continue
        if key in weights:
            raise InputError(f'{checkpoint_name} holds {key} twice, once under a prefix. Save only one model.')
        weights[key] = _to_dense_tensor(value)
        if weights[key] is None:
            unsupported_keys.append(stored_key)
    if unsupported_keys:
        raise InputError(
            f'{checkpoint_name} has weights that are not plain tensors ({format_truncated_list(unsupported_keys)}). '
            'Save them as dense float tensors or, if they are of a class whose code you trust, '
            f'set {TRUST_ENVIRONMENT_VARIABLE}=1.'
        )
    if not weights:
        raise _build_no_state_dict_error(checkpoint_name)
    if versions := getattr(state_dict, '_metadata', None):
        renamed = {_get_relative_key(prefix, f'{module}.'): version for module, version in versions.items()}
        weights._metadata = {key.removesuffix('.'): version for key, version in renamed.items() if key is not None}
    return weights


def _build_no_state_dict_error(checkpoint_name: object) -> InputError:
    return InputError(
        f'{checkpoint_name} holds no state dict. Save the model with torch.save(model.state_dict(), PATH) or, '
        f'if it is a pickled model whose code you trust, set {TRUST_ENVIRONMENT_VARIABLE}=1.'
    )


def _is_state_dict(content: Any) -> bool:
    """Distinguish a state dict from a dict of metrics or an optimizer state."""
    items = content.items() if isinstance(content, Mapping) else ()
    return any('.' in str(key) and isinstance(value, _ARRAY_TYPES) for key, value in items)


def _find_state_dict(content: Any, checkpoint_name: object) -> Mapping[str, Any]:
    if isinstance(content, nn.Module):
        return content.state_dict()
    if not isinstance(content, Mapping):
        raise _build_no_state_dict_error(checkpoint_name)
    container_keys = [
        key for key in _CONTAINER_KEYS if isinstance(content.get(key), nn.Module) or _is_state_dict(content.get(key))
    ]
    if not container_keys and not _is_state_dict(content):
        other_keys = [key for key, value in content.items() if _is_state_dict(value)]
        if other_keys:
            return content[_select_trained_model(other_keys, checkpoint_name)]
        container_keys = [key for key in _CONTAINER_KEYS if isinstance(content.get(key), Mapping)]
    if container_keys:
        return _find_state_dict(content[container_keys[0]], checkpoint_name)
    if not all(isinstance(key, str) for key in content):
        raise _build_no_state_dict_error(checkpoint_name)
    return content


def _select_trained_model(keys: Collection[str], checkpoint_name: object) -> str:
    """Return the container key or prefix of the trained model. A student and a teacher are ambiguous."""
    candidates = [key for key in keys if not _AUXILIARY_MODEL_PATTERN.search(str(key))] or list(keys)
    if len(candidates) > 1:
        raise InputError(
            f'{checkpoint_name} holds several models ({format_truncated_list(candidates)}). '
            'Save the state dict of the one to use.'
        )
    return candidates[0]


def _strip_wrappers(key: str) -> str:
    """Remove wrapper names from ``key``. Only a leading ``module`` is removed: elsewhere it may name a layer."""
    stripped = '.'.join(part for part in key.split('.') if part not in _WRAPPER_NAMES)
    return re.sub(r'^(module\.)+', '', stripped)


def _find_segmentor_prefix(keys: list[str], checkpoint_name: object) -> str:
    """Return the prefix of ``decode_head.``, such as Lightning's ``model.``, or '' if there is no such key."""
    prefixes = sorted({match[1] for key in keys if (match := _HEAD_PREFIX_PATTERN.match(key))})
    is_unprefixed = not prefixes or '' in prefixes or any(key.startswith('backbone.') for key in keys)
    return '' if is_unprefixed else _select_trained_model(prefixes, checkpoint_name)


def _get_relative_key(prefix: str, stored_key: str) -> str | None:
    """Return ``stored_key`` relative to ``prefix``, or ``None`` if it is outside that module."""
    key = _strip_wrappers(stored_key)
    return key.removeprefix(prefix) if key.startswith(prefix) else None


def _is_metadata_entry(key: str, value: Any) -> bool:
    """Detect entries such as ``epoch`` or ``meta`` that are stored among the weights."""
    return '.' not in key and not isinstance(value, _ARRAY_TYPES) and not is_placeholder(value)


def _to_dense_tensor(value: Any) -> Tensor | None:
    """Convert ``value`` to a dense tensor, with floats in at least float32, or return ``None`` if unsupported."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in 'biuf':
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder('='), order='C'))
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized or value.is_meta:
        return None
    is_low_precision = value.is_floating_point() and value.element_size() < 4
    return value.detach().float() if is_low_precision else value.detach()
