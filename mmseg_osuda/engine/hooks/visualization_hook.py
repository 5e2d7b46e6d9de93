"""Visualization of SM-PPM's intermediate results."""

from typing import Any

import cv2
import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from torch import Tensor

from ...io.mask_files import draw_overlay
from ...models.layers.preprocessing import denormalize_images
from ...utils.errors import InputError
from ..model_wrappers import unwrap_model


@HOOKS.register_module()
class OneShotVisualizationHook(Hook):
    """Sends four images to MMSeg's visualizer at the first step and then every ``interval`` steps.

    They are the target image, the stylized source image, the confidence of Eq. 12, and the prediction.
    """

    def __init__(self, interval: int = 50) -> None:
        self.interval = interval
        self._snapshot: dict[str, Tensor] = {}

    def before_train(self, runner: Runner) -> None:
        if not hasattr(model := unwrap_model(runner.model), 'request_snapshot'):
            raise InputError(
                f'OneShotVisualizationHook needs a OneShotAdapter, not {type(model).__name__}. Remove the hook.'
            )

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._snapshot = unwrap_model(runner.model).request_snapshot() if runner.iter % self.interval == 0 else {}

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        model = unwrap_model(runner.model)
        if not self._snapshot:
            return

        def convert_to_bgr(inputs: Tensor) -> np.ndarray:
            image = denormalize_images(model.data_preprocessor, inputs)[0].expand(3, -1, -1)
            return image.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous().cpu().numpy()

        stylized = convert_to_bgr(self._snapshot['stylized'][None])
        confidence = (self._snapshot['confidence'].clamp(0, 1) * 255).byte().cpu().numpy()
        prediction = self._snapshot['prediction'].byte().cpu().numpy()
        images = dict(
            target=convert_to_bgr(model.target_pass.images[0]),
            stylized_source=stylized,
            confidence=cv2.applyColorMap(confidence, cv2.COLORMAP_VIRIDIS),
            prediction=draw_overlay(stylized, prediction, runner.visualizer.dataset_meta['palette']),
        )
        for name, image in images.items():
            runner.visualizer.add_image(name, cv2.cvtColor(image, cv2.COLOR_BGR2RGB), step=runner.iter)
