"""The visualizer backends of a run: those of the source model's config, or of ``--cfg-options``."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from mmengine.config import Config
from mmseg.registry import VISBACKENDS

from ..utils.errors import InputError


def _convert_to_configs(backends: Any) -> list[dict]:
    """Return a list of configs, from one backend or several, each a config or a registry name."""
    entries = backends if isinstance(backends, list | tuple) else [backends] if backends else []
    return [dict(entry) if isinstance(entry, Mapping) else dict(type=entry) for entry in entries]


def _find_problem(backend: Mapping[str, Any]) -> str | None:
    """Return why ``backend`` cannot be built, if so. The Runner would fail on it only after labelling."""
    name = backend.get('type')
    backend_class: Any = VISBACKENDS.get(name) if isinstance(name, str) else name
    if not callable(backend_class):
        return f'{name!r} is not a registered visualizer backend'
    # Each of MMEngine's backends is named after the package that it imports.
    package = backend_class.__name__.removesuffix('VisBackend').lower()
    if backend_class.__module__.startswith('mmengine.') and package != 'local' and find_spec(package) is None:
        return f'{backend_class.__name__} needs `pip install {package}`'
    return None


def _read_backends(source_config: Config) -> list[dict]:
    return _convert_to_configs((source_config.get('visualizer') or {}).get('vis_backends'))


def select_usable_backends(source_config: Config) -> list[dict]:
    """Return the backends that can be built, without ``save_dir``, so that they write to the run's work directory."""
    usable_backends = [backend for backend in _read_backends(source_config) if not _find_problem(backend)]
    return [{key: value for key, value in backend.items() if key != 'save_dir'} for backend in usable_backends]


def describe_unusable_backends(source_config: Config) -> list[str]:
    problems = filter(None, map(_find_problem, _read_backends(source_config)))
    return [f"A visualizer backend of the model's config is not used: {problem}." for problem in problems]


def parse_backends(backends: Any) -> list[dict]:
    """Return the value of ``visualizer.vis_backends`` as a list of configs, or raise `InputError`."""
    configs = _convert_to_configs(backends)
    if problem := next(filter(None, map(_find_problem, configs)), None):
        raise InputError(f'--cfg-options visualizer.vis_backends: {problem}.')
    return configs
