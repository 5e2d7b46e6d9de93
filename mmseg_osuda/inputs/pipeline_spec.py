"""Analyses the source model's test pipeline by running it on one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
from mmcv.transforms import CenterCrop
from mmengine.config import Config
from mmseg.datasets.transforms import (
    GenerateEdge,
    LoadAnnotations,
    LoadSingleRSImageFromFile,
    PackSegInputs,
    RandomCrop,
)

from ..datasets.downloaded import LoadDownloadedLabel
from ..datasets.target_images import select_base_view
from ..datasets.transforms.label_loading import LoadLabel
from ..datasets.transforms.tracked_compose import (
    LABEL_LOADERS,
    TrackedCompose,
    Transform,
    attach_label,
    build_transform,
    check_placement_tracked,
    get_transform_class,
    get_transform_name,
    is_missing_label_path_error,
    run_transform,
    select_image_transforms,
)
from ..utils.errors import InputError
from ..utils.randomness import use_fixed_seed
from .loader_config import STANDARD_IMAGE_LOADERS, list_tta_pipelines

DEFAULT_PACK_TRANSFORM = dict(type='PackSegInputs')
# `LabelEncoding` replaces these loaders, because it supports more file formats.
_STANDARD_LABEL_LOADERS = (LoadAnnotations, LoadLabel, LoadDownloadedLabel)
_PROBE_COLOUR = (60, 110, 170)


@dataclass(frozen=True)
class PipelineSpec:
    """The parts of a test pipeline.

    Args:
        tta_pipelines: For each test-time augmentation, the transforms between loading and packing.
        transforms: The one of ``tta_pipelines`` that is used for labelling and training.
        is_pack_lossless: Whether ``pack_transform`` leaves the pixels unchanged, as ``PackSegInputs`` does.
        tta_model: The config of the model that merges the predictions for ``tta_pipelines``.
        label_transforms: The transforms that load and remap a label; empty unless some are custom.
        removed_transforms: The names of the transforms that were removed because they crop or rotate the image.
        transformed_probe_colour: The output of ``transforms`` for a constant colour; ``None`` if it is unchanged,
            and empty if they reject a constant image.
    """

    tta_pipelines: list[list[dict]]
    transforms: list[dict]
    pack_transform: dict
    is_pack_lossless: bool
    tta_model: dict
    label_transforms: list[dict]
    removed_transforms: list[str]
    transformed_probe_colour: list[float] | None


def read_pipeline_spec(config: Config, sample: dict) -> PipelineSpec:
    """Analyse the test pipeline of ``config`` on ``sample``, the image loader's results for one image."""
    full_pipelines = list_tta_pipelines(config)
    tta_pipelines, removed_names = [], {}
    for pipeline in full_pipelines:
        transforms, crops = _split_crops(select_image_transforms(pipeline)[1:], sample)
        tta_pipelines.append(transforms)
        removed_names.update(dict.fromkeys(map(get_transform_name, crops)))
    transforms = select_base_view(tta_pipelines, sample) if len(tta_pipelines) > 1 else tta_pipelines[0]
    results, pack = TrackedCompose(transforms)(sample), dict(full_pipelines[0][-1])
    packed = run_transform(build_transform(pack), results) if len(full_pipelines[0]) > 1 else {}
    if 'inputs' not in packed:
        pack, packed = DEFAULT_PACK_TRANSFORM, PackSegInputs()(results)
    elif 'data_samples' not in packed or isinstance(packed['inputs'], list):
        raise InputError(
            f"The transform {get_transform_name(pack)} does not pack inputs for MMSeg's models. Use PackSegInputs."
        )

    def remove_pack(pipeline: Sequence[dict]) -> list[dict]:
        return [transform for transform in pipeline if transform != pack]

    tta_model = config.model if 'module' in config.model else config.get('tta_model') or dict(type='SegTTAModel')
    return PipelineSpec(
        tta_pipelines=list(map(remove_pack, tta_pipelines)),
        transforms=remove_pack(transforms),
        pack_transform=pack,
        is_pack_lossless=np.array_equal(packed['inputs'], PackSegInputs()(results)['inputs']),
        tta_model={key: value for key, value in tta_model.items() if key != 'module'},
        label_transforms=_find_custom_label_transforms(remove_pack(full_pipelines[0]), sample),
        removed_transforms=list(removed_names),
        transformed_probe_colour=_transform_probe_colour(transforms, sample),
    )


