import sys

import pytest
import torch
from mmcv.cnn import ConvAWS2d, ConvWS2d
from support import ROOT, build_random_model, make_tiny_model_config, run_command
from torch import nn

from mmseg_osuda.models.builder import build_segmentor, load_segmentor_weights
from mmseg_osuda.models.layers.memory_format import use_channels_last

WIDE = {'backbone.stem_channels': 8, 'backbone.base_channels': 8, 'decode_head.in_channels': 64}
SELF_CONVERTING = {'backbone.type': 'DeepLabV2ResNet'}


def is_channels_last(model):
    """Return whether any weight is channels-last. Like torch, it checks the strides, which matters for 1x1 kernels."""
    return any(weight.stride(1) == 1 and weight.stride(3) > 1 for weight in model.parameters() if weight.dim() == 4)


@pytest.mark.parametrize(
    'layer, expected',
    [
        (nn.Conv2d(2, 16, 1, stride=2), False),
        (nn.Conv2d(7, 16, 1, stride=2), False),
        (nn.Conv2d(4, 16, 1, stride=(1, 2)), False),
        (nn.Conv2d(8, 2, 1, stride=2), True),
        (nn.Conv2d(4, 16, 1), True),
        (nn.Conv2d(3, 16, 7, stride=2), True),
        (nn.ConvTranspose2d(4, 16, 1, stride=2), True),
    ],
    ids=str,
)
@pytest.mark.parametrize('initial_format', [torch.contiguous_format, torch.channels_last], ids=str)
def test_use_channels_last_converts_all_layers_or_none(layer, expected, initial_format):
    model = nn.Sequential(nn.Conv2d(3, layer.in_channels, 3), layer).to(memory_format=initial_format)
    assert use_channels_last(model) is model
    assert [is_channels_last(module) for module in model] == [expected, expected]


class CustomFlatten(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize(
    'layer', [CustomFlatten(), ConvWS2d(8, 8, 3), ConvAWS2d(8, 8, 3)], ids=lambda x: type(x).__name__
)
def test_use_channels_last_preserves_output_of_contiguous_only_layers(layer):
    model, images = nn.Sequential(nn.Conv2d(3, 8, 3), layer), torch.randn(2, 3, 8, 8)
    expected = model(images)
    torch.testing.assert_close(use_channels_last(model)(images), expected)


def build_loaded_segmentor(config):
    return load_segmentor_weights(build_segmentor(config), build_random_model(config).state_dict())


def build_adapter(config, **options):
    return build_random_model(dict(type='TwoViewAdapter', segmentor=config, **options))


@pytest.mark.parametrize(
    'build_model, changes', [(build_loaded_segmentor, {}), (build_adapter, {}), (build_random_model, SELF_CONVERTING)]
)
def test_channels_last_is_skipped_for_narrow_model(build_model, changes):
    assert is_channels_last(build_model(make_tiny_model_config(**changes, **WIDE)))
    assert not is_channels_last(build_model(make_tiny_model_config(**changes)))


@pytest.mark.parametrize('build_model', [build_loaded_segmentor, build_adapter])
def test_contiguous_only_head_reverts_backbone_conversion(build_model):
    model = build_model(make_tiny_model_config(**SELF_CONVERTING, **WIDE, **{'decode_head.type': 'DMHead'}))
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 5, 4, 4)


def test_channels_last_false_reverts_backbone_conversion():
    assert not is_channels_last(build_adapter(make_tiny_model_config(**SELF_CONVERTING, **WIDE), channels_last=False))


BACKWARD_SCRIPT = """
import torch
from mmengine.registry import init_default_scope
from support import build_random_model, make_tiny_model_config

init_default_scope('mmseg')
for backbone in ('ResNet', 'DeepLabV2ResNet'):
    segmentor = make_tiny_model_config(**{'backbone.type': backbone})
    model = build_random_model(dict(type='TwoViewAdapter', segmentor=segmentor))
    for side in range(64, 257, 32):
        model(torch.randn(2, 3, side, side)).square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
"""


def test_narrow_model_trains_with_avx2_only():
    """In channels-last, this process is killed, or hangs on a corrupt heap."""
    env = dict(ONEDNN_MAX_CPU_ISA='AVX2', PYTHONPATH=str(ROOT))
    run_command(sys.executable, '-c', BACKWARD_SCRIPT, cwd=ROOT / 'tests', env=env)
