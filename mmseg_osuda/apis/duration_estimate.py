"""Estimates how long ``adapt`` will take, from the time of one image on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from ..datasets.image_batch import ImageBatch
from ..datasets.target_images import TargetImages
from ..engine.seeded_batches import compute_worker_count
from ..pseudo_labels.job import LabellingJob
from ..recipes.plan import Plan, build_target_pipeline, select_training_images
from ..utils.logger import logger
from ..utils.randomness import preserve_rng_state
from ..utils.ranks import get_rank_count

# In forward passes: labelling one image, and comparing norm updates and candidates on samples of 16 small images.
_LABELLING_COST, _SAMPLING_COST = 3, 360
_FILES_PER_CROP = 3
_STARTUP_SECONDS = 10


@dataclass(frozen=True)
class RunCosts:
    """The seconds that a run takes regardless of its size, for each labelled image, and for each training step."""

    fixed: float
    per_image: float
    per_iteration: float

    def compute_seconds(self, image_count: int, iteration_count: int) -> float:
        return self.fixed + self.per_image * image_count + self.per_iteration * iteration_count


def _measure_seconds(run: Callable[[int], Any]) -> float:
    """Return the time of ``run(-1)``. ``run(0)`` pays for loading and warm-up first."""
    run(0)
    start = time.perf_counter()
    run(-1)
    return time.perf_counter() - start


@preserve_rng_state()
def measure_costs(plan: Plan, config: Config, job: LabellingJob | None) -> RunCosts:
    inputs, files = plan.inputs, select_training_images(plan)
    images = TargetImages([files[0], files[-1]], build_target_pipeline(inputs))
    batches, results = [ImageBatch([images[0]]), ImageBatch([images[-1]])], inputs.target.load(files[0])
    predictor = inputs.source_model.build_predictor(inputs.pipeline, amp=True)
    load_time, forward_time = _measure_seconds(images.__getitem__), _measure_seconds(lambda _: predictor(results))
    if plan.time_budget:  # It sizes the run, and one measurement can be off by a factor of two.
        forward_time = median([forward_time, *(_measure_seconds(lambda _: predictor(results)) for _ in range(2))])
    encode_time = 0.0
    if job and job.spec.encoders:
        extractor = job.encoders.get_extractor()
        encode_time = _measure_seconds(lambda index: extractor.extract_batch(batches[index]).cpu())
    crop_fraction = min(math.prod(inputs.source_model.crop_size) / batches[0].size.numel(), 1)
    crop_time = plan.recipe.method.step_cost * forward_time * crop_fraction
    crop_time += _FILES_PER_CROP * load_time / (compute_worker_count() + 1)
    source_count = min(len(inputs.source.pairs), len(files)) if inputs.source else 0
    speedup = 1 if get_device() == 'cpu' else get_rank_count()  # CPU ranks share the cores.
    return RunCosts(
        fixed=(_SAMPLING_COST * forward_time + source_count * encode_time) / speedup,
        per_image=(_LABELLING_COST * forward_time * len(inputs.models) + encode_time) / speedup,
        per_iteration=config.train_dataloader.batch_size * crop_time / speedup,
    )


def log_duration_estimate(plan: Plan, config: Config, job: LabellingJob | None) -> None:
    costs = measure_costs(plan, config, job)
    seconds = costs.compute_seconds(len(select_training_images(plan)), config.train_cfg.max_iters)
    minutes = (_STARTUP_SECONDS + seconds) / 60
    duration = f'{minutes / 60:.1f} hours' if minutes > 120 else f'{max(round(minutes), 1)} minute(s)'
    logger.info(f'This should take roughly {duration}.')
