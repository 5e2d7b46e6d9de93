"""``mmseg-osuda label``."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..annotations.label_options import LabelOption, parse_label_options
from ..annotations.sparse_annotations import SparseAnnotations
from ..datasets.image_batch import group_samples
from ..inference.prediction import PredictFunction, Prediction, get_mask_size
from ..inputs.adaptation_inputs import InputPaths, PathLike, PathsLike, read_inputs
from ..inputs.image_set import ImagesLike
from ..inputs.image_statistics import MASK
from ..inputs.pipeline_spec import PipelineSpec
from ..inputs.read_options import ReadOptions
from ..inputs.source_model import ConfigLike, SourceModel
from ..pseudo_labels.encoders import DEFAULT_ENCODER
from ..pseudo_labels.job import LabellingJob
from ..pseudo_labels.labeller import Labeller
from ..recipes.previous_run import continue_previous_run
from ..reports.mask_writer import MaskWriter, compute_output_names
from ..reports.prelabel_writer import PrelabelWriter, check_format_option
from ..utils.files import check_output_directory_empty
from ..utils.logger import logger
from ..utils.ranks import run_on_ranks
from .command_context import Device, enter_labelling_context
from .labelling_setup import fit_and_report_labeller, prepare_labelling_job


def label(
    config: ConfigLike,
    checkpoint: PathLike,
    images: ImagesLike,
    out: PathLike,
    *,
    format: str | None = None,
    confidence: bool = False,
    source_images: ImagesLike | None = None,
    source_labels: ImagesLike | None = None,
    teachers: Sequence[tuple[ConfigLike, PathLike]] = (),
    answers: PathsLike | None = None,
    target_labels: PathsLike | None = None,
    previous: PathLike | None = None,
    encoder: PathLike = DEFAULT_ENCODER,
    label_format: LabelOption = None,
    class_map: LabelOption = None,
    label_suffix: LabelOption = None,
    options: Mapping[str, Any] | None = None,
    scale: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: float | None = None,
    keep_all_images: bool = False,
    cache: PathLike | None = None,
    device: Device = None,
    devices: int = 1,
    quiet: bool = False,
) -> list[Path]:
    """Write the labels that `adapt` would train on, as `predict` writes masks, and return the masks' paths.

    Raises:
        InputError: An input cannot be used. Inputs are checked before anything is written.
    """
    out = Path(out).expanduser().absolute()
    check_output_directory_empty(out)
    check_format_option(format, images)
    input_paths = InputPaths(config, checkpoint, images, source_images, source_labels, teachers=teachers)
    input_paths = continue_previous_run(replace(input_paths, answers=answers, target_labels=target_labels), previous)
    label_options = parse_label_options(label_format, class_map, label_suffix)
    with enter_labelling_context(input_paths, out, cache, device, devices, quiet):
        inputs = read_inputs(
            input_paths, ReadOptions(scale, bands, value_range, nodata, keep_all_images), label_options
        )
        untiled = inputs.untiled_target
        # Blank images and outliers are not trained on, but they do get a mask.
        files = [file for file in untiled.files if inputs.excluded_files.get(file) != MASK]
        names = compute_output_names(untiled.root, files)
        writer = MaskWriter(out, inputs.source_model.classes, untiled, names, confidence)
        prelabel_writer = PrelabelWriter(writer, format) if format else None
        with prepare_labelling_job(out, inputs, encoder, options) as job:
            writer.write_class_list()
            run_on_ranks(partial(_write_masks, writer, files, job, inputs.source_model, inputs.pipeline))
            if prelabel_writer:
                prelabel_writer.write_prelabels()
            return writer.list_mask_paths()


def _write_masks(
    writer: MaskWriter, files: Sequence[Path], job: LabellingJob, source_model: SourceModel, pipeline: PipelineSpec
) -> None:
    labeller = fit_and_report_labeller(job)
    predict: PredictFunction = partial(_predict_refined, job, labeller)
    if labeller.refiner_declined:
        logger.info("The source model's own masks are written, because nothing shows that others are better.")
        predict = source_model.build_predictor(pipeline).predict
    if job.annotations:
        predict = partial(_predict_with_annotations, job.annotations, predict)
    indices, _ = job.images.select_paths([str(file.absolute()) for file in files]).select_rank_shard()
    writer.write_images([files[index] for index in indices], predict, 'Labelling')


def _get_absolute_path(results: dict) -> str:
    return str(Path(results['img_path']).absolute())


def _predict_refined(job: LabellingJob, labeller: Labeller, images: Iterable[dict]) -> Iterator[Prediction]:
    pending: deque[dict] = deque()

    def record_image(results: dict) -> dict:
        pending.append(results)
        return dict(results, img_path=_get_absolute_path(results))

    align_corners = labeller.teacher.ensemble.sources[0].align_corners
    for batch in group_samples(job.images.build_samples(map(record_image, images)), len(job.classes)):
        for sample, probs in zip(batch.samples, labeller(batch).split(1), strict=True):
            yield Prediction(pending.popleft(), sample.placement.restore_maps(probs), align_corners)


def _predict_with_annotations(
    annotations: SparseAnnotations, predict: PredictFunction, images: Iterable[dict]
) -> Iterator[Prediction]:
    """Override the predictions with the user's annotations at full size, so that those stay exact."""
    for prediction in predict(images):
        if (path := _get_absolute_path(prediction.results)) in annotations.entries:
            prediction = prediction._replace(
                annotation=annotations.render_label(path, get_mask_size(prediction.results))
            )
        yield prediction
