"""SM-PPM: adaptation from labelled source data and one target image."""

from collections.abc import Sequence
from typing import Any, Literal

from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ...datasets.target_images import ImageSource
from ...ops.cross_entropy import compute_log_probs
from ..backbones.style_mix_resnet import StyleMixResNet
from ..layers.logits import compute_whole_logits
from ..layers.style_mixer import StyleMixer
from ..target_pass import ConfidenceFunction, TargetOptions, TargetPass
from .base import TrainingAdapter


@MODELS.register_module()
class OneShotAdapter(TrainingAdapter):
    """SM-PPM's Algorithm 1. The train loader provides labelled source images, and ``load_from`` the source model.

    Args:
        target: The path of one target image, or a list or directory of a few. No target label is read.
        target_pipeline: The test pipeline that loads them; by default they are not resized.
        target_interval: The number of steps between target passes. The paper uses 1.
        target_pass: With ``'train'`` (the authors' code), norm layers use the target's batch statistics, and update
            their running statistics with them at every step. With ``'eval'`` (the paper), they do neither.
        style_mix: Arguments of `StyleMixer`; by default those of a `StyleMixResNet` backbone.
        use_prototypes, patch_size, feature_size, feature_index, confidence_grad: As in `PPMWeightedCrossEntropyLoss`.
        loss: Additional arguments of `PPMWeightedCrossEntropyLoss`.
        from_source: False trains without a source checkpoint (Fig. 8).
    """

    def __init__(
        self,
        segmentor: dict,
        target: ImageSource | None = None,
        target_pipeline: Sequence[dict] | None = None,
        target_interval: int = 25,
        target_pass: Literal['train', 'eval'] = 'train',
        style_mix: dict | None = None,
        use_prototypes: bool = True,
        patch_size: int | None = 32,
        feature_size: tuple[int, int] | None = (128, 256),
        feature_index: int = -1,
        confidence_grad: bool = False,
        loss: dict | None = None,
        from_source: bool = True,
        train_norm_affine: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(segmentor, train_norm_affine=train_norm_affine, **kwargs)
        self.from_source = from_source
        criterion_cfg = dict(
            type='PPMWeightedCrossEntropyLoss',
            use_prototypes=use_prototypes,
            patch_size=patch_size,
            feature_size=feature_size,
            feature_index=feature_index,
            confidence_grad=confidence_grad,
        )
        self.criterion = MODELS.build({**criterion_cfg, **(loss or {})})
        mixer = StyleMixer(**(style_mix or {}))
        if isinstance(self.backbone, StyleMixResNet):
            self.backbone.is_mixed_externally = True
            if style_mix is None:
                mixer = self.backbone.mixer
        options = TargetOptions(target, target_pipeline, target_interval, target_pass)
        self.target_pass = TargetPass(self.segmentor, self.backbone, options, mixer, self.criterion.matcher)
        self._snapshot: dict[str, Tensor] | None = None

    @property
    def needs_source_weights(self) -> bool:
        return self.from_source

    def list_hooked_modules(self) -> list[nn.Module]:
        return self.target_pass.list_hooked_modules()

    def request_snapshot(self) -> dict[str, Tensor]:
        """Return a dict that the next step fills with ``stylized``, ``confidence`` and ``prediction`` of sample 0."""
        self._snapshot = {}
        return self._snapshot

    def get_adaptation_state(self) -> dict[str, Any]:
        return dict(super().get_adaptation_state(), observed=self.target_pass.observations)

    def load_adaptation_state(self, state: dict[str, Any]) -> None:
        super().load_adaptation_state(state)
        self.target_pass.observations = state['observed']

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        def forward(images: Tensor, compute_confidence: ConfidenceFunction) -> tuple[Tensor, Tensor, Tensor | None]:
            logits = compute_whole_logits(self.segmentor, images, at_threshold=False)
            return images, logits, compute_confidence(logits.shape[2:]) if self.criterion.matcher else None

        stylized, logits, confidence = self.target_pass.run_source_pass(self.step, inputs, forward)
        if self._snapshot is not None:
            rectified = self.criterion.rectify_confidence(compute_log_probs(logits), confidence)
            batches = dict(stylized=stylized, confidence=rectified, prediction=logits.argmax(1))
            self._snapshot.update({name: batch[0].detach() for name, batch in batches.items()})
            self._snapshot = None
        return {self.criterion.loss_name: self.criterion(logits, labels, confidence)}
