"""Style mixing: SM-PPM Eq. 3-7.

A style is a (2, B, C) tensor: the spatial mean and standard deviation of each channel.
"""

import torch
from torch import Tensor

from .norm_statistics import compute_batch_statistics


def compute_style(x: Tensor, eps: float, unbiased: bool) -> Tensor:
    """Return the style of (B, C, H, W) ``x`` (Eq. 3-4)."""
    count = x.shape[2] * x.shape[3]
    mean, variance = torch.stack([compute_batch_statistics(sample) for sample in x.split(1)], 1)
    return torch.stack([mean, (variance * (count / max(count - unbiased, 1)) + eps).sqrt()])


def mix_styles(source: Tensor, target: Tensor, weight: Tensor, noise: Tensor, noise_is_variance: bool) -> Tensor:
    """Interpolate between the ``source`` style and a perturbed ``target`` style (Eq. 5-6).

    Args:
        weight: (B, C) lambda, the weight of the source mean and standard deviation.
        noise: (2, B, C) standard normal samples.
        noise_is_variance: Interpret the scale in N(0, |difference| / 10) as a variance, not a standard deviation.
    """
    noise_std = (target - source).detach().abs() / 10
    if noise_is_variance:
        noise_std = noise_std.sqrt()
    return weight * source + (1 - weight) * (target + noise * noise_std)


def apply_style(x: Tensor, input_style: Tensor, output_style: Tensor) -> Tensor:
    """Renormalise (B, C, H, W) ``x`` from ``input_style`` to ``output_style`` (Eq. 7)."""
    (mean, std), (beta, gamma) = input_style[..., None, None], output_style[..., None, None]
    return torch.addcmul(beta, x - mean, gamma / std).to(x.dtype)
