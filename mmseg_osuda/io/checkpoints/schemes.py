"""Registers the ``hf://`` and ``none`` schemes with MMEngine's checkpoint loader."""

from typing import Any

from mmengine.runner import CheckpointLoader
from torch import Tensor

from ...utils.errors import InputError


@CheckpointLoader.register_scheme(prefixes='hf://')
def load_from_hub(filename: str, map_location: Any = None) -> dict[str, Tensor]:
    """Load ``model.safetensors`` from a Hugging Face repository, such as ``hf://timm/resnet18.tv_in1k``."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        return load_file(hf_hub_download(filename.removeprefix('hf://'), 'model.safetensors'))
    except OSError as error:
        raise InputError(
            f'Cannot download {filename} ({type(error).__name__}). Check the name and the connection, '
            'or set init_cfg.checkpoint to a local file.'
        ) from error


@CheckpointLoader.register_scheme(prefixes='none$')
def load_empty_checkpoint(filename: str, map_location: Any = None) -> dict[str, Any]:
    """Return an empty checkpoint. ``test.py`` requires a checkpoint argument even if the config names the weights."""
    return dict(state_dict={}, meta={})
