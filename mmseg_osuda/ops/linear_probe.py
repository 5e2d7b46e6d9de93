"""A linear probe on frozen features, and the upsampling from its token grid to pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .resizing import resize_maps

# A probe is fitted to about this many vectors at most, in this many L-BFGS steps.
_MAX_SAMPLES = 12_000
_FIT_STEPS = 20
# A cell's class fractions are counted at this many points along each of its sides.
_POINTS_PER_SIDE = 4
# The guided filter works on a grid this many times finer than the features', in windows of this many of its cells.
_FILTER_SCALE = 3
_FILTER_WINDOW = 3
# Added to a window's variance, where the whole guide's is 1. A window with much less variance has no edge to follow.
_FILTER_EPS = 0.01
# A class is rare if its mean probability is under the first. The second is added, to bound the rarest one's weight.
_MAX_RARE_PROBABILITY, _RARITY_EPS = 0.05, 0.002
# These keep a constant feature or guide from dividing by zero, and a probability's logarithm finite.
_VARIANCE_EPS = 1e-12
_MIN_STD = _MIN_PROBABILITY = 1e-6


class LinearProbe(NamedTuple):
    weight: Tensor
    bias: Tensor

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the (..., K) logits of (..., C) ``features``."""
        return F.linear(features.to(self.weight), self.weight, self.bias)


def _subsample_targets(weighted_targets: Tensor) -> tuple[Tensor, Tensor]:
    """Importance-sample the rows of (N, K) ``weighted_targets``, which keeps the expected loss and fits faster.

    Returns:
        The (N,) mask of the M selected rows, and their (M, K) targets, which sum to 1.
    """
    probabilities = (weighted_targets.sum(1) * (_MAX_SAMPLES / weighted_targets.sum())).clamp(max=1)
    draws = torch.rand(len(probabilities), generator=torch.Generator().manual_seed(0))
    is_selected = draws.to(probabilities) < probabilities
    reweighted = weighted_targets[is_selected] / probabilities[is_selected, None]
    return is_selected, reweighted / reweighted.sum()


def fit_probe(features: Tensor, targets: Tensor, l2: float, balance: float, max_frequency: float = 1.0) -> LinearProbe:
    """Fit a softmax regression to standardised (N, C) ``features``.

    Args:
        targets: (N, K), each vector's fraction of each class; all 0 to exclude it.
        balance: Each class is weighted by its count to the power of minus this.
        max_frequency: A more frequent class counts as if it had this frequency. Upweighting a class that already has
            many vectors only moves its boundary outwards.
    """
    counts = targets.sum(0).clamp(max=max_frequency * targets.sum())
    is_selected, weighted_targets = _subsample_targets(targets * (counts + 1) ** -balance)
    variance, mean = torch.var_mean(features.to(targets), 0)
    scale = (variance + _VARIANCE_EPS).rsqrt()
    inputs = (features[is_selected] - mean) * scale
    weight = targets.new_zeros(targets.shape[1], features.shape[1], requires_grad=True)
    bias = targets.new_zeros(targets.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_FIT_STEPS, line_search_fn='strong_wolfe')

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = l2 * weight.square().sum()
        loss = penalty - (weighted_targets * F.linear(inputs, weight, bias).log_softmax(1)).sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    folded_weight = weight.detach() * scale  # With the standardisation folded in, the probe takes raw features.
    return LinearProbe(folded_weight, bias.detach() - folded_weight @ mean)


def select_confident_targets(probs: Tensor, fraction: float) -> Tensor:
    """Return (N, K) targets: one-hot for the most confident ``fraction`` of each class's predictions, else 0."""
    confidence, classes = probs.max(1)
    targets = torch.zeros_like(probs)
    for index in classes.unique():
        is_class = classes == index
        targets[:, index] = is_class & (confidence >= confidence[is_class].quantile(1 - fraction))
    return targets


