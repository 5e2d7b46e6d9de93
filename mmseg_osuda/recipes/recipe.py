"""Loads a recipe, which is a file in ``configs/recipes``, and selects the one that suits the inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from ..io.config_files import get_shipped_configs_directory, read_config
from ..utils.errors import InputError, check_choice
from .overrides import merge_overrides
from .recipe_settings import (
    AugmentSettings,
    BySizeSettings,
    MethodSettings,
    ScheduleSettings,
    SelectionSettings,
    build_settings,
)

_RECIPE_DIRECTORY = get_shipped_configs_directory() / 'recipes'
# The typed entries from which a run's config is derived. Unlike `selection`, they are not saved in it.
RECIPE_ONLY_ENTRIES = ('method', 'schedule', 'augment', 'by_size', 'on_gpu')


@dataclass(frozen=True)
class Recipe:
    """A recipe file, with the user's overrides of its typed entries.

    Args:
        reason: Why the recipe was selected.
        config: The file's content. Do not modify it.
        schedule: ``None`` for a recipe that only updates the norm statistics.
        by_size: ``None`` for a recipe that trains on every image.
    """

    name: str
    reason: str
    config: Config
    method: MethodSettings
    schedule: ScheduleSettings | None
    augment: AugmentSettings
    by_size: BySizeSettings | None
    selection: SelectionSettings

    @property
    def trains(self) -> bool:
        return self.schedule is not None


def check_method(name: str | None) -> None:
    if name is not None:
        check_choice('--method', name, sorted(path.stem for path in _RECIPE_DIRECTORY.glob('*.py')))


def load_recipe(name: str, options: Mapping[str, Any] | None = None, reason: str = 'you asked for it') -> Recipe:
    """Return the recipe ``name``. Of the ``--cfg-options`` in ``options``, it applies those to its typed entries."""
    check_method(name)
    path = _RECIPE_DIRECTORY / f'{name}.py'
    config = read_config(path)
    config.setdefault('selection', {})
    if get_device() != 'cpu':
        config.merge_from_dict(config.get('on_gpu', {}))
    overridable = {'schedule', 'augment', 'by_size', 'selection'}.intersection(config)
    overrides = {key: value for key, value in (options or {}).items() if key.partition('.')[0] in overridable}
    config, origin = merge_overrides(config, overrides), '--cfg-options' if overrides else path
    return Recipe(
        name,
        reason,
        config,
        build_settings(MethodSettings, 'method', config.method, path),
        build_settings(ScheduleSettings, 'schedule', config.schedule, origin) if 'schedule' in config else None,
        build_settings(AugmentSettings, 'augment', config.get('augment', {}), origin),
        build_settings(BySizeSettings, 'by_size', config.by_size, origin) if config.get('by_size') else None,
        build_settings(SelectionSettings, 'selection', config.selection, origin),
    )


def _get_default_name(image_count: int, has_source: bool, teacher_count: int) -> str:
    if teacher_count:
        return 'multi-source'
    if not has_source:
        return 'source-free'
    return 'one-shot' if image_count == 1 else 'source-and-target'


def select_recipe(
    name: str | None, image_count: int, has_source: bool, teacher_count: int, options: Mapping[str, Any] | None = None
) -> Recipe:
    """Return the recipe ``name``, or the default for the inputs if ``name`` is ``None``.

    Raises:
        InputError: The recipe does not accept these inputs.
    """
    if name is None:
        reason = f'you gave {image_count} target images' if image_count > 1 else 'you gave one target image'
        reason += ', labelled source data' if has_source else ', no source data'
        reason += f' and {teacher_count + 1} source models' if teacher_count else ' and one source model'
        recipe = load_recipe(_get_default_name(image_count, has_source, teacher_count), options, reason)
    else:
        recipe = load_recipe(name, options)
    method, flag = recipe.method, f'--method {recipe.name}'
    for is_used, is_passed, input_flags in (
        (method.uses_source, has_source, '--source-images and --source-labels'),
        (method.uses_teachers, teacher_count > 0, '--teacher'),
    ):
        if is_used is not None and is_used != is_passed:
            problem, fix = ('needs', 'Add') if is_used else ('does not use', 'Remove')
            raise InputError(f'{flag} {problem} {input_flags}. {fix} {input_flags}, or omit --method.')
    if method.max_image_count and image_count > method.max_image_count:
        raise InputError(f'{flag} takes up to {method.max_image_count} images, not {image_count}. Omit --method.')
    return recipe
