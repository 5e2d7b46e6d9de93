"""Composes a run's config from its `Plan`, in memory."""

import sys
from copy import deepcopy
from dataclasses import asdict

from mmengine.config import Config

from ..io.config_files import get_custom_imports
from ..models.adapters.labelling_spec import LabellingSpec
from .adapter_entries import ADAPTER_ENTRY_BUILDERS, Entries, build_norm_update_entries
from .overrides import apply_overrides, find_registered_types, list_parameter_names
from .plan import Plan, select_training_images
from .recipe import RECIPE_ONLY_ENTRIES
from .training_crops import build_augmentation, build_student_config, compute_crop_size
from .vis_backends import parse_backends, select_usable_backends

_CHECKPOINTS_PER_RUN, _MIN_CHECKPOINT_INTERVAL = 10, 50


def _build_runtime_entries(plan: Plan) -> Entries:
    source_config, recipe_config = plan.inputs.source_model.config, plan.recipe.config
    imports = ['mmseg_osuda', *(name for model in plan.inputs.models for name in get_custom_imports(model.config))]
    return {
        'default_scope': source_config.get('default_scope') or recipe_config.default_scope,
        # With `allow_failed_imports`, a source config may name modules that were not imported.
        'custom_imports.imports': [name for name in dict.fromkeys(imports) if name in sys.modules],
        'randomness.seed': plan.seed,
        'load_from': str(plan.run_directory.get_checkpoint_path(0)),
        'work_dir': str(plan.run_directory.work_dir),
        'visualizer.vis_backends': select_usable_backends(source_config) or recipe_config.visualizer.vis_backends,
    }


def _merge_config(plan: Plan, *entry_groups: Entries) -> Config:
    """Return the recipe's config with ``entry_groups``, the runtime entries and ``plan.options``, in that order."""
    config = deepcopy(plan.recipe.config)
    for entries in (*entry_groups, _build_runtime_entries(plan)):
        config.merge_from_dict(entries)
    merged = apply_overrides(config, plan.options).to_dict()
    config = Config({key: value for key, value in merged.items() if key not in RECIPE_ONLY_ENTRIES})
    config.selection = asdict(plan.recipe.selection)
    config.visualizer.vis_backends = parse_backends(config.visualizer.get('vis_backends'))
    return config


def compose_config(plan: Plan) -> Config:
    """Return the run's config. It names files in ``plan.run_directory``, which `save_plan` writes."""
    inputs, recipe = plan.inputs, plan.recipe
    if recipe.schedule is None:
        return _merge_config(plan, build_norm_update_entries(plan))
    crop_size = compute_crop_size(inputs, recipe.augment.stretch_crop)
    batch_size = recipe.schedule.compute_batch_size(crop_size, recipe.config.train_dataloader.batch_size)
    budget = recipe.schedule.compute_crop_budget(len(inputs.usable_files), bool(inputs.annotated_files), batch_size)
    max_iters = plan.max_iters or budget.compute_iters(batch_size)
    augmentation = build_augmentation(inputs, crop_size, recipe.augment)
    training_entries = {
        'model.segmentor': build_student_config(inputs.source_model, crop_size),
        'train_dataloader.batch_size': batch_size,
        'train_cfg.max_iters': plan.max_iters,
        'default_hooks.checkpoint.interval': max(max_iters // _CHECKPOINTS_PER_RUN, _MIN_CHECKPOINT_INTERVAL),
    }
    config = _merge_config(plan, ADAPTER_ENTRY_BUILDERS[recipe.config.model.type](plan, augmentation), training_entries)
    for refiner in LabellingSpec.from_arguments(**config.model).refiners if plan.encoder else ():
        if any('encoder' in list_parameter_names(consumer) for consumer in find_registered_types(refiner.get('type'))):
            refiner.setdefault('encoder', plan.encoder)  # An option may have replaced the recipe's refiner.
    if config.train_cfg.get('max_iters', 0) is None:  # Neither --max-iters nor an option has set it.
        config.train_cfg.max_iters = planned_iters = budget.compute_iters(config.train_dataloader.batch_size)
        config.default_hooks.crop_budget = dict(type='CropBudgetHook', **asdict(budget), planned_iters=planned_iters)
    if plan.time_budget:  # Only a record: `train_cfg` and the data set's listing have these values.
        image_count, iteration_count = len(select_training_images(plan)), config.train_cfg.max_iters
        config.time_budget = dict(minutes=plan.time_budget, image_count=image_count, iteration_count=iteration_count)
    return config
