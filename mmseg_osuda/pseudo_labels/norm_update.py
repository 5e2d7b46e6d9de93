"""The norm update: source-free Eq. 1 over a set of target images."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import Tensor, nn

from ..datasets.target_images import TargetImages
from ..models.layers.norm_layers import (
    LayerSums,
    find_statistics_layers,
    get_running_statistics,
    override_attributes,
    pool_layer_statistics,
    use_mixed_statistics,
)
from ..ops.norm_statistics import mix_statistics
from ..utils.precision import run_in_bf16


@torch.no_grad()
def update_statistics(
    model: nn.Module,
    forward: Callable[[Tensor], Any],
    images: TargetImages,
    source_statistics_weight: float,
    amp: bool,
    layers: list[nn.Module] | None = None,
) -> int:
    """Set the stored statistics of the model, or of its ``layers``, by Eq. 1, and return how many layers changed.

    Images go through ``forward`` one at a time, each normalised by Eq. 1 with its own statistics,
    so the result does not depend on their order or on the number of ranks.
    """
    layers = layers or find_statistics_layers(model)
    device, (_, shard) = layers[0].running_var.device, images.select_rank_shard()

    def accumulate_sums() -> LayerSums:
        sums = {layer: torch.zeros(3, len(layer.running_var), dtype=torch.float64, device=device) for layer in layers}
        with (
            override_attributes(model.modules(), training=False),
            use_mixed_statistics(layers, source_statistics_weight, sums),
        ):
            for batch in shard.iterate_batches('Updating norm statistics'):
                for image in batch.stack_model_inputs().split(1):
                    forward(image)
        return sums

    sums = run_in_bf16(model, accumulate_sums, amp)
    for layer in layers:
        all_reduce(sums[layer])
    pooled = pool_layer_statistics(sums)
    for layer, target in pooled.items():
        mean, variance = mix_statistics(get_running_statistics(layer), target, source_statistics_weight)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)
    return len(pooled)
