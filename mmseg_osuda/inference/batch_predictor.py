"""The predictor that commands, teachers and selection run a segmentor through."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmseg.datasets import PackSegInputs
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..datasets.transforms.tracked_compose import (
    TrackedCompose,
    build_transform,
    check_placement_tracked,
    run_transform,
)
from ..models.layers.augmented_view import AugmentedView
from ..models.layers.logits import compute_bounded_output, compute_image_logits, convert_to_class_logits
from ..ops.cross_entropy import compute_log_probs
from ..ops.resizing import MAX_PREDICTION_VALUES, MAX_TRAINING_VALUES, crop_maps
from ..utils.batching import compute_max_batch_pixels, iterate_batches
from ..utils.devices import move_to_device
from ..utils.errors import InputError, format_error, is_out_of_memory
from ..utils.placement import Placement
from ..utils.precision import run_in_bf16
from .onnx_network import OnnxNetwork
from .prediction import Prediction, get_mask_size
from .size_constraint import SizeConstraint

_MIN_PROBABILITY, _MIN_LOGIT_MARGIN = 1e-6, 1e-2


def list_overridden_methods(model: nn.Module) -> list[str]:
    """Return the names of the methods around ``inference`` that a custom segmentor overrides."""
    model_class = type(getattr(model, 'segmentor', model))
    names = 'test_step', 'forward', 'predict', 'postprocess_result'
    return [name for name in names if not getattr(model_class, name).__module__.startswith(('mmseg.', 'mmengine.'))]


class _ModelInput(NamedTuple):
    """One image after the test pipeline. ``inputs`` is (1, C, H, W), and ``results`` is the loader's."""

    results: dict
    inputs: Tensor
    data_sample: SegDataSample
    placement: Placement


@contextmanager
def _report_model_errors(results: dict) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f'The model fails on {results.get("img_path")} ({format_error(error)}). '
            'Check that the test pipeline gives it the size and the channels that it takes.'
        ) from error


