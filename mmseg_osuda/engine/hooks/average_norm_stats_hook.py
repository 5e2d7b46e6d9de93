"""Synchronization of norm statistics between the ranks of a distributed run."""

from typing import Any

from mmengine.dist import all_reduce_params
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from torch import nn

from ...models.layers.norm_layers import find_statistics_layers


@HOOKS.register_module()
class AverageNormStatsHook(Hook):
    """Averages the running statistics of non-SyncBN layers over the ranks after each step.

    Otherwise they diverge: MMEngine validates with each rank's statistics, but saves only those of rank 0.
    """

    priority = 'HIGH'

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not runner.distributed:
            return
        layers = [layer for layer in find_statistics_layers(runner.model) if not isinstance(layer, nn.SyncBatchNorm)]
        if layers:
            all_reduce_params(
                [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var)], op='mean'
            )
