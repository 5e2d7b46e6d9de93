"""Functions that find a model's norm layers, and temporarily change which statistics they use."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ...ops import norm_statistics as ops
from ...utils.errors import InputError

# Fewer values per channel than this give no usable variance, as after global pooling
# in PSP and ASPP heads. Such a layer uses its running statistics instead.
MIN_VALUES_PER_CHANNEL = 8

LayerSums = dict[nn.Module, Tensor]


def check_source_statistics_weight(weight: float) -> None:
    if not 0 <= weight <= 1:
        raise InputError(f'prior={weight} is out of range. Set this weight of the source statistics from 0 to 1.')


def find_statistics_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers with running statistics: BN, SyncBN, and InstanceNorm that tracks them."""
    return [layer for layer in model.modules() if layer._buffers.get('running_var') is not None]


def find_shallow_layers(model: nn.Module, depth: float) -> list[nn.Module]:
    """Return the first ``depth`` fraction of the statistics layers. Only ``depth=1`` extends beyond the backbone."""
    layers = find_statistics_layers(model)
    return layers if depth == 1 else find_statistics_layers(model.backbone)[: math.ceil(depth * len(layers))]


def collect_affine_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights and biases of all norm layers, including LayerNorm and GroupNorm."""
    norm_types = (_NormBase, nn.LayerNorm, nn.GroupNorm)
    return [p for layer in model.modules() if isinstance(layer, norm_types) for p in layer.parameters(recurse=False)]


def get_running_statistics(layer: nn.Module) -> Tensor:
    return torch.stack([layer.running_mean, layer.running_var])


def copy_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy, on the CPU, of the running means and variances in the model's state dict."""
    suffixes = ('running_mean', 'running_var')
    return {key: buffer.to('cpu', copy=True) for key, buffer in model.named_buffers() if key.endswith(suffixes)}


def load_statistics(model: nn.Module, statistics: Mapping[str, Tensor]) -> None:
    """Load the result of `copy_statistics`."""
    for key, value in statistics.items():
        model.get_buffer(key).copy_(value)


def pool_layer_statistics(sums: LayerSums) -> dict[nn.Module, Tensor]:
    """Return the (2, C) pooled statistics of each layer with at least `MIN_VALUES_PER_CHANNEL` values."""
    return {
        layer: ops.compute_pooled_statistics(layer_sums).to(layer.running_var)
        for layer, layer_sums in sums.items()
        if layer_sums[0, 0] >= MIN_VALUES_PER_CHANNEL
    }


@contextmanager
def override_attributes(modules: Iterable[nn.Module], **attributes: object) -> Iterator[None]:
    """Temporarily set attributes, such as ``training``, on ``modules`` but not on their children."""
    saved = [(module, {name: getattr(module, name) for name in attributes}) for module in modules]
    try:
        for module, _ in saved:
            vars(module).update(attributes)
        yield
    finally:
        for module, original_values in saved:
            vars(module).update(original_values)


@contextmanager
def _use_forward_pre_hook(layers: list[nn.Module], hook: Callable[[nn.Module, tuple], None]) -> Iterator[None]:
    # register_forward_pre_hook creates a new key on each call, which would make torch.compile recompile.
    for layer in layers:
        layer._forward_pre_hooks[hook.__name__] = hook
    try:
        yield
    finally:
        for layer in layers:
            del layer._forward_pre_hooks[hook.__name__]


def _disable_training_for_small_input(layer: nn.Module, args: tuple) -> None:
    if ops.count_values_per_channel(args[0]) < MIN_VALUES_PER_CHANNEL:
        layer.training = False


@contextmanager
def allow_small_feature_maps(model: nn.Module) -> Iterator[None]:
    """Make training norm layers use their running statistics for inputs below `MIN_VALUES_PER_CHANNEL`."""
    layers = [layer for layer in find_statistics_layers(model) if layer.training]
    with override_attributes(layers, training=True), _use_forward_pre_hook(layers, _disable_training_for_small_input):
        yield


@contextmanager
def use_mixed_statistics(
    layers: list[nn.Module], source_statistics_weight: Tensor | float, sums: LayerSums | None = None
) -> Iterator[None]:
    """Temporarily normalise with a mix of the running and the input statistics (Eq. 1), updating no buffer.

    Gradients flow to ``source_statistics_weight`` and to the affine parameters. Each layer's ``forward`` still runs,
    with the mixed statistics folded into a temporary weight and bias.

    Args:
        sums: If not ``None``, accumulates the sums of each layer's inputs.
    """
    saved = {layer: (dict(layer._parameters), dict(layer._buffers), get_running_statistics(layer)) for layer in layers}

    def fold_mixed_statistics(layer: nn.Module, args: tuple) -> None:
        (parameters, _, statistics), x = saved[layer], args[0]
        input_statistics, count = ops.compute_batch_statistics(x), ops.count_values_per_channel(x)
        if sums is not None:
            sums[layer] = ops.convert_to_sums(input_statistics, count) + sums.get(layer, 0)
        if count >= MIN_VALUES_PER_CHANNEL:
            statistics = ops.mix_statistics(statistics, input_statistics, source_statistics_weight)
        mean, variance = statistics
        weight, bias = parameters.get('weight'), parameters.get('bias')
        scale = (variance + layer.eps).rsqrt() * (1 if weight is None else weight)
        layer._parameters.update(weight=scale, bias=(0 if bias is None else bias) - mean * scale)

    try:
        for layer in layers:
            layer.running_mean, layer.running_var = ops.build_identity_statistics(layer.running_var, layer.eps)
        with override_attributes(layers, training=False), _use_forward_pre_hook(layers, fold_mixed_statistics):
            yield
    finally:
        for layer, (parameters, buffers, _) in saved.items():
            layer._parameters.update(parameters)
            layer._buffers.update(buffers)
