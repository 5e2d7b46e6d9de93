"""A progress bar for training."""

from typing import Any

from mmengine.hooks import Hook
from mmseg.registry import HOOKS

from ...utils.progress import show_progress


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows the completed steps and the remaining time on standard error, with the title ``phase``."""

    priority = 'LOWEST'

    def __init__(self, phase: str = 'Training') -> None:
        self.phase = phase

    def before_train(self, runner: Any) -> None:
        self.advance = runner.until_trained.enter_context(show_progress(self.phase, runner.max_iters - runner.iter))

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.advance()
