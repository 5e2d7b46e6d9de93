"""Sampling and composition of the transforms of one training step: source-free appendices D and E."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import image_transforms as ops
from ...utils.errors import check_choice

TRANSFORM_NAMES = ('mirror', 'rotate', 'blur', 'drop_block')
Transform = Callable[[Tensor], Tensor]


class ComposedTransform(NamedTuple):
    """T_i, the transforms of the input, and T_o, their equivariant subset, which is applied to the output."""

    names: list[str]
    input_transforms: list[Transform]
    output_transforms: list[Transform]

    def transform_input(self, images: Tensor) -> Tensor:
        for transform in self.input_transforms:
            images = transform(images)
        return images

    def transform_output(self, maps: Tensor) -> Tensor:
        """Apply T_o with zero padding. It uses nearest-neighbour sampling, so it commutes with Eq. 2."""
        for transform in self.output_transforms:
            maps = transform(maps)
        return maps


def _sample_uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


@dataclass
class ConsistencyTransforms:
    """The distribution of consistency transforms. The defaults are the paper's for outdoor scenes.

    Args:
        names: Any of ``'mirror'``, ``'rotate'``, ``'blur'`` and ``'drop_block'`` (Table 10).
        block_size, block_share: The block side b and the dropped fraction p of ``'drop_block'``.
        reference_size: The (height, width) that the sizes in pixels refer to. They are scaled
            by the square root of the area ratio; ``None`` disables the scaling.
    """

    names: Sequence[str] = TRANSFORM_NAMES
    max_degrees: float = 5.0
    block_size: int = 64
    block_share: float = 0.2
    blur_kernel: int = 5
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    reference_size: tuple[int, int] | None = (512, 1024)

    def __post_init__(self) -> None:
        if isinstance(self.names, str):  # `--cfg-options` parses a single name as a string.
            self.names = [self.names]
        for name in self.names:
            check_choice('transforms.names', name, TRANSFORM_NAMES)

    def sample_transform(self, height: int, width: int) -> ComposedTransform:
        """Sample a non-empty subset uniformly, in random order. It uses the CPU generator, to avoid a GPU sync."""
        subset_bits = int(torch.randint(1, 2 ** len(self.names), ()))
        names = [self.names[index] for index in torch.randperm(len(self.names)).tolist() if subset_bits >> index & 1]
        scale = math.sqrt(height * width / math.prod(self.reference_size)) if self.reference_size else 1.0
        composed = ComposedTransform(names, [], [])
        for name in names:
            transform: Transform
            if name == 'mirror':
                transform = partial(ops.mirror_at_column, column=int(torch.randint(1, max(width, 2), ())))
                composed.output_transforms.append(transform)
            elif name == 'rotate':
                degrees = _sample_uniform(-self.max_degrees, self.max_degrees)
                transform = partial(ops.rotate_images, degrees=degrees, mode='bilinear')
                composed.output_transforms.append(partial(transform, mode='nearest'))
            elif name == 'blur':
                kernel_size = 2 * max(round(self.blur_kernel // 2 * scale), 1) + 1
                sigma = _sample_uniform(*self.blur_sigma) * scale
                transform = partial(ops.apply_gaussian_blur, kernel_size=kernel_size, sigma=sigma)
            else:
                size = min(max(round(self.block_size * scale), 1), height, width)
                block_count = round(self.block_share * height * width / size**2)
                corners = torch.stack([torch.randint(side - size + 1, (block_count,)) for side in (height, width)], 1)
                transform = partial(ops.drop_blocks, corners=corners.tolist(), size=size)
            composed.input_transforms.append(transform)
        return composed
