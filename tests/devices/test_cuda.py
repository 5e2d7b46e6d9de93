"""Tests that require a real GPU: CUDA kernels, mixed precision and NCCL. `make check-gpu` runs these."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from devices.calls import (
    CALLS,
    ITERATION_COUNT,
    MASK_CALLS,
    TRAINING_CALLS,
    CommandPaths,
    record_convolutions,
    run_on_device,
    run_short_adaptation,
)
from mmengine.device import get_device
from mmengine.runner import IterBasedTrainLoop, Runner
from PIL import Image
from support import ROOT, make_labelled_arguments, make_run_config, make_tiny_model_config, run_command

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config
from mmseg_osuda.utils.precision import has_native_bf16

GPU = get_device()
pytestmark = pytest.mark.skipif(GPU != 'cuda', reason='needs a CUDA device')
needs_bfloat16 = pytest.mark.skipif(not has_native_bf16(GPU), reason='needs a GPU with bfloat16')

# The tiny model has low confidence on many pixels, so rounding changes some predictions.
MIN_AGREEMENT = 0.95

BACKEND_HOOK_SOURCE = """
from pathlib import Path
import torch
from mmengine.hooks import Hook
from mmseg.registry import HOOKS

@HOOKS.register_module()
class SaveBackendHook(Hook):
    def after_train(self, runner):
        device = next(runner.model.module.parameters()).device
        Path(__file__).with_name('backend.txt').write_text(f'{torch.distributed.get_backend()} {device.type}')
