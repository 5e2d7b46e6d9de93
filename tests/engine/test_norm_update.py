import shutil

import cv2
import pytest
import torch
import torch.nn.functional as F
from mmengine.runner import Runner
from support import (
    MEAN,
    STD,
    build_random_model,
    make_layer_norm_model_config,
    make_run_config,
    make_tiny_model_config,
    run_training,
)
from torch import nn

from mmseg_osuda import InputError
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.pseudo_labels.norm_update import update_statistics


@pytest.mark.parametrize(
    'layer_class', [nn.BatchNorm2d, nn.SyncBatchNorm, lambda size: nn.InstanceNorm2d(size, track_running_stats=True)]
)
@pytest.mark.parametrize('prior', [0.0, 0.3])
def test_eq_1_over_a_dataset_matches_reference(layer_class, prior, data):
    """Two layers: the second sees each image as Eq. 1 normalises it."""
    model = nn.Sequential(layer_class(3), nn.ReLU(), layer_class(3)).double()
    images = TargetImages([data / 'day' / 'images', data / 'night' / 'images'])
    pixels = [images[index].inputs.flatten(1).double() for index in range(len(images))]
    hidden = []
    for x in pixels:
        mean, variance = (1 - prior) * x.mean(1), prior + (1 - prior) * x.var(1, unbiased=False)
        hidden.append(((x - mean[:, None]) / (variance[:, None] + 1e-5).sqrt()).relu())
    assert update_statistics(model, lambda x: model(x.double()), images, prior, amp=False) == 2
    for layer, values in ((model[0], torch.cat(pixels, 1)), (model[2], torch.cat(hidden, 1))):
        torch.testing.assert_close(layer.running_mean, (1 - prior) * values.mean(1))
        torch.testing.assert_close(layer.running_var, prior + (1 - prior) * values.var(1))
    assert model.training
    assert model[0].training


def compute_first_layer_mean(source, directory):
    images = [cv2.resize(cv2.imread(str(path)), (64, 48))[..., ::-1].copy() for path in directory.iterdir()]
    x = ((torch.stack(list(map(torch.from_numpy, images))) - torch.tensor(MEAN)) / torch.tensor(STD)).movedim(3, 1)
    return F.conv2d(x, read_checkpoint(source).weights['backbone.conv1.weight'], stride=2, padding=3).mean((0, 2, 3))


def test_hook_updates_before_testing(data, source, tmp_path):
    config = make_run_config(data, tmp_path, make_tiny_model_config(), load_from=str(source))
    before = Runner.from_cfg(config).test()['mIoU']
    config.custom_hooks = [dict(type='NormStatUpdateHook', amp=False)]
    runner = Runner.from_cfg(config)
    assert runner.test()['mIoU'] > before + 10
    torch.testing.assert_close(
        runner.model.backbone.bn1.running_mean.cpu(), compute_first_layer_mean(source, data / 'night/images')
    )


def test_hook_before_training_reads_no_label(own_data, source, tmp_path):
    shutil.rmtree(own_data / 'night' / 'labels')
    hook = dict(type='NormStatUpdateHook', images=str(own_data / 'night' / 'images'), amp=False)
    frozen = make_tiny_model_config(**{'backbone.norm_eval': True})
    runner = run_training(make_run_config(own_data, tmp_path, frozen, load_from=str(source), custom_hooks=[hook]))
    expected = compute_first_layer_mean(source, own_data / 'night' / 'images')
    torch.testing.assert_close(runner.model.backbone.bn1.running_mean.cpu(), expected)


def test_pooled_maps_are_updated_from_the_variance_between_images(data):
    model = build_random_model(make_tiny_model_config(**{'decode_head.type': 'PSPHead'})).eval()
    layer = model.decode_head.psp_modules[0][1].bn
    before = layer.running_var.clone()
    for directory, changes in (('night', False), ('day', True)):  # Five images are too few, and eight enough.
        update_statistics(model, lambda x: model(x.float()), TargetImages(data / directory / 'images'), 0.0, False, 0)
        assert layer.running_var.equal(before) != changes
        assert (layer.running_var > 0).all()


def test_hook_refuses_a_model_without_statistics(data, tmp_path):
    config = make_run_config(
        data, tmp_path, make_layer_norm_model_config(), custom_hooks=[dict(type='NormStatUpdateHook')]
    )
    with pytest.raises(InputError, match='stores no norm statistics'):
        Runner.from_cfg(config).test()
