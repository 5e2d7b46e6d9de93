"""What ``label`` and ``ask`` share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..datasets.listed import ListedDataset
from ..datasets.target_images import TargetImages
from ..inputs.adaptation_inputs import AdaptationInputs, PathLike
from ..models.adapters.labelling_spec import LabellingSpec
from ..pseudo_labels.job import LabellingJob
from ..pseudo_labels.labeller import Labeller, fit_labeller
from ..pseudo_labels.teacher import build_teacher
from ..recipes.annotation_listing import collect_annotations
from ..recipes.compose import compose_config
from ..recipes.plan import Plan, list_source_entries, select_training_images
from ..recipes.planning import make_plan
from ..recipes.run_directory import RunDirectory
from ..utils.files import lock_output_directory
from ..utils.logger import logger


def build_labelling_job(plan: Plan) -> LabellingJob:
    """Return the job that `adapt` would start with, on the user's own files. Nothing is written."""
    inputs, config = plan.inputs, compose_config(plan)
    classes, labelled_source = inputs.source_model.classes, None
    spec = LabellingSpec.from_arguments(**config.model)
    originals = {
        str(plan.run_directory.get_checkpoint_path(index)): str(model.checkpoint_path)
        for index, model in enumerate(inputs.models)
    }
    sources = [
        dict(entry, checkpoint=originals.get(entry['checkpoint'], entry['checkpoint'])) for entry in spec.sources
    ]
    target = ListedDataset(data_list=[dict(img_path=str(file.absolute())) for file in select_training_images(plan)])
    images = TargetImages(target, config.train_dataloader.dataset.load_pipeline, len(classes.names))
    if inputs.source:
        loaders = [inputs.source.images.loader, inputs.source.label_loader]
        labelled_source = ListedDataset(data_list=list_source_entries(plan), pipeline=loaders)
    annotations = collect_annotations(inputs) if inputs.annotated_files else None
    metainfo = dict(classes=classes.names, palette=classes.palette)
    return LabellingJob(replace(spec, sources=sources), images, metainfo, labelled_source, annotations)


@contextmanager
def prepare_labelling_job(
    output_directory: Path, inputs: AdaptationInputs, encoder: PathLike, options: Mapping[str, Any] | None
) -> Iterator[LabellingJob]:
    """Lock ``output_directory``, and yield the job that `adapt` would start with."""
    job = build_labelling_job(make_plan(inputs, RunDirectory(output_directory), encoder, options))
    for encoder_spec in job.spec.encoders:  # To refuse a missing one before the directory is created.
        job.encoders.get_extractor(encoder_spec)
    with lock_output_directory(output_directory):
        yield job


def fit_and_report_labeller(job: LabellingJob) -> Labeller:
    labeller = fit_labeller(job, build_teacher(job))
    for note in labeller.notes:
        logger.info(note)
    return labeller
