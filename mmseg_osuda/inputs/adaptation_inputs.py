"""Checks every input of `adapt`, `label` and `ask`, before any long computation."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..annotations.class_map import ClassMap
from ..annotations.label_options import LabelOptions, parse_label_options
from ..annotations.label_set import LabelSet
from ..datasets.transforms.tracked_compose import get_transform_name
from ..models.heads.entropy_fusion import align_classes
from ..utils.errors import InputError, format_truncated_list
from ..utils.file_checks import ErrorCollector
from ..utils.logger import logger
from .answers import Answer, merge_answers, read_answers
from .decoding import record_value_range, select_source_options
from .duplicates import find_duplicates
from .image_set import ImageSet, ImagesLike, check_images, check_pipeline, find_input_images, load_first_sample
from .image_statistics import find_unsuitable_images
from .label_reading import exclude_label_files, open_export, read_label_set
from .labelled_set import LabelledSet, read_labelled_set
from .loader_config import resolve_image_loader
from .pipeline_spec import PipelineSpec, read_pipeline_spec
from .previous_annotations import read_previous_annotations
from .read_options import DEFAULT_READ_OPTIONS, ReadOptions
from .source_model import ConfigLike, SourceModel, read_source_model
from .target_annotations import TargetAnnotations
from .tile_sampling import map_answers_to_tiles, sample_tiles

PathLike = str | Path
PathsLike = PathLike | Sequence[PathLike]
_MAX_NAMED_FILES = 20


@dataclass(frozen=True)
class InputPaths:
    """The paths as the user passed them. ``previous_annotations`` is the listing of the run in ``previous``."""

    config: ConfigLike
    checkpoint: PathLike
    images: ImagesLike
    source_images: ImagesLike | None = None
    source_labels: ImagesLike | None = None
    val_images: ImagesLike | None = None
    val_labels: ImagesLike | None = None
    teachers: Sequence[tuple[ConfigLike, PathLike]] = ()
    answers: PathsLike | None = None
    target_labels: PathsLike | None = None
    previous: Path | None = None
    previous_annotations: Path | None = None


@dataclass(frozen=True)
class AdaptationInputs:
    """The checked inputs.

    Args:
        untiled_target: The target images as they were passed. ``target_labels`` refers to these.
        target: The same, with tiles in place of the large images. ``source`` has tiles too.
        excluded_files: The files of ``target`` that are not trained on, each with the reason.
        answers: With their positions in the files of ``target``.
        densely_annotated_files: The files of ``target`` in which ``target_labels`` labels a pixel.
    """

    input_paths: InputPaths
    source_model: SourceModel
    teachers: list[SourceModel]
    untiled_target: ImageSet
    target: ImageSet
    excluded_files: dict[Path, str]
    pipeline: PipelineSpec
    source: LabelledSet | None
    validation: LabelledSet | None
    answers: Sequence[Answer] = ()
    target_labels: TargetAnnotations | None = None
    densely_annotated_files: Sequence[Path] = ()

    @property
    def models(self) -> list[SourceModel]:
        return [self.source_model, *self.teachers]

    @property
    def label_sets(self) -> list[LabelSet]:
        """The labels that are trained on."""
        return [
            *([self.source.labels] if self.source else ()),
            *(self.target_labels.label_sets if self.target_labels else ()),
        ]

    @property
    def usable_files(self) -> list[Path]:
        return [file for file in self.target.files if file not in self.excluded_files]

    @property
    def annotated_files(self) -> list[Path]:
        """The usable images in which some pixel is annotated."""
        files = {answer.file for answer in self.answers if answer.label is not None}
        files.update(self.densely_annotated_files)
        return [file for file in self.usable_files if file in files]


def list_paths(paths: PathsLike | None) -> list[PathLike]:
    if not paths:
        return []
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def read_inputs(
    paths: InputPaths,
    read_options: ReadOptions = DEFAULT_READ_OPTIONS,
    label_options: Mapping[str, LabelOptions] | None = None,
) -> AdaptationInputs:
    """Read and check the models, images and annotations.

    Args:
        label_options: The result of `parse_label_options`.
    """
    label_options = label_options or parse_label_options()
    labelled_paths = dict(source=(paths.source_images, paths.source_labels), val=(paths.val_images, paths.val_labels))
    if any((images is None) != (labels is None) for images, labels in labelled_paths.values()):
        raise InputError('Give --source-images with --source-labels, and --val-images with --val-labels.')
    source_model, *teachers = (read_source_model(*pair) for pair in [(paths.config, paths.checkpoint), *paths.teachers])
    image_list, errors = find_input_images(paths.images, source_model), ErrorCollector()
    labelled_sets: dict[str, LabelledSet] = {}
    for role, (images, labels) in labelled_paths.items():
        with errors.collect_errors():
            if images is not None and labels is not None:
                options = read_options
                if role == 'source':
                    source_files = find_input_images(images, source_model).files
                    options = select_source_options(options, source_files, image_list.files, source_model.channel_count)
                labelled_sets[role] = read_labelled_set(images, labels, source_model, options, label_options[role])
    with errors.collect_errors():
        exports = [
            open_export(path, image_list, source_model, label_options['target'])
            for path in list_paths(paths.target_labels)
        ]
        image_list = exclude_label_files(
            image_list, [*exports, *(data.labels.export for data in labelled_sets.values())]
        )
        target = check_images(image_list, source_model, options=read_options)
    errors.raise_if_any()
    source, validation = labelled_sets.get('source'), labelled_sets.get('val')
    source_model = record_value_range(source_model, target.loader, target.files)
    pipeline = _check_models(source_model, teachers, target)

    all_images = target.include_all_frames()
    label_sets = [read_label_set(export, all_images, source_model, pipeline, is_partial=True) for export in exports]
    previous = read_previous_annotations(paths.previous_annotations, all_images) if paths.previous_annotations else None
    target_labels = TargetAnnotations(label_sets, previous) if label_sets or previous else None
    if target_labels and label_sets:
        target_labels.log_overrides(all_images)
    class_map = ClassMap(source_model.classes.names, source_model.classes.label_encoding.list_ignored_classes())
    new_answers = [read_answers(path, all_images, class_map) for path in list_paths(paths.answers)]
    answers = merge_answers([target_labels.list_previous_answers() if target_labels else [], *new_answers])
    if source and validation:
        _check_no_overlap(source.images, source.images.files, validation, 'source images')
    annotated_images = {answer.file for answer in answers}.union(target_labels.files if target_labels else ())
    target = target.add_frames(annotated_images)
    answers = map_answers_to_tiles(target, answers)
    densely_annotated_files = target_labels.list_annotated_tiles(target) if target_labels else []
    annotated_files = {answer.file for answer in answers}.union(densely_annotated_files)
    if validation and annotated_images:
        annotated = target.exclude_files(set(target.files) - annotated_images)
        _check_no_overlap(annotated, sorted(annotated_files), validation, 'images that you have labelled')
    tiles = sample_tiles(target, annotated_files)
    return AdaptationInputs(
        input_paths=paths,
        source_model=source_model,
        teachers=teachers,
        untiled_target=target,
        target=tiles,
        excluded_files={} if read_options.keep_all_images else _screen_images(tiles, annotated_files),
        pipeline=pipeline,
        source=source and source.split_into_tiles(),
        validation=validation,
        answers=answers,
        target_labels=target_labels,
        densely_annotated_files=densely_annotated_files,
    )


def _screen_images(target: ImageSet, annotated_files: set[Path]) -> dict[Path, str]:
    """Return the files that are not trained on, each with the reason."""
    reasons = find_unsuitable_images(target.statistics, target.bits)
    reasons = {file: reason for file, reason in reasons.items() if file not in annotated_files}
    names = [f'{file.relative_to(target.root)} ({reason})' for file, reason in reasons.items()]
    if len(reasons) == len(target.files):
        raise InputError(
            f'No image in {target.root} can be learnt from: {format_truncated_list(names)}. '
            'Give other images, or add --keep-all-images.'
        )
    if reasons:
        logger.info(
            f'Not learning from {len(reasons)} file(s): {format_truncated_list(names, _MAX_NAMED_FILES)}. '
            '--keep-all-images keeps them.'
        )
    return reasons


def _check_no_overlap(images: ImageSet, samples: Sequence[Path], validation: LabelledSet, description: str) -> None:
    if duplicates := find_duplicates(validation.images, images, samples):
        names = [str(file) if file == other else f'{file} (as {other})' for file, other in duplicates.items()]
        raise InputError(
            f'These validation images are also among the {description}, whose labels are trained on: '
            f'{format_truncated_list(names, _MAX_NAMED_FILES)}. Remove them from one of the two.'
        )


def _check_models(source_model: SourceModel, teachers: Sequence[SourceModel], target: ImageSet) -> PipelineSpec:
    """Return the source model's pipeline. The teachers get the images as it leaves them."""
    if methods := ' and '.join(source_model.overridden_methods):
        logger.info(f"Labels and training use the network's logits, not the model's own {methods}.")
    pipeline = check_pipeline(target, source_model)
    if not pipeline.is_pack_lossless:
        raise InputError(
            f'The transform {get_transform_name(pipeline.pack_transform)} changes the pixels as it packs them, and '
            'training would not. Move that change into a separate transform, before PackSegInputs.'
        )
    for teacher in teachers:
        align_classes(teacher.classes.names, source_model.classes.names, str(teacher.checkpoint_path))
        loaders = [
            dict(resolve_image_loader(m.config, m.channel_count), to_float32=None) for m in (source_model, teacher)
        ]
        if (
            loaders[0] != loaders[1]
            or teacher.channel_count != source_model.channel_count
            or read_pipeline_spec(teacher.config, load_first_sample(target)).transformed_probe_colour
            != pipeline.transformed_probe_colour
        ):
            raise InputError(
                f'{teacher.config_path} loads or recolours its images in another way than {source_model.config_path}. '
                'Drop that teacher.'
            )
    return pipeline
