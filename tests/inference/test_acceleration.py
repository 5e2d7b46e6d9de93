"""ONNX Runtime replaces torch only where it gives the same masks."""

import os
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from support import ROOT, build_random_model, make_tiny_model_config, run_command

from mmseg_osuda.inference import acceleration
from mmseg_osuda.inference.acceleration import accelerate_predictor
from mmseg_osuda.inference.batch_predictor import BatchPredictor
from mmseg_osuda.inference.onnx_network import is_onnx_runtime_installed
from mmseg_osuda.utils.devices import use_device

pytestmark = pytest.mark.skipif(not is_onnx_runtime_installed(), reason='needs the extra [onnx]')
MANY_IMAGES = 100_000


@pytest.fixture(autouse=True)
def use_cpu_and_ignore_timing(monkeypatch):
    monkeypatch.setattr(acceleration, '_MAX_TIME_RATIO', float('inf'))
    with use_device('cpu'):
        yield


def make_image(seed, size=(64, 96)):
    pixels = np.random.default_rng(seed).integers(0, 60 * (seed % 4 + 1), (size[0] // 8, size[1] // 8, 3), np.uint8)
    return dict(img=pixels.repeat(8, 0).repeat(8, 1), img_path=f'{seed}.png', ori_shape=size, img_shape=size)


def accelerate_model(model, image_count=MANY_IMAGES):
    plain = BatchPredictor(model.eval())
    return plain, accelerate_predictor(plain, range(3), make_image, image_count, allow_bfloat16=False)


@pytest.mark.parametrize(
    'config',
    [
        make_tiny_model_config(),
        make_tiny_model_config(test_cfg=dict(mode='slide', crop_size=(48, 48), stride=(32, 32))),
        dict(type='TwoViewAdapter', segmentor=make_tiny_model_config(), zoom=1, flip=True, amp=False),
    ],
    ids=['whole', 'slide', 'two views'],
)
def test_graph_matches_torch_on_new_images(config):
    plain, accelerated = accelerate_model(build_random_model(config))
    images = [make_image(seed) for seed in (3, 4, 5)]
    expected = [prediction.scores for prediction in plain.predict(images)]
    with mock.patch.object(torch.nn.Conv2d, 'forward', side_effect=AssertionError('torch ran a convolution')):
        scores = [prediction.scores for prediction in accelerated.predict(images)]
    torch.testing.assert_close(scores, expected, rtol=1e-3, atol=1e-3)
    other_size = make_image(6, (32, 48))
    np.testing.assert_array_equal(accelerated(other_size), plain(other_size))


def test_short_run_is_not_exported():
    plain, accelerated = accelerate_model(build_random_model(make_tiny_model_config()), image_count=20)
    assert accelerated is plain


@pytest.mark.parametrize(
    'change_logits',
    [lambda logits: logits.roll(int(logits.abs().sum()) % 4, 1), lambda logits: torch.fft.fft(logits).real],
    ids=['value that tracing takes as a constant', 'unsupported operator'],
)
def test_incorrect_export_falls_back_to_torch(change_logits, capfd):
    model = build_random_model(make_tiny_model_config())
    model.decode_head.conv_seg.register_forward_hook(lambda layer, inputs, logits: change_logits(logits))
    plain, accelerated = accelerate_model(model)
    assert accelerated is plain
    assert 'encode_decode' not in vars(model)
    assert not capfd.readouterr().out


@pytest.mark.slow
def test_onnx_runtime_stores_no_telemetry(tmp_path):
    script = 'from mmseg_osuda.inference.onnx_network import import_onnx_runtime; import_onnx_runtime()'
    (home := tmp_path / 'home').mkdir()
    env = dict(HOME=str(home), TMPDIR=str(home), XDG_CACHE_HOME=str(home), PYTHONPATH=str(ROOT))
    with mock.patch.dict(os.environ):
        os.environ.pop('ORT_DISABLE_TELEMETRY', None)
        run_command(sys.executable, '-c', script, env=env)
    assert not [*home.rglob('Microsoft'), *home.rglob('.ses')]
