"""The colour jitter, blur and patch masking that a mean teacher's student is given."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...ops.image_transforms import apply_gaussian_blur, jitter_colours
from ...ops.mean_teacher import mask_patches
from .preprocessing import get_normalization

_BLUR_RADIUS_IN_SIGMAS = 4


@dataclass(frozen=True)
class StrongAugmentation:
    """DACS's colour jitter and Gaussian blur. Each is applied to a whole batch or not at all.

    Args:
        jitter_strength: The largest change of brightness, contrast and saturation, and of hue in turns.
    """

    jitter_probability: float = 0.8
    jitter_strength: float = 0.2
    blur_probability: float = 0.5
    blur_sigma: tuple[float, float] = (0.15, 1.15)

    def __call__(self, inputs: Tensor, preprocessor: nn.Module) -> Tensor:
        """Augment (B, C, H, W) ``inputs`` that ``preprocessor`` has normalised. Only three channels are colours."""
        jitter_draw, blur_draw, sigma_draw = torch.rand(3).tolist()  # On the CPU, to avoid a GPU sync.
        if jitter_draw < self.jitter_probability and inputs.shape[1] == 3:
            mean, std = get_normalization(preprocessor)
            images, factors = inputs * std + mean, inputs.new_empty(4, len(inputs))
            factors.uniform_(-self.jitter_strength, self.jitter_strength)[:3] += 1
            limits = images.min().clamp(max=0), images.max().clamp(min=255)
            inputs = (jitter_colours(images, factors).clamp(*limits) - mean) / std
        if blur_draw < self.blur_probability:
            sigma = self.blur_sigma[0] + sigma_draw * (self.blur_sigma[1] - self.blur_sigma[0])
            inputs = apply_gaussian_blur(inputs, 2 * math.ceil(_BLUR_RADIUS_IN_SIGMAS * sigma) + 1, sigma)
        return inputs


@dataclass(frozen=True)
class PatchMasking:
    """MIC's masking.

    Args:
        ratio: The probability that a patch is masked.
        patches_per_side: The number of square patches along a crop's shorter side.
    """

    ratio: float = 0.7
    patches_per_side: int = 16

    def __call__(self, inputs: Tensor) -> Tensor:
        patch_size = math.ceil(min(inputs.shape[2:]) / self.patches_per_side)
        grid = (math.ceil(side / patch_size) for side in inputs.shape[2:])
        return mask_patches(inputs, torch.rand(len(inputs), *grid, device=inputs.device) < self.ratio, patch_size)
