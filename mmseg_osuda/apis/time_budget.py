"""Sizes a run for ``--time-budget``: the number of images that are labelled, and of training steps."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..pseudo_labels.encoders.disk_cache import use_feature_cache
from ..pseudo_labels.job import uses_pseudo_labels
from ..recipes.compose import compose_config
from ..recipes.plan import Plan
from ..utils.errors import InputError
from ..utils.logger import logger
from .duration_estimate import RunCosts, measure_costs
from .labelling_setup import build_labelling_job

# Labelling gets at most this fraction of the time that depends on the run's size.
_MAX_LABELLING_FRACTION = 0.4
# Fewer steps do not complete the learning rate's warm-up.
_MIN_ITERATIONS = 20


def allocate_time(costs: RunCosts, seconds: float, min_image_count: int, max_image_count: int) -> tuple[int, int]:
    """Return the numbers of labelled images and of training steps that take ``seconds``. The latter may be negative."""
    affordable_count = math.floor(_MAX_LABELLING_FRACTION * (seconds - costs.fixed) / costs.per_image)
    image_count = min(max(affordable_count, min_image_count), max_image_count)
    return image_count, math.floor((seconds - costs.compute_seconds(image_count, 0)) / costs.per_iteration)


def fit_plan_to_budget(plan: Plan, get_elapsed_seconds: Callable[[], float]) -> Plan:
    """Return the plan of a run that ends about ``plan.time_budget`` minutes after the command started.

    Raises:
        InputError: The budget is too short for the smallest run.
    """
    recipe, schedule, by_size = plan.recipe, plan.recipe.schedule, plan.recipe.by_size
    assert plan.time_budget is not None
    assert schedule is not None
    config, file_count = compose_config(plan), len(plan.inputs.usable_files)
    job = build_labelling_job(plan) if uses_pseudo_labels(config) else None
    # The output directory must stay empty until it is locked, and cached features would hide the encoder's time.
    with TemporaryDirectory() as directory, use_feature_cache(Path(directory), directory):
        costs = measure_costs(plan, config, job)
    costs = replace(costs, fixed=costs.fixed + get_elapsed_seconds())
    min_count = recipe.selection.min_images_to_generalise if by_size else file_count
    min_count += len(plan.inputs.annotated_files)  # They are always labelled.
    image_count, iteration_count = allocate_time(costs, 60 * plan.time_budget, min_count, file_count)
    if iteration_count < _MIN_ITERATIONS:
        min_seconds = costs.compute_seconds(image_count, 2 * _MIN_ITERATIONS)
        raise InputError(
            f'--time-budget {plan.time_budget:g} is too short for this model on this machine. '
            f'Pass at least {math.ceil(min_seconds / 60)} (minutes), or use `mmseg-osuda predict --adapt`.'
        )
    iteration_count = min(iteration_count, schedule.most)
    logger.info(f'The time budget allows {iteration_count} steps on {image_count} of the {file_count} images.')
    # As a number of crops, which several ranks divide among them.
    crop_count = iteration_count * config.train_dataloader.batch_size
    schedule = replace(schedule, per_image=0, least=1, least_crops=crop_count, least_crops_if_known=0, factor=1)
    by_size = by_size and replace(by_size, label_least=image_count, label_one_in=file_count + 1)
    return replace(plan, recipe=replace(recipe, schedule=schedule, by_size=by_size))
