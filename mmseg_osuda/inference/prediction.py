"""A model's class scores for one image, and the mask that follows from them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.cross_entropy import IGNORE_INDEX
from ..ops.dtypes import promote_to_float32
from ..ops.thresholds import overwrite_with_one_hot
from ..utils.devices import move_to_device

_MAX_CHUNK_VALUES = 1 << 24


def compute_upsampled_argmax(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """Return the (H, W) uint8 argmax of (1, K, h, w) ``logits`` after bilinear resizing to ``size``.

    On a CPU, only the width is resized in full. A class that wins in two rows also wins between them, so few pixels
    need vertical interpolation.
    """
    height, width = size
    class_count, row_count = logits.shape[1:3]
    if logits.shape[2:] == (height, width):
        return logits[0].max(0).indices.byte()
    # Where each output row lies among the input's rows.
    row_indices = torch.arange(row_count, dtype=torch.float64)[None, None]
    positions = F.interpolate(row_indices, height, mode='linear', align_corners=align_corners)[0, 0]
    values_per_row = class_count * width * max(row_count / height, 1)
    masks = []
    for chunk in positions.split(max(int(_MAX_CHUNK_VALUES / values_per_row), 1)):
        top, bottom = int(chunk.min()), min(int(chunk.max()) + 2, row_count)
        rows = promote_to_float32(logits[:, :, top:bottom]).contiguous(memory_format=torch.channels_last)
        resized = F.interpolate(rows, (bottom - top, width), mode='bilinear', align_corners=align_corners)
        masks.append(_compute_argmax_between_rows(resized[0].movedim(0, 2), chunk - top))
    return torch.cat(masks)


def _compute_argmax_between_rows(logits: Tensor, positions: Tensor) -> Tensor:
    """Return the (H, W) uint8 argmax of (h, W, K) ``logits`` at H fractional row ``positions``."""
    upper = move_to_device(positions.long(), logits.device)
    lower = (upper + 1).clamp_max(len(logits) - 1)
    lower_weight = move_to_device(positions.frac().to(logits.dtype), logits.device)
    if not logits.is_cpu:  # Finding those pixels would make the host wait for the device.
        return logits[upper].lerp(logits[lower], lower_weight[:, None, None]).max(2).indices.byte()
    row_classes = logits.max(2).indices.byte()
    classes = row_classes[upper]
    y, x = (classes != row_classes[lower]).nonzero(as_tuple=True)
    classes[y, x] = logits[upper[y], x].lerp(logits[lower[y], x], lower_weight[y, None]).max(1).indices.byte()
    return classes


def get_mask_size(results: dict) -> tuple[int, ...]:
    """Return the (height, width) of the mask that is asked for with a loader's ``results``."""
    return tuple(results.get('mask_size') or results['img'].shape[:2])


class Prediction(NamedTuple):
    """The class scores of one image. Its methods return maps of `get_mask_size`.

    Args:
        results: The loader's results for the image.
        scores: (1, K, h, w), of any size, covering the image.
        convert_to_probabilities: Normalises ``scores``.
        annotation: (H, W) classes that override the scores, and 255 elsewhere.
        classes: The (H, W) argmax on the device, once `start_mask` has queued it.
        confidence: The (1, 1, h, w) probability of the best class, if `start_mask` was asked to keep it.
    """

    results: dict
    scores: Tensor
    align_corners: bool
    convert_to_probabilities: Callable[[Tensor], Tensor] = promote_to_float32
    annotation: np.ndarray | None = None
    classes: Tensor | None = None
    confidence: Tensor | None = None

    def start_mask(self, keep_confidence: bool = False) -> 'Prediction':
        """Do the device's part of `compute_mask` without waiting for it, so that another thread can do the rest.

        The result has no ``scores``, so that queued predictions take little memory.
        """
        confidence = self._compute_max_probability() if keep_confidence else None
        return self._replace(classes=self._compute_classes(), confidence=confidence, scores=torch.empty(0))

    def _compute_max_probability(self) -> Tensor:
        return self.convert_to_probabilities(self.scores).amax(1, keepdim=True)

    def _compute_classes(self) -> Tensor:
        return compute_upsampled_argmax(self.scores, get_mask_size(self.results), self.align_corners)

    def compute_mask(self) -> np.ndarray:
        """Return the (H, W) uint8 classes."""
        mask = (self._compute_classes() if self.classes is None else self.classes).cpu().numpy()
        return mask if self.annotation is None else np.where(self.annotation == IGNORE_INDEX, mask, self.annotation)

    def compute_probabilities(self) -> Tensor:
        """Return the (K, H, W) probabilities."""
        probs = self.convert_to_probabilities(self._resize(self.scores))
        if self.annotation is not None:
            probs = overwrite_with_one_hot(probs, torch.from_numpy(self.annotation))
        return probs[0]

    def compute_confidence(self) -> np.ndarray:
        """Return the (H, W) float32 probability of the best class, which is 1 where it is annotated."""
        maximum = self._compute_max_probability() if self.confidence is None else self.confidence
        confidence = self._resize(maximum)[0, 0].cpu().numpy()
        return confidence if self.annotation is None else np.where(self.annotation == IGNORE_INDEX, confidence, 1)

    def _resize(self, maps: Tensor) -> Tensor:
        if maps.shape[2:] == (size := get_mask_size(self.results)):
            return maps
        return F.interpolate(promote_to_float32(maps), size, mode='bilinear', align_corners=self.align_corners)


# From a loader's results for each image to its prediction, in order. `BatchPredictor.predict` is one.
PredictFunction = Callable[[Iterable[dict]], Iterator[Prediction]]