def pool_to_tokens(probs: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the (B * h * w, K) mean of (B, K, H, W) ``probs`` in each cell of the (h, w) ``grid``."""
    return F.adaptive_avg_pool2d(probs, grid).movedim(1, 3).flatten(0, 2)


def compute_rarity_weights(probs: Tensor, power: float) -> Tensor:
    """Return (K,) each class's mean of (N, K) ``probs`` to the power of minus ``power``; equal for all common ones.

    A model that is uncertain, as it is in a new domain, falls back on its common classes. These weights resolve
    near-ties towards the rarer class. They are bounded, so a class that the model predicts nowhere stays absent.
    """
    return (probs.mean(0).clamp(max=_MAX_RARE_PROBABILITY) + _RARITY_EPS) ** -power


def reweight_probabilities(probs: Tensor, weights: Tensor) -> Tensor:
    """Return (N, K, ...) ``probs`` times ``weights``, which are (K,) or of that shape. Each pixel keeps its sum."""
    weighted = probs * (weights.view(-1, *[1] * (probs.dim() - 2)) if weights.dim() == 1 else weights)
    return weighted * (probs.sum(1, keepdim=True) / weighted.sum(1, keepdim=True).clamp_min(_MIN_PROBABILITY))


def mix_by_weakness(teacher: Tensor, refined: Tensor, weakness: Tensor) -> Tensor:
    """Return the weighted geometric mean of two (B, K, H, W) probabilities, normalised.

    Args:
        weakness: (K,) from 0 to 1. At each pixel, the weight of ``refined`` is its expectation under ``teacher``.
    """
    weight = (F.normalize(teacher, 1, 1) * weakness[:, None, None]).sum(1, keepdim=True)
    log_teacher, log_refined = (probs.clamp_min(_MIN_PROBABILITY**2).log() for probs in (teacher, refined))
    return log_teacher.lerp(log_refined, weight).softmax(1)


def compute_class_fractions(label: Tensor, grid: tuple[int, int], num_classes: int) -> Tensor:
    """Return (h, w, K), the fraction of each cell that each class of an (H, W) ``label`` covers."""
    rows, columns = grid
    size = _POINTS_PER_SIDE * rows, _POINTS_PER_SIDE * columns
    points = F.interpolate(label[None, None].float(), size, mode='nearest-exact')[0, 0]
    one_hot = points[..., None] == torch.arange(num_classes, device=label.device)
    return one_hot.view(rows, _POINTS_PER_SIDE, columns, _POINTS_PER_SIDE, num_classes).float().mean((1, 3))


def upsample_grid(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Return (B, h, w, K) ``maps`` as (B, K, H, W), bilinearly."""
    return resize_maps(maps.movedim(3, 1), size)


def upsample_guided_probabilities(logits: Tensor, guide: Tensor) -> Tensor:
    """Return the (B, K, H, W) softmax of (B, h, w, K) ``logits``, following the edges of the (B, 1, H, W) ``guide``."""
    return _apply_guided_filter(_upsample_to_filter_grid(logits).softmax(1), guide).clamp_min(_MIN_PROBABILITY)


def upsample_guided(maps: Tensor, guide: Tensor) -> Tensor:
    """Return (B, h, w, K) ``maps`` as (B, K, H, W), following the edges of the (B, 1, H, W) ``guide``."""
    return _apply_guided_filter(_upsample_to_filter_grid(maps), guide)


def _upsample_to_filter_grid(maps: Tensor) -> Tensor:
    return upsample_grid(maps, (_FILTER_SCALE * maps.shape[1], _FILTER_SCALE * maps.shape[2]))


def _apply_guided_filter(maps: Tensor, guide: Tensor) -> Tensor:
    """In each small window, fit each of the (B, K, h, w) ``maps`` as a linear function of the ``guide``."""
    std, mean = torch.std_mean(guide, (2, 3), keepdim=True)
    guide = (guide - mean) / std.clamp_min(_MIN_STD)
    pooled = F.adaptive_avg_pool2d(guide, maps.shape[2:])
    mean_guide, mean_maps = _average_windows(pooled), _average_windows(maps)
    covariance = _average_windows(pooled * maps) - mean_guide * mean_maps
    variance = _average_windows(pooled**2) - mean_guide**2
    slope = covariance / (variance + _FILTER_EPS)
    offset = mean_maps - slope * mean_guide
    slope, offset = (resize_maps(_average_windows(values), guide.shape[2:]) for values in (slope, offset))
    return slope * guide + offset


def _average_windows(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, _FILTER_WINDOW, stride=1, padding=_FILTER_WINDOW // 2, count_include_pad=False)
