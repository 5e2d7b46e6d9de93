"""Scores masks and models against ground-truth PNGs of class ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..evaluation.iou import compute_class_iou, compute_mean_iou, count_intersection_and_union
from ..inputs.image_set import check_images, check_pipeline, find_input_images
from ..inputs.source_model import SourceModel

Weights = Mapping[str, torch.Tensor]


def read_mask(path: Path) -> np.ndarray:
    with Image.open(path) as file:
        return np.array(file)


def score_masks(pairs: Iterable[tuple[np.ndarray, Path]], class_count: int) -> float:
    """Return the mIoU, in percent, over pairs of an (H, W) predicted mask and the path of its label."""
    counts = torch.zeros(2, class_count, dtype=torch.int64)
    for mask, label_path in pairs:
        label = torch.from_numpy(read_mask(label_path))
        counts += count_intersection_and_union(torch.from_numpy(mask), label, class_count, label_path)
    return compute_mean_iou(compute_class_iou(counts, list(map(str, range(class_count)))))


@dataclass(frozen=True)
class ModelScorer:
    """Returns mIoUs for the classes of ``model``. ``labels`` is a directory of PNGs with the stems of their images.

    Args:
        class_map: The label id of each class of the model, if the ids differ.
    """

    model: SourceModel
    class_map: Sequence[int] | None = None

    def score_predictions(self, get_mask: Callable[[Path], np.ndarray], files: Sequence[Path], labels: str) -> float:
        class_map = np.array(self.class_map or range(len(self.model.classes.names)))
        pairs = ((class_map[get_mask(file)], Path(labels, f'{file.stem}.png')) for file in files)
        return score_masks(pairs, int(class_map.max()) + 1)

    def score_models(self, models: Sequence[Weights], images: str | Sequence[Path], labels: str) -> list[float]:
        image_set = check_images(find_input_images(images, self.model), self.model)
        pipeline = check_pipeline(image_set, self.model)

        def score_model(weights: Weights) -> float:
            predictor = self.model.build_predictor(pipeline, weights)
            return self.score_predictions(lambda file: predictor(image_set.load(file)), image_set.files, labels)

        return list(map(score_model, models))
