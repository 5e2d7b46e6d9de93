"""``adapt --method norm-update``."""

from unittest import mock

import cv2
import pytest
import torch
import torch.nn.functional as F
from support import (
    MEAN,
    STD,
    make_layer_norm_model_config,
    make_tiny_model_config,
    save_random_checkpoint,
    write_modified_config,
)

from mmseg_osuda import InputError, adapt
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint


@pytest.mark.parametrize('prior, resume', [(0.0, False), (0.25, True)])
def test_norm_update_applies_eq_1_to_source_statistics(prior, resume, user_config, source, data, tmp_path):
    arguments = user_config, source, data / 'night/images', tmp_path
    options = {'default_hooks.norm_update.amp': False} | ({'default_hooks.norm_update.prior': prior} if prior else {})
    with mock.patch('mmseg_osuda.apis.adapt.find_encoder', side_effect=AssertionError):
        if resume:
            adapt(*arguments, method='norm-update', options=options, config_only=True)
        result = adapt(*arguments, method='norm-update', options=options, resume=resume)
    before, after = read_checkpoint(source).weights, torch.load(result.model, weights_only=True)['state_dict']
    assert list(before) == list(after)
    assert [key for key in before if not before[key].equal(after[key])] == [key for key in before if 'running_' in key]
    assert (result.summary['iterations'], result.summary['encoder']) == (0, None)
    assert result.report.is_file()

    images = [cv2.resize(cv2.imread(str(path)), (64, 48))[..., ::-1].copy() for path in arguments[2].iterdir()]
    inputs = (torch.stack(list(map(torch.from_numpy, images))) - torch.tensor(MEAN)) / torch.tensor(STD)
    features = F.conv2d(inputs.movedim(3, 1), before['backbone.conv1.weight'], stride=2, padding=3)
    for name, target in dict(mean=features.mean((0, 2, 3)), var=features.var((0, 2, 3))).items():
        key = f'backbone.bn1.running_{name}'
        torch.testing.assert_close(after[key], prior * before[key] + (1 - prior) * target, rtol=1e-4, atol=1e-4)


def test_norm_update_ignores_training_components_of_config(user_config, source, data, tmp_path):
    changes = {'backbone.type': 'StyleMixResNet', 'decode_head.loss_decode': dict(type='PPMWeightedCrossEntropyLoss')}
    config = write_modified_config(user_config, tmp_path / 'a.py', model=make_tiny_model_config(**changes))
    result = adapt(config, source, data / 'night/images', tmp_path / 'out', method='norm-update')
    key = 'backbone.bn1.running_mean'
    assert not read_checkpoint(result.model).weights[key].equal(read_checkpoint(source).weights[key])


def test_norm_update_rejects_max_iters_and_models_without_norm_statistics(user_config, source, data, tmp_path):
    paths = data / 'night/images', tmp_path / 'out'
    with pytest.raises(InputError, match='Omit --max-iters'):
        adapt(user_config, source, *paths, method='norm-update', max_iters=5)
    config = write_modified_config(
        user_config, tmp_path / 'a.py', model=dict(make_layer_norm_model_config(), _delete_=True)
    )
    checkpoint = save_random_checkpoint(tmp_path / 'a.pth', make_layer_norm_model_config())
    with pytest.raises(InputError, match='would change nothing'):
        adapt(config, checkpoint, *paths, method='norm-update')
    assert not (tmp_path / 'out').exists()
