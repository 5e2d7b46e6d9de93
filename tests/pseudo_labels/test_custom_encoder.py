"""An encoder that a user's config defines."""

import json
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from refiner_helpers import generate_labels
from support import ALWAYS_TRAIN, make_self_training_config, write_modified_config

from mmseg_osuda import InputError, adapt, label
from mmseg_osuda.pseudo_labels.encoders.base_encoder import BaseEncoder
from mmseg_osuda.pseudo_labels.encoders.feature_extractor import FeatureExtractor

ENCODER_MODULE = """
import torch.nn.functional as F
from mmseg.registry import MODELS

from mmseg_osuda.pseudo_labels.encoders import BaseEncoder

built, inputs = [], []


@MODELS.register_module(force=True)
class MeanColourEncoder(BaseEncoder):
    patch_size, mean, std = 3, (0, 0, 0), (255, 255, 255)

    def __init__(self, stride=3):
        super().__init__()
        self.stride = stride
        built.append(self)

    def compute_grid(self, image_size, label_pixels):
        return 24, 32

    def forward(self, images):
        inputs.append(images)
        return F.avg_pool2d(images, self.stride)
"""


@pytest.fixture
def custom_config(user_config, tmp_path):
    (tmp_path / 'my_encoder.py').write_text(ENCODER_MODULE)
    yield write_modified_config(user_config, tmp_path / 'model.py', custom_imports=dict(imports=['my_encoder']))
    sys.modules.pop('my_encoder', None)


@pytest.mark.parametrize('command', [label, partial(adapt, max_iters=1)], ids=['label', 'adapt'])
def test_custom_encoder_is_built_once_with_its_grid_and_normalisation(command, custom_config, source, data, tmp_path):
    options = {'model.refiner.encoder': dict(type='MeanColourEncoder')} | ALWAYS_TRAIN
    answers = dict(format=1, points=[dict(image='000.png', x=x, y=1, **{'class': 'sky'}) for x in (1, 50)])
    (tmp_path / 'answers.json').write_text(json.dumps(answers))  # So that a second refiner asks for the encoder.
    with mock.patch('mmseg_osuda.pseudo_labels.encoders.hub._download_encoder', side_effect=AssertionError):
        command(
            custom_config,
            source,
            data / 'day/images',
            tmp_path / 'out',
            options=options,
            answers=tmp_path / 'answers.json',
        )
    module = sys.modules['my_encoder']
    assert len(module.built) == 1
    assert {images.shape[1:] for images in module.inputs} == {(3, 72, 96)}
    assert max(map(len, module.inputs)) > 1
    expected = np.array(Image.open(data / 'day/images/000.png')).mean((0, 1)) / 255
    np.testing.assert_allclose(module.inputs[0][0].mean((1, 2)).cpu(), expected, atol=0.005)


def test_encoder_with_the_wrong_stride_is_refused(custom_config, source, data, tmp_path):
    options = {'model.refiner.encoder': dict(type='MeanColourEncoder', stride=2)} | ALWAYS_TRAIN
    with pytest.raises(InputError, match='set patch_size'):
        label(custom_config, source, data / 'day/images', tmp_path / 'out', options=options)


def test_encoder_of_another_base_class_is_refused():
    with pytest.raises(InputError, match='subclass of BaseEncoder'):
        FeatureExtractor(dict(type=torch.nn.Identity), torch.device('cpu'), amp=False)


class PoolingEncoder(BaseEncoder):
    patch_size, revision = 2, 'v1'

    def __init__(self, pool='avg'):
        super().__init__()
        self.pool = dict(avg=F.avg_pool2d, max=F.max_pool2d)[pool]

    def forward(self, images):
        return self.pool(images, 2)


def test_feature_cache_distinguishes_the_encoder_arguments():
    image = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    average, maximum = (
        FeatureExtractor(dict(type=PoolingEncoder, pool=pool), torch.device('cpu'), amp=False).extract([image], (4, 4))
        for pool in ('avg', 'max')
    )
    assert (maximum > average).all()


def test_new_encoder_revision_regenerates_the_labels(data, source, tmp_path, monkeypatch):
    refiner = dict(type='FeatureProbeRefiner', encoder=dict(type=PoolingEncoder), fit_images=2)
    config, times = make_self_training_config(data, tmp_path, source, **{'model.refiner': refiner}), []
    for revision in ('v1', 'v1', 'v2'):
        monkeypatch.setattr(PoolingEncoder, 'revision', revision)
        times.append(min(path.stat().st_mtime_ns for path in generate_labels(config).files.values()))
    assert times[0] == times[1] < times[2]
