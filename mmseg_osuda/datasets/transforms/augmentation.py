"""The default recipe's augmentations. Unlike MMSeg's, they accept any image size, in greyscale or colour."""

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from ...annotations.masks import resize_label


@TRANSFORMS.register_module()
class RandomZoomedCrop(BaseTransform):
    """Upsamples the image and its label by a random scale factor, and takes a random crop.

    Args:
        crop_size: The maximum (height, width) of the output.
        most: The maximum scale factor. The minimum is 1.
    """

    def __init__(self, crop_size: tuple[int, int], most: float = 1.5) -> None:
        self.crop_size, self.max_scale_factor = crop_size, most

    def transform(self, results: dict) -> dict:
        shape, scale_factor = np.array(results['img'].shape[:2]), np.random.uniform(1, self.max_scale_factor)
        size = np.minimum(self.crop_size, np.round(shape * scale_factor)).astype(int)
        source_size = np.maximum(np.round(size / scale_factor), 1).astype(int)
        top_left = np.random.randint(shape - source_size + 1)
        window, (height, width) = tuple(map(slice, top_left, top_left + source_size)), size.tolist()
        return results | dict(
            img=cv2.resize(results['img'][window], (width, height)),
            gt_seg_map=resize_label(results['gt_seg_map'][window], height, width),
            img_shape=(height, width),
        )


@TRANSFORMS.register_module()
class RandomColourJitter(BaseTransform):
    """Multiplies the saturation, the gamma and the brightness by random factors within exp(±``strength``).

    An additional per-channel gain varies within exp(±``strength`` / 3).
    """

    def __init__(self, strength: float = 0.3) -> None:
        self.strength = strength

    def transform(self, results: dict) -> dict:
        image = np.atleast_3d(results['img']).astype(np.float32) / 255
        saturation, gamma, gain = np.exp(np.random.uniform(-self.strength, self.strength, 3)).tolist()
        channel_gains = gain * np.exp(
            np.random.uniform(-self.strength, self.strength, image.shape[2]) / 3, dtype=np.float32
        )
        grey = image.mean(2, keepdims=True)
        image = (grey + saturation * (image - grey)).clip(0, 1) ** gamma * channel_gains
        return results | dict(img=(255 * image.clip(0, 1)).round().astype(results['img'].dtype))
