"""``mmseg-osuda adapt``."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..annotations.label_options import LabelOption, parse_label_options
from ..engine.training import train_model
from ..inputs.adaptation_inputs import AdaptationInputs, InputPaths, PathLike, PathsLike, read_inputs
from ..inputs.decoding import log_nonstandard_decoding
from ..inputs.image_set import ImagesLike
from ..inputs.read_options import ReadOptions
from ..inputs.source_model import ConfigLike
from ..io.config_files import read_config
from ..migrations import find_stored_bit_depth, migrate_summary
from ..models.adapters.labelling_spec import LabellingSpec
from ..pseudo_labels.encoders import DEFAULT_ENCODER, find_encoder
from ..pseudo_labels.generation import generate_pseudo_labels
from ..pseudo_labels.job import read_labelling_job
from ..pseudo_labels.store import PseudoLabelSet
from ..recipes.compose import compose_config
from ..recipes.plan import Plan
from ..recipes.planning import check_trainable, make_plan, save_plan
from ..recipes.previous_run import continue_previous_run
from ..recipes.recipe import check_method
from ..recipes.run_directory import RunDirectory
from ..recipes.vis_backends import describe_unusable_backends
from ..reports.results_writer import write_results
from ..selection.selector import select_model
from ..utils.errors import InputError
from ..utils.files import read_json
from ..utils.logger import logger
from ..utils.ranks import run_on_ranks
from .command_context import Device, enter_labelling_context
from .duration_estimate import log_duration_estimate
from .time_budget import fit_plan_to_budget

_SEEDS = range(2**31)


@dataclass(frozen=True)
class AdaptationResult:
    """Where the results are. After ``config_only``, only ``config`` exists and ``summary`` is empty."""

    config: Path
    model: Path
    report: Path
    summary: dict[str, Any]


def adapt(
    config: ConfigLike,
    checkpoint: PathLike,
    images: ImagesLike,
    out: PathLike,
    *,
    source_images: ImagesLike | None = None,
    source_labels: ImagesLike | None = None,
    val_images: ImagesLike | None = None,
    val_labels: ImagesLike | None = None,
    teachers: Sequence[tuple[ConfigLike, PathLike]] = (),
    answers: PathsLike | None = None,
    target_labels: PathsLike | None = None,
    method: str | None = None,
    previous: PathLike | None = None,
    max_iters: int | None = None,
    time_budget: float | None = None,
    seed: int = 0,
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
    config_only: bool = False,
    resume: bool = False,
    note: str = '',
) -> AdaptationResult:
    """Adapt a model to unlabelled images, and write the results to the new directory ``out``.

    The arguments are those of the command, described in docs/commands.md. ``note`` heads the report.

    Raises:
        InputError: An input cannot be used. Inputs are checked before anything is written.
    """
    start_time, run_directory = time.monotonic(), RunDirectory(Path(out).expanduser().absolute())
    if (max_iters is not None and max_iters < 1) or seed not in _SEEDS:
        raise InputError(f'--max-iters must be at least 1, and --seed from 0 to {_SEEDS[-1]}.')
    if time_budget is not None and not 0 < time_budget < math.inf:
        raise InputError(f'--time-budget is {time_budget}. Pass a positive number of minutes.')
    check_method(method)
    run_directory.check_usable(resume)

    def build_result(summary: dict[str, Any]) -> AdaptationResult:
        return AdaptationResult(run_directory.config, run_directory.model, run_directory.report, summary)

    input_paths = InputPaths(config, checkpoint, images, source_images, source_labels, val_images, val_labels, teachers)
    input_paths = continue_previous_run(replace(input_paths, answers=answers, target_labels=target_labels), previous)
    label_options = parse_label_options(label_format, class_map, label_suffix)
    with enter_labelling_context(input_paths, run_directory.root, cache, device, devices, quiet):
        bits = find_stored_bit_depth(read_config(run_directory.config)) if run_directory.config.exists() else None
        inputs = read_inputs(
            input_paths, ReadOptions(scale, bands, value_range, nodata, keep_all_images, bits), label_options
        )
        plan = make_plan(inputs, run_directory, encoder, options, method, max_iters, seed, time_budget)
        check_trainable(plan)
        if plan.encoder and not run_directory.config.exists():
            _check_encoder_files(plan)
        if time_budget and not run_directory.config.exists():
            plan = fit_plan_to_budget(plan, lambda: time.monotonic() - start_time)
        logger.info(f'Method: {plan.recipe.name}, because {plan.recipe.reason}.')
        for message in describe_unusable_backends(inputs.source_model.config):
            logger.info(message)
        log_nonstandard_decoding(inputs.target.loader, inputs.untiled_target.files[0])
        with run_directory.lock(resume):
            run_config = save_plan(plan)
            if run_directory.summary.exists():
                return build_result(_read_finished_summary(run_directory, inputs))
            if config_only:
                return build_result({})
            labels = _label_target(plan, run_config, resume)
            training = (
                run_on_ranks(partial(train_model, run_config, resume)) if labels is None or labels.files else None
            )
            selection = select_model(plan, run_config, labels, training)
            return build_result(write_results(plan, labels, training, selection, note, start_time))


def _check_encoder_files(plan: Plan) -> None:
    """Refuse a missing DINOv2 before anything is written. An option may have replaced ``--encoder``'s."""
    for encoder in LabellingSpec.from_arguments(**compose_config(plan).model).encoders:
        if isinstance(encoder, str):
            find_encoder(encoder)


def _label_target(plan: Plan, config: Config, resume: bool) -> PseudoLabelSet | None:
    """Return the pseudo-labels, if the recipe has any. The teacher and the encoder are freed on return."""
    job = read_labelling_job(config)
    if not (resume or plan.time_budget):
        log_duration_estimate(plan, config, job)
    return run_on_ranks(partial(generate_pseudo_labels, job, config.work_dir)) if job else None


def _read_finished_summary(run_directory: RunDirectory, inputs: AdaptationInputs) -> dict[str, Any]:
    summary = migrate_summary(read_json(run_directory.summary))
    if inputs.validation and not summary['validation']:
        raise InputError(
            f'{run_directory.root} has finished without validation. Score its model with `mmseg-osuda evaluate`.'
        )
    logger.info(f'{run_directory.root} is already finished.')
    return summary