class BatchPredictor:
    """Predicts as MMSeg's test loop does, but in batches, and with masks that are always aligned with the image.

    Args:
        tta_pipelines: For each test-time augmentation, the transforms between loading and packing.
        pack_transform: The pipeline's last transform.
        tta_model: The config of the model that merges several augmentations.
        amp: Use bfloat16 where the hardware has it.
    """

    def __init__(
        self,
        model: nn.Module,
        tta_pipelines: Sequence[Sequence[dict]] = ((),),
        pack_transform: dict | None = None,
        tta_model: dict | None = None,
        size_constraint: SizeConstraint | None = None,
        amp: bool = False,
    ) -> None:
        self.model, self.size_constraint, self.amp = model, size_constraint or SizeConstraint(), amp
        self.network: OnnxNetwork | None = None
        self._pipelines = [TrackedCompose(transforms) for transforms in tta_pipelines]
        self._pack = build_transform(pack_transform) if pack_transform else PackSegInputs()
        self._has_stock_packing = type(self._pack) is PackSegInputs  # That is thread-safe.
        self._tta_model = MODELS.build(dict(tta_model or {}, module=model)) if len(tta_pipelines) > 1 else None
        self._overridden_methods = list_overridden_methods(model)
        # BatchNorm without running statistics normalises over the batch even in evaluation mode.
        self._mixes_images = any(isinstance(m, _BatchNorm) and m.running_mean is None for m in model.modules())

    def copy_with(self, amp: bool, network: OnnxNetwork | None = None) -> 'BatchPredictor':
        """Return a predictor of the same model in another precision, or whose `predict` runs ``network``."""
        predictor = copy.copy(self)
        predictor.amp, predictor.network = amp, network
        return predictor

    @torch.no_grad()
    def predict_logits(self, images: Tensor, second_view: AugmentedView | None = None) -> Tensor:
        """Return the (B, K, h, w) logits of (B, C, H, W) ``images`` that have been through the test pipeline.

        Args:
            second_view: An augmentation whose logits are averaged with the images'.
        """
        if self._mixes_images and len(images) > 1:
            return torch.cat([self.predict_logits(image, second_view) for image in images.split(1)])
        compute = partial(compute_image_logits, self.model, images, MAX_TRAINING_VALUES, second_view)
        return run_in_bf16(self.model, compute, self.amp)

    @torch.no_grad()
    def predict(self, images: Iterable[dict]) -> Iterator[Prediction]:
        """Yield the prediction for each of ``images``, which are a loader's results, in order.

        An image's ``mask_size`` entry, by default its own size, is the size at which augmentations are merged.
        """
        if self._tta_model is not None or self._overridden_methods:
            # These post-process at each image's full size, which a batch would multiply.
            for results in images:
                yield self._build_prediction(results, self._run(results, partial(self._predict_unbatched, results)))
            return
        pipeline = self._pipelines[0]
        packed = (
            pipeline.map_items(partial(self._transform, pipeline), images)
            if self._has_stock_packing
            else (self._transform(pipeline, results) for results in images)
        )
        model_inputs = starmap(self._prepare_input, packed)
        max_pixels = 0 if self._mixes_images else compute_max_batch_pixels(self.model.out_channels)
        for batch in iterate_batches(model_inputs, lambda item: item.inputs, max_pixels):
            outputs = self._run(batch[0].results, partial(self._predict_batch, batch))
            for item, scores in zip(batch, outputs, strict=True):
                yield self._build_prediction(item.results, scores)

    def __call__(self, results: dict, size: Sequence[int] | None = None) -> np.ndarray:
        """Return the uint8 mask of one image at ``size``, by default the image's own."""
        [prediction] = self.predict([dict(results, mask_size=size)])
        return prediction.compute_mask()

    def _run(self, results: dict, compute: Callable[[], Any]) -> Any:
        with _report_model_errors(results), self.network.replace_encode_decode() if self.network else nullcontext():
            return run_in_bf16(self.model, compute, self.amp)

    def _build_prediction(self, results: dict, scores: Tensor) -> Prediction:
        return Prediction(results, scores, self.model.align_corners, self._convert_to_probabilities)

    def _convert_to_probabilities(self, scores: Tensor) -> Tensor:
        return compute_log_probs(convert_to_class_logits(self.model, scores)).exp_()

    def _predict_batch(self, batch: Sequence[_ModelInput]) -> list[Tensor]:
        """Return what MMSeg's post-processing gives each image, without resizing the logits to its full size."""
        inputs = torch.cat([item.inputs for item in batch]) if len(batch) > 1 else batch[0].inputs
        height, width = inputs.shape[2:]
        if hasattr(self.model, 'segmentor') or self.model.out_channels * height * width <= MAX_PREDICTION_VALUES:
            ori_shape = batch[0].data_sample.ori_shape  # MMSeg warns if these differ, though it does not use them.
            output = self.model.inference(
                inputs, [dict(item.data_sample.metainfo, ori_shape=ori_shape) for item in batch]
            )
        else:
            output = compute_bounded_output(self.model, inputs, MAX_PREDICTION_VALUES)
        logits = convert_to_class_logits(self.model, output) if output.shape[1] == 1 else output
        outputs = []
        for item, scores in zip(batch, logits.split(1), strict=True):
            left, right, top, bottom = item.data_sample.img_padding_size
            cropped = crop_maps(scores, (height, width), slice(top, height - bottom), slice(left, width - right))
            outputs.append(item.placement.undo_flip(cropped))
        return outputs

    def _predict_unbatched(self, results: dict) -> Tensor:
        """Return the augmentations' mean logits, raised where needed so that their argmax is the model's own mask."""
        outputs = [
            self._run_model(self._prepare_input(*self._transform(pipeline, results))) for pipeline in self._pipelines
        ]
        merged = outputs[0] if self._tta_model is None else self._tta_model.merge_preds([outputs])[0]
        mask = merged.pred_sem_seg.data.reshape(1, 1, *merged.pred_sem_seg.shape).long()
        logits = mask.new_zeros(1, max(self.model.out_channels, 2), *mask.shape[2:], dtype=torch.float32)
        for scores in (output.seg_logits.data for output in outputs if 'seg_logits' in output):
            if scores.shape == logits.shape[1:]:
                logits += scores / len(outputs)
            elif scores.shape == mask.shape[1:]:  # A sigmoid's output.
                output = scores[None].float().logit(_MIN_PROBABILITY)
                logits += convert_to_class_logits(self.model, output) / len(outputs)
        return logits.scatter_(1, mask, logits.amax(1, keepdim=True) + _MIN_LOGIT_MARGIN)

    def _run_model(self, item: _ModelInput) -> SegDataSample:
        if 'test_step' in self._overridden_methods:
            [output] = self.model.test_step(dict(inputs=list(item.inputs), data_samples=[item.data_sample]))
        else:
            [output] = self.model(item.inputs, [item.data_sample], mode='predict')
        for name in ('seg_logits', 'pred_sem_seg'):
            if name in output:
                output.get(name).data = item.placement.undo_flip(output.get(name).data)
        return output

    def _transform(self, pipeline: TrackedCompose, results: dict) -> tuple[dict, dict, Placement]:
        """Return a loader's ``results``, the packed output of ``pipeline`` for them, and the image's placement."""
        transformed = pipeline(results)
        check_placement_tracked(transformed)
        return results, run_transform(self._pack, transformed), transformed['placement']

    def _prepare_input(self, results: dict, packed: dict, placement: Placement) -> _ModelInput:
        """Return the model's input, with metainfo that counts all padding, whichever transform added it."""
        with _report_model_errors(results):
            inputs, sample = self._preprocess(packed)
        # The image's rows and columns, inside the preprocessor's padding and then inside the pipeline's.
        left, right, top, bottom = sample.get('img_padding_size', (0, 0, 0, 0))
        height, width = inputs.shape[2:]
        rows, columns = placement.get_content_slices((height - top - bottom, width - left - right))
        padded_height, padded_width = self.size_constraint.compute_padded_size((height, width))
        if (padded_height, padded_width) != (height, width):
            inputs = F.pad(inputs, (0, padded_width - width, 0, padded_height - height))
        horizontal_padding = left + columns.start, padded_width - (left + columns.stop)
        vertical_padding = top + rows.start, padded_height - (top + rows.stop)
        sample.pop('pad_shape', None)  # Heads resize to this if it is set, and a transform may have left it stale.
        sample.set_metainfo(dict(img_shape=inputs.shape[2:], img_padding_size=(*horizontal_padding, *vertical_padding)))
        sample.set_metainfo(dict(ori_shape=get_mask_size(results), flip=False))
        return _ModelInput(results, inputs, sample, placement)

    def _preprocess(self, packed: dict) -> tuple[Tensor, SegDataSample]:
        inputs, sample = packed['inputs'], packed['data_samples']
        sample.pop('img_padding_size', None)  # The placement has counted it.
        if 'test_step' in self._overridden_methods:  # That runs the preprocessor itself.
            return inputs[None], sample
        preprocessor = self.model.data_preprocessor
        batch = preprocessor(dict(inputs=[move_to_device(inputs, preprocessor.device)], data_samples=[sample]), False)
        return batch['inputs'], batch['data_samples'][0]
