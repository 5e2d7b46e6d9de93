"""The identity backbone, for a head that contains complete segmentors."""

from mmseg.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class PassThroughBackbone(nn.Module):
    """Passes the input images to the head unchanged."""

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (images,)
