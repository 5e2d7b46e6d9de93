"""The test pipeline's transforms, on a (1, C, H, W) tensor. It is int32 for as long as the pipeline's is uint8."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mmcv.transforms as mmcv_transforms
import torch
from mmseg.datasets import transforms as mmseg_transforms
from torch import Tensor

from ...datasets.transforms.loading import LoadRasterImage
from ...utils.errors import InputError
from .traceable_ops import get_size, pad_to_size, resize_bilinear, resize_like_opencv, round_up

# OpenCV's weights of blue, green and red in a grey level, with 15 fractional bits.
_GREY_WEIGHTS, _GREY_BITS = (3735, 19235, 9798), 15


class TransformedImage(NamedTuple):
    """``content_size`` is the size of the top left part of ``pixels`` that is not padding."""

    pixels: Tensor
    content_size: Tensor


TraceableTransform = Callable[[TransformedImage], TransformedImage]


def load_image(loader: LoadRasterImage, rgb_image: Tensor) -> TransformedImage:
    """Return what ``loader`` gives for a file with the pixels of the (H, W, 3) uint8 ``rgb_image``."""
    pixels = rgb_image.int().permute(2, 0, 1)[None]
    if loader.channels == 1:
        blue, green, red = (pixels[:, [2 - index]] * weight for index, weight in enumerate(_GREY_WEIGHTS))
        pixels = (blue + green + red + 2 ** (_GREY_BITS - 1)) // 2**_GREY_BITS
    elif loader.channel_order == 'bgr':
        pixels = pixels[:, [2, 1, 0]]
    return TransformedImage(pixels.float() if loader.to_float32 else pixels, get_size(pixels))


def _scale_size(size: Tensor, factor: Tensor) -> Tensor:
    return (size.double() * factor + 0.5).long()


def _fit_size(size: Tensor, bounds: Tensor) -> Tensor:
    """Return ``size`` scaled so that its long and its short side fit those of ``bounds``, as ``mmcv.imrescale``."""
    sides, limits = size.double(), bounds.double()
    return _scale_size(size, (limits.max() / sides.max()).minimum(limits.min() / sides.min()))


def _compute_resize_size(transform: mmcv_transforms.Resize, size: Tensor) -> Tensor:
    if transform.scale:
        bounds = torch.tensor(transform.scale[::-1])
    else:
        bounds = _scale_size(size, torch.tensor(transform.scale_factor[::-1], dtype=torch.float64))
    return _fit_size(size, bounds) if transform.keep_ratio else bounds


def _compute_shortest_edge_size(transform: mmseg_transforms.ResizeShortestEdge, size: Tensor) -> Tensor:
    short_side = transform.scale if isinstance(transform.scale, int) else min(transform.scale)
    return _fit_size(size, _fit_size(size, torch.tensor([min(short_side, transform.max_size), transform.max_size])))


def _resize_image(compute_size: Callable[[Any, Tensor], Tensor], transform: Any, image: TransformedImage) -> Any:
    size = compute_size(transform, image.content_size)
    resize = resize_bilinear if image.pixels.is_floating_point() else resize_like_opencv
    return TransformedImage(resize(image.pixels, size), size)


def _pad_image(transform: mmcv_transforms.Pad, image: TransformedImage) -> TransformedImage:
    size = get_size(image.pixels)
    if transform.pad_to_square:
        size = size.max().expand(2)
    if transform.size_divisor:
        size = round_up(size, transform.size_divisor)
    elif transform.size:
        size = torch.tensor(transform.size[::-1])
    return image._replace(pixels=pad_to_size(image.pixels, size, transform.pad_val.get('img', 0)))


def _normalize_image(transform: mmcv_transforms.Normalize, image: TransformedImage) -> TransformedImage:
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (transform.mean, transform.std))
    pixels = image.pixels.float()
    return image._replace(pixels=((pixels.flip(1) if transform.to_rgb else pixels) - mean) / std)


# By exact class, because a subclass may behave differently.
_SIZE_FUNCTIONS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    mmcv_transforms.Resize: _compute_resize_size,
    mmseg_transforms.Resize: _compute_resize_size,
    mmseg_transforms.ResizeShortestEdge: _compute_shortest_edge_size,
    mmseg_transforms.ResizeToMultiple: lambda transform, size: round_up(size, transform.size_divisor),
}
_TRANSFORM_FUNCTIONS: dict[type, Callable[[Any, TransformedImage], TransformedImage]] = {
    **{transform_class: partial(_resize_image, function) for transform_class, function in _SIZE_FUNCTIONS.items()},
    mmcv_transforms.Pad: _pad_image,
    mmcv_transforms.Normalize: _normalize_image,
}
_SUPPORTED_ARGUMENTS = dict(interpolation='bilinear', backend='cv2', padding_mode='constant')


def _describe_unsupported(transform: Any, is_padded: bool) -> str | None:
    name = type(transform).__name__
    if type(transform) not in _TRANSFORM_FUNCTIONS:
        return name
    if is_padded and type(transform) in _SIZE_FUNCTIONS:
        return f'{name} after Pad'
    for key, supported_value in _SUPPORTED_ARGUMENTS.items():
        if (value := getattr(transform, key, None)) not in (None, supported_value):
            return f'{name} with {key}={value!r}'
    return None


def convert_transforms(transforms: Sequence[Any], config_name: object) -> list[TraceableTransform]:
    """Return the traceable equivalent of each of the built ``transforms``.

    Raises:
        InputError: A transform has none. The message names it and ``config_name``.
    """
    for index, transform in enumerate(transforms):
        is_padded = any(isinstance(earlier, mmcv_transforms.Pad) for earlier in transforms[:index])
        if description := _describe_unsupported(transform, is_padded):
            raise InputError(
                f'The transform {description} in the test pipeline of {config_name} cannot be exported. '
                'Remove it from a copy of the config, and apply it to the images that you give the ONNX file.'
            )
    return [partial(_TRANSFORM_FUNCTIONS[type(transform)], transform) for transform in transforms]
