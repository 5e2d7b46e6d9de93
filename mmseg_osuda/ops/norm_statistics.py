"""Normalisation statistics: source-free Eq. 1.

Statistics are a (2, C) tensor: the mean and the variance of each channel.
Sums are a (3, C) float64 tensor: count, sum and sum of squares. They are additive over images and ranks.
"""

from typing import Any

import torch
from torch import Tensor

_VARIANCE_EPS = 1e-5


def apply_channel_affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return ``x * scale + shift`` for (B, C, ...) ``x`` and (C,) coefficients, in one pass and in ``x.dtype``."""
    mean, variance = build_identity_statistics(scale, 0.5)
    return torch.nn.functional.batch_norm(x, mean, variance, scale, shift, False, 0.0, 0.5)


def build_identity_statistics(like: Tensor, eps: float) -> Tensor:
    """Return the statistics with which a norm layer with epsilon ``eps`` applies only its weight and bias."""
    return torch.stack([torch.zeros_like(like), torch.full_like(like, 1 - eps)])


class _BatchStatistics(torch.autograd.Function):
    """``torch.var_mean`` per channel, on the much faster batch-norm kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        # With float32 buffers, the kernel accepts half-precision input and returns float32.
        buffers = x.new_zeros(2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
        mean, variance = torch.batch_norm_update_stats(x, buffers[0], buffers[1], 0.0)
        ctx.save_for_backward(x, mean)
        return torch.stack([mean, variance])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        mean_grad, variance_grad = grad / count_values_per_channel(x)
        return apply_channel_affine(x, 2 * variance_grad, mean_grad - 2 * variance_grad * mean)


def count_values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def compute_batch_statistics(x: Tensor) -> Tensor:
    """Return the (2, C) statistics of (B, C, ...) ``x``, with the biased variance."""
    if x.is_cpu and x.dtype == torch.float16:  # torch 2.1 has no kernel for it.
        x = x.float()
    if torch.jit.is_tracing():  # ONNX has no operator for the fused kernel.
        values = x.flatten(2)
        mean = values.mean((0, 2))
        return torch.stack([mean, (values - mean[:, None]).square().mean((0, 2))])
    return _BatchStatistics.apply(x)


def mix_statistics(source: Tensor, target: Tensor, source_statistics_weight: Tensor | float) -> Tensor:
    """Interpolate two sets of statistics (Eq. 1). ``source_statistics_weight`` is lambda."""
    return source_statistics_weight * source + (1 - source_statistics_weight) * target


def convert_to_sums(statistics: Tensor, count: int) -> Tensor:
    """Convert the (2, C) statistics of ``count`` values per channel to (3, C) sums."""
    mean, variance = statistics.detach().double()
    return count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])


def compute_pooled_statistics(sums: Tensor) -> Tensor:
    """Convert (3, C) ``sums`` to (2, C) statistics, which include the variance between images.

    The variance is unbiased, like torch's running variance.
    """
    count, total, square_sum = sums
    mean = total / count
    return torch.stack([mean, (square_sum - total * mean).clamp_min(0) / (count - 1)])


def compute_mean_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the means' squared difference over the sum of the variances, averaged over the channels."""
    return ((first[0] - second[0]).square() / (first[1] + second[1] + _VARIANCE_EPS)).mean()
