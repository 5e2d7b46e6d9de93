"""The default of ``predict --adapt``. This is not part of either paper."""

from functools import partial
from typing import Any

import torch
from mmseg.registry import MODELS
from torch import Tensor

from ...ops.resizing import MAX_PREDICTION_VALUES, resize_maps
from ..layers.augmented_view import AugmentedView
from ..layers.logits import compute_bounded_output
from .base import InferenceAdapter


@MODELS.register_module()
class TwoViewAdapter(InferenceAdapter):
    """Averages the outputs for an image and for an upsampled copy, which has its own norm statistics mixed in.

    Args:
        priors: Source-free Eq. 1's lambda for the image, and for the copy.
        depth, zoom, flip, size_multiple: As in `AugmentedView`. The last three are the copy's.
    """

    def __init__(
        self,
        segmentor: dict,
        priors: tuple[float, float] = (1.0, AugmentedView.prior),
        depth: float = AugmentedView.depth,
        zoom: float = 1.5,
        flip: bool = False,
        size_multiple: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(segmentor, **kwargs)
        self.views = AugmentedView(priors[0], depth), AugmentedView(priors[1], depth, zoom, flip, size_multiple)

    @torch.no_grad()
    def adapt_and_infer(self, image: Tensor) -> Tensor:
        infer = partial(compute_bounded_output, self.segmentor, max_values=MAX_PREDICTION_VALUES)
        first, second = (view.predict(self.segmentor, infer, image) for view in self.views)
        return first.lerp_(resize_maps(second, first.shape[2:]), 0.5)
