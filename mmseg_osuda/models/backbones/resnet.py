"""The ResNet that published DeepLabV2 checkpoints were trained with."""

from typing import Any

from mmseg.models import ResNet
from mmseg.registry import MODELS

from ..layers.memory_format import use_channels_last


@MODELS.register_module()
class DeepLabV2ResNet(ResNet):
    """MMSeg's ``ResNet``, with the same keys and arguments, in channels-last memory.

    Args:
        ceil_mode: Round the stem's max-pooling up, as the AdaptSegNet family does.
            At stride 8, 512x1024 then gives 65x129 features, not 64x128.
    """

    def __init__(self, depth: int, ceil_mode: bool = False, **kwargs: Any) -> None:
        super().__init__(depth, **kwargs)
        self.maxpool.ceil_mode = ceil_mode
        use_channels_last(self)