def _split_crops(transforms: Sequence[dict], results: dict) -> tuple[list[dict], list[dict]]:
    """Return the transforms that preserve the full image, and the others, after which MMSeg's mask is misaligned."""
    selected, crops = [], []
    for transform in transforms:
        output = TrackedCompose([transform], thorough=True)(results)
        is_crop = issubclass(get_transform_class(transform), RandomCrop | CenterCrop)
        if not (is_crop or output['placement'].untracked_transform):
            selected.append(dict(transform))
            results = output
        elif _transform_probe_colour([transform], results) is None:
            crops.append(transform)
        else:  # The model depends on its colour change, so it cannot be removed.
            check_placement_tracked(output)
    return selected, crops


def _transform_probe_colour(transforms: Sequence[dict], sample: dict) -> list[float] | None:
    probe = np.empty_like(sample['img'])
    probe[:] = np.resize(_PROBE_COLOUR, probe.shape[2:] or 1)
    try:
        results = TrackedCompose(transforms)(dict(sample, img=probe))
    except InputError:  # A transform such as Rerange rejects a constant image.
        return []
    content = np.atleast_3d(results['img'])[results['placement'].get_content_slices(results['img'].shape[:2])]
    colour = content[len(content) // 2, content.shape[1] // 2].astype(float).round(2).tolist()
    return None if colour == np.atleast_3d(probe)[0, 0].tolist() else colour


def _capture_error(transform: Transform, results: dict) -> Exception | None:
    """Run ``transform`` without a label, and return the exception that it raises, if any."""
    try:
        transform(dict(results, img=results['img'].copy(), seg_fields=[]))
    except Exception as error:  # A custom transform can raise any exception.
        return error
    return None


def _is_label_loader(config: dict, sample: dict) -> bool:
    if issubclass(get_transform_class(config), LABEL_LOADERS):
        return True
    # Probing these would decode the entire file, and the last cannot be built without GDAL's bindings.
    if get_transform_class(config) in (*STANDARD_IMAGE_LOADERS, LoadSingleRSImageFromFile):
        return False
    transform = build_transform(config)
    with TemporaryDirectory() as directory:
        cv2.imwrite(path := str(Path(directory, 'label.png')), np.zeros(sample['img'].shape[:2], np.uint8))
        try:
            return 'gt_seg_map' in transform(dict(sample, img=sample['img'].copy(), seg_fields=[], seg_map_path=path))
        except Exception:  # It may require another label file format.
            error = _capture_error(transform, sample)
    return error is None or is_missing_label_path_error(error)


def _is_label_remapping(config: dict, sample: dict) -> bool:
    """Return whether a transform changes label values. A geometric transform of image and label does not."""
    if get_transform_class(config) is GenerateEdge:
        return False
    transform, shape = build_transform(config), sample['img'].shape[:2]
    probe_label = np.resize(np.arange(256, dtype=np.uint8), shape)
    requires_label = isinstance(_capture_error(transform, sample), KeyError)
    try:
        with use_fixed_seed():
            output = transform(attach_label(dict(sample, img=sample['img'].copy()), probe_label.copy()))
    except Exception:  # It accepts only some ids, or depends on the preceding transforms.
        return _capture_error(transform, sample) is None or requires_label
    label = np.asarray(output.get('gt_seg_map', probe_label))
    if label.shape != shape or output.get('flip'):
        return False
    return requires_label or not np.array_equal(label, probe_label)


def _find_custom_label_transforms(pipeline: Sequence[dict], sample: dict) -> list[dict]:
    loader_index = next((index for index, config in enumerate(pipeline) if _is_label_loader(config, sample)), None)
    if loader_index is None:
        return []
    loader = pipeline[loader_index]
    remappings = [config for config in pipeline[loader_index + 1 :] if _is_label_remapping(config, sample)]
    if get_transform_class(loader) in _STANDARD_LABEL_LOADERS and not remappings:
        return []
    return [dict(config) for config in (loader, *remappings)]
