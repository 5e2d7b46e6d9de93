"""The classifier of DeepLabV2."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class DeepLabV2Head(BaseDecodeHead):
    """The sum of parallel dilated 3x3 convolutions that each output class logits.

    Args:
        dilations: The dilation rate of each branch. SM-PPM's code sums only ``(6, 12)``.
        **kwargs: Arguments of ``BaseDecodeHead``. ``channels`` is optional, because there is no hidden layer.
    """

    def __init__(self, in_channels: int, dilations: Sequence[int] = (6, 12, 18, 24), **kwargs: Any) -> None:
        defaults = dict(channels=in_channels, dropout_ratio=0, init_cfg=dict(type='Normal', layer='Conv2d', std=0.01))
        super().__init__(in_channels, **{**defaults, **kwargs})
        del self.conv_seg
        self.branches = nn.ModuleList(
            nn.Conv2d(self.in_channels, self.out_channels, 3, padding=rate, dilation=rate) for rate in dilations
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        features = self._transform_inputs(inputs)
        if self.dropout is not None:
            features = self.dropout(features)
        return torch.stack([branch(features) for branch in self.branches]).sum(0)
