"""Connects the registered components to the stock segmentor that contains them.

MMSeg builds the backbone, head and loss without references to each other, but SM-PPM and Eq. 8 need all three.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from mmseg.models import BaseSegmentor
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ..ops.cross_entropy import compute_log_probs
from ..ops.resizing import resize_maps
from ..utils.errors import InputError
from ..utils.precision import run_with_float32_fallback
from .adapters.base import Adapter
from .backbones.style_mix_resnet import StyleMixResNet
from .heads.entropy_fusion import EntropyFusionHead
from .layers.logits import convert_to_class_logits, get_last_head
from .layers.memory_format import use_channels_last
from .layers.norm_layers import allow_small_feature_maps, override_attributes
from .losses.consistency import TransformConsistencyLoss
from .losses.ppm import PPMWeightedCrossEntropyLoss
from .target_pass import ConfidenceFunction, TargetPass

T = TypeVar('T')
TRAINING_COMPONENTS = (StyleMixResNet, PPMWeightedCrossEntropyLoss, TransformConsistencyLoss)


def find_modules(model: nn.Module, module_type: type[T]) -> list[T]:
    return [module for module in model.modules() if isinstance(module, module_type)]


def connect_components(segmentor: BaseSegmentor) -> BaseSegmentor:
    """Connect the components of ``segmentor`` in place, and return it. ``Runner.from_cfg`` calls this.

    It does not modify an adapter, a segmentor without components, or one that is already connected.
    """
    if isinstance(segmentor, Adapter) or get_component_training(segmentor):
        return segmentor
    if isinstance(head := getattr(segmentor, 'decode_head', None), EntropyFusionHead):
        head.connect_segmentor(segmentor)
    elif find_modules(segmentor, EntropyFusionHead):
        raise InputError('EntropyFusionHead must be the only decode_head of an EncoderDecoder. Move it there.')
    elif any(isinstance(module, TRAINING_COMPONENTS) for module in segmentor.modules()):
        segmentor.loss = ComponentTraining(segmentor)
    return segmentor


def get_component_training(model: nn.Module) -> 'ComponentTraining | None':
    loss = vars(model).get('loss')
    return loss if isinstance(loss, ComponentTraining) else None


class ComponentTraining:
    """Wraps ``loss`` on one segmentor instance, to add the forward passes that the components need.

    It is not an ``nn.Module``, so the segmentor's class and state dict keys are unchanged.
    """

    def __init__(self, segmentor: BaseSegmentor) -> None:
        self.segmentor, self.step = segmentor, 0
        self.ppm_losses = [loss for loss in find_modules(segmentor, PPMWeightedCrossEntropyLoss) if loss.matcher]
        self.consistency_losses = find_modules(segmentor, TransformConsistencyLoss)
        self.target_pass: TargetPass | None = None
        self._is_checked = False
        # It may be inside the segmentor's backbone, as in ICNet and BiSeNetV1.
        self.mixing_backbone = backbone = next(iter(find_modules(segmentor, StyleMixResNet)), None)
        if backbone is not None:
            use_channels_last(segmentor)  # The backbone is already channels-last, which the head may not support.
            backbone.is_mixed_externally = True
            if backbone.target_options.target is not None:
                matcher = self.ppm_losses[0].matcher if self.ppm_losses else None
                self.target_pass = TargetPass(segmentor, backbone, backbone.target_options, backbone.mixer, matcher)

    def check_components(self) -> None:
        """Raise `InputError` if the components are misconfigured for training. Testing does not require this."""
        if len(find_modules(self.segmentor, StyleMixResNet)) > 1:
            raise InputError("The model has several StyleMixResNet backbones. Set type='ResNet' on all but one.")
        if self.ppm_losses and self.target_pass is None:
            raise InputError(
                'PPMWeightedCrossEntropyLoss has no target to compute prototypes from. Add model.backbone=dict(type='
                "'StyleMixResNet', target=IMAGE), use OneShotAdapter for another backbone, or set use_prototypes=False."
            )
        if len({loss.matcher for loss in self.ppm_losses}) > 1:
            raise InputError(
                'The PPMWeightedCrossEntropyLoss entries use one set of prototypes. Set the same patch_size, '
                'feature_size, feature_index and confidence_grad on all of them.'
            )
        head_losses = find_modules(get_last_head(self.segmentor), TransformConsistencyLoss)
        for loss in self.consistency_losses:
            if loss not in head_losses:
                raise InputError(
                    "TransformConsistencyLoss compares the model's predictions. Move it to the loss_decode of the "
                    'decode_head, or of the last one in a cascade.'
                )
            if not loss.transforms.names:
                raise InputError('TransformConsistencyLoss has transforms.names=[]. Add at least one transform.')
        for head in self.segmentor.modules():
            ranks_by_loss = getattr(getattr(head, 'sampler', None), 'thresh', 0) is None
            if ranks_by_loss and any(isinstance(module, TRAINING_COMPONENTS) for module in head.modules()):
                raise InputError(
                    "OHEMPixelSampler cannot rank pixels by this plugin's losses. Add thresh=0.7 to the head's sampler."
                )
        self._is_checked = True

    def list_hooked_modules(self) -> list[nn.Module]:
        """Return the modules whose outputs a training step reads or modifies."""
        if self.target_pass:
            return self.target_pass.list_hooked_modules()
        backbone = self.mixing_backbone
        return [] if backbone is None else list(backbone.mixer.get_stage_modules(backbone))

    def get_adaptation_state(self) -> dict[str, Any]:
        """Return the state that is saved beside the weights, for resuming."""
        return dict(step=self.step, observed=self.target_pass.observations if self.target_pass else {})

    def load_adaptation_state(self, state: dict[str, Any]) -> None:
        self.step = state['step']
        if self.target_pass:
            self.target_pass.observations = state.get('observed', {})

    def __call__(self, inputs: Tensor, data_samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        if not self._is_checked:
            self.check_components()
        with ExitStack() as stack:
            if self.target_pass:  # As in OneShotAdapter, because SM-PPM trains at batch size 1.
                stack.enter_context(allow_small_feature_maps(self.segmentor))
            losses = run_with_float32_fallback(self.segmentor, lambda: self._compute_losses(inputs, data_samples))
        self.step += 1
        return losses

    def _compute_losses(self, inputs: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        head_logits: list[list[Tensor]] = [[] for _ in self.consistency_losses]
        with ExitStack() as stack:
            for loss, logits in zip(self.consistency_losses, head_logits, strict=True):
                stack.enter_context(override_attributes([loss], head_logits=logits))
            losses = self._compute_head_losses(inputs, samples)
        for loss, logits in zip(self.consistency_losses, head_logits, strict=True):
            # The head has stored a zero under the loss's name, or added it to another loss of that name.
            keys = [key for key in losses if key.startswith('decode') and key.endswith(f'.{loss.loss_name}')]
            if not keys or len(logits) != 1 or logits[0].dim() != 4:
                raise self._build_head_error(loss, 'SelfTrainingAdapter')
            losses[keys[-1]] = losses[keys[-1]] + self._compute_consistency(loss, logits[0], inputs, samples)
        return losses

    def _compute_head_losses(self, inputs: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        def run_stock_loss(images: Tensor) -> dict[str, Tensor]:
            return type(self.segmentor).loss(self.segmentor, images, samples)

        if (backbone := self.mixing_backbone) is None:
            return run_stock_loss(inputs)
        if self.target_pass is None:
            return backbone.mixer.run_with_mixed_styles(backbone, run_stock_loss, inputs, None)

        def run_heads(images: Tensor, compute_confidence: ConfidenceFunction) -> dict[str, Tensor]:
            confidences: dict[tuple[int, ...], Tensor] = {}

            def get_confidence(size: Sequence[int]) -> Tensor:
                if len(size) != 2:  # PointHead's logits are a list of points.
                    raise self._build_head_error(self.ppm_losses[0], 'OneShotAdapter')
                if tuple(size) not in confidences:
                    confidences[tuple(size)] = compute_confidence(size)
                return confidences[tuple(size)]

            with override_attributes(self.ppm_losses, get_confidence=get_confidence):
                losses = run_stock_loss(images)
            if self.ppm_losses and not confidences:
                raise self._build_head_error(self.ppm_losses[0], 'OneShotAdapter')
            return losses

        return self.target_pass.run_source_pass(self.step, inputs, run_heads)

    def _compute_consistency(
        self, loss: TransformConsistencyLoss, logits: Tensor, inputs: Tensor, samples: Sequence[SegDataSample]
    ) -> Tensor:
        reference_logits = convert_to_class_logits(self.segmentor, resize_maps(logits.detach(), inputs.shape[2:]))
        return loss.run_transformed_pass(self.segmentor, inputs, samples, compute_log_probs(reference_logits).exp())

    def _build_head_error(self, loss: nn.Module, adapter_name: str) -> InputError:
        return InputError(
            f'{type(get_last_head(self.segmentor)).__name__} does not pass its prediction to {type(loss).__name__} '
            f'as one (B, K, H, W) map. Wrap the model in {adapter_name}, which works with any head.'
        )
