"""``request.json``: the arguments and input digests that must be the same when a run is resumed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..inputs.adaptation_inputs import AdaptationInputs
from ..inputs.source_model import get_second_view_options
from ..io.image_files import compute_content_digest
from ..migrations import restore_stored_names
from ..utils.digests import compute_encoder_digest, compute_file_digest, compute_settings_digest, get_file_signatures
from ..utils.errors import InputError
from .annotation_listing import compute_annotation_digest
from .plan import Plan, build_target_pipeline

# These options may change when a run is resumed, after a failure or on another machine.
CHANGEABLE_OPTIONS = ('optim_wrapper.dtype', 'train_dataloader.num_workers', 'train_dataloader.batch_size')
# The request stores the values of these keys, and a digest for every other key.
_FLAGS = dict(
    method='--method', max_iters='--max-iters', time_budget='--time-budget', seed='--seed', encoder='--encoder'
)
# What each digest covers, and the arguments that determine it.
_DIGESTS = dict(
    models=('the model configs', 'CONFIG and --teacher'),
    pipeline=('the image loading settings', 'test pipeline, --scale, --bands, --range and --nodata'),
    checkpoints=('the checkpoints', 'CHECKPOINT, --previous and --teacher'),
    images=("the images' paths or sizes", 'IMAGES'),
    source_data=("the source files' paths or sizes", '--source-images and --source-labels'),
    contents=("the files' contents", 'images and source labels'),
    settings=('the classes, training pipeline or excluded images', 'CONFIG, --bands, --range and --keep-all-images'),
    target_labels=('the target annotations', '--answers and --target-labels'),
    label_options=('the class lists or label options', '--label-format, --class-map and --label-suffix'),
    encoder_weights=("the encoder's files", '--encoder'),
    options=('the config overrides', '--cfg-options'),
)
# Most other differences change these too, so they are reported only if nothing else differs.
_DERIVED_KEYS = ('contents', 'settings')


def _compute_files_digest(files: Iterable[Path]) -> str:
    return compute_settings_digest(get_file_signatures(map(Path.resolve, files), False))


def _compute_remaining_settings_digest(inputs: AdaptationInputs) -> str:
    """Return a digest of the settings that the run derives from its inputs, and that no other key covers."""
    models = [(model.classes.names, model.crop_size) for model in inputs.models]
    source = inputs.source and (inputs.source.images.loader, inputs.source.label_loader)
    excluded_files = list(map(Path.resolve, inputs.excluded_files))
    return compute_settings_digest([models, get_second_view_options(inputs.models), source, excluded_files])


def build_request(plan: Plan) -> dict[str, Any]:
    inputs = plan.inputs
    source_pairs = inputs.source.pairs.items() if inputs.source else ()
    fixed_options = {key: value for key, value in plan.options.items() if key not in CHANGEABLE_OPTIONS}
    return dict(
        models=compute_settings_digest([model.model for model in inputs.models]),
        pipeline=compute_settings_digest(restore_stored_names(build_target_pipeline(inputs))),
        checkpoints=[compute_file_digest(model.checkpoint_path) for model in inputs.models],
        images=_compute_files_digest(inputs.target.files),
        source_data=_compute_files_digest(file for pair in source_pairs for file in pair),
        contents=compute_content_digest([*inputs.target.files, *(file for pair in source_pairs for file in pair)]),
        settings=_compute_remaining_settings_digest(inputs),
        target_labels=compute_annotation_digest(inputs),
        label_options=[label_set.export.compute_options_digest() for label_set in inputs.label_sets],
        method=plan.recipe.name,
        max_iters=plan.max_iters,
        time_budget=plan.time_budget,
        seed=plan.seed,
        encoder=plan.encoder,
        encoder_weights=compute_encoder_digest(plan.encoder) if plan.encoder else None,
        options=compute_settings_digest(fixed_options),
    )


def _describe_difference(key: str, value: Any, stored_value: Any) -> tuple[str, str]:
    """Return how ``key`` differs, and the fix."""
    if key not in _FLAGS:
        subject, arguments = _DIGESTS[key]
        return f"{subject} differ from the run's", f"pass the run's {arguments}"
    if key == 'encoder':
        value, stored_value = value or 'none', stored_value or 'none'
    fix = f'omit {_FLAGS[key]}' if stored_value is None else f'pass {_FLAGS[key]} {stored_value}'
    return f"{key}={value} differs from the run's {key}={stored_value}", fix


def check_request_unchanged(root: Path, request: Mapping[str, Any], stored_request: Mapping[str, Any]) -> None:
    """Raise `InputError` if ``request`` differs from that of the run in ``root``, naming each difference."""
    changed_keys = [key for key, value in request.items() if stored_request[key] != value]
    if 'encoder' in changed_keys:  # Another encoder has other files.
        changed_keys = [key for key in changed_keys if key != 'encoder_weights']
    if changed_keys := [key for key in changed_keys if key not in _DERIVED_KEYS] or changed_keys:
        differences = [_describe_difference(key, request[key], stored_request[key]) for key in changed_keys]
        problems, fixes = ('; '.join(clauses) for clauses in zip(*differences, strict=True))
        raise InputError(f'Cannot resume {root}: {problems}. {fixes[0].upper()}{fixes[1:]}, or use a new --out.')
