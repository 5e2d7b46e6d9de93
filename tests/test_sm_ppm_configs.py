"""Compares SM-PPM's benchmark configs with a reference implementation of the authors' settings."""

import copy

import miniatures
import numpy as np
import pytest
import reference_equations
import torch
import torch.nn.functional as F
from mmengine.optim import build_optim_wrapper
from mmengine.structures import PixelData
from mmseg.registry import DATASETS
from mmseg.structures import SegDataSample
from PIL import Image
from support import CONFIGS, build_random_model

from mmseg_osuda.io.config_files import read_config

CITYSCAPES_TARGET = 'data/cityscapes/leftImg8bit/train/aachen/aachen_000000_000019_leftImg8bit.png'
DARK_ZURICH_TARGET = 'data/dark_zurich/rgb_anon/train/night/GOPR0351/GOPR0356_frame_000321_rgb_anon.png'
SOURCE_SIZES = {
    'gta5-cityscapes': (1280, 720),
    'gta5-cityscapes_no-source-model': (1280, 720),
    'synthia-cityscapes': (1280, 760),
    'cityscapes-dark-zurich': (1024, 512),
}


@pytest.fixture
def config(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for dataset_name in ('gta5', 'synthia', 'cityscapes', 'dark_zurich'):
        miniatures.WRITERS[dataset_name](tmp_path / 'data' / dataset_name)
    return read_config(CONFIGS / f'osuda/one_shot/sm-ppm_deeplabv2_r101_{name}.py')


def to_bgr_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).flip(0)


@pytest.mark.parametrize('name', SOURCE_SIZES)
def test_pipeline_resize_matches_pillow(name, config):
    source, test = (DATASETS.build(config[f'{loop}_dataloader'].dataset)[0] for loop in ('train', 'test'))
    for sample, size in ((source, SOURCE_SIZES[name]), (test, (1024, 512))):
        with Image.open(sample['data_samples'].img_path) as image:
            assert sample['inputs'].equal(to_bgr_tensor(image.resize(size, Image.BICUBIC)))
    label = Image.fromarray(miniatures.make_stripes([*range(19), 255])).resize(SOURCE_SIZES[name], Image.NEAREST)
    assert np.array_equal(source['data_samples'].gt_sem_seg.data[0], label)
    assert test['data_samples'].gt_sem_seg.shape == (20, 40)


@pytest.mark.parametrize('name', [name for name in SOURCE_SIZES if 'no-source' not in name])
def test_first_optimizer_step_matches_reference(name, config):
    """Style mixing is disabled: it is random, and is tested separately."""
    config.model.style_mix = dict(stages=[])
    config.model.segmentor.backbone.update(depth=18, stem_channels=4, base_channels=4, init_cfg=None)
    config.model.segmentor.decode_head.in_channels = 32
    adapter = build_random_model(config.model, 0).train()
    reference = build_random_model(config.model.segmentor, 0).train()
    reference.load_state_dict(adapter.state_dict())
    before = copy.deepcopy(reference.state_dict())
    torch.manual_seed(0)
    image, labels = 50 * torch.randn(1, 3, 16, 24), torch.randint(19, (1, 16, 24))
    labels[:, 4:] = 255
    optimizer = build_optim_wrapper(adapter, dict(config.optim_wrapper, type='OptimWrapper'))
    sample = SegDataSample(gt_sem_seg=PixelData(data=labels))
    optimizer.update_params(adapter.loss(image, [sample])['loss_ppm'])

    def resize(x, size):
        return F.interpolate(x, size, mode='bilinear', align_corners=True)

    path = DARK_ZURICH_TARGET if 'zurich' in name else CITYSCAPES_TARGET
    with Image.open(path) as target, torch.no_grad():
        centred = to_bgr_tensor(target) - torch.tensor([104.00698793, 116.66876762, 122.67891434]).view(3, 1, 1)
        prototypes = reference_equations.compute_reference_prototypes(
            resize(reference.backbone(centred[None])[-1], (128, 256))[0], 32
        )
    features = reference.backbone(image)
    confidence = resize(reference_equations.compute_reference_confidence(features[-1], prototypes)[:, None], (16, 24))[
        :, 0
    ]
    reference_equations.compute_reference_ppm_loss(
        resize(reference.decode_head(features), (16, 24)), labels, confidence, alpha=1
    ).backward()

    after = adapter.state_dict()
    for key, weight in reference.named_parameters():
        if weight.dim() == 4:
            expected_update = 3 * 2.5e-5 * (weight.grad + 5e-4 * weight.detach())
            assert (before[key] - after[key] - expected_update).norm() < 0.01 * expected_update.norm(), key
        elif key.startswith('backbone'):
            assert after[key].equal(before[key]), key
    for key, statistic in reference.named_buffers():
        if 'running' in key:
            torch.testing.assert_close(after[key], statistic, rtol=1e-3, atol=1e-3)
