"""Looks up data set settings in a config, without building the data set."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from mmseg.registry import DATASETS


def find_dataset(config: Mapping[str, Any], *loader_keys: str) -> Mapping[str, Any]:
    """Return the innermost data set config of the first of ``loader_keys`` that is set, or an empty dict."""
    dataset: Mapping[str, Any] = next((config[name].get('dataset', {}) for name in loader_keys if config.get(name)), {})
    while 'dataset' in dataset or 'datasets' in dataset:
        dataset = dataset.get('dataset') or dataset['datasets'][0]
    return dataset


def find_main_dataset(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return find_dataset(config, 'test_dataloader', 'val_dataloader', 'train_dataloader')


def get_dataset_class(dataset: Mapping[str, Any]) -> Any:
    """Return the class of the config's ``type``, or ``None`` if it is not registered."""
    dataset_type = dataset.get('type')
    return DATASETS.get(dataset_type) if isinstance(dataset_type, str) else dataset_type


def get_dataset_default(dataset: Mapping[str, Any], argument: str) -> Any:
    """Return the default of the data set class's constructor ``argument``, or ``None`` if it is unknown."""
    dataset_type = get_dataset_class(dataset)
    parameter = signature(dataset_type).parameters.get(argument) if dataset_type else None
    return None if parameter is None or parameter.default is parameter.empty else parameter.default


def find_test_pipeline(config: Mapping[str, Any]) -> Sequence[dict] | None:
    """Return the test or validation data set's pipeline, or else the top-level ``test_pipeline``."""
    return find_dataset(config, 'test_dataloader', 'val_dataloader').get('pipeline') or config.get('test_pipeline')


def find_train_pipeline(config: Mapping[str, Any]) -> Sequence[dict]:
    return find_dataset(config, 'train_dataloader').get('pipeline') or config.get('train_pipeline') or []
