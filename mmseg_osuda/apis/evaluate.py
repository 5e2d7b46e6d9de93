"""``mmseg-osuda evaluate``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..annotations.label_options import LabelOption, parse_label_options
from ..inputs.adaptation_inputs import InputPaths, read_inputs
from ..inputs.image_set import ImagesLike
from ..inputs.labelled_set import read_labelled_set
from ..inputs.read_options import ReadOptions
from ..inputs.source_model import ConfigLike, read_source_model
from ..pseudo_labels.adapted_predictor import build_adapted_predictor
from ..recipes.planning import make_plan
from ..recipes.run_directory import RunDirectory
from ..selection.assessment import Assessment, assess_model
from ..selection.labelled_scores import compute_scores
from ..utils.errors import InputError
from .command_context import Device, enter_command_context
from .labelling_setup import build_labelling_job
from .model_options import apply_model_options


def evaluate(
    config: ConfigLike,
    checkpoint: str | Path,
    images: ImagesLike,
    labels: ImagesLike | None = None,
    adapt: bool = False,
    *,
    label_format: LabelOption = None,
    class_map: LabelOption = None,
    label_suffix: LabelOption = None,
    options: Mapping[str, Any] | None = None,
    scale: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: float | None = None,
    keep_all_images: bool = False,
    device: Device = None,
    quiet: bool = False,
) -> Any:
    """Return a model's `Scores` on labelled images or, without ``labels``, its `Assessment`.

    The arguments are those of the command, described in docs/commands.md and docs/assessment.md.
    """
    label_flags = {
        '--adapt': adapt,
        '--label-format': label_format,
        '--class-map': class_map,
        '--label-suffix': label_suffix,
    }
    if labels is None and (flag := next(filter(label_flags.get, label_flags), None)):
        raise InputError(f"{flag} needs LABELS. Give the images' labels, or omit {flag}.")
    label_options = parse_label_options(label_format, class_map, label_suffix)['val']
    read_options = ReadOptions(scale, bands, value_range, nodata, keep_all_images)
    with enter_command_context(device, quiet):
        config = apply_model_options(config, options)
        if labels is None:
            return _assess_images(InputPaths(config, checkpoint, images), read_options)
        source_model = read_source_model(config, checkpoint)
        labelled_set = read_labelled_set(images, labels, source_model, read_options, label_options)
        predictor = (
            build_adapted_predictor(source_model, labelled_set.images, labelled_set.pipeline)
            if adapt
            else source_model.build_predictor(labelled_set.pipeline)
        )
        return compute_scores(predictor, labelled_set, source_model.classes.names)


def _assess_images(paths: InputPaths, read_options: ReadOptions) -> Assessment:
    """Assess the model on the job that `adapt` would start with, so that both sample the same images."""
    inputs = read_inputs(paths, read_options)
    plan = make_plan(inputs, RunDirectory(Path()), encoder='none', options=None)  # Nothing is written.
    return assess_model(build_labelling_job(plan), inputs.usable_files)
