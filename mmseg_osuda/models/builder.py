"""Builds a trained segmentor from its config and checkpoint."""

import copy
from collections.abc import Mapping

from mmengine.config import Config, ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from torch import Tensor

from ..io.checkpoints.key_matching import check_weights
from .layers.memory_format import use_channels_last


def get_segmentor_config(config: Config) -> ConfigDict:
    """Return the config of the stock segmentor, without any adapter or test-time augmentation wrapper."""
    model = config.model.get('module', config.model)  # `test.py --tta` dumps the model under `module`.
    model = ConfigDict(model.get('segmentor', model))
    if 'data_preprocessor' in config:
        model.setdefault('data_preprocessor', config.data_preprocessor)
    return model


def build_segmentor(model: dict) -> BaseSegmentor:
    """Build a segmentor for a single process. It initializes and downloads no weights: see `load_segmentor_weights`."""
    # A segmentor writes `pretrained` into its backbone's config, which then fails to build a second time.
    segmentor = revert_sync_batchnorm(MODELS.build(copy.deepcopy(ConfigDict(model))))
    if hasattr(getattr(segmentor, 'decode_head', None), 'connect_segmentor'):  # An `EntropyFusionHead`.
        segmentor.decode_head.connect_segmentor(segmentor)
    return segmentor


def load_segmentor_weights(
    model: BaseSegmentor, weights: Mapping[str, Tensor], name: str = 'The checkpoint'
) -> BaseSegmentor:
    """Load ``weights`` strictly, and return ``model`` in eval mode. ``name`` identifies the checkpoint in errors."""
    check_weights(model, weights, name)
    model.load_state_dict(weights, strict=False)
    return use_channels_last(model).eval()
