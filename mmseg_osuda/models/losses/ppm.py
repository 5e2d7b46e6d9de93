"""SM-PPM's objective."""

from collections.abc import Callable, Sequence

import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...ops.cross_entropy import IGNORE_INDEX, compute_log_probs, compute_masked_mean, compute_pixel_cross_entropy
from ...ops.entropy import compute_certainty
from ...utils.errors import build_unconnected_error
from ..layers.prototype_matcher import PrototypeMatcher


@MODELS.register_module()
class PPMWeightedCrossEntropyLoss(nn.Module):
    """SM-PPM Eq. 8-15: cross-entropy with each pixel weighted by ``alpha + Conf * (1 - E)``.

    In a stock head's ``loss_decode``, it uses the prototypes of a `StyleMixResNet`'s target.

    Args:
        alpha: The weight of the unweighted cross-entropy. The authors' code uses 1.
        use_entropy: False omits ``1 - E`` (Table 4).
        entropy_grad: Backpropagate through ``E``.
        avg_non_ignore: Average over the labelled pixels, as in the authors' code, instead of over all pixels.
        class_weight: The weight of each class.
        use_prototypes: False sets Conf to 1 (Table 4).
        patch_size: The patch side in feature pixels; ``None`` for one patch per image (Table 6).
        feature_size: The (height, width) to which target features are resized before they are
            divided into patches, as in the authors' code; ``None`` disables the resizing.
        feature_index: The index of the backbone output to match.
        confidence_grad: Backpropagate through the cosine, as in the authors' code.

    Attributes:
        get_confidence: Returns Conf at a (height, width), while `ComponentTraining` runs a head's losses.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        use_entropy: bool = True,
        entropy_grad: bool = False,
        avg_non_ignore: bool = True,
        class_weight: Sequence[float] | None = None,
        loss_weight: float = 1.0,
        loss_name: str = 'loss_ppm',
        use_prototypes: bool = True,
        patch_size: int | None = 32,
        feature_size: Sequence[int] | None = (128, 256),
        feature_index: int = -1,
        confidence_grad: bool = False,
    ) -> None:
        super().__init__()
        size = None if feature_size is None else tuple(feature_size)
        self.matcher = PrototypeMatcher(patch_size, size, feature_index, confidence_grad) if use_prototypes else None
        self.get_confidence: Callable[[Sequence[int]], Tensor] | None = None
        self.alpha = alpha
        self.use_entropy = use_entropy
        self.entropy_grad = entropy_grad
        self.avg_non_ignore = avg_non_ignore
        self.loss_weight = loss_weight
        self.loss_name = loss_name
        self.register_buffer('class_weight', torch.tensor(class_weight) if class_weight else None, persistent=False)

    def rectify_confidence(self, log_probs: Tensor, confidence: Tensor | None) -> Tensor:
        """Weight the (B, H, W) ``confidence`` by the certainty of the (B, K, H, W) ``log_probs`` (Eq. 12)."""
        confidence = torch.ones_like(log_probs[:, 0]) if confidence is None else confidence
        if not self.use_entropy:
            return confidence
        return confidence * compute_certainty(log_probs if self.entropy_grad else log_probs.detach())

    def forward(
        self, logits: Tensor, label: Tensor, weight: Tensor | None = None, ignore_index: int = IGNORE_INDEX
    ) -> Tensor:
        """Return the scalar loss of (B, K, H, W) ``logits`` against the (B, H, W) ``label``.

        Args:
            weight: (B, H, W) Conf of Eq. 10 or, in a stock head, the pixel sampler's weights, which multiply Conf.
        """
        if self.get_confidence is not None:
            confidence = self.get_confidence(logits.shape[2:])
            weight = confidence if weight is None else confidence * weight
        elif self.matcher is not None and weight is None:
            raise build_unconnected_error('PPMWeightedCrossEntropyLoss')
        log_probs = compute_log_probs(logits)
        is_labelled = label != ignore_index
        losses = compute_pixel_cross_entropy(log_probs, label, ignore_index, self.class_weight)
        losses = losses * (self.alpha + self.rectify_confidence(log_probs, weight))
        return self.loss_weight * (compute_masked_mean(losses, is_labelled) if self.avg_non_ignore else losses.mean())
