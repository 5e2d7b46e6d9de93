"""Simulates a user's annotations from the target's ground truth. Only protocols use it, for measurement."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..apis.ask import ask
from ..apis.label import label
from ..inputs.answers import ANSWERS_FORMAT_VERSION
from ..inputs.image_set import ImagesLike, check_images, check_pipeline
from ..inputs.source_model import read_source_model
from ..io.image_files import find_images
from ..ops.cross_entropy import IGNORE_INDEX
from ..reports.comparison import compare_models
from ..reports.spot_check import decide_verdict
from ..utils.files import read_json, write_json
from ..utils.sampling import select_evenly_spaced_indices
from .mask_scoring import read_mask, score_masks


@dataclass(frozen=True)
class SimulatedUser:
    """Annotates target images from their ground truth. The fields are the keys of a protocol's ``options.user``.

    Args:
        labels: A directory of PNGs of class ids, with the relative paths of their images.
        questions: The number of questions of `ask` to answer.
        at_random: Answer at that many random pixels instead.
        wrong_share: The fraction of the answers that name an incorrect class.
        images: The number of evenly spaced images to label completely.
        class_map: For the spot check: the label id of each class of the model, if the ids differ.
    """

    labels: str
    questions: int = 0
    at_random: bool = False
    wrong_share: float = 0.0
    images: int = 0
    class_map: Sequence[int] | None = None

    def _get_label_path(self, image: str | Path) -> Path:
        return Path(self.labels, image).with_suffix('.png')

    def _read_true_class(self, image: str, x: int, y: int) -> int:
        return int(read_mask(self._get_label_path(image))[y, x])

    def _sample_point(self, image: str, rng: np.random.Generator) -> dict[str, Any]:
        y, x = rng.integers(read_mask(self._get_label_path(image)).shape).tolist()
        return dict(image=image, x=x, y=y)

    def write_annotations(
        self, config: Path, checkpoint: str, images: str, directory: Path, **ask_arguments: Any
    ) -> dict[str, Path]:
        """Write the answers and labels to ``directory``, and return their paths as keyword arguments of `adapt`."""
        image_list, paths = find_images(images), {}
        names = [file.relative_to(image_list.root).as_posix() for file in image_list.files]
        if self.images:
            paths['target_labels'] = directory / 'labelled'
            paths['target_labels'].mkdir(exist_ok=True)
            for index in select_evenly_spaced_indices(len(names), self.images):
                shutil.copy(self._get_label_path(names[index]), paths['target_labels'])
        if not self.questions:
            return paths
        classes, rng = read_source_model(config, checkpoint).classes.names, np.random.default_rng(0)
        if self.at_random:
            points = [self._sample_point(str(name), rng) for name in rng.choice(names, self.questions)]
        else:
            shutil.rmtree(directory / 'ask', ignore_errors=True)
            ask(config, checkpoint, images, directory / 'ask', questions=self.questions, **ask_arguments)
            points = read_json(directory / 'ask' / 'questions.json')['points']
        incorrect_indices = rng.permutation(len(points))[: round(self.wrong_share * len(points))]
        for index, point in enumerate(points):
            true_class = self._read_true_class(point['image'], point['x'], point['y'])
            offset = rng.integers(1, len(classes)) if index in incorrect_indices else 0
            point['class'] = None if true_class == IGNORE_INDEX else classes[(true_class + offset) % len(classes)]
        write_json(directory / 'answers.json', dict(format=ANSWERS_FORMAT_VERSION, classes=classes, points=points))
        return paths | dict(answers=directory / 'answers.json')

    def score_labels(self, config: Path, checkpoint: str, images: str, directory: Path, **arguments: Any) -> float:
        """Run `label` with ``arguments`` in a temporary subdirectory, and return the mIoU of its masks."""
        output_directory = directory.absolute() / 'label'
        shutil.rmtree(output_directory, ignore_errors=True)
        pairs = (
            (read_mask(path), self._get_label_path(path.relative_to(output_directory / 'masks')))
            for path in label(config, checkpoint, images, output_directory, **arguments)
        )
        miou = score_masks(pairs, len(read_source_model(config, checkpoint).classes.names))
        shutil.rmtree(output_directory)
        return miou

    def run_spot_check(self, config: Path, source: str, adapted: Path, images: ImagesLike) -> str:
        """Answer every question of the report's spot check on the two checkpoints, and return its verdict."""
        models = [read_source_model(config, checkpoint) for checkpoint in (source, adapted)]
        image_set = check_images(find_images(images), models[0])
        before, after = (model.build_predictor(check_pipeline(image_set, model), amp=True) for model in models)
        estimates = []
        for disagreement in compare_models(before, after, image_set, image_set.files, models[0].classes).disagreements:
            answer = self._read_true_class(**disagreement.question.as_json())
            if self.class_map and answer != IGNORE_INDEX:
                predictions = disagreement.adapted, disagreement.source
                matches = [index for index in predictions if self.class_map[index] == answer]
                answer = IGNORE_INDEX if len(matches) == 2 else next(iter(matches), -1)
            if answer != IGNORE_INDEX:
                estimates.append(disagreement.get_estimate(answer))
        return decide_verdict(estimates)
