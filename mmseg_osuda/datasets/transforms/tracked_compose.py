"""Runs a test pipeline on an unlabelled image, and tracks the image's placement in the output.

Transforms are classified by their behaviour, not by name, so custom transforms are supported like MMSeg's.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import cv2
import mmcv.transforms as mmcv_transforms
import numpy as np
from mmengine.device import get_device
from mmseg.datasets import transforms as mmseg_transforms
from mmseg.registry import TRANSFORMS

from ...ops.cross_entropy import IGNORE_INDEX
from ...utils.errors import InputError, format_error
from ...utils.placement import Placement
from ...utils.randomness import use_fixed_seed
from ...utils.threads import map_in_threads
from ..downloaded import LoadDownloadedLabel
from . import probing
from .label_loading import LoadLabel
from .loading import RescaleBands

T = TypeVar('T')
R = TypeVar('R')
Transform = Callable[[dict], Any]
LABEL_LOADERS = (mmcv_transforms.LoadAnnotations, LoadLabel, LoadDownloadedLabel)
# These neither crop nor pad, so they need no probing.
_RESIZE_TRANSFORMS = (
    mmcv_transforms.Resize,
    mmseg_transforms.Resize,
    mmseg_transforms.ResizeToMultiple,
    mmseg_transforms.ResizeShortestEdge,
    RescaleBands,
)
# These draw no random numbers and keep no state. ResizeShortestEdge stores each image's scale in itself.
_THREAD_SAFE_TRANSFORMS = {*_RESIZE_TRANSFORMS, mmcv_transforms.Pad, mmcv_transforms.Normalize} - {
    mmseg_transforms.ResizeShortestEdge
}
# The keys that a data set passes to every transform, besides the paths.
_DEFAULT_RESULTS = dict(sample_idx=0, reduce_zero_label=False, label_map=None)


def get_transform_name(config: Mapping[str, Any]) -> str:
    return getattr(config['type'], '__name__', config['type']).rpartition('.')[2]


def get_transform_class(config: Mapping[str, Any]) -> type:
    """Return the class that ``config['type']`` refers to, or ``object`` if there is none."""
    transform_type = TRANSFORMS.get(config['type']) if isinstance(config['type'], str) else config['type']
    return transform_type if isinstance(transform_type, type) else object


def build_transform(config: Mapping[str, Any]) -> Transform:
    try:
        return TRANSFORMS.build(copy.deepcopy(dict(config)))
    except InputError:
        raise
    except Exception as error:  # A constructor can raise any exception.
        raise InputError(
            f'The transform {get_transform_name(config)} cannot be built ({format_error(error)}). '
            "Check its arguments, and that the config's custom_imports name its module."
        ) from error


def make_transform_error(transform: Transform, results: Mapping[str, Any], cause: str) -> InputError:
    return InputError(
        f'The transform {type(transform).__name__} fails on {results.get("img_path")} ({cause}). '
        'Fix the file, or change that transform in the config.'
    )


def attach_label(results: Mapping[str, Any], label: np.ndarray) -> dict:
    """Return ``results`` with an (H, W) ``label`` under the keys that ``LoadAnnotations`` sets."""
    return {**_DEFAULT_RESULTS, **results, 'gt_seg_map': label, 'seg_fields': ['gt_seg_map']}


def _remove_label(results: Mapping[str, Any]) -> dict:
    remaining = {key: value for key, value in results.items() if key not in ('gt_seg_map', 'flip')}
    return {**_DEFAULT_RESULTS, **remaining, 'seg_fields': []}


def is_missing_label_path_error(error: Exception) -> bool:
    return isinstance(error, KeyError) and error.args == ('seg_map_path',)


def run_transform(transform: Transform, results: Mapping[str, Any]) -> dict:
    """Run ``transform`` without a label. A label loader is skipped, and one that requires a label gets zeros.

    Raises:
        InputError: If the transform raises, or returns no dict.
    """
    unlabelled = _remove_label(results)
    try:
        try:
            output = transform(dict(unlabelled))
        except (KeyError, AssertionError):
            if 'img' not in unlabelled:
                raise
            output = transform(attach_label(unlabelled, np.zeros(unlabelled['img'].shape[:2], np.uint8)))
    except InputError:
        raise
    except Exception as error:  # A custom transform can raise any exception.
        if is_missing_label_path_error(error):
            return unlabelled
        raise make_transform_error(transform, results, format_error(error)) from error
    if not isinstance(output, dict):
        raise make_transform_error(transform, results, 'it returns no results dict')
    return output


def run_image_loader(loader: Transform, file: Path | str) -> dict:
    """Return the results of ``loader`` for ``file``, in which ``'img'`` is an (H, W) or (H, W, C) array."""
    results = run_transform(loader, dict(img_path=str(file)))
    if not isinstance(image := results.get('img'), np.ndarray) or image.ndim not in (2, 3):
        raise make_transform_error(loader, results, "results['img'] is not an (H, W) or (H, W, C) array")
    return results


def _infer_placement(transform: Transform, before: dict, after: dict, always_probe: bool) -> Placement:
    """Return the placement of ``before['img']`` in ``after['img']``.

    Unless ``always_probe``, a transform that preserves the shape is not probed, and its flip metadata is used.
    """
    placement = Placement.from_flip(after['flip_direction']) if after.get('flip') else Placement()
    is_reshaped = 'img' in before and after['img'].shape[:2] != before['img'].shape[:2]
    if type(transform) in _RESIZE_TRANSFORMS or 'img' not in before or not (is_reshaped or always_probe):
        return placement
    if type(transform) is mmcv_transforms.Pad:  # It pads the bottom and the right.
        rows, columns = ((0.0, before['img'].shape[axis] / after['img'].shape[axis]) for axis in (0, 1))
        return Placement((rows, columns))
    probed_transform = transform
    if isinstance(transform, mmcv_transforms.Pad):  # Reflected padding is indistinguishable from image content.
        probed_transform = copy.copy(transform)
        probed_transform.padding_mode = 'constant'

    def transform_image(image: np.ndarray) -> np.ndarray:
        with use_fixed_seed():
            return np.atleast_3d(run_transform(probed_transform, dict(before, img=image))['img'])

    try:
        if is_reshaped:
            placement = replace(placement, spans=probing.find_content_spans(transform_image, before['img']))
        is_tracked = probing.is_placement_correct(placement, transform_image, before['img'])
        if is_reshaped and is_tracked:
            is_tracked = probing.is_edge_preserving(transform_image, before['img'])
    except InputError:  # It rejects synthetic images, so it is treated as a resize, as in MMSeg.
        is_tracked = True
    return placement if is_tracked else Placement(untracked_transform=type(transform).__name__)


@TRANSFORMS.register_module()
class TrackedCompose(mmcv_transforms.BaseTransform):
    """Runs transforms on the image only, adds its `Placement` to the results, and warps any label to match.

    Random transforms run with a fixed seed, so an image always aligns with its stored label.

    Args:
        steps: The transform configs.
        thorough: Probe every transform, not only those that change the image's shape. This is slow.
    """

    def __init__(self, steps: Sequence[dict], thorough: bool = False) -> None:
        self.transforms, self.thorough = [build_transform(config) for config in steps], thorough
        self._is_thread_safe = not thorough and all(type(step) in _THREAD_SAFE_TRANSFORMS for step in self.transforms)

    def map_items(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map a ``function`` that runs this pipeline over ``items``: for a GPU, in threads if that is safe.

        On a CPU, a torch operation in another thread would start a second OpenMP team, which slows the model's.
        """
        return (map_in_threads if self._is_thread_safe and get_device() != 'cpu' else map)(function, items)

    def transform(self, results: dict) -> dict:
        label, placement = results.get('gt_seg_map'), Placement()
        if self.transforms and 'img' in results:  # Some transforms, such as CLAHE, modify the image in place.
            results = dict(results, img=results['img'].copy())
        for transform in self.transforms:
            with nullcontext() if self._is_thread_safe else use_fixed_seed():
                output = run_transform(
                    transform, dict(results, img=results['img'].copy()) if self.thorough else results
                )
            if 'inputs' in output:  # Packing is the caller's job.
                continue
            if not isinstance(output.get('img'), np.ndarray):
                raise make_transform_error(transform, results, "results['img'] is not an array")
            placement = placement.compose_with(_infer_placement(transform, results, output, self.thorough))
            results = output
        results = dict(_remove_label(results), placement=placement)
        if label is None:
            return results
        check_placement_tracked(results)
        label = placement.warp_array(label, results['img'].shape[:2], IGNORE_INDEX, cv2.INTER_NEAREST_EXACT)
        return attach_label(results, label)


