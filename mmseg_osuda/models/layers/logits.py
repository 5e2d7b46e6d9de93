"""Class logits from any MMSeg segmentor, whatever its head."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from mmseg.models import BaseSegmentor
from torch import Tensor, nn

from ...ops.resizing import compute_output_size, crop_maps, resize_maps
from .augmented_view import AugmentedView
from .preprocessing import normalize_images


def get_last_head(segmentor: BaseSegmentor) -> nn.Module:
    """Return the head that makes the prediction: the last one, in a cascade."""
    head = segmentor.decode_head
    return head[-1] if isinstance(head, nn.ModuleList) else head


def build_image_metas(images: Tensor) -> list[dict[str, Any]]:
    """Return metainfo that makes a head's output as large as ``images``, padding included."""
    size = images.shape[2:]
    return [dict(ori_shape=size, img_shape=size) for _ in images]


def convert_to_class_logits(segmentor: BaseSegmentor, output: Tensor, at_threshold: bool = True) -> Tensor:
    """Return a head's ``output`` as (B, K, H, W) softmax logits.

    Args:
        at_threshold: For a one-channel sigmoid head, make the argmax agree with the head's
            ``threshold``. If false, the softmax equals the sigmoid, as ground-truth labels need.
    """
    head = get_last_head(segmentor)
    if output.shape[1] == 1:
        background = math.log(head.threshold / (1 - head.threshold)) if at_threshold else 0.0
        return torch.cat([torch.full_like(output, background), output], 1)
    if hasattr(head, 'num_queries'):  # MaskFormer and Mask2Former output sums of probabilities.
        return output.float().clamp_min(1e-12).log()
    return output


def convert_to_head_output(segmentor: BaseSegmentor, logits: Tensor) -> Tensor:
    """Return a head's output that `convert_to_class_logits` gives the same softmax as (B, K, H, W) ``logits``."""
    head = get_last_head(segmentor)
    if segmentor.out_channels == 1:
        return logits[:, 1:] - logits[:, :1] + math.log(head.threshold / (1 - head.threshold))
    return logits.exp() if hasattr(head, 'num_queries') else logits


def _run_encode_decode(segmentor: BaseSegmentor, images: Tensor, size: Sequence[int]) -> Tensor:
    """Return the output of one forward pass at ``size``. A head resizes its output to ``img_shape``."""
    metas = [dict(meta, img_shape=torch.Size(size)) for meta in build_image_metas(images)]
    output = segmentor.encode_decode(images, metas)
    return output if images.shape[2:] == tuple(size) else resize_maps(output, size)


def _list_sliding_windows(side: int, window: int, stride: int, output_side: int) -> list[tuple[slice, slice]]:
    """Return MMSeg's sliding windows along one axis, each as a slice of the image and of the output."""
    last = max(side - window, 0)
    spans = [(start, min(start + window, side)) for start in (*range(0, last, stride), last)]
    return [(slice(a, b), slice(a * output_side // side, math.ceil(b * output_side / side))) for a, b in spans]


def compute_bounded_output(segmentor: BaseSegmentor, images: Tensor, max_values: float) -> Tensor:
    """Return what ``segmentor.inference`` does, downsampled to at most ``max_values`` scores for each image."""
    size, test_cfg = compute_output_size(images.shape[2:], segmentor.out_channels, max_values), segmentor.test_cfg
    if size == images.shape[2:]:
        return segmentor.inference(images, build_image_metas(images))
    if not type(segmentor).inference.__module__.startswith('mmseg.'):
        return resize_maps(segmentor.inference(images, build_image_metas(images)), size)
    if test_cfg.get('mode') != 'slide':
        return _run_encode_decode(segmentor, images, size)
    total, counts = images.new_zeros(len(images), segmentor.out_channels, *size), images.new_zeros(size)
    windows = map(_list_sliding_windows, images.shape[2:], test_cfg['crop_size'], test_cfg['stride'], size)
    for (rows, output_rows), (columns, output_columns) in product(*windows):
        region = total[..., output_rows, output_columns]
        region += _run_encode_decode(segmentor, images[..., rows, columns], region.shape[2:])
        counts[output_rows, output_columns] += 1
    return total.div_(counts)


def compute_whole_logits(
    segmentor: BaseSegmentor, images: Tensor, at_threshold: bool = True, max_values: float = math.inf
) -> Tensor:
    """Return the (B, K, h, w) logits of normalised ``images`` from one forward pass, ``max_values`` in all at most."""
    size = compute_output_size(images.shape[2:], len(images) * segmentor.out_channels, max_values)
    return convert_to_class_logits(segmentor, _run_encode_decode(segmentor, images, size), at_threshold)


def compute_inference_logits(segmentor: BaseSegmentor, images: Tensor, max_values: float = math.inf) -> Tensor:
    """Return the (B, K, h, w) logits of normalised ``images``, by sliding window if ``test_cfg`` says so."""
    return convert_to_class_logits(segmentor, compute_bounded_output(segmentor, images, max_values))


def compute_image_logits(
    segmentor: BaseSegmentor, images: Tensor, max_values: float = math.inf, second_view: AugmentedView | None = None
) -> Tensor:
    """Return the (B, K, h, w) logits of unnormalised BGR ``images``, without the preprocessor's padding.

    Args:
        second_view: An augmentation whose logits are averaged with the images'.
    """
    inputs = normalize_images(segmentor.data_preprocessor, images)
    infer = partial(compute_inference_logits, segmentor, max_values=max_values)
    logits = infer(inputs)
    if second_view:
        logits = (logits + resize_maps(second_view.predict(segmentor, infer, inputs), logits.shape[2:])) / 2
    return crop_maps(logits, inputs.shape[2:], *map(slice, images.shape[2:]))
