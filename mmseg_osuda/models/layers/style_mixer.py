"""Style mixing at named modules of any backbone."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from ...ops import style as ops
from ...utils.errors import InputError, check_choice

T = TypeVar('T')

# The name of the third stage in MMSeg's backbones: ResNet, HRNet, Swin and ConvNeXt, UNet, MiT.
_THIRD_STAGES = ('layer3', 'stage3', 'stages.2', 'encoder.2', 'layers.2.2')


@dataclass
class StyleMixer:
    """SM-PPM Eq. 3-7 on the input image and on the outputs of a backbone's modules.

    The defaults follow the authors' code. The paper's text has ``eps=1e-30, unbiased=False``.

    Args:
        stages: ``'image'`` and module names in the backbone; empty disables mixing.
            By default the image and, where the backbone has one, its third stage.
        adain: Use the target style without interpolation or noise (Table 5).
        noise: Whether |difference| / 10 is the noise's standard deviation or its variance.
        detach_source: Detach the source mean and standard deviation from the graph.
    """

    stages: Sequence[str] | None = None
    adain: bool = False
    noise: Literal['std', 'variance'] = 'std'
    eps: float = 1e-6
    unbiased: bool = True
    detach_source: bool = True

    def __post_init__(self) -> None:
        check_choice('style_mix.noise', self.noise, ('std', 'variance'))
        if isinstance(self.stages, str):  # `--cfg-options` parses a single name as a string.
            self.stages = [self.stages]

    def resolve_stages(self, backbone: nn.Module) -> list[str]:
        """Return the names of the stages to mix in ``backbone``. Raise `InputError` if one does not exist."""
        modules = dict(backbone.named_modules())
        if self.stages is None:
            return ['image', *[name for name in _THIRD_STAGES if name in modules][:1]]
        for name in self.stages:
            if name != 'image' and name not in modules:
                children = ', '.join(name for name, _ in backbone.named_children())
                raise InputError(f'style_mix.stages: the backbone has no {name!r}. Use one of: image, {children}.')
        return list(self.stages)

    def get_stage_modules(self, backbone: nn.Module) -> dict[nn.Module, str]:
        """Map each module whose output is mixed to its name."""
        return {backbone.get_submodule(name): name for name in self.resolve_stages(backbone) if name != 'image'}

    @torch.no_grad()
    def record_styles(
        self, backbone: nn.Module, forward: Callable[[Tensor], Any], targets: Iterable[Tensor]
    ) -> list[Tensor]:
        """Run ``forward`` without mixing on each of T ``targets``, and return the (2, T, C) styles of each stage."""
        styles: list[list[Tensor]] = []

        def record_style(x: Tensor) -> Tensor:
            styles[-1].append(ops.compute_style(x, self.eps, self.unbiased))
            return x

        for target in targets:
            styles.append([])
            self._run_with_stage_hooks(backbone, forward, target, record_style)
        torch.clear_autocast_cache()  # Weights cast under no_grad would get no gradient in this step.
        return [torch.cat(stage, 1) for stage in zip(*styles, strict=True)]

    def run_with_mixed_styles(
        self, backbone: nn.Module, forward: Callable[[Tensor], T], images: Tensor, styles: Sequence[Tensor] | None
    ) -> T:
        """Return ``forward(images)``, with the style of each image mixed with that of a random target.

        Args:
            styles: The result of `record_styles`. With ``None``, each image uses the previous image in the batch.
        """
        stage_styles = iter(styles or ())
        target_indices = torch.randint(styles[0].shape[1], (len(images),), device=images.device) if styles else None

        def mix_style(x: Tensor) -> Tensor:
            source_style = ops.compute_style(x.detach() if self.detach_source else x, self.eps, self.unbiased)
            style = (
                source_style.detach().roll(1, 1) if target_indices is None else next(stage_styles)[:, target_indices]
            )
            if not self.adain:
                style = ops.mix_styles(
                    source_style,
                    style,
                    torch.rand_like(source_style[0]),
                    torch.randn_like(source_style),
                    self.noise == 'variance',
                )
            return ops.apply_style(x, source_style, style)

        return self._run_with_stage_hooks(backbone, forward, images, mix_style)

    def _run_with_stage_hooks(
        self, backbone: nn.Module, forward: Callable[[Tensor], T], images: Tensor, transform: Callable[[Tensor], Tensor]
    ) -> T:
        stages, uncalled = self.resolve_stages(backbone), self.get_stage_modules(backbone)

        def transform_stage_output(module: nn.Module, args: Any, output: Any) -> Any:
            uncalled.pop(module, None)
            return _transform_feature_maps(output, transform)

        with ExitStack() as stack:
            for module in uncalled:
                stack.enter_context(module.register_forward_hook(transform_stage_output))
            result = forward(transform(images) if 'image' in stages else images)
        if uncalled:
            raise InputError(
                f'style_mix.stages: the backbone never calls {", ".join(uncalled.values())}. Use a submodule of it.'
            )
        return result


def _transform_feature_maps(output: Any, transform: Callable[[Tensor], Tensor]) -> Any:
    """Apply ``transform`` to each (B, C, H, W) map and each (B, tokens, C) sequence in a module's ``output``."""
    if isinstance(output, list | tuple):
        return type(output)(_transform_feature_maps(item, transform) for item in output)
    if not isinstance(output, Tensor):
        return output
    if output.dim() == 3:
        return transform(output.mT.unsqueeze(-1)).squeeze(-1).mT
    return transform(output)
