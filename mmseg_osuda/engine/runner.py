"""The Runner of every config that holds an adapter or a component, or sets ``runner_type='AdaptationRunner'``."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.registry import RUNNERS
from torch import Tensor, nn

from ..io.checkpoints.checkpoint_reader import read_checkpoint
from ..io.checkpoints.key_matching import match_weights
from ..models.adapters.base import Adapter, TrainingAdapter
from ..models.adapters.run_context import TrainingSetup
from ..recipes.run_directory import relocate_config
from ..utils.errors import InputError
from ..utils.files import lock_directory, remove_temporary_files
from .checkpoint_runner import SafeCheckpointRunner
from .component_runner import ComponentRunner
from .cpu_runner import CpuRunner
from .hooks.adaptation_hook import AdaptationHook, get_training_state_owner
from .hooks.allocator_hook import KeepFreedMemoryHook
from .hooks.average_norm_stats_hook import AverageNormStatsHook
from .hooks.divergence_hook import DivergenceHook
from .mixed_precision import MixedPrecisionRunner
from .model_wrappers import unwrap_model
from .runner_context import RunnerContext
from .seeded_batches import compute_worker_count

# What a `TrainingAdapter` or a `ComponentTraining` needs. They are added to a config that does not name them.
_ADAPTER_HOOKS = (AdaptationHook, AverageNormStatsHook, DivergenceHook, KeepFreedMemoryHook)


@RUNNERS.register_module()
class AdaptationRunner(ComponentRunner, CpuRunner, MixedPrecisionRunner, SafeCheckpointRunner):
    """Lets an adapter prepare its training, and starts it from the weights that it asks for.

    Attributes:
        setup: The result of `TrainingAdapter.prepare`.
        until_trained: Is closed when `train` ends, in whatever way.
    """

    setup = TrainingSetup(None)
    until_trained: ExitStack
    _load_from: str | None
    _resume: bool
    _train_dataloader: Any

    @classmethod
    def from_cfg(cls, cfg: Any) -> 'AdaptationRunner':
        return super().from_cfg(relocate_config(cfg))

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataloader, dict) and dataloader.get('num_workers') == 'auto':
            dataloader = dict(dataloader, num_workers=compute_worker_count())
        return CpuRunner.build_dataloader(dataloader, *args, **kwargs)

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        segmentor = super().build_model(model)
        if isinstance(unwrap_model(segmentor), Adapter):
            # Adapters train the inference graph, which skips some branches of some models.
            self.cfg.setdefault('find_unused_parameters', True)
        return segmentor

    def register_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().register_hooks(*args, **kwargs)
        for hook_class in _ADAPTER_HOOKS if get_training_state_owner(self) is not None else ():
            if not any(isinstance(hook, hook_class) for hook in self.hooks):
                self.register_hook(hook_class())

    def train(self) -> nn.Module:
        adapter = unwrap_model(self.model)
        with ExitStack() as self.until_trained:
            if self.rank == 0:
                self.until_trained.enter_context(lock_directory(Path(self.work_dir)))
                remove_temporary_files(Path(self.work_dir))
            if not isinstance(adapter, TrainingAdapter):
                return super().train()
            try:
                return self._train_adapter(adapter)
            except KeyboardInterrupt:
                self.logger.warning('Interrupted. To go on, run the same command with --resume.')
                raise

    def _train_adapter(self, adapter: TrainingAdapter) -> nn.Module:
        if self._resume and self.loads_from_work_dir():
            raise InputError(
                f'load_from is {self._load_from}, in the work directory. Keep the source model elsewhere and leave '
                'load_from at it: --resume finds the latest checkpoint.'
            )
        loader = self._train_dataloader
        dataset = loader.get('dataset') if isinstance(loader, Mapping) else getattr(loader, 'dataset', None)
        self.setup = adapter.prepare(RunnerContext(self._load_from, dataset, self.work_dir, self.logger))
        if self.setup.skip_training:
            return self.model
        if self.setup.dataset is not None:
            self._train_dataloader = dict(loader, dataset=self.setup.dataset)
        self.select_first_checkpoint(self.setup.initial_checkpoint)
        if adapter.needs_source_weights and self._load_from is None and not self._has_loaded:
            advice = " Or, for a new student: model.student_init='imagenet'" if self.cfg.model.get('sources') else ''
            raise InputError(f'No source model is set. Add: --cfg-options load_from=CHECKPOINT{advice}')
        return super().train()

    def load_or_resume(self) -> None:
        is_first_load = not (self._has_loaded or self._resume)
        super().load_or_resume()
        for key, buffer in unwrap_model(self.model).named_buffers() if is_first_load else ():
            if key in self.setup.initial_statistics:
                buffer.copy_(self.setup.initial_statistics[key])

    def read_initial_weights(self) -> dict[str, Tensor] | None:
        """Return the weights that the adapter fine-tunes, also in a resumed run, with their own norm statistics."""
        if (checkpoint := self.setup.initial_checkpoint) is None:
            return None
        return match_weights(unwrap_model(self.model), read_checkpoint(checkpoint).weights, checkpoint)

    def _init_model_weights(self) -> None:
        # Weights that a checkpoint replaces need no ImageNet download.
        if not (isinstance(unwrap_model(self.model), Adapter) and self._load_from):
            super()._init_model_weights()
