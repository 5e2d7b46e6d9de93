"""The `RunContext` that `AdaptationRunner` gives to an adapter."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..models.adapters.labelling_spec import LabellingSpec
from ..models.adapters.run_context import LabelledTarget
from ..pseudo_labels.generation import generate_pseudo_labels
from ..pseudo_labels.job import LabellingJob, build_pseudo_label_dataset
from ..pseudo_labels.source_ranking import compute_ensemble_weights, select_initial_source
from ..pseudo_labels.teacher import build_teacher
from ..utils.errors import InputError
from ..utils.randomness import preserve_rng_state


@dataclass(frozen=True)
class RunnerContext:
    """``dataset`` is the train loader's, or its config."""

    load_from: str | None
    dataset: Any
    work_dir: str
    logger: logging.Logger

    def label_target(self, spec: LabellingSpec, num_classes: int, keep_teacher: bool) -> LabelledTarget | None:
        dataset = build_pseudo_label_dataset(self.dataset)
        job = LabellingJob.from_dataset(spec, dataset)
        if len(job.classes) != num_classes:
            raise InputError(
                f'The model has {num_classes} classes and the data set {len(job.classes)}. Make them the same.'
            )
        with preserve_rng_state():  # A new student gets the same initial weights, whether or not labels are reused.
            teacher = build_teacher(job) if keep_teacher else None
            labels = generate_pseudo_labels(job, self.work_dir, teacher)
        for note in labels.notes:
            self.logger.warning(note)
        if not labels.files:
            self.logger.warning('There are no refined labels, so nothing is trained.')
            return None
        self.logger.info(f'Thresholds of the labels: {dict(zip(job.classes, labels.thresholds, strict=True))}')
        ensemble_weights = compute_ensemble_weights(labels.agreement)
        return LabelledTarget(
            dataset=dataset.attach_labels(labels.read_label, labels.training_paths),
            thresholds=labels.thresholds,
            class_frequencies=labels.class_frequencies,
            best_checkpoint=job.sources[select_initial_source(job.sources, labels.agreement)].checkpoint,
            are_sources_ranked=bool(labels.agreement),
            statistics=labels.statistics,
            teacher=partial(teacher.ensemble.compute_probabilities, ensemble_weights=ensemble_weights)
            if teacher
            else None,
        )
