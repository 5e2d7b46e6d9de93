"""Makes the `Plan` of a run, validates it, and saves it in the run's directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..inputs.adaptation_inputs import AdaptationInputs
from ..io.checkpoints.checkpoint_writer import save_inference_checkpoint
from ..io.config_files import read_config, write_config
from ..io.image_files import mark_output_directory
from ..migrations import check_run_resumable, migrate_request, migrate_selection_settings, migrate_source_hold_out
from ..utils.errors import InputError, format_error, format_truncated_list
from ..utils.files import read_json, write_json
from .annotation_listing import write_annotation_listing
from .compose import compose_config
from .plan import Plan, list_source_entries, select_source_hold_out, select_training_images
from .recipe import select_recipe
from .recipe_settings import read_selection_settings
from .resume_request import CHANGEABLE_OPTIONS, build_request, check_request_unchanged
from .run_directory import RunDirectory, relocate_config


def _resolve_encoder_name(encoder: str | Path) -> str:
    """Return the absolute path of an encoder directory, or a hub name unchanged."""
    directory = Path(encoder).expanduser()
    return str(directory.absolute() if directory.is_dir() else encoder)


def make_plan(
    inputs: AdaptationInputs,
    run_directory: RunDirectory,
    encoder: str | Path,
    options: Mapping[str, Any] | None,
    method: str | None = None,
    max_iters: int | None = None,
    seed: int = 0,
    time_budget: float | None = None,
) -> Plan:
    """Select the recipe and validate the arguments against it, without writing anything."""
    recipe = select_recipe(method, len(inputs.usable_files), inputs.source is not None, len(inputs.teachers), options)
    if inputs.annotated_files and not recipe.method.uses_encoder:
        raise InputError(f'--method {recipe.name} does not use --answers or --target-labels. Omit --method.')
    if inputs.input_paths.previous and not recipe.selection.by_consistency:
        raise InputError(
            f'--method {recipe.name} does not compare its result with --previous, because its '
            'selection.by_consistency is False. Use the default method and selection.'
        )
    if (max_iters or time_budget) and not recipe.trains:
        flag = '--max-iters' if max_iters else '--time-budget'
        raise InputError(f'--method {recipe.name} has no training step. Omit {flag}.')
    if time_budget and (max_iters or 'train_cfg.max_iters' in (options or {})):
        raise InputError('--time-budget sets the number of steps. Omit either it or max_iters.')
    encoder_name = _resolve_encoder_name(encoder) if recipe.method.uses_encoder and encoder != 'none' else None
    plan = Plan(inputs, run_directory, recipe, max_iters, seed, encoder_name, options or {}, time_budget)
    if options and not run_directory.config.exists():
        try:
            compose_config(plan)  # Refuses invalid options before the directory is created.
        except (TypeError, AttributeError, ArithmeticError) as error:
            settings = format_truncated_list(f'{key}={value!r}' for key, value in options.items())
            raise InputError(
                f'--cfg-options: a value in {settings} is invalid ({format_error(error)}). Correct or remove it.'
            ) from error
    return plan


def check_trainable(plan: Plan) -> None:
    """Raise `InputError` if the run would have no training signal."""
    inputs, recipe, source_model = plan.inputs, plan.recipe, plan.inputs.source_model
    if recipe.trains and inputs.source is None and not inputs.annotated_files and len(inputs.usable_files) == 1:
        raise InputError(
            'One image is not enough to train on without labelled source data. Use `mmseg-osuda predict --adapt` '
            'for it, or add more images, or --source-images and --source-labels.'
        )
    if source_model.has_norm_statistics:
        return
    problem = f'{source_model.config_path} stores no norm statistics'
    if not recipe.trains:
        raise InputError(f'{problem}, so --method {recipe.name} would change nothing. Omit --method.')
    has_other_signal = plan.encoder or inputs.source or inputs.teachers or inputs.target_labels
    if recipe.method.uses_encoder and not has_other_signal:
        raise InputError(
            f'{problem}, so with no encoder it would only relearn its own predictions. '
            'Omit --encoder none, or use --method self-training.'
        )


def _write_inputs(plan: Plan) -> None:
    """Write the files that the config names. Checkpoints are copied, so that the originals may be deleted."""
    inputs, directory = plan.inputs, plan.run_directory
    for index, model in enumerate(inputs.models):
        save_inference_checkpoint(directory.get_checkpoint_path(index), model.weights, model.dataset_meta)
    listings: dict[str, Any] = dict(
        target=[dict(img_path=file.absolute()) for file in select_training_images(plan)],
        left_out={str(file.absolute()): reason for file, reason in inputs.excluded_files.items()},
    )
    if inputs.source:
        listings['source_held_out'] = [file.resolve() for file in select_source_hold_out(plan)]
        listings['source'] = list_source_entries(plan, directory.get_listing_path('source'))
    for name, listing in listings.items():
        write_json(directory.get_listing_path(name), listing)
    if inputs.annotated_files:
        write_annotation_listing(directory.get_listing_path('known'), inputs)


def save_plan(plan: Plan) -> Config:
    """Save the run's config and inputs unless they are saved already, and return the saved config.

    Raises:
        InputError: The directory holds a run that was started with other arguments.
    """
    inputs, directory, request = plan.inputs, plan.run_directory, build_request(plan)
    stored_request = read_json(directory.request) if directory.request.exists() else request
    check_request_unchanged(directory.root, request, migrate_request(stored_request, request, plan.options))
    if not directory.config.exists():
        write_json(directory.request, stored_request := request)
        mark_output_directory(directory.root)
        _write_inputs(plan)
        write_config(directory.config, compose_config(plan))
    config = migrate_selection_settings(relocate_config(read_config(directory.config)), plan.recipe.name)
    if not directory.summary.exists():
        read_selection_settings(config)  # Refuses an invalid edit before training rather than after it.
        model, loader = inputs.source_model.model, inputs.target.loader
        check_run_resumable(directory.root, stored_request, config, model, loader, plan.options)
        if inputs.source:
            migrate_source_hold_out(directory.get_listing_path('source_held_out'))
    config.merge_from_dict({key: value for key, value in plan.options.items() if key in CHANGEABLE_OPTIONS})
    return config
