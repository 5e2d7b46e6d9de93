"""Determines a model's input channel count, and probes it for the input sizes that it accepts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.device import get_device
from torch import nn

from ..inference.size_constraint import SizeConstraint
from ..models.layers.logits import compute_whole_logits
from ..utils.errors import is_out_of_memory

# Size divisor -> a small (height, width) that is divisible by it, but not by twice the divisor.
_PROBE_SIZES = {1: (67, 85), 8: (72, 88), 16: (80, 112), 32: (96, 160), 64: (64, 192), 128: (128, 384)}


def get_input_channel_count(model: nn.Module, preprocessor: Mapping[str, Any]) -> int:
    if len(mean := preprocessor.get('mean') or ()) > 1:  # A single value may be broadcast to all channels.
        return len(mean)
    return next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)


@torch.no_grad()
def _accepts_size(model: nn.Module, channel_count: int, size: Sequence[int]) -> bool:
    try:
        compute_whole_logits(model.eval(), torch.zeros(1, channel_count, *size, device=get_device()))
    except (RuntimeError, AssertionError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def find_size_constraint(model: nn.Module, channel_count: int, crop_size: tuple[int, int]) -> SizeConstraint:
    """Find the input sizes that ``model`` accepts. UNet and PIDNet need a size divisor, and BEiT a fixed size.

    If only the training ``crop_size`` is accepted, it becomes the sliding window, even if the config sets none.
    """
    model.to(get_device())  # Some layers run only on a GPU.
    window = tuple(model.test_cfg['crop_size']) if model.test_cfg.get('mode') == 'slide' else None
    for multiple, (height, width) in _PROBE_SIZES.items():
        # A fixed-size model may accept the first size by coincidence.
        sizes = [(height, width)] if multiple == 1 else [(height, width), (width, width)]
        if all(_accepts_size(model, channel_count, size) for size in sizes):
            return SizeConstraint(multiple, window)
    if window is None and _accepts_size(model, channel_count, crop_size):
        window = crop_size
    return SizeConstraint(None, window)
