"""Scales the number of training steps to the batch size and the number of ranks."""

import math
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from ...recipes.crop_budget import CropBudget

STATE_KEY = 'crop_budget'
# The attributes of MMEngine's schedulers that are derived from `end`.
_SCHEDULER_LENGTHS = ('end', 'total_iters', 'T_max')


@HOOKS.register_module()
class CropBudgetHook(Hook):
    """Sets the number of steps from a `CropBudget`. A resumed run rescales only the steps that remain.

    Args:
        crop_count, min_iters, max_iters: As in `CropBudget`.
        planned_iters: The ``train_cfg.max_iters`` that was computed from them. Any other value was set by the
            user, and disables the hook.
    """

    priority = 'HIGHEST'  # Other hooks read `runner.max_iters` in `before_train`.

    def __init__(self, crop_count: int, min_iters: int, max_iters: int, planned_iters: int) -> None:
        self.budget, self.planned_iters = CropBudget(crop_count, min_iters, max_iters), planned_iters
        self._loaded_state: dict[str, int] | None = None
        self._state: dict[str, int] | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._loaded_state = checkpoint.get(STATE_KEY) if runner._resume else None

    def before_train(self, runner: Runner) -> None:
        if runner.max_iters != self.planned_iters:
            return
        total_batch_size = runner.train_dataloader.batch_sampler.batch_size * runner.world_size
        uninterrupted_iters = self.budget.compute_iters(total_batch_size)
        previous = self._loaded_state or dict(end=self.planned_iters, uninterrupted_iters=self.planned_iters)
        remaining_iters = max(previous['end'] - runner.iter, 0)
        end = runner.iter + math.ceil(remaining_iters * uninterrupted_iters / previous['uninterrupted_iters'])
        self._state = dict(end=end, uninterrupted_iters=uninterrupted_iters)
        if end != runner.max_iters:
            runner.logger.info(f'With {total_batch_size} crops in each step, training ends at step {end}.')
        runner.train_loop._max_iters = end
        runner.optim_wrapper.initialize_count_status(runner.model, runner.iter, end)
        for scheduler in runner.param_schedulers or ():
            if not scheduler.by_epoch and scheduler.end == previous['end']:
                _extend_scheduler(scheduler, end - previous['end'])

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._state:
            checkpoint[STATE_KEY] = self._state


def _extend_scheduler(scheduler: Any, extra_iters: int) -> None:
    """Move the end of ``scheduler``. It is recursive, so the decay continues from the current value."""
    for name in _SCHEDULER_LENGTHS:
        if hasattr(scheduler, name):
            setattr(scheduler, name, getattr(scheduler, name) + extra_iters)
