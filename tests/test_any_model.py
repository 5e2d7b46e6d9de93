"""Tests every method on every type of MMSeg architecture. docs/configs.md lists these models."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from PIL import Image
from stock_models import MODELS, make_stock_config
from support import (
    HALVE,
    LABEL,
    LOAD,
    PACK,
    assert_same_weights,
    build_random_model,
    make_dataset_config,
    make_mean_teacher_config,
    make_one_shot_config,
    make_self_training_config,
    make_tiny_model_config,
    run_training,
    save_random_checkpoint,
)

from mmseg_osuda import adapt, predict
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import write_config


@pytest.fixture(scope='module', params=MODELS)
def source_model(request, data, tmp_path_factory):
    """A stock config, a checkpoint for it, and the day scenes labelled as that config expects."""
    init_default_scope('mmseg')
    config, classes = make_stock_config(request.param)
    directory = tmp_path_factory.mktemp('stock')
    write_config(directory / 'config.py', config)
    (directory / 'labels').mkdir()
    (directory / 'images').symlink_to(data / 'day' / 'images')
    reduce_zero_label = 'ADE' in config.dataset_type
    for file in (data / 'day' / 'labels').iterdir():
        label = np.array(Image.open(file))
        Image.fromarray(label % len(classes) + np.uint8(reduce_zero_label)).save(directory / 'labels' / file.name)
    dataset = make_dataset_config(directory, [LOAD, LABEL, HALVE, PACK], reduce_zero_label=reduce_zero_label)
    return SimpleNamespace(
        directory=directory,
        files=(directory / 'config.py', save_random_checkpoint(directory / 'model.pth', config.model, classes)),
        model=config.model,
        dataset=dict(dataset, metainfo=dict(classes=classes)),
        classes=classes,
    )


def assert_trained(source_model, checkpoint):
    """Assert that ``checkpoint`` loads into the stock model, and that its earliest layers were updated."""
    before, after = read_checkpoint(source_model.files[1]).weights, read_checkpoint(checkpoint).weights
    model = build_random_model(source_model.model)
    model.load_state_dict(after, strict=True)
    assert all(value.isfinite().all() for value in after.values())
    for module_name in ('backbone', 'decode_head'):
        weights = [name for name, value in getattr(model, module_name).named_parameters(module_name) if value.dim() > 1]
        assert any(not after[name].equal(before[name]) for name in weights[:4]), module_name


def train_at_batch_size_one(source_model, config):
    config.model.segmentor, config.train_dataloader.batch_size = source_model.model, 1
    runner = run_training(config)
    assert 0 < runner.message_hub.get_scalar('train/loss').current() < math.inf
    assert_trained(source_model, f'{config.work_dir}/iter_2.pth')


def test_one_shot_adapter_trains_model(source_model, data, tmp_path):
    config = make_one_shot_config(data, tmp_path, source_model.files[1])
    config.train_dataloader.dataset = source_model.dataset
    train_at_batch_size_one(source_model, config)


@pytest.mark.slow
def test_mean_teacher_adapter_trains_model(source_model, data, tmp_path):
    config = make_mean_teacher_config(data, tmp_path, source_model.files[1])
    config.train_dataloader.dataset.labelled = source_model.dataset
    config.train_dataloader.dataset.metainfo = dict(classes=source_model.classes)
    train_at_batch_size_one(source_model, config)


@pytest.mark.parametrize('source_count', [1, 2])
def test_self_training_adapter_trains_model(source_model, source_count, data, tmp_path):
    config = make_self_training_config(data, tmp_path, source_model.files[1])
    config.train_dataloader.dataset.metainfo = dict(classes=source_model.classes)
    if source_count == 2:
        second_source = dict(
            model=make_tiny_model_config(),
            checkpoint=save_random_checkpoint(tmp_path / 'other.pth', make_tiny_model_config()),
        )
        config.model.sources = [dict(model=source_model.model, checkpoint=source_model.files[1]), second_source]
    train_at_batch_size_one(source_model, config)


@pytest.mark.parametrize(
    'adapter', ['TestTimeAdapter', 'TwoViewAdapter', pytest.param('CoTTAAdapter', marks=pytest.mark.slow)]
)
def test_test_time_adapter_changes_logits_and_restores_weights(source_model, adapter):
    weights, image = read_checkpoint(source_model.files[1]).weights, torch.randn(1, 3, 64, 96)
    outputs = []
    options = dict(scales=(1, 2), size_multiple=32) if adapter == 'CoTTAAdapter' else {}
    for config in (source_model.model, dict(type=adapter, segmentor=source_model.model, amp=False, **options)):
        model = revert_sync_batchnorm(build_random_model(config)).eval()
        model.load_state_dict(weights)
        with torch.no_grad():
            outputs.append(model.predict(image)[0].seg_logits.data)
        assert_same_weights(model.state_dict(), weights)
    assert outputs[1].isfinite().all()
    assert outputs[0].shape == outputs[1].shape
    assert (outputs[0] - outputs[1]).abs().max() > 1e-5


@pytest.mark.slow
def test_adapt_and_predict_support_model(source_model, encoder, tmp_path):
    images, labels = source_model.directory / 'images', source_model.directory / 'labels'
    arguments = dict(source_images=images, source_labels=labels, encoder=encoder, max_iters=2)
    result = adapt(*source_model.files, images, tmp_path / 'out', **arguments)
    assert result.summary['iterations'] == 2
    assert_trained(source_model, tmp_path / 'out' / 'work' / 'iter_2.pth')
    (mask,) = predict(source_model.files[0], result.model, images / '000.png', tmp_path / 'masks', adapt=True)
    assert Image.open(mask).size == (128, 96)
