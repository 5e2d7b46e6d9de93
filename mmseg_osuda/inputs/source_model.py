"""Reads and validates the source model from its config and checkpoint."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmengine.registry import init_default_scope
from torch import Tensor, nn

from ..datasets.transforms.tracked_compose import get_transform_name
from ..inference.batch_predictor import BatchPredictor, list_overridden_methods
from ..inference.size_constraint import SizeConstraint
from ..io.checkpoints.checkpoint_reader import read_checkpoint
from ..io.checkpoints.key_matching import match_weights
from ..io.config_files import read_config
from ..models.builder import build_segmentor, get_segmentor_config, load_segmentor_weights
from ..models.layers.augmented_view import AugmentedView
from ..models.layers.logits import get_last_head
from ..models.layers.norm_layers import find_statistics_layers
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.dataset_configs import find_train_pipeline
from ..utils.errors import InputError, format_error
from .class_spec import ClassSpec, read_class_spec
from .input_sizes import find_size_constraint, get_input_channel_count
from .pipeline_spec import PipelineSpec

ConfigLike: TypeAlias = str | Path | Config
_RANDOM_RESIZE_TYPES = ('RandomResize', 'RandomChoiceResize')
_DEFAULT_CROP_SIZE = 512
_SECOND_VIEW_SCALE_FACTOR = 1.5
# Sliding-window stride for a fixed-size model, as a fraction of the window. Most MMSeg configs use this value.
_STRIDE_FRACTION = 2 / 3


@dataclass(frozen=True)
class SourceModel:
    """A config and the checkpoint that matches it.

    Args:
        model: The config of the stock segmentor.
        channels: The number of input channels.
        crop_size: The training (height, width), as far as the config declares it.
        overridden_methods: The prediction methods that the segmentor's class overrides.
    """

    config_path: Path
    checkpoint_path: Path
    config: Config
    model: ConfigDict
    weights: dict[str, Tensor]
    dataset_meta: dict[str, Any]
    classes: ClassSpec
    channel_count: int
    size_constraint: SizeConstraint
    crop_size: tuple[int, int]
    has_norm_statistics: bool
    overridden_methods: list[str]

    def build_predictor(
        self,
        pipeline: PipelineSpec,
        weights: Mapping[str, Tensor] | None = None,
        view: AugmentedView | None = None,
        amp: bool = False,
    ) -> BatchPredictor:
        return BatchPredictor(
            self.build_model(weights, view, amp),
            pipeline.tta_pipelines,
            pipeline.pack_transform,
            pipeline.tta_model,
            self.size_constraint,
            amp,
        )

    def build_model(
        self, weights: Mapping[str, Tensor] | None = None, view: AugmentedView | None = None, amp: bool = False
    ) -> nn.Module:
        """Build the model on the device, for inference.

        Args:
            weights: A state dict to load instead of the checkpoint's.
            view: A test-time augmentation whose prediction is averaged with that of the original image.
        """
        config = self.model
        if view:
            geometry = dict(zoom=view.zoom, flip=view.flip, size_multiple=view.size_multiple)
            config = dict(type='TwoViewAdapter', segmentor=config, amp=amp, priors=(1.0, view.prior), **geometry)
        return load_segmentor_weights(build_segmentor(config), weights or self.weights).to(get_device())

    def build_padded_segmentor(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """Build `padded_model` on the device, with ``weights`` or else the checkpoint's."""
        return load_segmentor_weights(build_segmentor(self.padded_model_config), weights or self.weights).to(
            get_device()
        )

    @property
    def padded_model_config(self) -> ConfigDict:
        """``model`` with a data preprocessor that pads images to satisfy ``size_constraint``."""
        model = deepcopy(self.model)
        if self.size_constraint.multiple != 1 and not model.data_preprocessor.get('test_cfg'):
            if self.size_constraint.window:
                model.data_preprocessor.test_cfg = dict(size=self.size_constraint.window)
            elif self.size_constraint.multiple:
                model.data_preprocessor.test_cfg = dict(size_divisor=self.size_constraint.multiple)
        return model

    @property
    def is_trained_with_rescaling(self) -> bool:
        return any(name in _RANDOM_RESIZE_TYPES for name in map(get_transform_name, find_train_pipeline(self.config)))

    @property
    def is_trained_with_flips(self) -> bool:
        """Whether the training pipeline flips horizontally without swapping classes."""
        return any(
            'horizontal' in transform.get('direction', 'horizontal') and not transform.get('swap_seg_labels')
            for transform in find_train_pipeline(self.config)
            if get_transform_name(transform) == 'RandomFlip' and transform.get('prob')
        )


