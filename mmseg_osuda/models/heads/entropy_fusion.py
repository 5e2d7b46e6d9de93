"""An ensemble of source models: source-free Eq. 10."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from mmengine.logging import print_log
from mmseg.models import BaseSegmentor, SegDataPreProcessor
from mmseg.registry import MODELS
from torch import Tensor, nn

from ...annotations.class_names import normalize_class_name
from ...io.checkpoints.checkpoint_reader import read_checkpoint
from ...io.config_files import read_config
from ...ops.cross_entropy import compute_log_probs
from ...ops.dtypes import promote_to_float32
from ...ops.entropy import compute_entropy, compute_fusion_weights
from ...ops.resizing import resize_maps
from ...utils.errors import InputError, build_unconnected_error, format_truncated_list
from ..backbones.pass_through import PassThroughBackbone
from ..builder import build_segmentor, get_segmentor_config, load_segmentor_weights
from ..layers.logits import compute_image_logits


@dataclass
class SourceSpec:
    """A trained model.

    Args:
        model: A segmentor's config, or the path of a config file.
        classes: The names of its outputs; by default those stored in ``checkpoint``.
    """

    model: Any
    checkpoint: str
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not self.checkpoint:
            raise InputError('A source model has no checkpoint. Set `checkpoint` in each entry of `sources`.')
        if isinstance(self.model, str):
            self.model = get_segmentor_config(read_config(self.model))


def align_classes(source_classes: Sequence[str], common_classes: Sequence[str], name: str) -> Tensor:
    """Return the (K, K_source) binary matrix that maps the probabilities of the model ``name`` by class name."""
    if list(source_classes) == list(common_classes):
        return torch.eye(len(source_classes))
    rows, columns = (list(map(normalize_class_name, names)) for names in (common_classes, source_classes))
    matrix = torch.tensor([[row == column for column in columns] for row in rows]).float()
    if not matrix.any():
        raise InputError(
            f'{name} shares no class name with {format_truncated_list(common_classes)}: it has '
            f"{format_truncated_list(source_classes)}. Name its classes in `sources`, or in its data set's `metainfo`."
        )
    if unused := [label for label, is_used in zip(source_classes, matrix.any(0), strict=True) if not is_used]:
        message = f'{name}: these classes match none by name, so are unused: {format_truncated_list(unused, 20)}'
        print_log(message, 'current', logging.WARN)
    return matrix


@MODELS.register_module()
class EntropyFusionHead(nn.Module):
    """Source-free Eq. 10: the models' probabilities, averaged at each pixel with weights of 1 / entropy.

    Its input is the BGR image in 0-255, which `connect_segmentor` arranges. Each source normalises
    it, and predicts whole or by sliding window, as its own config says.

    Args:
        sources: Arguments of `SourceSpec`, for each model.
        classes: The names of the fused outputs; by default the first source's. A source gives 0 to a class
            it does not know.
    """

    align_corners = False

    def __init__(self, sources: Sequence[dict], classes: Sequence[str] | None = None) -> None:
        super().__init__()
        if not sources:
            raise InputError('EntropyFusionHead has no source model. Add dict(model=, checkpoint=) to `sources`.')
        self.is_connected = False
        self.sources = nn.ModuleList()
        for source in (SourceSpec(**entry) for entry in sources):
            weights, meta = read_checkpoint(source.checkpoint)
            model = load_segmentor_weights(build_segmentor(source.model), weights, source.checkpoint)
            names, output_count = source.classes or meta.get('classes', classes), max(model.out_channels, 2)
            if names is None:
                raise InputError(f'{source.checkpoint} stores no class names. Add `classes` to EntropyFusionHead.')
            if len(names) != output_count:
                raise InputError(
                    f'{source.checkpoint} has {output_count} outputs, not {len(names)}. Name them in `classes`.'
                )
            classes = classes or names
            model.register_buffer('to_common', align_classes(names, classes, source.checkpoint), persistent=False)
            self.sources.append(model)
        self.num_classes = self.out_channels = len(self.sources[0].to_common)

    def connect_segmentor(self, segmentor: BaseSegmentor) -> None:
        """Make the segmentor that holds this head pass it the loaded image unchanged."""
        if not isinstance(segmentor.backbone, PassThroughBackbone):
            print_log(
                f'EntropyFusionHead runs its sources on the image. The {type(segmentor.backbone).__name__} backbone, '
                'and any neck or auxiliary head, are not used.',
                'current',
            )
        segmentor.data_preprocessor = SegDataPreProcessor().to(segmentor.data_preprocessor.device)
        segmentor.backbone = PassThroughBackbone()
        for name in ('neck', 'auxiliary_head'):
            if hasattr(segmentor, name):
                delattr(segmentor, name)
        self.is_connected = True

    def compute_probabilities(self, images: Tensor, ensemble_weights: Sequence[float] | None = None) -> Tensor:
        """Return the (B, K, H, W) fused probabilities of (B, 3, H, W) ``images``."""
        logits = (compute_image_logits(model, images) for model in self.sources)
        return self.fuse_logits(logits, images.shape[2:], ensemble_weights)[0]

    def fuse_logits(
        self, logits: Iterable[Tensor], size: Sequence[int], ensemble_weights: Sequence[float] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Apply Eq. 10 to each source's (B, K_source, h, w) ``logits``.

        Args:
            ensemble_weights: A further factor on each source's weight.

        Returns:
            The fused probabilities and each source's, all (B, K, *size) over the common classes. They sum to less
            than 1 where a source favours a class that is not among those.
        """
        log_probs = [compute_log_probs(resize_maps(promote_to_float32(maps), size)) for maps in logits]
        with torch.autocast(log_probs[0].device.type, enabled=False):
            probs = [
                (maps.exp().movedim(1, -1) @ model.to_common.T).movedim(-1, 1)
                for maps, model in zip(log_probs, self.sources, strict=True)
            ]
        if len(probs) == 1:
            return probs[0], probs
        factors = ensemble_weights or [1] * len(probs)
        entropies = [compute_entropy(maps) / factor for maps, factor in zip(log_probs, factors, strict=True)]
        weights = compute_fusion_weights(torch.stack(entropies))
        return sum(weight[:, None] * maps for weight, maps in zip(weights, probs, strict=True)), probs

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.compute_probabilities(inputs[-1]).clamp_min(1e-30).log()

    def predict(self, inputs: Sequence[Tensor], batch_img_metas: list[dict], test_cfg: Any) -> Tensor:
        if not self.is_connected:  # The inputs may be features, or an image that is already normalised.
            raise build_unconnected_error('EntropyFusionHead')
        return self(inputs)

    def loss(self, *args: Any) -> NoReturn:
        raise InputError('EntropyFusionHead does not train. Test it, or give its sources to a SelfTrainingAdapter.')

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # The sources came with their own weights, so a checkpoint for the whole need not hold them.
        for key, value in self.state_dict(prefix=prefix).items():
            state_dict.setdefault(key, value)
