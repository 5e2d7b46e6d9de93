"""Conversion to the faster channels-last memory format, for the models that support it."""

import torch
from mmcv.cnn import ConvAWS2d, ConvWS2d
from mmengine.device import get_device
from mmseg.models import DMHead
from torch import nn

_AVX2_FLOAT_LANES = 8

# The packages that define the layers of MMSeg's shipped models. Other code may call `.view` on a feature map, which
# then raises, or pass its storage to a compiled op that assumes contiguous strides.
_VERIFIED_MODULE_PREFIXES = (
    'torch.',
    'mmengine.',
    'mmcv.cnn.',
    'mmcv.ops.cc_attention',
    'mmcv.ops.multi_scale_deform_attn',
    'mmseg.',
    'mmseg_osuda.',
    'mmdet.models.layers.',
    'mmdet.models.losses.',
    'mmpretrain.models.backbones.convnext',
    'mmpretrain.models.backbones.poolformer',
    'mmpretrain.models.utils.',
)
# These merge the channel axis with another by `.view`.
_CONTIGUOUS_ONLY_LAYERS = (DMHead, ConvWS2d, ConvAWS2d)


def _has_avx2_overrun(layer: nn.Module) -> bool:
    """Return whether oneDNN overruns a buffer in the layer's weight gradient when it is channels-last.

    The result does not depend on the CPU, so that a model has the same memory format on every machine.
    """
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels < _AVX2_FLOAT_LANES


def _is_channels_last_safe(layer: nn.Module) -> bool:
    is_verified = type(layer).__module__.startswith(_VERIFIED_MODULE_PREFIXES)
    return is_verified and not isinstance(layer, _CONTIGUOUS_ONLY_LAYERS) and not _has_avx2_overrun(layer)


def is_channels_last_slower_in_training() -> bool:
    """Return whether the device is a CPU without AVX-512, for which oneDNN has a slow channels-last weight gradient."""
    return get_device() == 'cpu' and torch.backends.cpu.get_cpu_capability() == 'AVX2'


def use_channels_last(model: nn.Module) -> nn.Module:
    """Convert ``model`` in place to channels-last, or to contiguous format if any layer does not support that.

    Excluding single layers is insufficient, because the format propagates from each layer's output to the next.
    """
    is_safe = all(map(_is_channels_last_safe, model.modules()))
    return model.to(memory_format=torch.channels_last if is_safe else torch.contiguous_format)
