"""The module that is exported: from an RGB image to its mask, as `BatchPredictor` computes it."""

from collections.abc import Sequence

import torch
from mmseg.models import BaseSegmentor
from torch import Tensor, nn

from ...datasets.transforms.loading import LoadRasterImage
from ...models.layers.logits import build_image_metas, convert_to_class_logits
from ...models.layers.norm_layers import override_attributes
from ...models.layers.preprocessing import normalize_images
from ..onnx_network import trace_to_onnx
from ..size_constraint import SizeConstraint
from .traceable_layers import replace_untraceable_functions, replace_untraceable_methods
from .traceable_ops import (
    get_size,
    pad_to_size,
    resize_bilinear,
    round_up,
    run_sliding_windows,
)
from .traceable_transforms import TraceableTransform, load_image


class MaskGraph(nn.Module):
    """Takes over ``segmentor``, which cannot be used for anything else afterwards."""

    def __init__(
        self,
        segmentor: BaseSegmentor,
        loader: LoadRasterImage,
        transforms: Sequence[TraceableTransform],
        size_constraint: SizeConstraint,
    ) -> None:
        super().__init__()
        replace_untraceable_methods(segmentor)
        self.segmentor, self.loader, self.transforms = segmentor, loader, transforms
        self.size_constraint, self.training = size_constraint, False

    def forward(self, rgb_image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (H, W) uint8 mask of an (H, W, 3) uint8 image, and the (1, K, h, w) `Prediction.scores`."""
        image = load_image(self.loader, rgb_image)
        mask_size = image.content_size
        for transform in self.transforms:
            image = transform(image)
        output = self._infer(self._pad_to_constraint(self._preprocess(image.pixels)))
        scores = convert_to_class_logits(self.segmentor, output) if self.segmentor.out_channels == 1 else output
        scores = scores[:, :, : image.content_size[0], : image.content_size[1]]
        return resize_bilinear(scores, mask_size, self.segmentor.align_corners)[0].argmax(0).byte(), scores

    def _preprocess(self, pixels: Tensor) -> Tensor:
        """Run the data preprocessor, whose own padding computes with Python numbers."""
        preprocessor = self.segmentor.data_preprocessor
        if not (padding := getattr(preprocessor, 'test_cfg', None)):
            return normalize_images(preprocessor, pixels)
        with override_attributes([preprocessor], test_cfg=None):
            inputs = normalize_images(preprocessor, pixels)
        if padding.get('size'):
            return pad_to_size(inputs, torch.tensor(padding['size']), preprocessor.pad_val)
        return pad_to_size(inputs, round_up(get_size(inputs), padding['size_divisor']), preprocessor.pad_val)

    def _pad_to_constraint(self, inputs: Tensor) -> Tensor:
        """Pad ``inputs`` to `SizeConstraint.compute_padded_size`."""
        size, multiple, window = get_size(inputs), self.size_constraint.multiple, self.size_constraint.window
        if multiple is None:
            return pad_to_size(inputs, torch.tensor(window)) if window else inputs
        padded_size = round_up(size, multiple)
        return pad_to_size(
            inputs, torch.where(size >= torch.tensor(window), size, padded_size) if window else padded_size
        )

    def _infer(self, inputs: Tensor) -> Tensor:
        test_cfg = self.segmentor.test_cfg
        if test_cfg['mode'] != 'slide':
            return self.segmentor.inference(inputs, build_image_metas(inputs))
        return run_sliding_windows(self._encode_decode, inputs, test_cfg['crop_size'], test_cfg['stride'])

    def _encode_decode(self, windows: Tensor) -> Tensor:
        return self.segmentor.encode_decode(windows, build_image_metas(windows[:1]))

    @torch.no_grad()
    def serialize(self, example_image: Tensor, is_size_fixed: bool) -> bytes:
        """Return an ONNX model with the input ``image``, and the outputs ``mask`` and ``scores``."""
        axes = {} if is_size_fixed else dict.fromkeys(('image', 'mask'), {0: 'height', 1: 'width'})
        with replace_untraceable_functions():
            return trace_to_onnx(self, example_image, output_names=['mask', 'scores'], dynamic_axes=axes)
