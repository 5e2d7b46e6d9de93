"""The one change that importing the plugin makes to MMEngine: which Runner ``Runner.from_cfg`` builds.

MMSeg's ``test.py`` ignores ``runner_type``, and a config that only names an adapter or a component has none.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from mmengine.runner import Runner

from ..migrations import migrate_config
from ..models.adapters.base import Adapter, get_adapter_class
from .component_runner import find_component_types
from .runner import AdaptationRunner

_stock_from_cfg = Runner.from_cfg.__func__


def _needs_adaptation_runner(config: Mapping[str, Any]) -> bool:
    return (
        config.get('runner_type') in (AdaptationRunner, AdaptationRunner.__name__)
        or issubclass(get_adapter_class(config.get('model')), Adapter)
        or bool(find_component_types(config))
    )


@wraps(_stock_from_cfg)
def _dispatch_from_cfg(runner_class: type[Runner], cfg: Any) -> Runner:
    cfg = migrate_config(cfg)
    if issubclass(runner_class, AdaptationRunner) or not _needs_adaptation_runner(cfg):
        return _stock_from_cfg(runner_class, cfg)
    if runner_class is Runner:
        return AdaptationRunner.from_cfg(cfg)
    combined_class: Any = type(
        runner_class.__name__, (AdaptationRunner, runner_class), {}
    )  # A user's own Runner keeps what it overrides.
    return combined_class.from_cfg(cfg)


Runner.from_cfg = classmethod(_dispatch_from_cfg)
