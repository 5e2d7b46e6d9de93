"""Logits are downsampled if they would exceed the memory limit at the image's size."""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from geo import read_mask
from support import build_random_model, make_tiny_model_config, write_modified_config

from mmseg_osuda import adapt, label, predict
from mmseg_osuda.models.layers.logits import build_image_metas, compute_bounded_output
from mmseg_osuda.ops.resizing import compute_output_size


def test_compute_output_size_uses_integer_divisor():
    assert compute_output_size((1024, 2048), 19, 40e6) == (1024, 2048)
    assert compute_output_size((1024, 2048), 150, 40e6) == (342, 683)


@pytest.mark.parametrize('test_cfg', [dict(mode='whole'), dict(mode='slide', crop_size=(64, 64), stride=(40, 48))])
def test_bounded_output_equals_downsampled_full_output(test_cfg):
    model, image = build_random_model(make_tiny_model_config(test_cfg=test_cfg)).eval(), torch.randn(1, 3, 128, 160)
    with torch.no_grad():
        full, half = model.inference(image, build_image_metas(image)), compute_bounded_output(model, image, 5 * 64 * 80)
    torch.testing.assert_close(half, torch.nn.functional.avg_pool2d(full, 2), atol=1e-4, rtol=1e-4)


def test_commands_support_downsampled_logits(user_config, source, data, encoder, tmp_path):
    padding = {'model.data_preprocessor.test_cfg': dict(size_divisor=28)}
    model = write_modified_config(user_config, tmp_path / 'config.py', **padding), source, data / 'day/images'

    def run_commands(name):
        mask_paths = (
            predict(*model, tmp_path / f'{name}1'),
            predict(*model, tmp_path / f'{name}2', adapt=True),
            label(*model, tmp_path / f'{name}3', encoder='none'),
        )
        return np.array([list(map(read_mask, paths)) for paths in mask_paths])

    full = run_commands('full')
    training_modules = [
        'datasets.target_images',
        'pseudo_labels.teacher',
        'inference.batch_predictor',
        'models.adapters.self_training',
    ]
    names = [f'{name}.MAX_TRAINING_VALUES' for name in training_modules] + [
        f'{name}.MAX_PREDICTION_VALUES' for name in ('inference.batch_predictor', 'models.adapters.two_view')
    ]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch(f'mmseg_osuda.{name}', 8000))
        agreement = (run_commands('reduced') == full).mean((1, 2, 3))
        result = adapt(*model, tmp_path / 'run', encoder=encoder, max_iters=2)
    assert (agreement > 0.95).all()
    assert (agreement < 1).all()
    assert result.summary['iterations'] == 2
    assert read_mask(tmp_path / 'run/work/pseudo_labels/000000.png').shape == (
        48,
        64,
    )
