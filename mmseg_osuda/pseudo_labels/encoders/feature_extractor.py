"""Runs an encoder on batches of images, behind the disk cache."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.device import get_device
from mmseg.registry import MODELS
from safetensors.torch import load, save
from torch import Tensor

from ...datasets.image_batch import ImageBatch
from ...utils.batching import iterate_batches
from ...utils.devices import move_to_device
from ...utils.digests import compute_settings_digest
from ...utils.errors import InputError
from ...utils.precision import has_native_bf16
from ...utils.threads import map_in_threads
from .base_encoder import BaseEncoder
from .dinov2 import DINOv2Encoder
from .disk_cache import open_configured_cache

# A DINOv2's hub name or directory, or the config of a registered encoder.
EncoderSpec = str | Path | Mapping[str, Any]
_STORED_DTYPE = torch.float16


def resolve_encoder_config(spec: EncoderSpec) -> dict[str, Any]:
    return dict(spec) if isinstance(spec, Mapping) else dict(type='DINOv2Encoder', name=str(spec))


class FeatureExtractor:
    """Features are rounded to the cache's precision even if there is no cache, so no result depends on it.

    Args:
        amp: Let the encoder use bfloat16 where the hardware has it.

    Raises:
        InputError: The encoder is missing, damaged or not supported, or ``OSUDA_CACHE_GB`` is not a size.
    """

    def __init__(self, spec: EncoderSpec, device: torch.device, amp: bool) -> None:
        self._config = resolve_encoder_config(spec)
        self.encoder = MODELS.build(self._config)
        if not isinstance(self.encoder, BaseEncoder):
            raise InputError(f'The encoder {type(self.encoder).__name__} must be a subclass of BaseEncoder.')
        self._device, self._use_bfloat16, self._is_prepared = device, amp and has_native_bf16(device.type), False
        self._cache = open_configured_cache() if self.encoder.revision else None

    def extract_batch(self, batch: ImageBatch) -> Tensor:
        """Return the (B, h, w, C) features of ``batch``, on the encoder's grid for its size."""
        images = [sample.display_image for sample in batch.samples]
        return self.extract(images, self.encoder.compute_grid(batch.size, batch.size.numel()))

    def extract(self, images: Sequence[np.ndarray], grid: tuple[int, int]) -> Tensor:
        """Return the (B, h, w, C) float16 features of BGR or greyscale ``images`` in 0-255, of any sizes."""
        if self._cache is None:
            return self._encode(images, grid)
        cache, keys = self._cache, list(map_in_threads(partial(self._compute_key, grid=grid), images))
        stored = dict(zip(keys, map_in_threads(cache.get, keys), strict=True))
        features = {key: move_to_device(load(data)['features'], self._device) for key, data in stored.items() if data}
        if missing := {key: image for key, image in zip(keys, images, strict=True) if key not in features}:
            encoded = self._encode(list(missing.values()), grid)
            features.update(zip(missing, encoded, strict=True))
            for key, values in zip(missing, encoded.cpu(), strict=True):
                cache.put(key, save({'features': values}))
        return torch.stack([features[key] for key in keys])

    @torch.no_grad()
    def _encode(self, images: Sequence[np.ndarray], grid: tuple[int, int]) -> Tensor:
        if not self._is_prepared:
            self.encoder.prepare(self._device, self._use_bfloat16)
            self._is_prepared = True
        batches = iterate_batches(map_in_threads(partial(self._resize, grid=grid), images), lambda image: image)
        features = torch.cat([self.encoder(torch.stack(list(map(self._normalize, batch)))) for batch in batches])
        if features.dim() != 4 or features.shape[2:] != grid:
            raise InputError(
                f'{type(self.encoder).__name__} returns the shape {tuple(features.shape)} for a grid of {grid}. '
                'Return (B, C, h, w), and set patch_size to the stride of the network.'
            )
        return features.movedim(1, 3).to(_STORED_DTYPE).contiguous()

    def _resize(self, image: np.ndarray, grid: tuple[int, int]) -> Tensor:
        """Return the (C, H, W) image with one patch for each cell of ``grid``."""
        height, width = (cells * self.encoder.patch_size for cells in grid)
        interpolation = cv2.INTER_AREA if height < len(image) else cv2.INTER_CUBIC
        resized = cv2.resize(image, (width, height), interpolation=interpolation)
        return torch.from_numpy(np.atleast_3d(resized)).movedim(2, 0)

    def _normalize(self, image: Tensor) -> Tensor:
        """Return a BGR or greyscale ``image`` as (3, H, W) normalised RGB, on the device."""
        statistics = torch.tensor([self.encoder.mean, self.encoder.std], dtype=torch.float32)
        mean, std = move_to_device(statistics, self._device)[..., None, None]
        return (move_to_device(image, self._device).flip(0).float() - mean) / std  # One channel broadcasts to three.

    def _compute_key(self, image: np.ndarray, grid: tuple[int, int]) -> str:
        encoder, pixels = self.encoder, hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()
        arguments = {} if type(encoder) is DINOv2Encoder else self._config  # Its revision covers its only argument.
        network = [type(encoder).__module__, arguments, encoder.revision, encoder.patch_size, encoder.mean, encoder.std]
        # Each type of device and each release of these libraries may round differently.
        arithmetic = [self._use_bfloat16, self._device.type, torch.__version__, cv2.__version__]
        return compute_settings_digest([network, arithmetic, pixels, image.shape, image.dtype.str, grid])


class EncoderPool:
    """Builds each distinct encoder of a job once, when it is first asked for."""

    def __init__(self, default_spec: EncoderSpec, amp: bool) -> None:
        self._default_spec, self._amp = default_spec, amp
        self._extractors: dict[str, FeatureExtractor] = {}

    def __reduce__(self) -> tuple:
        return EncoderPool, (self._default_spec, self._amp)  # Another rank builds the encoders on its own device.

    def get_extractor(self, spec: EncoderSpec | None = None) -> FeatureExtractor:
        """Return the extractor for ``spec``, by default that of the job's first refiner that names an encoder."""
        config = resolve_encoder_config(spec or self._default_spec)
        if (key := compute_settings_digest(config)) not in self._extractors:
            self._extractors[key] = FeatureExtractor(config, torch.device(get_device()), self._amp)
        return self._extractors[key]
