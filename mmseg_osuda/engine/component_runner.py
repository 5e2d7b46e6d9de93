"""Runs a stock config that names one of the five components."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.runner import Runner
from torch import nn

from ..io.checkpoints.latest import find_resume_checkpoint
from ..models.adapters.base import Adapter
from ..models.components import TRAINING_COMPONENTS, connect_components, find_modules, get_component_training
from ..models.heads.entropy_fusion import EntropyFusionHead
from ..utils.errors import InputError
from .compilation import compile_submodules
from .hooks.norm_stat_update_hook import NormStatUpdateHook
from .model_wrappers import unwrap_model

_COMPONENTS = (*TRAINING_COMPONENTS, EntropyFusionHead, NormStatUpdateHook)


def _iterate_types(node: Any) -> Iterator[Any]:
    """Yield every ``type`` in a config, and the class of everything that is already built."""
    if isinstance(node, Mapping):
        yield node.get('type')
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _iterate_types(child)
    else:
        yield from map(type, node.modules() if isinstance(node, nn.Module) else [node])


def find_component_types(config: Mapping[str, Any]) -> list[type]:
    """Return the components that a config's model and hooks name, with or without a scope, or as classes."""
    types = list(_iterate_types([config.get(key) for key in ('model', 'default_hooks', 'custom_hooks')]))
    names = {name.rpartition('.')[2] for name in types if isinstance(name, str)}
    classes = [entry for entry in types if isinstance(entry, type)]
    return [
        component
        for component in _COMPONENTS
        if component.__name__ in names or any(issubclass(entry, component) for entry in classes)
    ]


class ComponentRunner(Runner):
    """For an adapter, or a config with no component, it is the stock Runner."""

    _load_from: str | None
    _resume: bool

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        segmentor = super().build_model(model)
        connect_components(unwrap_model(segmentor))
        return segmentor

    def train(self) -> nn.Module:
        model, component_types = unwrap_model(self.model), find_component_types(self.cfg)
        if component_types and not isinstance(model, Adapter):
            if not (isinstance(self._train_loop, Mapping) and self._train_loop.get('max_iters') == 0):
                self._check_components(model, component_types)  # A run with no step only updates norm statistics.
            # A checkpoint in the work directory is MMEngine's way to resume from a chosen step.
            if not self.loads_from_work_dir():
                self.select_first_checkpoint(self._load_from)
        return super().train()

    def loads_from_work_dir(self) -> bool:
        return bool(self._load_from and Path(self._load_from).resolve().parent == Path(self.work_dir).resolve())

    def select_first_checkpoint(self, source: str | None) -> None:
        """MMEngine would "resume" from load_from, the ``source`` model, and so at its last iteration."""
        if self._has_loaded:
            return
        latest = find_resume_checkpoint(self.work_dir) if self._resume else None
        if self._resume and latest is None:
            self.logger.warning(f'{self.work_dir} has no checkpoint to resume from. Starting at step 0.')
        self._resume, self._load_from = latest is not None, latest or source

    def _check_components(self, model: nn.Module, component_types: list[type]) -> None:
        if isinstance(head := getattr(model, 'decode_head', None), EntropyFusionHead):
            head.loss()  # Raises: it does not train.
        for component in TRAINING_COMPONENTS:
            if component in component_types and not find_modules(model, component):
                raise InputError(
                    f'The config names {component.__name__}, but the model does not build it: its head may have no '
                    'loss_decode. Wrap the model in OneShotAdapter or SelfTrainingAdapter, which work with any head.'
                )
        if not (training := get_component_training(model)):
            return
        training.check_components()
        loader, backbone = self._train_dataloader, training.mixing_backbone
        batch_size = loader.get('batch_size', 1) if isinstance(loader, Mapping) else loader.batch_size
        if (
            backbone is not None
            and not training.target_pass
            and batch_size == 1
            and backbone.mixer.resolve_stages(backbone)
        ):
            raise InputError(
                'StyleMixResNet has no style to mix with: it has no target, and batch_size is 1. '
                'Add: --cfg-options model.backbone.target=IMAGE'
            )

    def _maybe_compile(self, target: str) -> None:
        model, options = unwrap_model(self.model), self.cfg.get('compile')
        owner = model if isinstance(model, Adapter) else get_component_training(model)
        if owner is not None and options not in (None, False):
            compile_submodules(model, owner.list_hooked_modules(), {} if options is True else options)
        else:
            super()._maybe_compile(target)
