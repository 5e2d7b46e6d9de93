"""The config entries that connect each adapter to a run's inputs. A new adapter joins `ADAPTER_ENTRY_BUILDERS`."""

from collections.abc import Callable
from typing import Any

from ..inputs.source_model import get_second_view_options
from ..models.layers.augmented_view import AugmentedView
from .plan import Plan, build_target_pipeline, select_training_images

# Values by dotted config key, for `Config.merge_from_dict`.
Entries = dict[str, Any]


def _build_listed_dataset(plan: Plan, listing_name: str, **arguments: Any) -> dict[str, Any]:
    classes, listing_path = plan.inputs.source_model.classes, plan.run_directory.get_listing_path(listing_name)
    metainfo = dict(classes=classes.names, palette=classes.palette)
    return dict(type='ListedDataset', ann_file=str(listing_path), metainfo=metainfo, **arguments)


def _build_source_dataset(plan: Plan, augmentation: list[dict]) -> dict[str, Any] | None:
    source = plan.inputs.source
    if source is None:
        return None
    preparation = dict(type='TrackedCompose', steps=source.pipeline.transforms)
    pipeline = [source.images.loader, source.label_loader, preparation, *augmentation]
    return _build_listed_dataset(plan, 'source', pipeline=pipeline)


def build_norm_update_entries(plan: Plan) -> Entries:
    """Return the entries of a recipe that has no adapter, and only runs `NormStatUpdateHook`."""
    images = _build_listed_dataset(plan, 'target')
    return {
        'model': plan.inputs.source_model.padded_model_config,
        'train_dataloader.dataset': images,
        'default_hooks.norm_update': dict(images=images, pipeline=build_target_pipeline(plan.inputs)),
    }


def _build_target_arguments(plan: Plan) -> dict[str, Any]:
    return dict(target=_build_listed_dataset(plan, 'target'), target_pipeline=build_target_pipeline(plan.inputs))


def _build_one_shot_entries(plan: Plan, augmentation: list[dict]) -> Entries:
    return {
        'model': _build_target_arguments(plan),
        'train_dataloader.dataset': _build_source_dataset(plan, augmentation),
    }


def _build_target_dataset(plan: Plan, augmentation: list[dict]) -> dict[str, Any]:
    images, load_pipeline = _build_listed_dataset(plan, 'target'), build_target_pipeline(plan.inputs)
    return dict(images=images, load_pipeline=load_pipeline, pipeline=augmentation)


def _build_tent_entries(plan: Plan, augmentation: list[dict]) -> Entries:
    return {'train_dataloader.dataset': _build_target_dataset(plan, augmentation)}


def _build_cotta_entries(plan: Plan, augmentation: list[dict]) -> Entries:
    view = AugmentedView(**get_second_view_options(plan.inputs.models))
    adapter: dict[str, Any] = dict(flip=view.flip, size_multiple=view.size_multiple)
    if view.needs_full_size:
        adapter['scales'] = (1.0,)
    return _build_tent_entries(plan, augmentation) | dict(model=adapter)


def _build_mean_teacher_entries(plan: Plan, augmentation: list[dict]) -> Entries:
    source = _build_source_dataset(plan, augmentation)
    return {'train_dataloader.dataset': dict(_build_target_dataset(plan, augmentation), labelled=source)}


def _build_fda_entries(plan: Plan, augmentation: list[dict]) -> Entries:
    transfer = dict(type='FourierDomainAdaptation', beta=0.01, **_build_target_arguments(plan))
    return {'train_dataloader.dataset': _build_source_dataset(plan, [transfer, *augmentation])}


def _build_self_training_entries(plan: Plan, augmentation: list[dict]) -> Entries:
    inputs, recipe, directory = plan.inputs, plan.recipe, plan.run_directory
    sources = [
        dict(
            model=model.padded_model_config,
            checkpoint=str(directory.get_checkpoint_path(index)),
            classes=model.classes.names,
        )
        for index, model in enumerate(inputs.models)
    ]
    adapter: dict[str, Any] = dict(sources=sources)
    dataset = dict(_build_target_dataset(plan, augmentation), labelled=_build_source_dataset(plan, augmentation))
    if inputs.annotated_files:
        dataset['known'] = str(directory.get_listing_path('known'))
    if recipe.method.uses_encoder:
        adapter['refiner'] = dict(encoder=plan.encoder) if plan.encoder else None
    if recipe.by_size:
        adapter['labelling'] = dict(prior=recipe.by_size.compute_min_prior(len(inputs.usable_files)))
        dataset['hold_out'] = recipe.by_size.compute_hold_out_count(len(select_training_images(plan)))
    if recipe.config.model.get('labelling', {}).get('second_view') is not None:
        adapter.setdefault('labelling', {})['second_view'] = get_second_view_options(inputs.models)
    shifts_pasted_regions = recipe.config.train_dataloader.dataset.get('paste') == 'shifted'
    if shifts_pasted_regions and not inputs.source_model.is_trained_with_flips:
        dataset['paste'] = 'in_place'
    return {'model': adapter, 'train_dataloader.dataset': dataset}


# By the recipe's `model.type`. Each function takes the plan and the transforms that augment a training crop.
ADAPTER_ENTRY_BUILDERS: dict[str, Callable[[Plan, list[dict]], Entries]] = dict(
    OneShotAdapter=_build_one_shot_entries,
    SelfTrainingAdapter=_build_self_training_entries,
    MeanTeacherAdapter=_build_mean_teacher_entries,
    TentAdapter=_build_tent_entries,
    CoTTATrainingAdapter=_build_cotta_entries,
    SupervisedAdapter=_build_fda_entries,
)
