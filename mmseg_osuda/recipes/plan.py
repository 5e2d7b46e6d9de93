"""The `Plan` of a run, and the images that it trains on and holds out."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..inputs.adaptation_inputs import AdaptationInputs
from ..utils.sampling import select_evenly_spaced_indices
from .recipe import Recipe
from .run_directory import RunDirectory


@dataclass(frozen=True)
class Plan:
    """The arguments of a run, validated.

    Args:
        encoder: A hub name or an absolute path, or ``None`` if the run uses no encoder.
        options: The ``--cfg-options``.
        time_budget: In minutes.
    """

    inputs: AdaptationInputs
    run_directory: RunDirectory
    recipe: Recipe
    max_iters: int | None
    seed: int
    encoder: str | None
    options: Mapping[str, Any]
    time_budget: float | None = None


def build_target_pipeline(inputs: AdaptationInputs) -> list[dict]:
    """Return the transforms that load a target image and prepare it for the model."""
    return [inputs.target.loader, *inputs.pipeline.transforms]


def select_training_images(plan: Plan) -> list[Path]:
    """Return the target images to label: every annotated one, and an evenly spaced subset of a large set."""
    files, by_size = plan.inputs.usable_files, plan.recipe.by_size
    count = by_size.compute_label_count(len(files)) if by_size else len(files)
    selected = {files[index] for index in select_evenly_spaced_indices(len(files), count)}
    selected.update(plan.inputs.annotated_files)
    return [file for file in files if file in selected]


def select_source_hold_out(plan: Plan) -> list[Path]:
    """Return the labelled source images that are excluded from training, to score the source domain on."""
    files, by_size = list(plan.inputs.source.pairs if plan.inputs.source else ()), plan.recipe.by_size
    count = by_size.compute_hold_out_count(len(files)) if by_size else 0
    return [files[index] for index in select_evenly_spaced_indices(len(files), count)]


def list_source_entries(plan: Plan, listing: Path | None = None) -> list[dict[str, str]]:
    """Return the labelled source images that are trained on, as the entries of a `ListedDataset`.

    Args:
        listing: Where the entries will be saved. Labels that need conversion are then written beside it.
    """
    source, hold_out = plan.inputs.source, set(select_source_hold_out(plan))
    if source is None:
        return []
    labels = source.save_labels(
        [image for image in source.pairs if image not in hold_out], listing and listing.with_suffix('')
    )
    is_relative = source.needs_conversion and listing  # So that the run can be moved.
    return [
        dict(
            img_path=str(image.absolute()),
            seg_map_path=str(Path(*label.parts[-2:]) if is_relative else label.absolute()),
        )
        for image, label in labels.items()
    ]
