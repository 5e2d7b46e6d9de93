"""Importing the plugin, or calling it, has no side effects on the calling process."""

import multiprocessing
import random
import sys

import cv2
import numpy as np
import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import RUNNERS, DefaultScope
from mmengine.runner import CheckpointLoader, Runner
from support import (
    CONFIGS,
    assert_same_weights,
    make_one_shot_config,
    make_run_config,
    make_tiny_model_config,
    run_command,
    run_training,
    write_modified_config,
)

from mmseg_osuda import adapt, evaluate, label, predict
from mmseg_osuda.engine.runner import AdaptationRunner
from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely, read_checkpoint

IMPORT_COMPARISON_SCRIPT = """
import datetime, pathlib, sys
import mmseg.apis, PIL.Image, torch
from mmengine import Config, ConfigDict, registry
from mmengine.config import config, utils
from mmengine.dist import utils as dist_utils
from mmengine.runner import CheckpointLoader, Runner, loops, runner
from mmseg.registry import OPTIM_WRAPPERS

directory = pathlib.Path(sys.argv[1])
meta = dict(directory=directory, day=datetime.date(2020, 1, 2), settings=ConfigDict(a=1))
torch.save(dict(state_dict={}, meta=meta), directory / 'other.pth')

def get_result_or_error_type(function):
    try:
        return function()
    except Exception as error:
        return type(error)

def capture_state(name):
    cfg = Config.fromfile(directory / 'config.py')
    cfg.work_dir = str(directory / name)
    cfg.visualizer.name = cfg.experiment_name = name
    stock = Runner.from_cfg(cfg)
    stock.train()
    owners = Runner, runner, dist_utils, config, loops._InfiniteDataloaderIterator
    return dict(
        runner=type(stock),
        hooks=[type(hook) for hook in stock.hooks],
        loaded=get_result_or_error_type(lambda: CheckpointLoader.load_checkpoint(str(directory / 'other.pth'))['meta']),
        loader=CheckpointLoader._schemes[''],
        amp=OPTIM_WRAPPERS.get('AmpOptimWrapper'),
        pixels=PIL.Image.MAX_IMAGE_PIXELS,
        packages=dict(utils.MODULE2PACKAGE),
        code=[{k: v for k, v in vars(owner).items() if k != 'from_cfg' and callable(v)} for owner in owners],
    )

before = capture_state('before')
import mmseg_osuda
after = capture_state('after')
assert before == after, [key for key in before if before[key] != after[key]]
"""


@pytest.mark.slow
def test_import_does_not_change_stock_training_or_loading(user_config, data, tmp_path):
    write_modified_config(
        user_config, tmp_path / 'config.py', **{'train_dataloader.dataset.data_root': str(data / 'day')}
    )
    run_command(sys.executable, '-c', IMPORT_COMPARISON_SCRIPT, tmp_path)
    assert_same_weights(*(read_checkpoint(tmp_path / name / 'iter_2.pth').weights for name in ('before', 'after')))


@pytest.mark.parametrize('command', ['adapt', 'label', 'predict', 'evaluate'])
def test_command_preserves_global_state(command, user_config, source, data, tmp_path):
    def get_global_state():
        rng_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        current = [cls.get_current_instance() for cls in (MMLogger, MessageHub, DefaultScope)]
        settings = multiprocessing.get_start_method(True), cv2.getNumThreads(), torch.backends.cudnn.benchmark
        return rng_states, current, settings, CheckpointLoader._schemes[''], list(sys.path)

    arguments = user_config, source, data / 'night' / 'images'
    calls = dict(
        adapt=lambda: adapt(*arguments, tmp_path, encoder='none', max_iters=1),
        label=lambda: label(*arguments, tmp_path, encoder='none'),
        predict=lambda: predict(*arguments, tmp_path),
        evaluate=lambda: evaluate(*arguments, data / 'night' / 'labels'),
    )
    torch.backends.cudnn.benchmark = False
    before = get_global_state()
    calls[command]()
    assert get_global_state() == before


