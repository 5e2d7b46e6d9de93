"""SM-PPM's Algorithm 1 without the loss, for `OneShotAdapter` and for stock segmentors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from mmengine.logging import print_log
from mmseg.models import BaseSegmentor
from torch import Tensor, nn

from ..datasets.target_images import ImageSource, TargetImages
from ..utils.errors import InputError, check_choice
from .layers.logits import compute_whole_logits
from .layers.norm_layers import (
    LayerSums,
    find_statistics_layers,
    override_attributes,
    pool_layer_statistics,
    use_mixed_statistics,
)
from .layers.preprocessing import normalize_images
from .layers.prototype_matcher import BackboneOutput, PrototypeMatcher
from .layers.style_mixer import StyleMixer

T = TypeVar('T')
# Maps the (H, W) of the labels to the (B, H, W) confidence of Eq. 10.
ConfidenceFunction = Callable[[Sequence[int]], Tensor]


@dataclass(frozen=True)
class TargetOptions:
    """`OneShotAdapter` documents the fields."""

    target: ImageSource | None
    target_pipeline: Sequence[dict] | None
    target_interval: int
    target_pass: Literal['train', 'eval']

    def __post_init__(self) -> None:
        check_choice('target_pass', self.target_pass, ('train', 'eval'))
        if self.target_interval < 1:
            raise InputError(f'target_interval={self.target_interval} is out of range. Set it to at least 1.')


class TargetPass:
    """Computes target styles, prototypes and norm statistics, and applies them to source batches.

    It is not an ``nn.Module``, so it adds no key to a checkpoint.

    Args:
        backbone: The module that contains the stages of ``mixer``: the segmentor's backbone, or a submodule of it.
        matcher: ``None`` disables the prototypes.

    Attributes:
        images: The normalised target images. The first step loads them.
        observations: The ``styles``, ``prototypes`` and ``norm`` statistics of the last target pass.
    """

    def __init__(
        self,
        segmentor: BaseSegmentor,
        backbone: nn.Module,
        options: TargetOptions,
        mixer: StyleMixer,
        matcher: PrototypeMatcher | None,
    ) -> None:
        self.segmentor, self.backbone = segmentor, backbone
        self.options, self.mixer, self.matcher = options, mixer, matcher
        self.stages = mixer.resolve_stages(backbone)
        self.images: list[Tensor] = []
        self.observations: dict[str, Any] = {}

    def list_hooked_modules(self) -> list[nn.Module]:
        """Return the modules whose outputs `run_source_pass` reads or modifies."""
        return [self.segmentor.backbone, *self.mixer.get_stage_modules(self.backbone)]

    def run_source_pass(self, step: int, inputs: Tensor, forward: Callable[[Tensor, ConfidenceFunction], T]) -> T:
        """Run the target pass if it is due at ``step``, then ``forward`` on ``inputs`` with mixed styles.

        Args:
            forward: Takes the stylized images, and a function that is valid once the backbone has run on them.
        """
        if not self.images:
            self._load_images()
        is_incomplete = not self.observations or (self.matcher is not None and 'prototypes' not in self.observations)
        if step % self.options.target_interval == 0 or is_incomplete:
            self.observations = self.observe_targets()
        self._update_running_statistics(step)
        outputs: list[BackboneOutput] = []

        def compute_confidence(size: Sequence[int]) -> Tensor:
            assert self.matcher is not None
            prototypes, align_corners = self.observations['prototypes'], self.segmentor.align_corners
            return self.matcher.compute_confidence(outputs[0], prototypes, size, align_corners)

        with self.segmentor.backbone.register_forward_hook(lambda module, args, output: outputs.append(output)):
            styles = self.observations['styles']
            return self.mixer.run_with_mixed_styles(
                self.backbone, lambda images: forward(images, compute_confidence), inputs, styles
            )

    @torch.no_grad()
    def observe_targets(self) -> dict[str, Any]:
        """Run lines 3-6 of Algorithm 1 with the current weights, and return the new `observations`."""
        segmentor, prototypes = self.segmentor, []

        def record_prototypes(module: nn.Module, args: Any, output: BackboneOutput) -> None:
            if self.matcher is not None:
                prototypes.append(self.matcher.compute_prototypes(output, segmentor.align_corners))

        sums: LayerSums = {}
        uses_target_statistics = self.options.target_pass == 'train'
        layers = [layer for layer in find_statistics_layers(segmentor) if layer.training and uses_target_statistics]
        with (
            override_attributes(segmentor.modules(), training=False),
            use_mixed_statistics(layers, 0.0, sums),
            segmentor.backbone.register_forward_hook(record_prototypes),
        ):
            forward = partial(compute_whole_logits, segmentor)
            styles = self.mixer.record_styles(self.backbone, forward, self._iterate_windows())
        pooled = pool_layer_statistics(sums)
        norm_statistics = {name: pooled[layer] for name, layer in segmentor.named_modules() if layer in pooled}
        return dict(styles=styles, norm=norm_statistics) | (
            dict(prototypes=torch.cat(prototypes)) if prototypes else {}
        )

    def _load_images(self) -> None:
        if self.options.target is None:
            raise InputError('No target image is set. Add: --cfg-options model.target=IMAGE')
        images = TargetImages(self.options.target, self.options.target_pipeline)
        preprocessor = self.segmentor.data_preprocessor
        self.images = [normalize_images(preprocessor, images[index].inputs[None]) for index in range(len(images))]
        print_log(f'Adapting to {len(images)} image(s). Styles are mixed at: {self.stages}', 'current')

    def _iterate_windows(self) -> Iterator[Tensor]:
        """Yield each target image or, for a model with sliding-window inference, each of its windows."""
        test_cfg = self.segmentor.test_cfg or {}
        for image in self.images:
            size = image.shape[2:]
            height, width = map(min, size, test_cfg['crop_size']) if test_cfg.get('mode') == 'slide' else size
            for bottom in (*range(height, size[0], height), size[0]):
                for right in (*range(width, size[1], width), size[1]):
                    yield image[:, :, bottom - height : bottom, right - width : right]

    def _update_running_statistics(self, step: int) -> None:
        """Update the running statistics as a target pass in training mode would, even at steps without one."""
        for name, (mean, variance) in self.observations['norm'].items():
            layer = self.segmentor.get_submodule(name)
            momentum = 1 / (2 * step + 2) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean, momentum)
            layer.running_var.lerp_(variance, momentum)
