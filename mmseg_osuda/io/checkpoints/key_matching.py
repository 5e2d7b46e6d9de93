"""Strict matching of checkpoint keys. MMEngine only logs a mismatch, and then trains from random weights."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ...utils.errors import InputError, format_truncated_list

_BATCH_COUNTER = 'num_batches_tracked'
_TRAINING_ONLY_PATTERN = re.compile(rf'^auxiliary_head\.|(^|\.)loss_\w+\.|{_BATCH_COUNTER}$')
_INFERENCE_MODULES = ('backbone', 'neck', 'decode_head')


def check_weights(model: nn.Module, weights: Mapping[str, Any], name: str = 'The checkpoint') -> None:
    """Raise `InputError` unless loading ``weights`` reproduces the network that they were saved from."""
    match_weights(model, weights, name)


def match_weights(model: nn.Module, weights: Mapping[str, Any], name: str = 'The checkpoint') -> dict[str, Tensor]:
    """Return the ``state_dict`` that ``model`` would have after loading ``weights``, without modifying ``model``.

    Args:
        name: The checkpoint's name in the error message.

    Raises:
        InputError: If a weight is missing, has the wrong shape or dtype, or belongs to an extra inference layer.
    """
    state_dict = model.state_dict()
    common_keys = [key for key in state_dict if key in weights and not key.endswith(_BATCH_COUNTER)]
    quantised_keys = [
        key for key in common_keys if state_dict[key].is_floating_point() and not weights[key].is_floating_point()
    ]
    problems = {
        'missing': _filter_required_keys(key for key in state_dict if key not in weights),
        'wrong shape': [
            f'{key} is {tuple(weights[key].shape)}, not {tuple(state_dict[key].shape)}'
            for key in common_keys
            if weights[key].shape != state_dict[key].shape
        ],
        'not floating-point': quantised_keys,
        'not in the model': _filter_extra_layer_keys(model, (key for key in weights if key not in state_dict)),
    }
    if not any(problems.values()):
        state_dict.update({key: weights[key] for key in state_dict if key in weights})
        # Use the checkpoint's module versions: a module may convert older weights when it loads them.
        state_dict._metadata = getattr(weights, '_metadata', {})
        return state_dict
    if not quantised_keys and (converted := _convert_by_loading(model, weights)):
        return converted
    details = '; '.join(f'{problem}: {format_truncated_list(keys)}' for problem, keys in problems.items() if keys)
    raise InputError(f'{name} does not fit the model ({details}). Use the config that it was trained with.')


def _filter_required_keys(missing: Iterable[str]) -> list[str]:
    return [key for key in missing if not key.endswith(_BATCH_COUNTER)]


def _filter_extra_layer_keys(model: nn.Module, unexpected: Iterable[str]) -> list[str]:
    """Return the ``unexpected`` keys that belong to inference layers which ``model`` lacks.

    Keys of losses, auxiliary heads, sibling modules such as a discriminator, and non-persistent buffers are ignored.
    """
    module_names = {*_INFERENCE_MODULES, *dict(model.named_children())}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    submodule_keys = [key for key in unexpected if key.partition('.')[0] in module_names]
    return [key for key in submodule_keys if key not in buffers and not _TRAINING_ONLY_PATTERN.search(key)]


def _convert_by_loading(model: nn.Module, weights: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """Load ``weights`` into a copy of ``model``. Some modules, such as MMPreTrain's ViT, rename or resize them."""
    segmentor = vars(model).get('segmentor', model)  # An adapter's load_state_dict would recurse into this module.
    try:
        model_copy = copy.deepcopy(segmentor)
        missing, unexpected = model_copy.load_state_dict(weights, strict=False)
    except InputError:  # The module's error names the option to change.
        raise
    except Exception:  # A wrong shape, or any failure in a module's conversion.
        return None
    has_mismatch = _filter_required_keys(missing) or _filter_extra_layer_keys(model, unexpected)
    return None if has_mismatch else model_copy.state_dict()
