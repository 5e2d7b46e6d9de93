"""``mmseg-osuda ask``."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..annotations.label_options import LabelOption, parse_label_options
from ..datasets.transforms.loading import get_display_image
from ..inputs.adaptation_inputs import AdaptationInputs, InputPaths, PathLike, PathsLike, list_paths, read_inputs
from ..inputs.image_set import ImagesLike
from ..inputs.read_options import ReadOptions
from ..inputs.source_model import ConfigLike
from ..inputs.tile_sampling import get_tile_origin
from ..pseudo_labels.encoders import DEFAULT_ENCODER
from ..pseudo_labels.queries import QueryPoint, select_query_points
from ..recipes.previous_run import continue_previous_run
from ..reports.question_page import Question, write_questions
from ..utils.errors import InputError, format_truncated_list
from ..utils.files import check_output_directory_empty
from .command_context import Device, enter_labelling_context
from .labelling_setup import fit_and_report_labeller, prepare_labelling_job

_QUESTION_COUNTS = range(1, 1001)


def ask(
    config: ConfigLike,
    checkpoint: PathLike,
    images: ImagesLike,
    out: PathLike,
    *,
    questions: int = 100,
    answers: PathsLike | None = None,
    target_labels: PathsLike | None = None,
    source_images: ImagesLike | None = None,
    source_labels: ImagesLike | None = None,
    teachers: Sequence[tuple[ConfigLike, PathLike]] = (),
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
    quiet: bool = False,
) -> Path:
    """Write questions about single pixels to the new directory ``out``, and return the path of the page that asks them.

    Raises:
        InputError: An input cannot be used. Inputs are checked before anything is written.
    """
    out = Path(out).expanduser().absolute()
    if questions not in _QUESTION_COUNTS:
        raise InputError(
            f'--questions must be from 1 to {_QUESTION_COUNTS[-1]}. For more, ask a further round with --answers.'
        )
    check_output_directory_empty(out)
    input_paths = InputPaths(config, checkpoint, images, source_images, source_labels, teachers=teachers)
    input_paths = continue_previous_run(replace(input_paths, answers=answers, target_labels=target_labels), previous)
    label_options = parse_label_options(label_format, class_map, label_suffix)
    with enter_labelling_context(input_paths, out, cache, device, 1, quiet):
        inputs = read_inputs(
            input_paths, ReadOptions(scale, bands, value_range, nodata, keep_all_images), label_options
        )
        with prepare_labelling_job(out, inputs, encoder, options) as job:
            labeller = fit_and_report_labeller(job)
            extractor = job.encoders.get_extractor() if job.spec.encoders else None
            points = select_query_points(
                job.images, labeller, extractor, job.annotations, questions, len(inputs.answers)
            )
            if not points:
                raise InputError(
                    f'{format_truncated_list(list_paths(target_labels or previous))} labels all that there is to ask '
                    'about. Give it to `mmseg-osuda adapt`.'
                )
            _write_page(out, inputs, points)
    return out / 'questions.html'


def _write_page(out: Path, inputs: AdaptationInputs, points: Sequence[QueryPoint]) -> None:
    """A question names a pixel of the full image, and shows its tile."""
    target, classes = inputs.target, inputs.source_model.classes.names
    files = {str(file.absolute()): file for file in target.files}

    def get_relative_name(file: Path) -> str:
        return file.relative_to(target.root).as_posix()

    def build_question(tile: Path, x: int, y: int) -> Question:
        image, left, top = get_tile_origin(tile)
        return Question(get_relative_name(image), left + x, top + y)

    tile_questions = {}
    for point in points:
        tile = files[point.path]
        y, x = point.placement.map_pixel_to_image(point.pixel, point.size, target.shapes[tile])
        tile_questions[build_question(tile, x, y)] = Question(get_relative_name(tile), x, y)
    previous_answers = [
        asdict(build_question(answer.file, answer.x, answer.y))
        | {'class': None if answer.label is None else classes[answer.label]}
        for answer in inputs.answers
    ]
    names = [question.image for question in tile_questions] + [str(answer['image']) for answer in previous_answers]
    write_questions(
        out,
        list(tile_questions),
        classes,
        lambda name: get_display_image(target.load(target.root / name)),
        previous_answers,
        tile_questions,
        {name: inputs.untiled_target.shapes[target.root / name] for name in names},
    )
