"""What ``predict``, ``evaluate``, ``export`` and `Predictor` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..inputs.source_model import ConfigLike, SourceModel, read_source_model
from ..io.config_files import read_config
from ..recipes.overrides import apply_overrides


def apply_model_options(config: ConfigLike, options: Mapping[str, Any] | None) -> ConfigLike:
    return apply_overrides(read_config(config), options) if options else config


def read_model_with_options(
    config: ConfigLike, checkpoint: str | Path, options: Mapping[str, Any] | None
) -> SourceModel:
    """Return the source model, with ``options`` applied to its config."""
    return read_source_model(apply_model_options(config, options), checkpoint)
