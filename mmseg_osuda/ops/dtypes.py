"""Type promotion for statistics and losses, which overflow or lose accuracy in half precision."""

import torch
from torch import Tensor


def promote_to_float32(x: Tensor) -> Tensor:
    """Return ``x`` in float32, or unchanged if it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
