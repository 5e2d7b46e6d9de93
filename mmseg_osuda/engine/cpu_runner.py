"""Distributed training on a CPU, which the stock Runner supports only on a GPU."""

import atexit
import time
from datetime import timedelta

import torch
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner
from mmseg.registry import MODEL_WRAPPERS
from torch import nn

from ..utils.devices import fall_back_from_mps

_GLOO_SHUTDOWN_SECONDS = 0.5


class CpuRunner(Runner):
    """Uses gloo and DDP on a CPU. On any other device, it behaves as the stock Runner."""

    def setup_env(self, env_cfg: dict) -> None:
        fall_back_from_mps()
        if get_device() == 'cpu' and self.launcher == 'pytorch' and not is_distributed():
            # MMEngine would select a CUDA device.
            options = {key: value for key, value in env_cfg.get('dist_cfg', {}).items() if 'backend' not in key}
            if options.get('timeout') is not None:
                options['timeout'] = timedelta(seconds=options['timeout'])
            torch.distributed.init_process_group('gloo', **options)
            # A gloo thread needs the GIL to free its last tensors, and aborts the process if Python is already
            # shutting down. Sleeping releases the GIL; a barrier would hang a job in which one rank has failed.
            atexit.register(time.sleep, _GLOO_SHUTDOWN_SECONDS)
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if get_device() != 'cpu' or not self.distributed or is_model_wrapper(model):
            return super().wrap_model(model_wrapper_cfg, model)
        defaults = dict(  # No device_ids, and no SyncBN, which is for GPUs only.
            type=MMDistributedDataParallel,
            module=revert_sync_batchnorm(model),
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get('find_unused_parameters', False),
        )
        return MODEL_WRAPPERS.build(dict(model_wrapper_cfg or {}), default_args=defaults)
