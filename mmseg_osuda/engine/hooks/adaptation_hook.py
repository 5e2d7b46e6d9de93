"""Makes a resumed adaptation run identical to an uninterrupted one."""

from typing import Any

import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner
from mmengine.utils import apply_to
from mmseg.registry import HOOKS

from ...models.adapters.base import TrainingAdapter
from ...models.components import ComponentTraining, get_component_training
from ...utils.errors import InputError
from ...utils.randomness import seed_generators
from ..model_wrappers import unwrap_model
from ..seeded_batches import SeededBatches, get_sampler

STATE_KEY = 'osuda'
STATE_FORMAT = 1


def get_training_state_owner(runner: Runner) -> TrainingAdapter | ComponentTraining | None:
    model = unwrap_model(runner.model)
    return model if isinstance(model, TrainingAdapter) else get_component_training(model)


@HOOKS.register_module()
class AdaptationHook(Hook):
    """Seeds each step of a `TrainingAdapter` or a `ComponentTraining`, and saves its state beside the weights."""

    priority = 'VERY_HIGH'

    def before_run(self, runner: Runner) -> None:
        self.initial_seed = runner.seed
        for hook in runner.hooks:  # MMEngine deletes the oldest checkpoint before it writes the next.
            if isinstance(hook, CheckpointHook) and hook.max_keep_ckpts == 1:
                hook.max_keep_ckpts = 2

    def before_train(self, runner: Runner) -> None:
        sampler = get_sampler(runner.train_dataloader)
        if getattr(sampler, 'seed', None) == self.initial_seed:  # It was built before resuming restored the run's seed.
            sampler.seed = runner.seed
        if isinstance(runner.train_loop, IterBasedTrainLoop):
            runner.train_loop.dataloader_iterator = batches = SeededBatches(runner)
            runner.until_trained.callback(batches.close)

    def before_train_epoch(self, runner: Runner) -> None:
        seed_generators(runner.seed, runner.rank, runner.iter, 2)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # Ranks draw differently, and a resumed run draws as an uninterrupted one, with no state to save.
        seed_generators(runner.seed, runner.rank, runner.iter)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if (owner := get_training_state_owner(runner)) is not None:
            state = apply_to(owner.get_adaptation_state(), torch.is_tensor, torch.Tensor.cpu)
            checkpoint[STATE_KEY] = dict(format=STATE_FORMAT, **state)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        is_training = isinstance(runner._train_loop, BaseLoop)  # Only `train` builds that loop.
        owner = get_training_state_owner(runner)
        if owner is None or not (is_training and runner._resume):
            return
        state = checkpoint.get(STATE_KEY)
        if state is None and isinstance(owner, ComponentTraining):  # The stock Runner saves no such state.
            state = dict(format=STATE_FORMAT, step=checkpoint['meta']['iter'])
        if state is None:
            raise InputError(f'{runner._load_from} is not from an adaptation run. Choose another work directory.')
        if state['format'] > STATE_FORMAT:
            raise InputError(f'{runner._load_from} is from a newer mmseg-osuda. Upgrade to resume it.')
        owner.load_adaptation_state(state)