def test_runner_from_cfg_dispatches_only_plugin_configs(user_config, data, source, tmp_path):
    def get_runner_class(config, *removed_keys):
        for key in removed_keys:
            (config.default_hooks if key == 'strict_load' else config).pop(key)
        return type(Runner.from_cfg(config))

    def make_stock_model_config():
        return make_run_config(data, tmp_path, make_tiny_model_config())

    adapter_config = make_one_shot_config(data, tmp_path, source)
    assert get_runner_class(adapter_config, 'runner_type', 'strict_load') is AdaptationRunner
    assert get_runner_class(make_stock_model_config(), 'strict_load') is AdaptationRunner
    assert get_runner_class(make_stock_model_config(), 'runner_type') is AdaptationRunner
    assert get_runner_class(make_stock_model_config(), 'runner_type', 'strict_load') is Runner


def test_adapter_trains_with_custom_runner(data, source, tmp_path):
    @RUNNERS.register_module(force=True)
    class CustomRunner(Runner):
        def train(self):
            self.is_train_called = True
            return super().train()

    runner = RUNNERS.build(make_one_shot_config(data, tmp_path, source, runner_type='CustomRunner'))
    runner.train()
    assert runner.is_train_called
    assert load_checkpoint_safely(tmp_path / 'iter_2.pth')['osuda']['step'] == 2


@pytest.mark.parametrize('config_key', ['load_from', 'init_cfg', 'resume'])
def test_runner_executes_no_code_from_checkpoint(config_key, data, source, tmp_path):
    marker = tmp_path / 'ran'

    class MkdirOnUnpickle:
        def __reduce__(self):
            return type(marker).mkdir, (marker,)

    config = make_one_shot_config(data, tmp_path / 'work', source, resume=True)
    run_training(config)
    checkpoint = load_checkpoint_safely(tmp_path / 'work' / 'iter_2.pth')
    checkpoint['meta'].update(extra=MkdirOnUnpickle(), config=f'__import__("os").mkdir({str(marker)!r})')
    torch.save(checkpoint, path := tmp_path / ('work/iter_2.pth' if config_key == 'resume' else 'other.pth'))
    if config_key == 'load_from':
        config = make_one_shot_config(data, tmp_path / 'next', path)
    if config_key == 'init_cfg':
        init_cfg = dict(type='Pretrained', checkpoint=str(path), prefix='backbone.')
        config = make_run_config(data, tmp_path / 'next', make_tiny_model_config(**{'backbone.init_cfg': init_cfg}))
    assert run_training(config).iter == 2
    assert not marker.exists()


def test_load_from_accepts_wrapped_checkpoint(data, source, tmp_path):
    weights = read_checkpoint(source).weights
    torch.save(dict(module={f'_orig_mod.{key}': value for key, value in weights.items()}), tmp_path / 'wrapped.pth')
    runner = run_training(
        make_one_shot_config(data, tmp_path / 'run', tmp_path / 'wrapped.pth', **{'optim_wrapper.optimizer.lr': 0.0})
    )
    assert runner.model.backbone.conv1.weight.cpu().equal(weights['backbone.conv1.weight'])


@pytest.mark.slow
def test_mmseg_base_resolves_in_read_config_and_after_plugin_base(tmp_path):
    base = 'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py'
    (tmp_path / 'plain.py').write_text(f'_base_ = {base!r}')
    (tmp_path / 'with_plugin.py').write_text(f'_base_ = {[str(CONFIGS / "_base_" / "plugin.py"), base]!r}')
    program = (
        'import sys; from mmengine import Config; from mmseg_osuda.io.config_files import read_config;'
        'print(read_config(sys.argv[1]).model.type, Config.fromfile(sys.argv[2]).model.type)'
    )
    process = run_command(sys.executable, '-c', program, tmp_path / 'plain.py', tmp_path / 'with_plugin.py')
    assert process.stdout.endswith('EncoderDecoder EncoderDecoder\n')
