"""FDA as a transform. It draws on target images, so it lies above the other transforms."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from torch import Tensor

from ..ops.image_transforms import transfer_low_frequencies
from .target_images import ImageSource, TargetImages


def _convert_to_tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(np.atleast_3d(image).astype(np.float32)).movedim(2, 0)


@TRANSFORMS.register_module()
class FourierDomainAdaptation(BaseTransform):
    """Gives an image the low-frequency amplitudes of a random target image, which is resized to its size.

    Args:
        target, target_pipeline: The target images, and the test pipeline that loads them.
        beta: The highest frequency that is replaced, as a fraction of the shorter side.
    """

    def __init__(self, target: ImageSource, target_pipeline: Sequence[dict] | None = None, beta: float = 0.01) -> None:
        self.images, self.beta = TargetImages(target, target_pipeline), beta

    def transform(self, results: dict) -> dict:
        image, target = results['img'], self.images.load(np.random.randint(len(self.images)))['img']
        resized = F.interpolate(_convert_to_tensor(target)[None], image.shape[:2], mode='bilinear', antialias=True)[0]
        output = transfer_low_frequencies(_convert_to_tensor(image), resized, self.beta).movedim(0, 2).numpy()
        if image.dtype.kind in 'iu':
            output = output.round().clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
        return results | dict(img=np.ascontiguousarray(output.reshape(image.shape), image.dtype))
