"""A segmentor's input normalisation and its inverse."""

from mmseg.structures import SegDataSample
from torch import Tensor, nn


def normalize_images(preprocessor: nn.Module, images: Tensor) -> Tensor:
    """Convert (B, 3, H, W) BGR ``images`` in 0-255 to model inputs, with test-time padding at the right and bottom."""
    return preprocessor(dict(inputs=list(images), data_samples=[SegDataSample() for _ in images]), False)['inputs']


def get_normalization(preprocessor: nn.Module) -> tuple[Tensor | float, Tensor | float]:
    """Return the (C, 1, 1) mean and standard deviation, in the model's channel order; 0 and 1 if it has none."""
    return (preprocessor.mean, preprocessor.std) if getattr(preprocessor, '_enable_normalize', False) else (0.0, 1.0)


def denormalize_images(preprocessor: nn.Module, inputs: Tensor) -> Tensor:
    """Convert model ``inputs`` to (B, 3, H, W) BGR images in 0-255."""
    mean, std = get_normalization(preprocessor)
    inputs = inputs * std + mean
    # The attribute is public in upstream MMSeg, and private in the fork.
    is_rgb = getattr(preprocessor, 'channel_conversion', False) or getattr(preprocessor, '_channel_conversion', False)
    return inputs.flip(1) if is_rgb else inputs
