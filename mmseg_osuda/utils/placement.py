"""The geometric mapping between an image and a pipeline's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from torch import Tensor

Span = tuple[float, float]
_FULL_SPAN = (0.0, 1.0)


def _rescale_index(index: Any, length: int, new_length: int) -> Any:
    """Return the index of the pixel that contains the centre of pixel ``index`` after resizing."""
    return (2 * index + 1) * new_length // (2 * length)


@dataclass(frozen=True)
class Placement:
    """The region that an image occupies in a pipeline's output. The remainder is padding.

    Args:
        spans: (start, stop) of the image's rows and of its columns, as fractions of the output's height and width.
        mirrored: Whether the rows, and whether the columns, are in reverse order.
        untracked_transform: The name of a transform that cropped or rotated the image. If it is set, the other
            fields are invalid.
    """

    spans: tuple[Span, Span] = (_FULL_SPAN, _FULL_SPAN)
    mirrored: tuple[bool, bool] = (False, False)
    untracked_transform: str = ''

    def compose_with(self, other: 'Placement') -> 'Placement':
        """Return the placement after a subsequent transform, whose placement of its input is ``other``."""
        spans = []
        for (first, last), (start, stop), is_mirrored in zip(self.spans, other.spans, other.mirrored, strict=True):
            if is_mirrored:
                first, last = 1 - last, 1 - first
            spans.append((start + first * (stop - start), start + last * (stop - start)))
        mirrored = self.mirrored[0] != other.mirrored[0], self.mirrored[1] != other.mirrored[1]
        return Placement((spans[0], spans[1]), mirrored, self.untracked_transform or other.untracked_transform)

    @staticmethod
    def from_flip(direction: str) -> 'Placement':
        """Return the placement of a flip in MMCV's 'horizontal', 'vertical' or 'diagonal' ``direction``."""
        return Placement(mirrored=(direction != 'horizontal', direction != 'vertical'))

    def get_content_slices(self, output_shape: Sequence[int]) -> tuple[slice, slice]:
        """Return the rows and columns that the image occupies in an output of (height, width) ``output_shape``."""
        rows, columns = (
            slice(round(start * length), round(stop * length))
            for (start, stop), length in zip(self.spans, output_shape, strict=True)
        )
        return rows, columns

    def map_pixel_to_output(
        self, pixel: Sequence[Any], image_shape: Sequence[int], output_shape: Sequence[int]
    ) -> tuple[Any, Any]:
        """Map an image's (row, column), as integers or arrays, to the output's. Shapes are (height, width)."""
        indices, slices = [], self.get_content_slices(output_shape)
        for index, length, content, is_mirrored in zip(pixel, image_shape, slices, self.mirrored, strict=True):
            offset = _rescale_index(index, length, content.stop - content.start)
            indices.append(content.stop - 1 - offset if is_mirrored else content.start + offset)
        return indices[0], indices[1]

    def map_pixel_to_image(
        self, pixel: Sequence[int], output_shape: Sequence[int], image_shape: Sequence[int]
    ) -> tuple[int, int]:
        """Invert `map_pixel_to_output` for an output pixel outside the padding."""
        indices, slices = [], self.get_content_slices(output_shape)
        for index, length, content, is_mirrored in zip(pixel, image_shape, slices, self.mirrored, strict=True):
            offset = content.stop - 1 - index if is_mirrored else index - content.start
            indices.append(_rescale_index(offset, content.stop - content.start, length))
        return indices[0], indices[1]

    def undo_flip(self, maps: Tensor) -> Tensor:
        axes = [axis for axis, is_mirrored in zip((-2, -1), self.mirrored, strict=True) if is_mirrored]
        return maps.flip(axes) if axes else maps

    def restore_maps(self, maps: Tensor) -> Tensor:
        """Remove the padding and the flip from (..., H, W) output ``maps``, without resizing them."""
        rows, columns = self.get_content_slices(maps.shape[-2:])
        return self.undo_flip(maps[..., rows, columns])

    def warp_array(self, array: np.ndarray, output_shape: Sequence[int], fill: int, interpolation: int) -> np.ndarray:
        """Resize, flip and pad an (h, w, ...) ``array`` aligned with the image to (*output_shape, ...).

        Args:
            fill: The padding value.
            interpolation: A ``cv2.INTER_*`` flag.
        """
        output = np.full((*output_shape, *array.shape[2:]), fill, array.dtype)
        content = output[self.get_content_slices(output_shape)]
        resized = cv2.resize(array, (content.shape[1], content.shape[0]), interpolation=interpolation)
        content[:] = np.flip(resized, tuple(np.flatnonzero(self.mirrored)))
        return output
