"""Compares each converted checkpoint with a functional reference implementation of its published layout."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.dataset import Compose
from mmseg.apis import init_model
from mmseg.registry import MODELS
from PIL import Image
from support import CONFIGS

from mmseg_osuda import InputError
from mmseg_osuda.apis.convert import convert
from mmseg_osuda.io.config_files import read_config

BLOCK_COUNTS = (3, 4, 23, 3)


def make_resnet101_weights(v1c):
    weights = {}

    def add_conv_norm(conv, norm, in_channels, out_channels, size, gain=1.0):
        weights[f'{conv}.weight'] = torch.randn(out_channels, in_channels, size, size) * (
            gain / (in_channels * size**2) ** 0.5
        )
        for name, mean in (('weight', 1), ('bias', 0), ('running_mean', 0), ('running_var', 1)):
            weights[f'{norm}.{name}'] = mean + 0.1 * torch.randn(out_channels)

    if v1c:
        for index, in_channels, out_channels in ((0, 3, 32), (3, 32, 32), (6, 32, 64)):
            add_conv_norm(f'stem.{index}', f'stem.{index + 1}', in_channels, out_channels, 3)
    else:
        add_conv_norm('conv1', 'bn1', 3, 64, 7, gain=0.02)
    in_channels = 64
    for stage, count in enumerate(BLOCK_COUNTS):
        width = 64 * 2**stage
        add_conv_norm(f'layer{stage + 1}.0.downsample.0', f'layer{stage + 1}.0.downsample.1', in_channels, 4 * width, 1)
        for block in range(count):
            name = f'layer{stage + 1}.{block}'
            for n, shape in enumerate(((in_channels, width, 1), (width, width, 3), (width, 4 * width, 1, 0.5)), 1):
                add_conv_norm(f'{name}.conv{n}', f'{name}.bn{n}', *shape)
            in_channels = 4 * width
    return weights


def compute_features(weights, bgr, v1c):
    def apply_conv_norm(x, conv, norm, stride=1, dilation=1):
        weight = weights[f'{conv}.weight']
        x = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2 * dilation, dilation)
        return F.batch_norm(
            x, *(weights[f'{norm}.{name}'] for name in ('running_mean', 'running_var', 'weight', 'bias'))
        )

    def make_channel_tensor(*values):
        return torch.tensor(values).view(3, 1, 1)

    if v1c:
        x = (bgr.flip(1) - make_channel_tensor(123.675, 116.28, 103.53)) / make_channel_tensor(58.395, 57.12, 57.375)
        for index in (0, 3, 6):
            x = apply_conv_norm(x, f'stem.{index}', f'stem.{index + 1}', 1 if index else 2).relu()
    else:
        x = apply_conv_norm(
            bgr - make_channel_tensor(104.00698793, 116.66876762, 122.67891434), 'conv1', 'bn1', 2
        ).relu()
    x = F.max_pool2d(x, 3, 2, 1, ceil_mode=not v1c)
    for stage, (count, dilation) in enumerate(zip(BLOCK_COUNTS, (1, 1, 2, 4), strict=True), 1):
        for block in range(count):
            name, stride = f'layer{stage}.{block}', 2 if (stage, block) == (2, 0) else 1
            contracted = max(dilation // 2, 1) if v1c and block == 0 else dilation
            y = apply_conv_norm(x, f'{name}.conv1', f'{name}.bn1', 1 if v1c else stride).relu()
            y = apply_conv_norm(y, f'{name}.conv2', f'{name}.bn2', stride if v1c else 1, contracted).relu()
            shortcut = x if block else apply_conv_norm(x, f'{name}.downsample.0', f'{name}.downsample.1', stride)
            x = (apply_conv_norm(y, f'{name}.conv3', f'{name}.bn3') + shortcut).relu()
    return x


@pytest.fixture(scope='module')
def networks():
    """(weights, image, features) for the caffe-style ResNet and for ResNetV1c."""
    torch.manual_seed(0)
    image = torch.rand(1, 3, 16, 208) * 255  # Wide enough for the largest dilation to reach a pixel.
    return [
        (weights := make_resnet101_weights(v1c), image, compute_features(weights, image, v1c)) for v1c in (False, True)
    ]


def make_head_weights(pattern, in_channels, class_count=19):
    shapes = dict(weight=(class_count, in_channels, 3, 3), bias=(class_count,))
    return {
        f'{pattern.format(n)}.{name}': 0.003 * torch.randn(shape) for n in range(4) for name, shape in shapes.items()
    }


LAYER5, LAYER6, DAFORMER = 'layer5.conv2d_list.{}', 'layer6.conv2d_list.{}', 'decode_head.aspp_modules.{}.conv'


@pytest.mark.parametrize(
    'origin, head_pattern, has_auxiliary_head, branch_count, class_count, prefix',
    [
        ('adaptsegnet', LAYER5, False, 2, 19, ''),
        ('sm-ppm', LAYER5, False, 2, 19, ''),
        ('adaptsegnet-multi', LAYER6, True, 2, 19, ''),
        ('maxsquareloss', LAYER6, True, 2, 16, 'module.'),
        ('advent', LAYER6, True, 4, 19, ''),
        ('advent', LAYER6, False, 4, 16, ''),
        ('bdl', LAYER5, False, 4, 19, ''),
        ('fda', LAYER5, False, 4, 19, ''),
        ('daformer', DAFORMER, False, 4, 19, 'model.'),
    ],
)
def test_convert_reproduces_reference_logits(
    origin, head_pattern, has_auxiliary_head, branch_count, class_count, prefix, networks, tmp_path
):
    v1c = origin == 'daformer'
    backbone, image, x = networks[v1c]
    weights = {('backbone.' if v1c else '') + key: value for key, value in backbone.items()}
    weights |= make_head_weights(head_pattern, 2048, class_count) | (
        make_head_weights(LAYER5, 1024, class_count) if has_auxiliary_head else {}
    )
    stored = {prefix + key: value for key, value in weights.items()}
    stored |= {'ema_model.backbone.stem.0.weight': torch.zeros(1)} if v1c else {}
    torch.save(dict(state_dict=stored) if prefix else stored, tmp_path / 'published.pth')
    checkpoint, config = convert(tmp_path / 'published.pth', tmp_path / 'out', origin)

    assert x.shape[2:] == ((2, 26) if v1c else (3, 27))
    branches = [
        [weights[f'{head_pattern.format(n)}.{name}'] for name in ('weight', 'bias')] for n in range(branch_count)
    ]
    logits = sum(F.conv2d(x, *branch, 1, 6 * n + 6, 6 * n + 6) for n, branch in enumerate(branches))
    expected = F.interpolate(logits, image.shape[2:], mode='bilinear', align_corners=not v1c)
    model = init_model(str(config), str(checkpoint), 'cpu')
    with torch.no_grad():
        actual = model.test_step(dict(inputs=list(image)))[0].seg_logits.data
    assert expected.std() > 0.05
    torch.testing.assert_close(actual, expected[0], rtol=0, atol=1e-4)
    assert len(model.dataset_meta['classes']) == class_count
    assert ('truck' in model.dataset_meta['classes']) == (class_count == 19)
    assert ('mIoU_19' in model.cfg.test_evaluator.means) == (class_count == 19)
    assert 'mIoU_13' in model.cfg.test_evaluator.means
    pixels = np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)
    resized = cv2.resize(pixels, (1024, 512)) if v1c else Image.fromarray(pixels).resize((1024, 512), Image.BICUBIC)
    for pipeline in (model.cfg.test_pipeline, model.cfg.test_dataloader.dataset.pipeline):
        assert np.array_equal(Compose(pipeline[1:2])(dict(img=pixels))['img'], resized)
    for path in (checkpoint, tmp_path / 'published.pth'):
        path.unlink()


def test_convert_accepts_coco_backbone_only_with_coco_origin(networks, tmp_path):
    weights = networks[0][0]
    torch.save(
        {f'Scale.{key}': value for key, value in (weights | make_head_weights(LAYER5, 2048, 21)).items()},
        tmp_path / 'a.pth',
    )
    for origin, message in ((None, 'Name the code base'), ('advent', "not in advent's layout"), ('bdl', '21 outputs')):
        with pytest.raises(InputError, match=message):
            convert(tmp_path / 'a.pth', tmp_path / 'out', origin)
    [path] = convert(tmp_path / 'a.pth', tmp_path / 'out', 'coco')
    config = read_config(CONFIGS / '_base_/models/deeplabv2_r101.py').model.backbone
    config.init_cfg.checkpoint = str(path)
    backbone = MODELS.build(config)
    backbone.init_weights()
    assert all(backbone.state_dict()[key].equal(value) for key, value in weights.items())
