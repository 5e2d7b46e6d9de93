"""Stops a diverged run before it overwrites a valid checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from torch import Tensor

from ...io.checkpoints.latest import find_resume_checkpoint
from ...utils.errors import InputError


@HOOKS.register_module()
class DivergenceHook(Hook):
    """Raises `InputError` if the loss of a step, or a weight that is about to be saved, is not finite."""

    priority = 'HIGH'

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._check_finite(runner, 'loss', [outputs['loss']])

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._check_finite(runner, 'model', filter(torch.is_tensor, checkpoint['state_dict'].values()))

    def _check_finite(self, runner: Runner, name: str, values: Iterable[Tensor]) -> None:
        if not all(value.isfinite().all() for value in values):
            checkpoint_path = find_resume_checkpoint(runner.work_dir)
            raise InputError(
                f'Training diverged: the {name} is not finite at step {runner.iter + 1}. '
                'Lower the learning rate or, in float16, resume with --cfg-options optim_wrapper.dtype=float32. '
                + (
                    f'The last valid checkpoint is {checkpoint_path}.'
                    if checkpoint_path
                    else f'The log is in {runner.work_dir}.'
                )
            )
