"""Propagates the user's annotations to pixels with similar features. This is not part of either paper."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from mmengine.device import get_device
from mmengine.dist import broadcast
from mmseg.registry import MODELS
from torch import Tensor

from ...annotations.sparse_annotations import SparseAnnotations
from ...datasets.image_batch import ImageBatch
from ...ops.cross_entropy import IGNORE_INDEX
from ...ops.kernel_ridge import compute_similarity, fit_ridge
from ...ops.line_filters import find_thin_classes
from ...ops.linear_probe import upsample_guided
from ..annotated_pixels import (
    AnnotatedPixels,
    gather_tokens,
    map_annotated_batches,
    render_annotation,
    sample_pixels_by_class,
)
from ..encoders.feature_extractor import FeatureExtractor
from .base_refiner import RefinerInputs, RefinerResult

# Probabilities are raised to this power first, so that a correction can overturn a confident error.
_SOFTENING_POWER = 0.5
# With fewer annotated images, cross-validation leaves out one quadrant of an image at a time.
_MIN_IMAGES_FOR_IMAGE_FOLDS = 3
_IMAGES_FOR_THINNESS = 16
_MAX_RELATIVE_ERROR = 0.99
_MIN_PROBABILITY = _MIN_STD = 1e-6


def _soften_probabilities(probs: Tensor) -> Tensor:
    return F.normalize(probs**_SOFTENING_POWER, 1, 1)


@dataclass(frozen=True)
class _Examples:
    """The training set of N pixels.

    Args:
        features: (N, C).
        probs, residuals: (N, K) the probabilities so far, and their errors.
        folds: (N,) for cross-validation.
        mean, std: (C,) of all the features of their images.
        are_classes_thin: Whether all classes but one are thin.
    """

    features: Tensor
    probs: Tensor
    residuals: Tensor
    folds: Tensor
    mean: Tensor
    std: Tensor
    are_classes_thin: bool

    def normalise_features(self, features: Tensor) -> Tensor:
        return F.normalize((features.float() - self.mean) / self.std, dim=-1)


def _add_anchors(pixels: AnnotatedPixels, unannotated: Tensor, seed: int) -> AnnotatedPixels:
    """Return ``pixels`` with as many again, of class 255, from the (H, W) prediction at the ``unannotated`` pixels."""
    rows, columns = sample_pixels_by_class(unannotated, len(pixels.rows), torch.Generator().manual_seed(seed))
    anchors = rows, columns, torch.full_like(rows, IGNORE_INDEX)
    return AnnotatedPixels(*map(torch.cat, zip(pixels, anchors, strict=True)))


def _collect_examples(inputs: RefinerInputs, annotations: SparseAnnotations, extractor: FeatureExtractor) -> _Examples:
    """A class that no annotation concerns is anchored at some of its pixels, or the others would overwrite it."""

    def extract_examples(batch: ImageBatch, batch_pixels: list[AnnotatedPixels]) -> Iterator[tuple]:
        outputs = inputs.predict(batch), extractor.extract_batch(batch).float()
        for sample, annotated, probs, grid in zip(batch.samples, batch_pixels, *outputs, strict=True):
            mask, covered = probs.max(0).indices.byte().cpu(), annotated.classes
            if sample.path not in annotations.mask_paths:  # An answer also concerns the class that it corrects.
                covered = torch.cat([covered, mask[annotated.rows, annotated.columns].long()])
            unannotated = mask.masked_fill(render_annotation(annotations, sample) != IGNORE_INDEX, IGNORE_INDEX)
            pixels = _add_anchors(annotated, unannotated, seed=annotations.paths.index(sample.path))
            features = gather_tokens(grid, pixels.rows, pixels.columns, batch.size)
            softened, quadrants = _soften_probabilities(pixels.gather(probs)), pixels.compute_quadrants(batch.size)
            moments = torch.stack([grid.mean((0, 1)), grid.square().mean((0, 1))])
            yield mask, features, softened, pixels.classes, quadrants, covered, moments[None]

    masks, *columns = zip(*map_annotated_batches(extract_examples, annotations, inputs.images), strict=True)
    features, probs, classes, quadrants, covered, moments = (torch.cat(column).to(get_device()) for column in columns)
    indices = torch.repeat_interleave(torch.tensor(list(map(len, columns[0])))).to(classes.device)
    is_covered = covered.bincount(minlength=len(inputs.classes)) > 0
    is_annotated = classes != IGNORE_INDEX
    residuals = (F.one_hot(classes * is_annotated, probs.shape[1]) - probs) * is_annotated[:, None]
    is_used = is_annotated | ~is_covered[probs.argmax(1)]
    mean, mean_square = moments.mean(0)
    std = (mean_square - mean**2).clamp_min(0).sqrt() + _MIN_STD
    folds = indices if len(masks) >= _MIN_IMAGES_FOR_IMAGE_FOLDS else 4 * indices + quadrants
    are_thin = bool((~find_thin_classes(masks[:_IMAGES_FOR_THINNESS], len(inputs.classes))).sum() == 1)
    return _Examples(features[is_used], probs[is_used], residuals[is_used], folds[is_used], mean, std, are_thin)


@MODELS.register_module()
@dataclass(frozen=True)
class KnownLabelRefiner:
    """Fits the errors of the labels so far at the annotated pixels, by kernel ridge regression on encoder features.

    The token grid is too coarse for lines. So where the classes are thin, an error also propagates only to pixels
    that have a similar prediction.

    Args:
        sharpness, ridge: The values to select from, by cross-validation. A sharp kernel propagates less far.
    """

    sharpness: Sequence[float] = (1, 2, 4)
    ridge: Sequence[float] = (0.3, 1, 3, 10, 30)

    @torch.no_grad()
    def fit(self, inputs: RefinerInputs) -> RefinerResult:
        if inputs.annotations is None:
            return RefinerResult(None, [])
        extractor = inputs.encoders.get_extractor()
        examples = _collect_examples(inputs, inputs.annotations, extractor)
        features, residuals = examples.normalise_features(examples.features), examples.residuals.double()
        gates = examples.probs if examples.are_classes_thin else torch.ones_like(examples.probs[:, :1])
        settings, fits = list(product(self.sharpness, self.ridge)), []
        for sharpness, ridge in settings:
            kernel = compute_similarity(features, features, sharpness) * (gates @ gates.T)
            fits.append(fit_ridge(kernel.double(), residuals, ridge, examples.folds))
        relative_errors = residuals.new_tensor([error for _, error in fits]) / residuals.square().sum()
        broadcast(relative_errors)
        best_index = int(relative_errors.argmin())
        if not relative_errors[best_index] < _MAX_RELATIVE_ERROR:
            note = 'Your labels do not predict one another, so they count only where they were given.'
            return RefinerResult(None, [note])
        coefficients = gates[:, :, None] * fits[best_index][0][:, None].float()
        return RefinerResult(
            _KernelRefinement(extractor, examples, features, coefficients, settings[best_index][0]), []
        )


@dataclass(frozen=True)
class _KernelRefinement:
    """``coefficients`` is (N, K, K) for thin classes, with a row for each predicted class, and otherwise (N, 1, K)."""

    extractor: FeatureExtractor
    examples: _Examples
    support_features: Tensor
    coefficients: Tensor
    sharpness: float

    @torch.no_grad()
    def __call__(self, batch: ImageBatch, probs: Tensor) -> Tensor:
        features, probs = (
            self.examples.normalise_features(self.extractor.extract_batch(batch)),
            _soften_probabilities(probs),
        )
        corrections = compute_similarity(features, self.support_features, self.sharpness) @ self.coefficients.flatten(1)
        corrections = upsample_guided(corrections, batch.compute_intensities(probs.device))
        if self.examples.are_classes_thin:
            corrections = (corrections.unflatten(1, self.coefficients.shape[1:]) * probs[:, :, None]).sum(1)
        return F.normalize((probs + corrections).clamp_min(_MIN_PROBABILITY) ** (1 / _SOFTENING_POWER), 1, 1)
