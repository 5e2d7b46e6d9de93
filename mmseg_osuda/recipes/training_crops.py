"""The training crop: its size, its augmentation, and the student's padding to it."""

import math
from typing import Any

from ..datasets.transforms.tracked_compose import TrackedCompose
from ..inputs.adaptation_inputs import AdaptationInputs
from ..inputs.pipeline_spec import DEFAULT_PACK_TRANSFORM
from ..inputs.source_model import SourceModel
from ..ops.cross_entropy import IGNORE_INDEX
from .overrides import find_registered_types, list_parameter_names
from .recipe_settings import AugmentSettings


def compute_crop_size(inputs: AdaptationInputs, stretch_factor: float) -> tuple[int, int]:
    """Return the source model's crop size as (height, width).

    A side within ``stretch_factor`` of the image's is extended to the image's, which is what prediction sees.
    """
    crop_size, constraint = inputs.source_model.crop_size, inputs.source_model.size_constraint
    if constraint.window:
        return crop_size if constraint.multiple else constraint.window
    if stretch_factor == 1:
        return crop_size
    image = TrackedCompose(inputs.pipeline.transforms)(inputs.target.load(inputs.usable_files[0]))['img']
    height, width = (
        image_side if crop_side < image_side <= stretch_factor * crop_side else crop_side
        for crop_side, image_side in zip(crop_size, image.shape, strict=False)
    )
    return height, width


def _has_8_bit_colours(inputs: AdaptationInputs) -> bool:
    """False after a transform such as ``Normalize``, and for a loader of other data than colour images."""
    loader = inputs.target.loader
    loads_colours = loader['type'] == 'LoadRasterImage' and loader.get('color_type') != 'unchanged'
    return loads_colours and inputs.pipeline.transformed_probe_colour is None


def _has_padding_preprocessor(source_model: SourceModel) -> bool:
    """Whether the preprocessor takes the arguments of MMSeg's, which pads images and labels into a batch."""
    classes = find_registered_types(source_model.model.data_preprocessor.get('type'))
    return any({'size', 'size_divisor'} <= list_parameter_names(preprocessor_class) for preprocessor_class in classes)


def build_augmentation(inputs: AdaptationInputs, crop_size: tuple[int, int], augment: AugmentSettings) -> list[dict]:
    """Return the transforms from a prepared image and its label to a packed training crop."""
    source_model = inputs.source_model
    transforms: list[dict] = [dict(type='RandomCrop', crop_size=crop_size)]
    if augment.zoom:
        max_scale = augment.zoom if augment.zoom_any_model or source_model.is_trained_with_rescaling else 1
        transforms = [dict(type='RandomZoomedCrop', crop_size=crop_size, most=max_scale)]
    if augment.flip and source_model.is_trained_with_flips:
        transforms.append(dict(type='RandomFlip', prob=0.5))
    if augment.colours and _has_8_bit_colours(inputs):
        transforms.append(dict(type='RandomColourJitter', strength=augment.colours))
    if not _has_padding_preprocessor(source_model):
        height, width = map(source_model.size_constraint.round_up, crop_size)
        transforms.append(dict(type='Pad', size=(width, height)))
    return [*transforms, DEFAULT_PACK_TRANSFORM]


def build_student_config(source_model: SourceModel, crop_size: tuple[int, int]) -> dict[str, Any]:
    """Return the source model's config, with a preprocessor that pads a batch of crops to a valid input size."""
    model, constraint = source_model.padded_model_config, source_model.size_constraint
    if not _has_padding_preprocessor(source_model):
        return model
    preprocessor, has_fixed_size = model.data_preprocessor, constraint.window and not constraint.multiple
    if preprocessor.get('size') is not None or has_fixed_size:
        preprocessor.update(size=tuple(map(constraint.round_up, crop_size)), size_divisor=None)
    else:
        preprocessor.size_divisor = math.lcm(preprocessor.get('size_divisor') or 1, constraint.multiple or 1)
    if 'seg_pad_val' in preprocessor:  # The run's labels have one ignore index, whatever the source config's is.
        preprocessor.seg_pad_val = IGNORE_INDEX
    return model
