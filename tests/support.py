"""Factories for the small models, configs and training runs that tests use."""

import copy
import os
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from mmengine.config import Config, ConfigDict
from mmengine.runner import Runner
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / 'configs'
REAL_DATA = Path(os.environ.get('OSUDA_TEST_DATA', ROOT.parent / 'shared' / 'data'))
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason='the real images are absent; see OSUDA_TEST_DATA')

META = dict(classes=demo_scenes.CLASSES, palette=demo_scenes.PALETTE)
MEAN, STD = [123.0, 116.0, 103.0], [58.0, 57.0, 59.0]
LOAD, LABEL, PACK = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), dict(type='PackSegInputs')
HALVE = dict(type='Resize', scale=(64, 48), keep_ratio=True)
TEST_PIPELINE = [LOAD, HALVE, LABEL, PACK]
# For a run on the source domain, which would otherwise stop early.
ALWAYS_TRAIN = {'model.labelling.only_refined': False}


UNET = dict(_delete_=True, type='UNet', base_channels=4, num_stages=3, strides=(1, 1, 1), downsamples=(True, True))
UNET.update(enc_num_convs=(1, 1, 1), dec_num_convs=(1, 1), enc_dilations=(1, 1, 1), dec_dilations=(1, 1))


def make_tiny_model_config(num_classes=5, **changes):
    """Return the config of a stock MMSeg model: a narrow ResNet-18 with an FCN head."""
    model = Config(
        dict(
            type='EncoderDecoder',
            data_preprocessor=dict(type='SegDataPreProcessor', mean=MEAN, std=STD, bgr_to_rgb=True, size_divisor=1),
            backbone=dict(type='ResNet', depth=18, stem_channels=4, base_channels=4, strides=(1, 2, 1, 1)),
            decode_head=dict(type='FCNHead', in_channels=32, channels=8, num_classes=num_classes, dropout_ratio=0),
            test_cfg=dict(mode='whole'),
        )
    )
    model.merge_from_dict({'decode_head.norm_cfg': dict(type='BN'), **copy.deepcopy(changes)})
    return ConfigDict(model.to_dict())


def make_layer_norm_model_config():
    """Return the config of a narrow SegFormer, which has no running statistics."""
    backbone = dict(type='MixVisionTransformer', embed_dims=4, num_layers=[1] * 4, num_heads=[1, 1, 2, 2])
    backbone.update(sr_ratios=[2, 1, 1, 1], _delete_=True)
    return make_tiny_model_config(**{'backbone': backbone, 'decode_head.in_channels': 8, 'decode_head.norm_cfg': None})


def make_ensemble_config(*checkpoints):
    sources = [dict(model=make_tiny_model_config(), checkpoint=str(path)) for path in checkpoints]
    return dict(
        type='EncoderDecoder',
        data_preprocessor=dict(type='SegDataPreProcessor'),
        backbone=dict(type='PassThroughBackbone'),
        decode_head=dict(type='EntropyFusionHead', sources=sources, classes=demo_scenes.CLASSES),
        test_cfg=dict(mode='whole'),
    )


def build_random_model(config, seed=0):
    """Build the model with random weights and norm statistics, so that no layer is an identity."""
    torch.manual_seed(seed)
    model = MODELS.build(copy.deepcopy(ConfigDict(config)))
    for layer in model.modules():
        if getattr(layer, 'running_var', None) is not None:
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.5, 1.5)
            if layer.weight is not None:
                layer.weight.data.uniform_(0.5, 1.5)
                layer.bias.data.normal_(0, 0.2)
    return model


def save_random_checkpoint(path, config, classes=demo_scenes.CLASSES, seed=0):
    save_inference_checkpoint(path, build_random_model(config, seed).state_dict(), dict(classes=classes))
    return str(path)


def make_data_samples(labels):
    shape = tuple(labels.shape[1:])
    metainfo = dict(img_shape=shape, ori_shape=shape)
    return [SegDataSample(metainfo=metainfo, gt_sem_seg=PixelData(data=label[None])) for label in labels]


def make_random_batch(size=2, height=32, width=48, classes=5, dtype=torch.float32):
    labels = torch.randint(classes, (size, height, width))
    labels[:, :3] = 255
    return torch.randn(size, 3, height, width, dtype=dtype), labels


