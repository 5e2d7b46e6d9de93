"""Finds thin structures, such as vessels and cracks, pixel by pixel."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Gaussian sigmas in pixels: those of the filters, and those of the local brightness and contrast, which are removed.
_SCALES = (1, 2, 4)
_BRIGHTNESS_SCALE, _CONTRAST_SCALE = 8, 24
# Added to the local contrast, as a fraction of its mean, so that noise on a uniform background is not amplified.
_MIN_RELATIVE_CONTRAST = 0.3
# The filters respond across a structure that a square of this side does not fit in.
MAX_LINE_WIDTH = 4 * max(_SCALES) + 1
# A class is thin if a smaller fraction of it lies in wide regions.
_MIN_WIDE_FRACTION = 0.5
_HIDDEN_CHANNELS, _FIT_STEPS, _BATCH_SIZE, _LEARNING_RATE = 32, 200, 4096, 0.01
_EPS = 1e-6


def blur_image(images: Tensor, sigma: float) -> Tensor:
    """Return (B, H, W) ``images`` blurred by a Gaussian that is truncated at three sigmas, with replicated borders."""
    radius = math.ceil(3 * sigma)
    kernel = (-0.5 * (torch.arange(-radius, radius + 1).to(images) / sigma) ** 2).softmax(0)
    for _ in range(2):
        padded, row_count = F.pad(images, (radius, radius), mode='replicate'), images.shape[1]
        images = F.conv1d(padded, kernel.expand(row_count, 1, -1), groups=row_count).mT
    return images


def compute_line_features(intensities: Tensor) -> Tensor:
    """Return the (B, H, W, 12) features of (B, H, W) ``intensities``.

    At each scale, they are the smoothed value, the gradient's magnitude, and the Hessian's two eigenvalues. None
    depends on the image's brightness or contrast, or on the direction of a line.
    """
    detail = intensities - blur_image(intensities, _BRIGHTNESS_SCALE)
    contrast = blur_image(detail**2, _CONTRAST_SCALE).clamp_min(0).sqrt()
    detail = detail / (contrast + _MIN_RELATIVE_CONTRAST * contrast.mean((1, 2), keepdim=True) + _EPS)
    features = []
    for sigma in _SCALES:
        smoothed = blur_image(detail, sigma)
        dy, dx = torch.gradient(smoothed, dim=(1, 2))
        (dyy, dyx), (dxx,) = torch.gradient(dy, dim=(1, 2)), torch.gradient(dx, dim=2)
        mean, radius = (dxx + dyy) / 2, torch.hypot((dxx - dyy) / 2, dyx)
        features += [smoothed, sigma * torch.hypot(dy, dx), sigma**2 * (mean + radius), sigma**2 * (mean - radius)]
    return torch.stack(features, 3)


def find_wide_regions(label: Tensor) -> Tensor:
    """Return the (H, W) mask of the pixels of ``label`` that a one-class square of side `MAX_LINE_WIDTH` covers."""

    def dilate(values: Tensor) -> Tensor:
        rows = F.max_pool1d(values[None], MAX_LINE_WIDTH, 1, MAX_LINE_WIDTH // 2)
        return F.max_pool1d(rows.mT, MAX_LINE_WIDTH, 1, MAX_LINE_WIDTH // 2).mT[0]

    is_centre = dilate(label.float()) == -dilate(-label.float())
    return dilate(is_centre.float()) > 0


def count_class_pixels(labels: Iterable[Tensor], num_classes: int) -> Tensor:
    """Return (K,) each class's pixel count in ``labels``."""
    return torch.stack([label.flatten().bincount(minlength=num_classes) for label in labels]).sum(0)


def find_thin_classes(labels: Sequence[Tensor], num_classes: int) -> Tensor:
    """Return the (K,) mask of the thin classes in (H, W) ``labels``. An absent class is not thin."""
    wide = count_class_pixels((label[find_wide_regions(label)] for label in labels), num_classes)
    return wide < _MIN_WIDE_FRACTION * count_class_pixels(labels, num_classes)


def compute_equal_area_threshold(scores: Tensor, targets: Tensor) -> Tensor:
    """Return (K,) the value that as many of the (N, K) ``scores`` exceed as there are (N, K) bool ``targets``."""
    ranks = targets.sum(0, keepdim=True).clamp(max=len(scores) - 1)
    return scores.sort(0, descending=True).values.gather(0, ranks)[0]


def compute_equal_area_iou(scores: Tensor, targets: Tensor) -> Tensor:
    """Return (K,) the IoU of ``targets`` with as many of the highest ``scores``."""
    is_predicted = scores > compute_equal_area_threshold(scores, targets)
    return (is_predicted & targets).sum(0) / (is_predicted | targets).sum(0).clamp_min(1)


def compute_log_margins(probs: Tensor, classes: Tensor) -> Tensor:
    """Return (N, len(classes)): the log-ratio of each of ``classes`` to the best other class in (N, K) ``probs``."""
    logs = probs.clamp_min(torch.finfo(probs.dtype).tiny).log()
    first, second = logs.topk(2).values.chunk(2, 1)
    class_logs = logs[:, classes]
    return class_logs - torch.where(class_logs == first, second, first)


class PixelClassifier(NamedTuple):
    """A network with one hidden layer, on standardised features."""

    mean: Tensor
    std: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor

    def compute_log_odds(self, features: Tensor) -> Tensor:
        """Return the (..., K) one-against-all log-odds of (..., C) ``features``."""
        hidden = F.linear((features - self.mean) / self.std, self.hidden_weight, self.hidden_bias)
        return F.linear(hidden.relu(), self.weight, self.bias)


@torch.enable_grad()
def fit_pixel_classifier(features: Tensor, targets: Tensor) -> PixelClassifier:
    """Fit a classifier to (N, C) ``features`` and (N, K) bool ``targets``."""
    targets = targets.to(features)
    generator, channels, classes = torch.Generator().manual_seed(0), features.shape[1], targets.shape[1]
    hidden_weight = torch.randn(_HIDDEN_CHANNELS, channels, generator=generator) / math.sqrt(channels)
    initial = (
        hidden_weight,
        torch.zeros(_HIDDEN_CHANNELS),
        torch.zeros(classes, _HIDDEN_CHANNELS),
        targets.mean(0).logit(_EPS),
    )
    parameters = [tensor.to(features).requires_grad_() for tensor in initial]
    classifier = PixelClassifier(features.mean(0), features.std(0) + _EPS, *parameters)
    optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)
    for batch in torch.randint(len(features), (_FIT_STEPS, _BATCH_SIZE), generator=generator):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(classifier.compute_log_odds(features[batch]), targets[batch]).backward()
        optimizer.step()
    return PixelClassifier(*(tensor.detach() for tensor in classifier))
