"""Linear interpolation between two state dicts."""

import copy
from collections.abc import Mapping

from torch import Tensor


def interpolate_weights(
    trained: dict[str, Tensor], source: Mapping[str, Tensor], source_weight: float
) -> dict[str, Tensor]:
    """Return ``(1 - source_weight) * trained + source_weight * source``.

    Integer tensors and the state dict's ``_metadata`` are taken from ``trained``.
    """
    interpolated = copy.copy(trained)
    for key, value in trained.items():
        if value.is_floating_point():
            interpolated[key] = value.lerp(source[key].to(value), source_weight)
    return interpolated
