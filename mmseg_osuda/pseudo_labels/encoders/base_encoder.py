"""The interface of an encoder."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

# One token for this many pixels of the label, within these bounds for an image.
_PIXELS_PER_TOKEN, _MIN_TOKENS, _MAX_TOKENS = 43, 1000, 1500
# Attention's cost is quadratic in the token count, so only a large image gets more: one for this many pixels.
_PIXELS_PER_TOKEN_IF_LARGE, _MAX_TOKENS_IF_LARGE = 512, 4000


class BaseEncoder(nn.Module):
    """A frozen network with one feature vector for each patch. Register a subclass in ``MODELS``.

    Attributes:
        patch_size: The side of a patch, in the pixels of the network's input.
        mean, std: The input normalisation, for RGB in 0-255. By default ImageNet's.
        revision: Identifies the weights, so that features may be cached on disk. ``None`` disables the cache.
    """

    patch_size: int
    mean: Sequence[float] = (123.675, 116.28, 103.53)
    std: Sequence[float] = (58.395, 57.12, 57.375)
    revision: str | None = None

    def compute_grid(self, image_size: Sequence[int], label_pixels: int) -> tuple[int, int]:
        """Return the (h, w) patches for an image with the aspect ratio of ``image_size`` and a label of this area."""
        token_count = min(max(label_pixels / _PIXELS_PER_TOKEN, _MIN_TOKENS), _MAX_TOKENS)
        token_count = max(token_count, min(label_pixels / _PIXELS_PER_TOKEN_IF_LARGE, _MAX_TOKENS_IF_LARGE))
        side = math.sqrt(image_size[0] * image_size[1] / token_count)
        return max(round(image_size[0] / side), 1), max(round(image_size[1] / side), 1)

    def prepare(self, device: torch.device, use_bfloat16: bool) -> None:
        """Get ready to run on ``device``. This is called once, when the first image is not found in the cache."""
        self.to(device).eval()

    def forward(self, images: Tensor) -> Tensor:
        """Return the (B, C, h, w) features of (B, 3, h * patch_size, w * patch_size) normalised RGB ``images``."""
        raise NotImplementedError
