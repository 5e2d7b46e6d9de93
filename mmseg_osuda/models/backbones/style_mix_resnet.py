"""SM-PPM's style-mixing segmentor, as a backbone for stock configs."""

from collections.abc import Sequence
from typing import Any, Literal

from mmseg.registry import MODELS
from torch import Tensor

from ...datasets.target_images import ImageSource
from ...utils.errors import build_unconnected_error
from ..layers.style_mixer import StyleMixer
from ..target_pass import TargetOptions
from .resnet import DeepLabV2ResNet
from .resnet_weights import check_resnet_weights


@MODELS.register_module()
class StyleMixResNet(DeepLabV2ResNet):
    """A ResNet that mixes styles in training (SM-PPM Eq. 3-7). It has the state dict keys of MMSeg's ``ResNet``.

    ``deep_stem=True`` gives the keys of ``ResNetV1c`` and, with ``avg_down=True``, of ``ResNetV1d``.
    In a `OneShotAdapter`, the adapter supplies the target. In a stock segmentor, it mixes with ``target``
    or, if that is ``None``, with the other images of the batch.

    Args:
        style_mix: Arguments of `StyleMixer`.
        target, target_pipeline, target_interval, target_pass: As in `OneShotAdapter`.
        data_preprocessor: Accepted and ignored. The segmentor's preprocessor normalises the target.

    Attributes:
        is_mixed_externally: Whether an adapter or `ComponentTraining` mixes the styles instead of ``forward``.
    """

    def __init__(
        self,
        depth: int,
        style_mix: dict | None = None,
        target: ImageSource | None = None,
        target_pipeline: Sequence[dict] | None = None,
        target_interval: int = 25,
        target_pass: Literal['train', 'eval'] = 'train',
        data_preprocessor: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(depth, **kwargs)
        self.target_options = TargetOptions(target, target_pipeline, target_interval, target_pass)
        self.mixer = StyleMixer(**(style_mix or {}))
        self.mixer.resolve_stages(self)
        self.is_mixed_externally = False

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.training or self.is_mixed_externally:
            return super().forward(x)
        if self.target_options.target is not None:
            raise build_unconnected_error('StyleMixResNet with a target')
        return self.mixer.run_with_mixed_styles(self, super().forward, x, None)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # MMEngine only logs a mismatch, and would train the unmatched layers from random weights.
        backbone_weights = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        check_resnet_weights(self, backbone_weights)
        super()._load_from_state_dict(state_dict, prefix, *args)