def get_second_view_options(models: Sequence[SourceModel]) -> dict[str, Any]:
    """Return `AugmentedView` arguments that use only the augmentations that all ``models`` were trained with."""
    can_upsample = all(
        (model.size_constraint.multiple or model.size_constraint.window) and model.is_trained_with_rescaling
        for model in models
    )
    options: dict[str, Any] = dict(
        zoom=_SECOND_VIEW_SCALE_FACTOR if can_upsample else 1,
        flip=all(model.is_trained_with_flips for model in models),
        size_multiple=math.lcm(*(model.size_constraint.multiple or 1 for model in models)),
    )
    return options if all(model.size_constraint.multiple for model in models) else options | dict(needs_full_size=True)


def get_config_name(config: ConfigLike) -> str | Path:
    """Return the config's path for messages, or a description if it has no file."""
    return (config.filename or 'the given Config') if isinstance(config, Config) else config


def read_source_model(config_or_path: ConfigLike, checkpoint_path: str | Path) -> SourceModel:
    """Read a config and its checkpoint, without opening any of the config's data paths.

    Raises:
        InputError: If the model cannot be built, does not match the checkpoint, or has too many classes.
    """
    config, config_path = read_config(config_or_path), get_config_name(config_or_path)
    model_config = _extract_model_config(config, config_path)
    weights, dataset_meta = read_checkpoint(checkpoint_path)
    init_default_scope(config.get('default_scope') or 'mmseg')
    try:
        segmentor = build_segmentor(model_config)
    except InputError:
        raise
    except Exception as error:  # A model's constructor can raise any exception.
        raise InputError(
            f'The model in {config_path} cannot be built ({format_error(error)}). Check its custom_imports.'
        ) from error
    weights = match_weights(segmentor, weights, str(checkpoint_path))
    head_ignore_index = getattr(get_last_head(segmentor), 'ignore_index', None)
    classes = read_class_spec(segmentor.out_channels, head_ignore_index, dataset_meta, config)
    if len(classes.names) + classes.reduce_zero_label > IGNORE_INDEX:
        raise InputError(
            f'{config_path} has {len(classes.names)} classes, but masks are 8-bit. '
            f'Use a model with at most {IGNORE_INDEX - classes.reduce_zero_label} classes.'
        )
    channel_count = get_input_channel_count(segmentor, model_config.data_preprocessor)
    crop_size = _find_crop_size(config, model_config)
    size_constraint = find_size_constraint(segmentor, channel_count, crop_size)
    if size_constraint.window and model_config.test_cfg.get('mode') != 'slide':
        stride = tuple(round(side * _STRIDE_FRACTION) for side in size_constraint.window)
        model_config.test_cfg.update(mode='slide', crop_size=size_constraint.window, stride=stride)
    return SourceModel(
        config_path=Path(config_path),
        checkpoint_path=Path(checkpoint_path),
        config=config,
        model=model_config,
        weights=weights,
        dataset_meta=dict(classes=tuple(classes.names), palette=classes.palette) | dataset_meta,
        classes=classes,
        channel_count=channel_count,
        size_constraint=size_constraint,
        crop_size=crop_size,
        overridden_methods=list_overridden_methods(segmentor),
        has_norm_statistics=bool(find_statistics_layers(segmentor)),
    )


def _extract_model_config(config: Config, config_path: str | Path) -> ConfigDict:
    if 'model' not in config:
        raise InputError(f'{config_path} defines no `model`. Pass the config that the checkpoint was trained with.')
    model_config = _remove_class_weight_files(get_segmentor_config(config))
    if not model_config.get('data_preprocessor'):
        raise InputError(
            f'{config_path} has no model.data_preprocessor, so the normalisation is unknown. '
            'If it is an MMSeg 0.x config, port it to 1.x.'
        )
    model_config.test_cfg = dict(mode='whole') | (model_config.get('test_cfg') or {})
    return model_config


def _remove_class_weight_files(node: Any) -> Any:
    """Drop every ``class_weight`` that is a path. It points into the training data, and no command uses that loss."""
    if isinstance(node, dict):
        keys = (key for key in node if not (key == 'class_weight' and isinstance(node[key], str)))
        return ConfigDict({key: _remove_class_weight_files(node[key]) for key in keys})
    return type(node)(map(_remove_class_weight_files, node)) if isinstance(node, list | tuple) else node


def _find_crop_size(config: Config, model_config: ConfigDict) -> tuple[int, int]:
    sizes = [model_config.data_preprocessor.get('size'), model_config.test_cfg.get('crop_size')]
    sizes += [transform.get('crop_size') for transform in find_train_pipeline(config)]
    size = next(filter(None, sizes), _DEFAULT_CROP_SIZE)
    return (size, size) if isinstance(size, int) else (size[0], size[1])
