"""Applies ``--cfg-options``. MMEngine would add a mistyped key to the config, where nothing reads it."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import reduce
from inspect import Parameter, isclass, signature
from typing import Any

from mmengine.config import Config
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.runner import LogProcessor, Runner
from mmseg import registry as registries
from torch.utils.data import DataLoader

from ..datasets.unlabelled import SourceClassSampler
from ..models.adapters.labelling_spec import LabellingSettings
from ..models.layers.consistency_transforms import ConsistencyTransforms
from ..models.layers.strong_augmentation import PatchMasking, StrongAugmentation
from ..models.layers.style_mixer import StyleMixer
from ..models.losses.consistency import TransformConsistencyLoss
from ..models.losses.ppm import PPMWeightedCrossEntropyLoss
from ..utils.errors import InputError

KeyPath = tuple[str, ...]

_REGISTRIES = (
    registries.MODELS,
    registries.DATASETS,
    registries.TRANSFORMS,
    registries.HOOKS,
    registries.OPTIMIZERS,
    registries.OPTIM_WRAPPERS,
    registries.PARAM_SCHEDULERS,
    registries.LOOPS,
    registries.DATA_SAMPLERS,
    registries.METRICS,
    registries.VISUALIZERS,
    registries.VISBACKENDS,
    registries.MODEL_WRAPPERS,
    registries.LOG_PROCESSORS,
    registries.TASK_UTILS,
)
# The class or function that consumes an entry which has no `type`, or which takes more keys than its `type` does.
_CONSUMERS: dict[KeyPath, Any] = {
    (): Runner,
    ('model', 'labelling'): LabellingSettings,
    ('model', 'transforms'): ConsistencyTransforms,
    ('model', 'consistency'): TransformConsistencyLoss,
    ('model', 'style_mix'): StyleMixer,
    ('model', 'loss'): PPMWeightedCrossEntropyLoss,
    ('model', 'augmentation'): StrongAugmentation,
    ('model', 'masking'): PatchMasking,
    ('train_dataloader',): DataLoader,
    ('train_dataloader', 'dataset', 'rare_class_sampling'): SourceClassSampler,
    ('optim_wrapper',): DefaultOptimWrapperConstructor,
    ('randomness',): Runner.set_randomness,
    ('log_processor',): LogProcessor,
}
# Keys that MMEngine reads, but that are not parameters of the entry's consumer. `*` matches any last key.
_EXTRA_KEYS: dict[KeyPath, tuple[str, ...]] = {
    (): (
        'compile',
        'find_unused_parameters',
        'model_wrapper_cfg',
        'sync_bn',
        'activation_checkpointing',
        'efficient_conv_bn_eval',
    ),
    ('optim_wrapper',): ('constructor', 'loss_scale', 'dtype'),
    ('optim_wrapper', 'clip_grad'): ('max_norm', 'norm_type', 'error_if_nonfinite', 'foreach', 'clip_value'),
    ('optim_wrapper', 'paramwise_cfg'): (
        'custom_keys',
        'bias_lr_mult',
        'bias_decay_mult',
        'norm_decay_mult',
        'dwconv_decay_mult',
        'flat_decay_mult',
        'dcn_offset_lr_mult',
        'bypass_duplicate',
        'decay_rate',
        'decay_type',
        'num_layers',
        'layer_decay_rate',
    ),
    ('optim_wrapper', 'paramwise_cfg', 'custom_keys', '*'): ('lr_mult', 'decay_mult'),
    ('param_scheduler', '*'): ('convert_to_iter_based',),
    ('default_hooks', '*'): ('priority',),
    ('custom_hooks', '*'): ('priority',),
    ('model', 'segmentor', 'test_cfg'): ('mode', 'crop_size', 'stride'),
    ('model', 'test_cfg'): ('mode', 'crop_size', 'stride'),
    ('auto_scale_lr',): ('enable', 'base_batch_size'),
    ('env_cfg',): ('resource_limit',),
}
_MMENGINE_KEYS = ('type', '_delete_', '_scope_')
# The entries that the command sets, and the flag that changes each.
_RESERVED_ENTRIES = dict(work_dir='--out', resume='--resume', method='--method')
_SEE_CONFIG = 'See the config that --config-only writes.'


def list_parameter_names(consumer: Any) -> set[str]:
    """Return the parameter names of a function or a class, following ``**kwargs`` into the class's bases."""
    functions = [consumer]
    if isclass(consumer):
        functions = [vars(base)['__init__'] for base in consumer.__mro__[:-1] if '__init__' in vars(base)]
    names: set[str] = set()
    for function in functions:
        parameters = signature(function).parameters.values()
        names.update(parameter.name for parameter in parameters if parameter.name != 'self')
        if all(parameter.kind is not Parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names


def find_registered_types(name: Any) -> list[Any]:
    """Return every class or function that the value ``name`` of a config's ``type`` may refer to."""
    if not isinstance(name, str):
        return [name] if callable(name) else []
    return [registered for registry in _REGISTRIES if (registered := registry.get(name)) is not None]


def _suggest_key(key: str, valid_keys: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key, valid_keys, 1, cutoff=0.8)), None)


