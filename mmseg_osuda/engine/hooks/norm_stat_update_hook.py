"""The norm update, for any config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from ...datasets.target_images import ImageSource, TargetImages
from ...inference.batch_predictor import BatchPredictor
from ...io.checkpoints.checkpoint_writer import save_inference_checkpoint
from ...migrations import restore_stored_names
from ...models.adapters.test_time import TestTimeAdapter
from ...models.layers.norm_layers import MIN_VALUES_PER_CHANNEL, check_source_statistics_weight, find_statistics_layers
from ...pseudo_labels.norm_update import update_statistics
from ...utils.dataset_configs import find_test_pipeline
from ...utils.digests import compute_settings_digest
from ...utils.errors import InputError, check_choice
from ..model_wrappers import unwrap_model

# The entry of a checkpoint's ``meta`` that records the update which its statistics have had.
RECORD_KEY = 'norm_update'


@HOOKS.register_module()
class NormStatUpdateHook(Hook):
    """Source-free Eq. 1, once. No label is read. A checkpoint that has had this update does not get it again.

    Args:
        prior: Lambda, the weight of the stored statistics.
        images: The target images; by default those of the loop that is running.
        pipeline: A test pipeline to load them with; by default the config's.
        amp: Use bfloat16 where the hardware has it.
        when: In a training run, update ``'before_train'``, which needs norm layers that are frozen,
            or ``'after_train'``: after the last step, and before it is validated and saved.
        out_file: Where a run with no training step saves the updated model, relative to the work directory.
            ``None`` saves nothing.
    """

    def __init__(
        self,
        prior: float = 0.0,
        images: ImageSource | None = None,
        pipeline: Sequence[dict] | None = None,
        amp: bool = True,
        when: Literal['before_train', 'after_train'] = 'before_train',
        out_file: str | None = 'norm_updated.pth',
    ) -> None:
        check_source_statistics_weight(prior)
        check_choice('NormStatUpdateHook.when', when, ('before_train', 'after_train'))
        self.prior, self.images, self.pipeline, self.amp = prior, images, pipeline, amp
        self.when, self.out_file = when, out_file
        self._record: dict[str, Any] = {}
        self._has_started = False

    def before_run(self, runner: Runner) -> None:
        model = unwrap_model(runner.model)
        if self.prior == 1:
            raise InputError('NormStatUpdateHook: prior=1 keeps every statistic. Lower prior, or remove the hook.')
        if not find_statistics_layers(model):
            raise InputError(
                'NormStatUpdateHook: this model stores no norm statistics (it has no BN, SyncBN or '
                'InstanceNorm that tracks them), so there is nothing to update. Remove the hook.'
            )
        if isinstance(model, TestTimeAdapter) and model.settings.prior == 0 and 'prior' not in model.settings.learn:
            raise InputError(
                'NormStatUpdateHook: TestTimeAdapter with a prior of 0 does not use the stored statistics. '
                'Set model.prior above 0, or remove the hook.'
            )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._record = (checkpoint.get('meta') or {}).get(RECORD_KEY) or {}
        self._has_started = False

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._record:
            checkpoint['meta'][RECORD_KEY] = dict(self._record, is_from_training=True)

    def before_train(self, runner: Runner) -> None:
        self._has_started = True
        if runner.max_iters == 0:
            self._update_and_save(runner, runner.train_dataloader)
        elif self.when == 'after_train':
            if runner.iter < runner.max_iters:
                self._record = {}  # Training changes the statistics that the loaded checkpoint had.
        elif runner.iter == 0:  # A resumed run has had its update.
            self._check_update_survives_training(runner)
            self._update_once(runner, runner.train_dataloader)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.when == 'after_train' and self.is_last_train_iter(runner):
            self._update_once(runner, runner.train_dataloader)

    def before_val(self, runner: Runner) -> None:
        self._before_evaluation(runner, runner.val_dataloader)

    def before_test(self, runner: Runner) -> None:
        self._before_evaluation(runner, runner.test_dataloader)

    def _before_evaluation(self, runner: Runner, loader: Any) -> None:
        if self._has_started:
            return
        self._has_started = True
        if self.images is None and self._record.get('is_from_training'):
            runner.logger.info(
                'NormStatUpdateHook: the checkpoint was trained with this hook, so its statistics are not changed. '
                "Set the hook's images to update them again."
            )
        else:
            self._update_and_save(runner, loader)

    def _check_update_survives_training(self, runner: Runner) -> None:
        model = unwrap_model(runner.model).train()
        layers = find_statistics_layers(model)
        training_count = sum(layer.training and layer.momentum != 0 for layer in layers)
        if training_count == len(layers):
            option = "model.norm_stats='frozen'" if hasattr(model, 'norm_stats') else 'model.backbone.norm_eval=True'
            raise InputError(
                'NormStatUpdateHook: every norm layer trains on batch statistics, which overwrite the update. '
                f"Add when='after_train' to the hook, or set {option}."
            )
        if training_count:
            runner.logger.warning(
                f'NormStatUpdateHook: training overwrites the statistics of {training_count} of {len(layers)} norm '
                "layers, which are not frozen. when='after_train' updates all of them."
            )

    def _update_and_save(self, runner: Runner, loader: Any) -> None:
        if self._update_once(runner, loader) and self.out_file and runner.rank == 0:
            path, metainfo = Path(runner.work_dir, self.out_file), getattr(loader.dataset, 'metainfo', {})
            save_inference_checkpoint(
                path, unwrap_model(runner.model).state_dict(), metainfo, **{RECORD_KEY: self._record}
            )
            runner.logger.info(f'NormStatUpdateHook: saved the updated model as {path}.')

    def _update_once(self, runner: Runner, loader: Any) -> bool:
        """Return whether the statistics changed."""
        images = TargetImages(self.images or loader.dataset, self.pipeline or find_test_pipeline(runner.cfg))
        digest = compute_settings_digest(
            [float(self.prior), sorted(map(os.path.abspath, images.paths)), restore_stored_names(self.pipeline)]
        )
        if self._record.get('digest') == digest:
            runner.logger.info(
                'NormStatUpdateHook: the checkpoint has already had this update, so its statistics are not changed.'
            )
            return False
        model = unwrap_model(runner.model)
        forward = BatchPredictor(getattr(model, 'segmentor', model), amp=self.amp).predict_logits
        layer_count = update_statistics(model, forward, images, self.prior, self.amp)
        if not layer_count:
            raise InputError(
                f'NormStatUpdateHook: no norm layer saw {MIN_VALUES_PER_CHANNEL} values. Give it more images.'
            )
        self._record = dict(digest=digest)
        runner.logger.info(
            f'NormStatUpdateHook: updated the statistics of {layer_count} norm layers from {len(images)} images, '
            f'with prior={self.prior}.'
        )
        return True