def make_dataset_config(root, pipeline, **overrides):
    prefix = dict(img_path='images', seg_map_path='labels')
    dataset = dict(type='BaseSegDataset', data_root=str(root), data_prefix=prefix, img_suffix='.png', metainfo=META)
    return dict(dataset, pipeline=pipeline, **overrides)


def make_run_config(data, work_dir, model, dataset=None, max_iters=2, **changes):
    """Return a float32 config that trains on ``dataset`` (default: the day scenes) and tests on the night scenes."""
    config = Config(read_config(CONFIGS / '_base_' / 'default_runtime.py').to_dict())
    config.merge_from_dict(
        dict(
            model=model,
            work_dir=str(work_dir),
            experiment_name=uuid4().hex,
            train_dataloader=dict(
                batch_size=2,
                num_workers=0,
                sampler=dict(type='InfiniteSampler'),
                dataset=dataset or make_dataset_config(data / 'day', [LOAD, LABEL, HALVE, PACK]),
            ),
            train_cfg=dict(type='IterBasedTrainLoop', max_iters=max_iters),
            optim_wrapper=dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0.01, momentum=0.9)),
            test_dataloader=dict(
                batch_size=1,
                num_workers=0,
                sampler=dict(type='DefaultSampler', shuffle=False),
                dataset=make_dataset_config(data / 'night', TEST_PIPELINE),
            ),
            test_pipeline=TEST_PIPELINE,
            test_evaluator=dict(type='ExactIoUMetric'),
            test_cfg=dict(type='TestLoop'),
        )
    )
    config.merge_from_dict(changes)
    return config


def make_one_shot_config(data, work_dir, source, **changes):
    target = str(data / 'night' / 'images' / '000.png')
    model = dict(
        type='OneShotAdapter', segmentor=make_tiny_model_config(), target=target, target_pipeline=TEST_PIPELINE
    )
    return make_run_config(data, work_dir, model, **{'load_from': str(source), **changes})


def make_self_training_config(data, work_dir, source, **changes):
    model = dict(
        type='SelfTrainingAdapter', segmentor=make_tiny_model_config(), student_init='source', labelling=dict(amp=False)
    )
    images = str(data / 'night' / 'images')
    dataset = dict(type='PseudoLabelDataset', images=images, load_pipeline=TEST_PIPELINE, metainfo=META)
    return make_run_config(data, work_dir, model, dataset, **{'load_from': str(source), **changes})


def make_mean_teacher_config(data, work_dir, source, **changes):
    model = dict(type='MeanTeacherAdapter', segmentor=make_tiny_model_config(), masking={})
    dataset = dict(type='DomainPairDataset', images=str(data / 'night/images'), load_pipeline=TEST_PIPELINE)
    dataset.update(metainfo=META, labelled=make_dataset_config(data / 'day', [LOAD, LABEL, HALVE, PACK]))
    return make_run_config(data, work_dir, model, dataset, **{'load_from': str(source), **changes})


def make_labelled_arguments(split, directory):
    """Return `adapt`'s image and label arguments for ``split``, which is 'source' or 'val'."""
    return {f'{split}_images': directory / 'images', f'{split}_labels': directory / 'labels'}


def write_modified_config(user_config, path, **changes):
    config = read_config(user_config)
    config.merge_from_dict(changes)
    write_config(path, config)
    return path


def run_training(config):
    runner = Runner.from_cfg(config)
    runner.train()
    return runner


def assert_same_weights(first, second, **tolerance):
    assert list(first) == list(second)
    torch.testing.assert_close(dict(first), dict(second), **(tolerance or dict(rtol=0, atol=0)))


def run_command(*command, check=True, **kwargs):
    """Run a subprocess with this interpreter first on the PATH, and a free port for gloo."""
    with socket.socket() as free_socket:
        free_socket.bind(('127.0.0.1', 0))
        port = free_socket.getsockname()[1]
    path = f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}'
    env = dict(os.environ, PATH=path, PORT=str(port), GLOO_SOCKET_IFNAME='lo', CUDA_VISIBLE_DEVICES='')
    env.update(kwargs.pop('env', {}))
    process = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=400, **kwargs)
    assert not check or process.returncode == 0, process.stdout[-3000:] + process.stderr[-6000:]
    return process