def build_unknown_key_error(origin: object, path: KeyPath, valid_keys: Iterable[str], advice: str) -> InputError:
    """Return the error for the last key of ``path``. It suggests a similar valid key, or else gives ``advice``."""
    if suggestion := _suggest_key(path[-1], valid_keys):
        advice = f'Did you mean {".".join((*path[:-1], suggestion))}?'
    return InputError(f'{origin}: nothing reads {".".join(path)}. {advice}')


def _list_accepted_keys(path: KeyPath, entry: Mapping[str, Any]) -> set[str] | None:
    """Return the keys that are read from the entry at ``path``, or ``None`` if its consumer is unknown."""
    consumers = find_registered_types(entry.get('type')) + ([_CONSUMERS[path]] if path in _CONSUMERS else [])
    extra_keys = _EXTRA_KEYS.get(path, _EXTRA_KEYS.get((*path[:-1], '*')))
    if not consumers and extra_keys is None:
        return None
    return set(extra_keys or ()).union(*map(list_parameter_names, consumers))


def _iterate_key_paths(options: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    for key, value in options.items():
        path = (*prefix, *str(key).split('.'))
        yield from _iterate_key_paths(value, path) if isinstance(value, Mapping) and value else [path]


def _get_child(node: Any, key: str) -> Any:
    if isinstance(node, list | tuple):
        return node[int(key)] if key.isdecimal() and int(key) < len(node) else None
    return node.get(key) if isinstance(node, Mapping) else None


def _check_key_path(path: KeyPath, original: Any, merged: Any) -> None:
    """Refuse a key of ``path`` that the override added to ``merged`` and that nothing reads, or an unknown type."""
    for depth, key in enumerate(path):
        parent, existing_keys = path[:depth], set(original) if isinstance(original, Mapping) else set()
        if isinstance(merged, Mapping) and key not in (*existing_keys, *_MMENGINE_KEYS):
            accepted_keys = _list_accepted_keys(parent, merged)
            valid_keys = existing_keys | (accepted_keys or set())
            if parent == ('default_hooks',):  # A hook may have any name, but a new one needs a type.
                is_valid = isinstance(merged[key], Mapping) and 'type' in merged[key]
            else:
                is_valid = not _suggest_key(key, valid_keys) if accepted_keys is None else key in accepted_keys
            if not is_valid:
                raise build_unknown_key_error('--cfg-options', (*parent, key), valid_keys, _SEE_CONFIG)
        has_other_registry = any(part.endswith(('_cfg', 'clip_grad')) for part in parent[1:])  # Such as `norm_cfg`.
        if key == 'type' and not has_other_registry and not find_registered_types(merged[key]):
            raise InputError(
                f'--cfg-options: nothing is registered as {merged[key]!r}, for {".".join(path)}. '
                'Correct the name, or add its module to custom_imports.'
            )
        original, merged = _get_child(original, key), _get_child(merged, key)


def _is_replacement(key: str, new_type: Any, config: Config) -> bool:
    """Whether ``key`` holds what a config of ``new_type`` cannot be merged into: a name, None or another refiner."""
    entry = reduce(_get_child, key.split('.'), config._cfg_dict)
    if not isinstance(entry, Mapping):
        return key.startswith('model.refiner')
    return key == 'model.refiner' and entry.get('type') != new_type


def merge_overrides(config: Config, options: Mapping[str, Any]) -> Config:
    """Return a copy of ``config`` with the dotted keys of ``options`` set, without validating the key names."""
    merged = deepcopy(config)
    for key, value in options.items():
        if flag := _RESERVED_ENTRIES.get(key.partition('.')[0]):
            raise InputError(f'--cfg-options cannot change {key}. Use {flag}.')
        if isinstance(value, Mapping) and 'type' in value and _is_replacement(key, value['type'], merged):
            value = dict(value, _delete_=True)
        try:
            merged.merge_from_dict({key: deepcopy(value)})
        except (KeyError, TypeError) as error:
            raise InputError(f"--cfg-options: {key} does not fit the config's structure. {_SEE_CONFIG}") from error
    return merged


def apply_overrides(config: Config, options: Mapping[str, Any]) -> Config:
    """Return a copy of ``config`` with the dotted keys of ``options`` set.

    Raises:
        InputError: Nothing reads one of the keys, or a ``type`` is not registered.
    """
    merged = merge_overrides(config, options)
    original_values, merged_values = config.to_dict(), merged.to_dict()
    for path in _iterate_key_paths(options):
        _check_key_path(path, original_values, merged_values)
    return merged
