"""The typed entries of a recipe file. Their field names are ``--cfg-options`` keys."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from mmengine.config import Config

from ..utils.errors import InputError
from .crop_budget import CropBudget
from .overrides import build_unknown_key_error

Settings = TypeVar('Settings')


@dataclass(frozen=True)
class MethodSettings:
    """The ``method`` entry: the inputs that a recipe accepts.

    Args:
        uses_source, uses_teachers: Whether it needs labelled source data, and further teachers. ``None`` accepts
            both cases.
        max_image_count: The limit on the number of target images, if any.
        uses_encoder: Whether it refines its pseudo-labels with the encoder.
        step_cost: About how many forward passes one training crop costs. A backward pass counts as two.
    """

    uses_source: bool | None
    uses_teachers: bool | None
    max_image_count: int | None = None
    uses_encoder: bool = False
    step_cost: float = 3


@dataclass(frozen=True)
class ScheduleSettings:
    """The ``schedule`` entry: the batch size and the length of training.

    Args:
        per_image: Crops to train on for each target image.
        least, most: The minimum and maximum number of iterations.
        least_crops, least_crops_if_known: The minimum number of crops, and that if the target has annotations.
        batch_pixels, largest_batch: The batch grows to ``batch_pixels`` pixels, but not beyond ``largest_batch`` crops.
        factor: Multiplies the number of iterations that the other keys give, up to ``most``.
    """

    per_image: float
    least: int
    most: int
    least_crops: float = 0
    least_crops_if_known: float = 0
    batch_pixels: float = 0
    largest_batch: int = 8
    factor: float = 1

    def compute_batch_size(self, crop_size: tuple[int, int], min_batch_size: int) -> int:
        return max(min(round(self.batch_pixels / math.prod(crop_size)), self.largest_batch), min_batch_size)

    def compute_crop_budget(self, image_count: int, has_annotations: bool, batch_size: int) -> CropBudget:
        """Return the crops that a run trains on at ``batch_size``, after clamping its number of iterations."""
        min_crop_count = max(self.least_crops, self.least_crops_if_known if has_annotations else 0)
        crop_count = max(self.per_image * image_count, min_crop_count)
        budget = CropBudget(math.ceil(self.factor * crop_count), math.ceil(self.factor * self.least), self.most)
        return replace(budget, crop_count=batch_size * budget.compute_iters(batch_size))


@dataclass(frozen=True)
class AugmentSettings:
    """The ``augment`` entry. The defaults are plain crops, as in the papers.

    Args:
        stretch_crop: A side of the crop that is within this factor of the image's is extended to it.
        zoom: The maximum scale factor of a crop. ``None`` selects MMSeg's ``RandomCrop``.
        zoom_any_model: Whether ``zoom`` also applies to a source model that was not trained at random scales.
        colours: The strength of the colour jitter.
        flip: Whether crops are flipped, if the source model was trained with flips.
    """

    stretch_crop: float = 1
    zoom: float | None = None
    zoom_any_model: bool = True
    colours: float | None = 0
    flip: bool = False


@dataclass(frozen=True)
class BySizeSettings:
    """The ``by_size`` entry: the settings that depend on the number of images.

    Args:
        source_counts_as: In a norm update, the source statistics have at least the weight of this many images.
        label_least, label_one_in: One image in ``label_one_in`` is labelled, but no fewer than ``label_least``.
        hold_out_from, hold_out_one_in, hold_out_most: Of ``hold_out_from`` or more images, one in
            ``hold_out_one_in`` is held out, up to ``hold_out_most``.
    """

    source_counts_as: float
    label_least: int
    label_one_in: int
    hold_out_from: int
    hold_out_one_in: int
    hold_out_most: int

    def compute_min_prior(self, image_count: int) -> float:
        """Return the minimum weight of the source statistics (Eq. 1's lambda) in a norm update."""
        return self.source_counts_as / (self.source_counts_as + image_count)

    def compute_label_count(self, image_count: int) -> int:
        return max(self.label_least, image_count // self.label_one_in)

    def compute_hold_out_count(self, image_count: int) -> int:
        if image_count < self.hold_out_from:
            return 0
        return min(max(image_count // self.hold_out_one_in, 1), self.hold_out_most)


@dataclass(frozen=True)
class SelectionSettings:
    """The ``selection`` entry, which is saved in the run's config.

    Args:
        by_consistency: Whether the norm updates and interpolated students are candidates, compared by view
            consistency. If not, the trained student is saved unless validation labels reject it.
        source_fractions: The source model's fraction in each interpolated student.
        min_source_fraction_without_labels: The minimum of those fractions if the run has no labels of any type.
        source_domain_weight: The points of consistency that one point of source-domain mIoU is worth. It is below 1
            because the target domain matters more.
        max_hold_out_images: The maximum number of held-out images on which consistency is measured.
        min_images_to_generalise: A student memorises fewer images than this, which raises its consistency on them
            and not its accuracy on new ones.
    """

    by_consistency: bool = False
    source_fractions: tuple[float, ...] = (0.0,)
    min_source_fraction_without_labels: float = 0.0
    source_domain_weight: float = 0.25
    max_hold_out_images: int = 32
    min_images_to_generalise: int = 16

    def __post_init__(self) -> None:
        if not self.source_fractions or not all(0 <= fraction <= 1 for fraction in self.source_fractions):
            raise InputError(
                f'selection.source_fractions is {list(self.source_fractions)}. Pass one or more values from 0 to 1.'
            )


def _matches_type(value: Any, annotation: Any) -> bool:
    if isinstance(annotation, UnionType):
        return any(_matches_type(value, member) for member in get_args(annotation))
    if get_origin(annotation) is tuple:
        return isinstance(value, list | tuple) and all(_matches_type(item, get_args(annotation)[0]) for item in value)
    if annotation is bool:
        return value in (True, False)
    return isinstance(value, int | float if annotation is float else annotation)


def build_settings(settings_class: type[Settings], name: str, entry: Any, origin: object) -> Settings:
    """Return the config entry ``name`` as an instance of the dataclass ``settings_class``.

    Args:
        origin: The file or option that an error message starts with.

    Raises:
        InputError: A key is unknown or missing, or a value does not have its field's type.
    """
    declared = {field.name: field for field in fields(settings_class)}  # type: ignore[arg-type]
    if not isinstance(entry, Mapping):
        raise InputError(f'{origin}: {name}={entry!r} is not a dict. Set its keys: {", ".join(declared)}.')
    for key, value in entry.items():
        if key not in declared:
            raise build_unknown_key_error(origin, (name, key), declared, f'Choose from: {", ".join(declared)}.')
        if not _matches_type(value, annotation := declared[key].type):
            expected = annotation if get_origin(annotation) else getattr(annotation, '__name__', annotation)
            raise InputError(f'{origin}: {name}.{key}={value!r} has the wrong type. Pass a value of type {expected}.')
    if missing := [key for key, field in declared.items() if field.default is MISSING and key not in entry]:
        raise InputError(f'{origin}: {name} lacks {", ".join(missing)}. Set every key that has no default.')
    return settings_class(**{key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()})


def read_selection_settings(config: Config) -> SelectionSettings:
    """Return the ``selection`` entry of a run's saved config."""
    return build_settings(SelectionSettings, 'selection', config.selection, config.filename)
