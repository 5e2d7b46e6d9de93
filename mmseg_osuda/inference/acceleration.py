"""Selects a faster way to run a fixed model, if that gives the same masks on the user's own images."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.dist import all_gather_object

from ..utils.logger import logger
from ..utils.precision import has_native_bf16
from ..utils.sampling import select_evenly_spaced_indices
from .batch_predictor import BatchPredictor
from .onnx_network import OnnxNetwork, is_onnx_runtime_installed

_SAMPLE_SIZE = 3
_MIN_AGREEMENT = 0.996
_MIN_IMAGES_FOR_BFLOAT16 = 16
# Exporting and checking a graph takes about as long as it saves on this many images, and on this many pixels.
_MIN_IMAGES_FOR_ONNX, _MIN_PIXELS_FOR_ONNX = 120, 20_000_000
# A small model is limited by memory traffic, so it gains more from fused operators than from bfloat16.
_MAX_PARAMETERS_OF_SMALL_MODEL = 5_000_000
# A graph is rejected above this slowdown. The margin keeps timing noise from changing the decision.
_MAX_TIME_RATIO = 1.25


def _predict_masks(predictor: BatchPredictor, samples: Sequence[dict]) -> tuple[list[np.ndarray], float]:
    """Return the masks, and the shortest time that one took."""
    masks, times = [], []
    for sample in samples:
        start_time = time.perf_counter()
        masks.append(predictor(sample))
        times.append(time.perf_counter() - start_time)
    return masks, min(times)


def _matches_baseline(candidate: BatchPredictor, baseline: BatchPredictor, samples: Sequence[dict]) -> bool:
    expected_masks, baseline_time = _predict_masks(baseline, samples)
    masks, candidate_time = _predict_masks(candidate, samples)
    agreement = np.mean([(mask == expected).mean() for mask, expected in zip(masks, expected_masks, strict=True)])
    return bool(agreement >= _MIN_AGREEMENT and (candidate.amp or candidate_time <= _MAX_TIME_RATIO * baseline_time))


def _try_bfloat16(predictor: BatchPredictor, samples: Sequence[dict]) -> BatchPredictor | None:
    candidate = predictor.copy_with(amp=True)
    return candidate if _matches_baseline(candidate, predictor, samples) else None


def _try_onnx_runtime(predictor: BatchPredictor, samples: Sequence[dict]) -> BatchPredictor | None:
    network = OnnxNetwork(getattr(predictor.model, 'segmentor', predictor.model))
    candidate = predictor.copy_with(amp=False, network=network)
    try:
        candidate(samples[0])
        network.is_exporting = False
        # Tracing takes values that depend on the image as constants, so the check uses the other images.
        return candidate if _matches_baseline(candidate, predictor, samples[1:]) else None
    except Exception:  # The exporter and the runtime raise many types for an unsupported operator.
        logger.info('The model runs in torch, because it cannot be exported to ONNX Runtime.')
        return None


def accelerate_predictor(
    predictor: BatchPredictor,
    paths: Sequence[Path],
    load: Callable[[Path], dict],
    image_count: int,
    allow_bfloat16: bool,
) -> BatchPredictor:
    """Return a copy of ``predictor`` that uses bfloat16 or ONNX Runtime, or ``predictor`` itself.

    Args:
        paths: Images or tiles of one size, a few of which ``load`` is called on.
        image_count: How many of that size will be predicted.
    """
    has_bfloat16 = has_native_bf16(get_device())
    if (predictor.amp and has_bfloat16) or image_count < _MIN_IMAGES_FOR_BFLOAT16:
        return predictor
    samples = [load(paths[index]) for index in select_evenly_spaced_indices(len(paths), _SAMPLE_SIZE)]
    pixel_count = image_count * samples[0]['img'].shape[0] * samples[0]['img'].shape[1]
    is_export_amortized = (
        image_count >= _MIN_IMAGES_FOR_ONNX and pixel_count >= _MIN_PIXELS_FOR_ONNX and len(samples) > 1
    )
    attempts = [_try_bfloat16] if allow_bfloat16 and has_bfloat16 else []
    if is_export_amortized and get_device() == 'cpu' and is_onnx_runtime_installed():
        is_small = sum(map(torch.numel, predictor.model.parameters())) <= _MAX_PARAMETERS_OF_SMALL_MODEL
        attempts.insert(0 if is_small else len(attempts), _try_onnx_runtime)
    for attempt in attempts:
        candidate = attempt(predictor, samples)
        if all(all_gather_object(candidate is not None)) and candidate:
            return candidate
    return predictor