def check_placement_tracked(results: Mapping[str, Any]) -> None:
    """Raise `InputError` if the `TrackedCompose` that produced ``results`` could not track a transform."""
    if name := results['placement'].untracked_transform:
        raise InputError(
            f'The transform {name} crops or rotates {results.get("img_path")}, so no mask can cover that image. '
            'Remove it from the test pipeline.'
        )


def _flatten_compose(config: dict) -> list[dict]:
    if get_transform_class(config) is not mmcv_transforms.Compose:
        return [config]
    children = [dict(config['transforms'])] if isinstance(config['transforms'], Mapping) else config['transforms']
    return [transform for child in children for transform in _flatten_compose(child)]


def expand_tta_pipeline(pipeline: Sequence[dict]) -> list[list[dict]]:
    """Return one flat pipeline per ``TestTimeAug`` combination, in MMSeg's order; just one without ``TestTimeAug``."""
    pipelines: list[list[dict]] = [[]]
    for config in pipeline:
        is_tta = issubclass(get_transform_class(config), mmcv_transforms.TestTimeAug)
        for choices in config['transforms'] if is_tta else [[config]]:
            pipelines = [[*prefix, *_flatten_compose(choice)] for prefix in pipelines for choice in choices]
    return pipelines


def select_image_transforms(pipeline: Sequence[dict]) -> list[dict]:
    """Return a flat test pipeline without MMSeg's label and packing transforms."""
    excluded_types = (*LABEL_LOADERS, mmseg_transforms.GenerateEdge, mmseg_transforms.PackSegInputs)
    return [config for config in pipeline if not issubclass(get_transform_class(config), excluded_types)]
