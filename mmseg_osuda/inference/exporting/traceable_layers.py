"""Replaces the methods and functions that cannot be traced, or whose trace holds for only one size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from unittest.mock import patch

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks import Conv2dAdaptivePadding
from mmseg.models.backbones.swin import ShiftWindowMSA
from mmseg.models.backbones.vit import VisionTransformer
from mmseg.models.utils import Upsample
from mmseg.models.utils.embed import AdaptivePadding
from torch import Tensor, nn

from .traceable_ops import divide_rounding_up, get_size, pool_adaptively, project_attention_inputs


def _pad_adaptively(layer: AdaptivePadding | Conv2dAdaptivePadding, maps: Tensor) -> Tensor:
    size, stride = get_size(maps), torch.tensor(layer.stride)
    kernel_extent = (torch.tensor(layer.kernel_size) - 1) * torch.tensor(layer.dilation) + 1
    total = ((divide_rounding_up(size, stride) - 1) * stride + kernel_extent - size).clamp_min(0)
    before = total * 0 if layer.padding == 'corner' else total // 2
    after = total - before
    return F.pad(maps, [before[1], after[1], before[0], after[0]])


def _pad_and_convolve(layer: Conv2dAdaptivePadding, maps: Tensor) -> Tensor:
    return nn.Conv2d.forward(layer, _pad_adaptively(layer, maps))


def _upsample(layer: Upsample, maps: Tensor) -> Tensor:
    size = layer.size or [(side.double() * layer.scale_factor).long() for side in maps.shape[2:]]
    return F.interpolate(maps, size, mode=layer.mode, align_corners=layer.align_corners)


def _add_position_embedding(
    backbone: VisionTransformer, tokens: Tensor, grid_size: Sequence[Tensor], embedding: Tensor
) -> Tensor:
    """Always resize ``embedding``: to its own size if it has as many tokens, because MMSeg then leaves it as it is."""
    stored_size = [side // backbone.patch_size for side in backbone.img_size]
    is_same_length = tokens.shape[1] == embedding.shape[1]
    size = torch.where(is_same_length, torch.tensor(stored_size), torch.stack(list(grid_size)))
    return tokens + backbone.resize_pos_embed(embedding, [size[0], size[1]], stored_size, backbone.interpolate_mode)


def _merge_attention_windows(layer: ShiftWindowMSA, windows: Tensor, height: Tensor, width: Tensor) -> Tensor:
    side, channel_count = layer.window_size, int(windows.shape[3])
    grid = windows.reshape(-1, width // side, side, side, channel_count).transpose(1, 2)
    return grid.reshape(-1, height, width, channel_count)


# By the layer's exact class: a method's name, and its replacement.
_REPLACEMENTS: dict[type, tuple[str, Callable[..., Tensor]]] = {
    AdaptivePadding: ('forward', _pad_adaptively),
    Conv2dAdaptivePadding: ('forward', _pad_and_convolve),
    Upsample: ('forward', _upsample),
    VisionTransformer: ('_pos_embeding', _add_position_embedding),
    ShiftWindowMSA: ('window_reverse', _merge_attention_windows),
}


def replace_untraceable_methods(model: nn.Module) -> None:
    """Change the layers of ``model`` in place. It can then only be traced."""
    for layer in model.modules():
        if type(layer) in _REPLACEMENTS:
            name, function = _REPLACEMENTS[type(layer)]
            setattr(layer, name, MethodType(function, layer))


@contextmanager
def replace_untraceable_functions() -> Iterator[None]:
    """Change torch's functions in the whole process, until the block exits."""
    with (
        patch.multiple(F, adaptive_avg_pool2d=pool_adaptively, _in_projection_packed=project_attention_inputs),
        patch.object(Tensor, '__deepcopy__', lambda tensor, memo: tensor.clone()),  # MaskFormer copies traced sizes.
    ):
        yield
