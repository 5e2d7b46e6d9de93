"""Mixed precision on hardware with native bfloat16 support."""

import logging
import re
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import TypeVar
from weakref import WeakSet

import torch
from mmengine.logging import print_log
from torch import nn

from .errors import format_error, is_out_of_memory

T = TypeVar('T')
_FLOAT32_ONLY_MODELS: WeakSet[nn.Module] = WeakSet()
# How torch and its backends report a missing half-precision kernel, or operands of different dtypes.
_PRECISION_ERROR_PATTERN = re.compile(
    r'(?i:bfloat16|bf16|float16)|Half|CUDA_R_16|(same|mixed) dtype|at::autocast|unable to find an engine'
)


@cache
def has_native_bf16(device_type: str) -> bool:
    """Return whether the hardware supports bfloat16. Emulated bfloat16 is slower than float32."""
    if device_type == 'cuda':
        return torch.cuda.get_device_capability()[0] >= 8
    if device_type != 'cpu' or not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, '_is_avx512_bf16_supported'):
        return bool(torch.cpu._is_avx512_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def autocast_bf16(device_type: str, enabled: bool = True) -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled on hardware without native support.

    The weight cache is disabled, because it would return stale weights after a test-time update.
    """
    enabled = enabled and has_native_bf16(device_type)
    return torch.autocast(device_type, torch.bfloat16 if enabled else None, enabled, cache_enabled=False)


def _get_device_type(model: nn.Module) -> str:
    return next(chain(model.parameters(), model.buffers())).device.type


def run_with_float32_fallback(model: nn.Module, run: Callable[[], T]) -> T:
    """Call ``run`` in the current precision. After a precision error, use float32 for ``model`` from then on."""
    reason = None
    if model not in _FLOAT32_ONLY_MODELS:
        try:
            return run()
        except (RuntimeError, TypeError) as error:  # A TypeError comes from `Tensor.numpy`.
            if is_out_of_memory(error) or not _PRECISION_ERROR_PATTERN.search(str(error)):
                raise
            reason = format_error(error)
    with torch.autocast(_get_device_type(model), enabled=False):
        result = run()
    if reason:
        print_log(f'The model fails in half precision, so it runs in float32 ({reason}).', 'current', logging.WARN)
    _FLOAT32_ONLY_MODELS.add(model)
    return result


def run_in_bf16(model: nn.Module, run: Callable[[], T], enabled: bool = True) -> T:
    """Call ``run`` in bfloat16 if the hardware and ``model`` support it, and in float32 otherwise."""
    with autocast_bf16(_get_device_type(model), enabled):
        return run_with_float32_fallback(model, run)
