"""Selects the pixels whose ground-truth classes would be most informative."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans2
from torch import Tensor

from ..annotations.sparse_annotations import SparseAnnotations
from ..datasets.image_batch import ImageBatch
from ..datasets.target_images import TargetImages
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.placement import Placement
from .annotated_pixels import gather_tokens, render_annotation, sample_pixels_by_class
from .encoders.feature_extractor import FeatureExtractor

_MAX_IMAGES, _CANDIDATE_COUNT = 48, 16_000
# A point lies at least this fraction of the image's size from any boundary, unless most of its class lies nearer.
_MIN_RELATIVE_DISTANCE = 0.015
# A class's fraction of the queries is proportional to its fraction of the candidates to this power.
_FREQUENCY_POWER = 0.6
# Each class that is predicted nowhere gets this many queries, within this fraction of them all.
_QUERIES_PER_ABSENT_CLASS, _MAX_ABSENT_FRACTION = 2, 0.1
# A further round queries among this fraction of each class's candidates: those with the smallest margin.
_UNCERTAIN_FRACTION = 0.3
_EPS = 1e-6


class QueryPoint(NamedTuple):
    """A (row, column) ``pixel`` of the test pipeline's output for an image, which has this ``size``."""

    path: str
    pixel: tuple[int, int]
    size: tuple[int, ...]
    placement: Placement


class _Candidates(NamedTuple):
    """N points, with their (N, C) unit features and (N, K) probabilities."""

    points: Sequence[QueryPoint]
    features: Tensor
    probs: Tensor


def _erase_boundaries(mask: np.ndarray) -> np.ndarray:
    """Return an (H, W) uint8 ``mask`` with 255 near the boundaries of its regions and of the image."""
    padded, kernel = np.pad(mask, 1, constant_values=IGNORE_INDEX), np.ones((3, 3), np.uint8)
    is_interior = cv2.dilate(padded, kernel) == cv2.erode(padded, kernel)
    distances = cv2.distanceTransform(is_interior.astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    min_distances = np.zeros(IGNORE_INDEX + 1)
    for index in np.flatnonzero(np.bincount(mask.ravel())):
        min_distances[index] = min(np.quantile(distances[mask == index], 0.75), _MIN_RELATIVE_DISTANCE * mask.size**0.5)
    return np.where(distances >= min_distances[mask], mask, IGNORE_INDEX).astype(np.uint8)


def _sample_candidates(
    images: TargetImages,
    predict: Callable[[ImageBatch], Tensor],
    extractor: FeatureExtractor | None,
    annotations: SparseAnnotations | None,
    seed: int,
) -> _Candidates:
    points, features, point_probs, generator = [], [], [], torch.Generator().manual_seed(seed)
    images = images.select_evenly_spaced(_MAX_IMAGES)
    for batch in images.iterate_batches('Looking for questions'):
        batch_probs = predict(batch).cpu()
        grids = extractor.extract_batch(batch).cpu() if extractor else batch_probs.movedim(1, 3)
        for sample, probs, grid in zip(batch.samples, batch_probs, grids, strict=True):
            size, mask = tuple(probs.shape[1:]), np.full(probs.shape[1:], IGNORE_INDEX, np.uint8)
            content = sample.placement.get_content_slices(size)
            mask[content] = probs.max(0).indices.numpy()[content]
            mask[sample.compute_no_data_mask(size).numpy()] = IGNORE_INDEX
            if annotations:
                mask[render_annotation(annotations, sample).numpy() != IGNORE_INDEX] = IGNORE_INDEX
            interior = torch.from_numpy(_erase_boundaries(mask))
            rows, columns = sample_pixels_by_class(interior, _CANDIDATE_COUNT // len(images), generator)
            pixels = zip(rows.tolist(), columns.tolist(), strict=True)
            points += [QueryPoint(sample.path, pixel, size, sample.placement) for pixel in pixels]
            point_probs.append(probs[:, rows, columns].T)
            features.append(gather_tokens(grid, rows, columns, size).float())
    stacked = torch.cat(features)
    standardised = (stacked - stacked.mean(0)) / (stacked.std(0, correction=0) + _EPS)
    return _Candidates(points, F.normalize(standardised, dim=1), torch.cat(point_probs))


def allocate_queries(candidate_counts: Tensor, count: int) -> Tensor:
    """Return (K,) the queries for each class, ``count`` in all. Each class gets one before any gets a second."""
    quotas, weights = torch.zeros_like(candidate_counts), candidate_counts**_FREQUENCY_POWER
    for _ in range(min(count, int(candidate_counts.sum()))):
        priorities = weights / quotas.clamp_min(_EPS)
        quotas[priorities.masked_fill(quotas >= candidate_counts, -1).argmax()] += 1
    return quotas


def _select_cluster_centres(features: Tensor, count: int) -> list[int]:
    """Return the indices of the rows nearest the centroids of ``count`` clusters."""
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # About empty clusters, whose initial centroid serves as well.
        centroids = torch.from_numpy(kmeans2(features.numpy(), count, minit='points', seed=0)[0])
    selected: list[int] = []
    for distances in torch.cdist(centroids, features):
        distances[selected] = torch.inf
        selected.append(int(distances.argmin()))
    return selected


def _select_for_absent_classes(candidates: _Candidates, count: int) -> list[int]:
    """Return the likeliest candidates for each class that is predicted nowhere, from different images if possible."""
    probs, ranked = candidates.probs, []
    is_absent = probs.argmax(1).bincount(minlength=probs.shape[1]) == 0
    for class_index in is_absent.nonzero()[:, 0].tolist():
        best_by_image: dict[str, int] = {}
        for index in probs[:, class_index].argsort(descending=True).tolist():
            best_by_image.setdefault(candidates.points[index].path, index)
            if len(best_by_image) == _QUERIES_PER_ABSENT_CLASS:
                break
        ranked += [
            (rank, -float(probs[index, class_index]), index) for rank, index in enumerate(best_by_image.values())
        ]
    return list(dict.fromkeys(index for _, _, index in sorted(ranked)))[: round(_MAX_ABSENT_FRACTION * count)]


def select_query_points(
    images: TargetImages,
    predict: Callable[[ImageBatch], Tensor],
    extractor: FeatureExtractor | None,
    annotations: SparseAnnotations | None,
    count: int,
    seed: int,
) -> list[QueryPoint]:
    """Return up to ``count`` points in a random order: the centres of the feature clusters of each class."""
    candidates = _sample_candidates(images, predict, extractor, annotations, seed)
    if not candidates.points:
        return []
    selected = _select_for_absent_classes(candidates, count)
    best, second_best = candidates.probs.topk(2).values.T
    classes = candidates.probs.argmax(1)
    classes[selected] = IGNORE_INDEX
    candidate_counts = classes.bincount(minlength=IGNORE_INDEX + 1)[:IGNORE_INDEX]
    for class_index, quota in enumerate(allocate_queries(candidate_counts, count - len(selected)).tolist()):
        indices = (classes == class_index).nonzero()[:, 0]
        if annotations:
            uncertain_count = max(round(_UNCERTAIN_FRACTION * len(indices)), quota)
            indices = indices[(best - second_best)[indices].argsort()[:uncertain_count]]
        selected += indices[_select_cluster_centres(candidates.features[indices], quota)].tolist() if quota else []
    return [candidates.points[index] for index in np.random.default_rng(seed).permutation(selected)]
