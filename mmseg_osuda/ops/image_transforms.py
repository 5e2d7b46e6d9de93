"""Image transforms: those of source-free appendices B and E, colour jitter and FDA.

The transforms take (B, C, H, W) tensors, and are deterministic: the caller samples their parameters.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def build_collage(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate the left half of ``first`` and the right half of ``second``, both (..., W)."""
    half = first.shape[-1] // 2
    return torch.cat([first[..., :half], second[..., half:]], -1)


def mirror_at_column(x: Tensor, column: int) -> Tensor:
    """Split ``x`` before ``column``, and reflect the larger side onto the smaller."""
    width = x.shape[-1]
    if 2 * column >= width:
        return torch.cat([x[..., :column], x[..., 2 * column - width : column].flip(-1)], -1)
    return torch.cat([x[..., column : 2 * column].flip(-1), x[..., column:]], -1)


def rotate_images(x: Tensor, degrees: float, mode: str) -> Tensor:
    """Rotate ``x`` anticlockwise about its centre, with interpolation ``mode`` and zero padding."""
    height, width = x.shape[2:]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    xs = torch.arange(width, device=x.device, dtype=x.dtype) - (width - 1) / 2
    ys = torch.arange(height, device=x.device, dtype=x.dtype)[:, None] - (height - 1) / 2
    # The matrix product in affine_grid would run in half precision under autocast.
    grid = torch.stack([(cos * xs - sin * ys) * (2 / width), (sin * xs + cos * ys) * (2 / height)], -1)
    return F.grid_sample(x, grid.expand(len(x), -1, -1, -1), mode, align_corners=False)


def drop_blocks(x: Tensor, corners: Sequence[Sequence[int]], size: int) -> Tensor:
    """Zero the ``size`` x ``size`` block at each (top, left) in ``corners``."""
    x = x.clone()
    for top, left in corners:
        x[..., top : top + size, left : left + size] = 0
    return x


def apply_gaussian_blur(x: Tensor, kernel_size: int, sigma: float) -> Tensor:
    """Blur ``x`` with replicate padding. ``kernel_size`` must be odd."""
    radius = kernel_size // 2
    taps = [math.exp(-(offset**2) / (2 * sigma**2)) for offset in range(-radius, radius + 1)]
    height, width = x.shape[2:]
    x = F.pad(x, (radius,) * 4, mode='replicate')
    for dim, length in ((2, height), (3, width)):
        total = torch.zeros_like(x.narrow(dim, 0, length))
        for start, tap in enumerate(taps):
            total.add_(x.narrow(dim, start, length), alpha=tap / sum(taps))
        x = total
    return x


def jitter_colours(images: Tensor, factors: Tensor) -> Tensor:
    """Change the brightness, contrast, saturation and hue of (B, 3, H, W) ``images``, in that order, without clipping.

    Args:
        factors: (4, B). The first three multiply, and the last rotates the colours about the grey axis, in turns.
    """
    brightness, contrast, saturation, hue = factors[..., None, None, None]
    images = images * brightness
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, contrast)
    grey = images.mean(1, keepdim=True)
    chroma, angle = (images - grey) * saturation, 2 * math.pi * hue
    return grey + chroma * angle.cos() + (chroma.roll(1, 1) - chroma.roll(-1, 1)) * angle.sin() / math.sqrt(3)


def transfer_low_frequencies(source: Tensor, target: Tensor, beta: float) -> Tensor:
    """Return (..., H, W) ``source`` with the Fourier amplitudes of ``target`` at low frequencies (FDA).

    Args:
        beta: The highest frequency that is replaced, as a fraction of the shorter side.
    """
    height, width = source.shape[-2:]
    rows, columns = (
        (torch.fft.fftfreq(side, device=source.device) * side).round().abs() <= math.floor(beta * min(height, width))
        for side in (height, width)
    )
    spectrum = torch.fft.fft2(source)
    amplitude = torch.where(rows[:, None] & columns, torch.fft.fft2(target).abs(), spectrum.abs())
    return torch.fft.ifft2(torch.polar(amplitude, spectrum.angle())).real
