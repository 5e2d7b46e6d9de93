"""Patchwise prototypical matching on the outputs of any backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch.nn.functional as F
from torch import Tensor

from ...ops.prototypes import compute_patch_prototypes, match_prototypes

BackboneOutput: TypeAlias = Tensor | Sequence[Tensor]


@dataclass(frozen=True)
class PrototypeMatcher:
    """SM-PPM Eq. 8-10. `PPMWeightedCrossEntropyLoss` documents the fields."""

    patch_size: int | None
    feature_size: tuple[int, ...] | None
    feature_index: int
    confidence_grad: bool

    def compute_prototypes(self, output: BackboneOutput, align_corners: bool) -> Tensor:
        """Return the (N, C) prototypes of a target image from the backbone's ``output`` (Eq. 8)."""
        features = self._select_features(output)
        if self.feature_size is not None:
            features = F.interpolate(features, self.feature_size, mode='bilinear', align_corners=align_corners)
        return compute_patch_prototypes(features, self.patch_size)

    def compute_confidence(
        self, output: BackboneOutput, prototypes: Tensor, size: Sequence[int], align_corners: bool
    ) -> Tensor:
        """Return the (B, *size) confidence of a source batch from the backbone's ``output`` (Eq. 9-10)."""
        features = self._select_features(output)
        cosine = match_prototypes(features if self.confidence_grad else features.detach(), prototypes)
        # Features that do not come from a ReLU can have a negative cosine, which would reward errors.
        confidence = cosine.clamp_min(0)[:, None]
        return F.interpolate(confidence, tuple(size), mode='bilinear', align_corners=align_corners)[:, 0]

    def _select_features(self, output: BackboneOutput) -> Tensor:
        return output if isinstance(output, Tensor) else output[self.feature_index]
