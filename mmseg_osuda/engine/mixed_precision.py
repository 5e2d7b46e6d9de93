"""Makes ``AmpOptimWrapper`` use bfloat16 where the hardware supports it, because its default float16 can overflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import Runner
from torch import nn

from ..utils.precision import autocast_bf16, has_native_bf16

# The devices that MMEngine's AmpOptimWrapper supports.
_FLOAT16_DEVICES = ('cuda', 'npu', 'mlu', 'musa')
_FLOAT32, _FLOAT16 = ('float32', torch.float32), ('float16', torch.float16)


class Bf16OptimWrapper(OptimWrapper):
    """A replacement for ``AmpOptimWrapper`` that also runs on a CPU. bfloat16 needs no loss scaling."""

    def __init__(self, loss_scale: Any = None, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.enabled = dtype not in _FLOAT32

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), autocast_bf16(get_device(), self.enabled):
            yield

    def load_state_dict(self, state_dict: dict) -> None:
        """Load ``state_dict`` without the loss scaler of a run that started in float16."""
        super().load_state_dict({key: value for key, value in state_dict.items() if key != 'loss_scaler'})


def _needs_stock_wrapper(wrapper_cfg: dict) -> bool:
    device, dtype = get_device(), wrapper_cfg.get('dtype')
    if device not in _FLOAT16_DEVICES or dtype in _FLOAT32:
        return False
    return dtype in _FLOAT16 or not has_native_bf16(device) or 'use_fsdp' in wrapper_cfg


class MixedPrecisionRunner(Runner):
    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        wrapper_type = optim_wrapper.get('type') if isinstance(optim_wrapper, dict) else None
        if wrapper_type in ('AmpOptimWrapper', AmpOptimWrapper) and not _needs_stock_wrapper(optim_wrapper):
            optim_wrapper = dict(optim_wrapper, type=Bf16OptimWrapper)
        return super().build_optim_wrapper(optim_wrapper)
