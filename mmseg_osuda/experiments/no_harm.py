"""Measures the change in mIoU from `adapt`, `label` and ``predict --adapt``, against the source model and Eq. 1."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..apis.adapt import adapt
from ..apis.evaluate import evaluate
from ..apis.label import label
from ..apis.predict import predict
from ..datasets.target_images import TargetImages
from ..inference.batch_predictor import BatchPredictor
from ..inputs.image_set import check_images, check_pipeline, find_input_images
from ..inputs.source_model import SourceModel, read_source_model
from ..io.checkpoints.checkpoint_reader import read_checkpoint
from ..io.image_files import find_images
from ..pseudo_labels.norm_update import update_statistics
from ..utils.files import write_json
from ..utils.sampling import select_evenly_spaced_indices
from .mask_scoring import ModelScorer, Weights, read_mask
from .simulated import SimulatedUser

_SOURCE_STATISTICS_WEIGHTS = (0.5, 0.0)
_MAX_STATISTICS_IMAGES, _MAX_SCORED_IMAGES = 32, 40
# In points of mIoU. Adapting has helped if it gains at least this much.
_MIN_USEFUL_GAIN = 1.0


@dataclass(frozen=True)
class NoHarmCase:
    """A source model and a target domain. Labels are PNGs of class ids, with the stems of their images.

    Args:
        directory: The output directory of the commands.
        images, labels: The input images of the commands, and the directory of their labels.
        test, source_test: The image and label directories on which models are scored, in the target and source domain.
        class_map: The label id of each class of the model, if the ids differ.
        arguments: Further arguments of `adapt`, such as ``encoder``. `label` gets ``encoder`` and ``options`` too.
    """

    config: Path
    checkpoint: str
    directory: Path
    images: str | Sequence[str]
    labels: str
    test: Sequence[str]
    source_test: Sequence[str]
    class_map: Sequence[int] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def _model(self) -> SourceModel:
        return read_source_model(self.config, self.checkpoint)

    @property
    def _scorer(self) -> ModelScorer:
        return ModelScorer(self._model, self.class_map)

    def _compute_norm_update(self, source_statistics_weight: float) -> Weights:
        image_set = check_images(find_input_images(self.images, self._model), self._model)
        images = TargetImages(image_set.files, [image_set.loader, *check_pipeline(image_set, self._model).transforms])
        model = self._model.build_padded_segmentor()
        if self._model.has_norm_statistics:
            subset = images.select_evenly_spaced(_MAX_STATISTICS_IMAGES)
            update_statistics(model, BatchPredictor(model).predict_logits, subset, source_statistics_weight, amp=False)
        return model.state_dict()

    def _score_command(self, command: Callable[..., Any], files: Sequence[Path], **arguments: Any) -> float:
        output_directory = self.directory / 'masks'
        shutil.rmtree(output_directory, ignore_errors=True)
        paths = command(self.config, self.checkpoint, self.images, output_directory, **arguments)
        masks = {path.stem: path for path in paths}
        miou = self._scorer.score_predictions(lambda file: read_mask(masks[file.stem]), files, self.labels)
        shutil.rmtree(output_directory)
        return miou

    def _score_forced_adaptation(self) -> float:
        """Return the test mIoU of the model that `adapt` saves if it may not stop early."""
        options = {**self.arguments.get('options', {}), 'model.labelling.only_refined': False}
        arguments: dict[str, Any] = dict(self.arguments, options=options)
        adapted = adapt(self.config, self.checkpoint, self.images, self.directory / 'forced', resume=True, **arguments)
        return self._scorer.score_models([read_checkpoint(adapted.model).weights], *self.test)[0]

    def measure_advice(self, source_score: float, adapted_score: float) -> dict[str, float]:
        """Return the advice of `evaluate` without labels, and whether the gain from adapting bears it out.

        Advice not to adapt is checked by training regardless, because `adapt` itself then saves the source model.
        """
        assessment = evaluate(self.config, self.checkpoint, self.images)
        metrics, gain = {'Advised': float(assessment.should_adapt)}, adapted_score - source_score
        if assessment.shift_distance is not None:
            metrics['Shift distance'] = assessment.shift_distance
        if not assessment.should_adapt:
            metrics['Δ forced adapt'] = gain = self._score_forced_adaptation() - source_score
        return metrics | {'Advice correct': float(assessment.should_adapt == (gain >= _MIN_USEFUL_GAIN))}

    def measure_changes(self) -> dict[str, float]:
        """Return the metrics that docs/protocols.md lists."""
        inputs = self.config, self.checkpoint, self.images
        adapted = adapt(*inputs, self.directory / 'adapt', resume=True, **self.arguments)
        baselines = [self._model.weights, *map(self._compute_norm_update, _SOURCE_STATISTICS_WEIGHTS)]
        test_scores = self._scorer.score_models(baselines, *self.test)
        is_adapted = adapted.summary['selection']['kept'] == 'adapted'
        adapted_score, source_domain_change = test_scores[0], 0.0
        if is_adapted:
            weights = read_checkpoint(adapted.model).weights
            [adapted_score] = self._scorer.score_models([weights], *self.test)
            before, after = self._scorer.score_models([self._model.weights, weights], *self.source_test)
            source_domain_change = after - before
        files = find_images(self.images).files
        files = [files[index] for index in select_evenly_spaced_indices(len(files), _MAX_SCORED_IMAGES)]
        input_scores = self._scorer.score_models(baselines, files, self.labels)
        label_arguments = {key: value for key, value in self.arguments.items() if key in ('encoder', 'options')}
        results = {
            'adapt': (adapted_score, test_scores),
            'label': (self._score_command(label, files, **label_arguments), input_scores),
            'predict --adapt': (self._score_command(predict, files, adapt=True), input_scores),
        }
        metrics = {'Source': test_scores[0], 'Δ norm update': max(test_scores[1:]) - test_scores[0]}
        metrics |= {f'Δ {name}': miou - scores[0] for name, (miou, scores) in results.items()}
        metrics['Δ source domain'] = source_domain_change
        metrics |= {f'Δ {name} to best norm': miou - max(scores) for name, (miou, scores) in results.items()}
        if is_adapted:
            user = SimulatedUser(self.labels, class_map=self.class_map)
            verdict = user.run_spot_check(self.config, self.checkpoint, adapted.model, self.images)
            write_json(self.directory / 'spot_check.json', verdict)
        return metrics | self.measure_advice(test_scores[0], adapted_score)