"""


@pytest.fixture
def paths(user_config, source, data, encoder, tmp_path):
    return CommandPaths(user_config, source, data, encoder, tmp_path)


def run_on_gpu_and_cpu(name, paths):
    return [run_on_device(device, name, replace(paths, directory=paths.directory / device)) for device in (GPU, 'cpu')]


def get_training_dtype(convolutions):
    return [convolution.dtype for convolution in convolutions if convolution.requires_grad][-1]


@pytest.mark.parametrize('name', [name for name in CALLS if name not in MASK_CALLS])
def test_command_runs_on_gpu(name, paths):
    run_on_device(GPU, name, paths)


@pytest.mark.parametrize('name', MASK_CALLS)
def test_gpu_masks_match_cpu(name, paths):
    on_gpu, on_cpu = (
        np.stack([np.array(Image.open(path)) for path in mask_paths]) for mask_paths in run_on_gpu_and_cpu(name, paths)
    )
    assert np.bincount(on_cpu.ravel()).max() < on_cpu.size, 'single-class masks would agree trivially'
    assert (on_gpu == on_cpu).mean() >= MIN_AGREEMENT


def test_gpu_miou_matches_cpu(paths):
    on_gpu, on_cpu = run_on_gpu_and_cpu('evaluate', paths)
    assert on_gpu.miou == pytest.approx(on_cpu.miou, abs=2)


def test_runner_test_time_adaptation_on_gpu_matches_cpu(data, source, tmp_path):
    scores = []
    for device in (GPU, 'cpu'):
        model = dict(type='TestTimeAdapter', segmentor=make_tiny_model_config())
        config = make_run_config(data, tmp_path / device, model, load_from=str(source))
        with mock.patch('mmengine.device.utils.DEVICE', device), record_convolutions() as convolutions:
            scores.append(Runner.from_cfg(config).test()['mIoU'])
        assert {convolution.device for convolution in convolutions} == {device}
        assert any(convolution.requires_grad for convolution in convolutions)
    assert scores[0] == pytest.approx(scores[1], abs=3)


@needs_bfloat16
@pytest.mark.parametrize('name', ['adapt by source-free', 'adapt by sm-ppm', 'adapt by self-training'])
def test_training_uses_bfloat16(name, paths):
    with record_convolutions() as convolutions:
        TRAINING_CALLS[name](paths)
    assert get_training_dtype(convolutions) == torch.bfloat16


@needs_bfloat16
def test_adapt_trains_model_that_overflows_float16(paths, tmp_path):
    """The first convolution is scaled by 1e6, and the following norm layer cancels the scale."""
    source, gain = read_checkpoint(paths.checkpoint), 1e6
    gains = {'backbone.conv1.weight': gain, 'backbone.bn1.running_mean': gain, 'backbone.bn1.running_var': gain**2}
    weights = source.weights | {key: source.weights[key] * factor for key, factor in gains.items()}
    save_inference_checkpoint(tmp_path / 'large.pth', weights, source.dataset_meta)
    paths = replace(paths, checkpoint=tmp_path / 'large.pth')
    with pytest.raises(InputError, match='diverged'):
        run_short_adaptation(replace(paths, directory=tmp_path / 'float16'), options={'optim_wrapper.dtype': 'float16'})
    run_on_device(GPU, 'adapt by source-free', paths)


@needs_bfloat16
@pytest.mark.parametrize('initial_dtype, resumed_dtype', [('float16', 'bfloat16'), ('bfloat16', 'float16')])
def test_adapt_resumes_with_different_dtype(initial_dtype, resumed_dtype, paths):
    run_iter, iterations = IterBasedTrainLoop.run_iter, []

    def interrupt_once(loop, batch):
        iterations.append(loop.iter)
        if iterations == [0, 1, 2]:
            raise KeyboardInterrupt
        run_iter(loop, batch)

    def adapt_with_dtype(dtype, **kwargs):
        options = {'optim_wrapper.dtype': dtype, 'default_hooks.checkpoint.interval': 2}
        return run_short_adaptation(paths, max_iters=4, options=options, **kwargs)

    with mock.patch.object(IterBasedTrainLoop, 'run_iter', interrupt_once), record_convolutions() as convolutions:
        with pytest.raises(KeyboardInterrupt):
            adapt_with_dtype(initial_dtype)
        assert get_training_dtype(convolutions) == getattr(torch, initial_dtype)
        result = adapt_with_dtype(resumed_dtype, resume=True)
    assert get_training_dtype(convolutions) == getattr(torch, resumed_dtype)
    assert iterations == [0, 1, 2, 2, 3]
    assert result.summary['iterations'] == 4


def test_dist_train_uses_nccl_with_one_rank(paths, tmp_path):
    config = read_config(run_short_adaptation(paths, config_only=True).config)
    (tmp_path / 'backend_hook.py').write_text(BACKEND_HOOK_SOURCE)
    config.custom_imports.imports.append('backend_hook')
    config.custom_hooks = [dict(type='SaveBackendHook')]
    write_config(tmp_path / 'config.py', config)
    env = dict(
        CUDA_VISIBLE_DEVICES=os.environ.get('CUDA_VISIBLE_DEVICES', '0'),
        NCCL_SOCKET_IFNAME='lo',
        PYTHONPATH=os.pathsep.join(filter(None, [str(tmp_path), str(ROOT), os.environ.get('PYTHONPATH')])),
    )
    run_command('bash', ROOT / 'tools/dist_train.sh', tmp_path / 'config.py', 1, env=env)
    assert (tmp_path / 'backend.txt').read_text() == 'nccl cuda'
    assert run_short_adaptation(paths, resume=True).summary['iterations'] == ITERATION_COUNT


def test_devices_option_uses_nccl_with_up_to_two_ranks(paths):
    options = dict(devices=min(torch.cuda.device_count(), 2), **make_labelled_arguments('val', paths.data / 'night'))
    with mock.patch('mmseg_osuda.utils.ranks._MIN_RANK_COUNT', 1), record_convolutions() as convolutions:
        result = run_short_adaptation(paths, **options)
    assert not any(convolution.requires_grad for convolution in convolutions)  # Other processes have trained.
    assert result.summary['iterations'] == ITERATION_COUNT
    assert 'Distributed training: True' in next(paths.out.glob('work/*/*.log')).read_text()
