"""Interpolates the final weights of a fine-tuning run with its initial ones. This is not part of either paper."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from ...ops.weight_interpolation import interpolate_weights
from ...utils.errors import InputError
from ..model_wrappers import unwrap_model


@HOOKS.register_module()
class SourceBlendHook(Hook):
    """After the last step, and before it is saved, averages an adapter's weights with those it started from.

    Args:
        share: The fraction of the initial weights.
        full_until: In a longer run than this, the fraction falls in proportion. Distant weights may not average well.
    """

    def __init__(self, share: float = 0.35, full_until: int = 1000) -> None:
        self.share, self.full_until = share, full_until

    def before_train(self, runner: Runner) -> None:
        if not getattr(getattr(runner, 'setup', None), 'initial_checkpoint', None):
            raise InputError('SourceBlendHook needs an adapter that fine-tunes load_from. Remove the hook.')

    @torch.no_grad()
    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.is_last_train_iter(runner):
            model = unwrap_model(runner.model)
            fraction = self.share * min(self.full_until / runner.max_iters, 1)
            initial_weights = {**runner.read_initial_weights(), **runner.setup.initial_statistics}
            model.load_state_dict(interpolate_weights(model.state_dict(), initial_weights, fraction))
