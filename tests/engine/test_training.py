import sys
from unittest import mock

import pytest
import torch
from mmengine.hooks import IterTimerHook
from mmengine.runner import Runner
from support import (
    ALWAYS_TRAIN,
    ROOT,
    assert_same_weights,
    make_labelled_arguments,
    make_self_training_config,
    run_command,
    run_training,
)

from mmseg_osuda import InputError, adapt
from mmseg_osuda.cli import main
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.utils.global_state import preserve_global_state


@pytest.mark.slow
def test_saved_config_reproduces_run(user_config, source, data, tmp_path):
    arguments = dict(
        max_iters=3, method='self-training', config=user_config, checkpoint=source, images=data / 'night/images'
    )
    direct = adapt(out=tmp_path / 'direct', **arguments)
    deferred = adapt(out=tmp_path / 'later', config_only=True, **arguments)
    assert not deferred.model.exists()
    assert not list(tmp_path.glob('later/work/*.pth'))
    run_command(
        sys.executable,
        ROOT / 'tools' / 'train.py',
        deferred.config,
        env=dict(OMP_NUM_THREADS=str(torch.get_num_threads())),
    )
    adapt(out=tmp_path / 'later', resume=True, **arguments)
    assert_same_weights(*(read_checkpoint(result.model).weights for result in (direct, deferred)), rtol=1e-3, atol=1e-3)


def test_adapt_resumes_after_keyboard_interrupt(user_config, source, data, tmp_path, capsys):
    def raise_interrupt(self, runner, batch_idx, **_):
        if batch_idx == 51:
            raise KeyboardInterrupt

    command = [*map(str, ['adapt', user_config, source, data / 'night/images', '--out', tmp_path, '--max-iters', 53])]
    command += ['--method', 'self-training']
    with (
        mock.patch.object(IterTimerHook, 'before_train_iter', raise_interrupt),
        mock.patch.object(IterTimerHook, '_after_iter'),
    ):
        assert main(command) == 130
    assert '--resume' in capsys.readouterr().err
    assert not (tmp_path / 'model.pth').exists()
    assert main([*command, '--resume']) == 0
    progress = capsys.readouterr().err
    assert 'Training: 3/3' in progress
    assert 'Labelling' not in progress
    assert '<span>53</span>' in (tmp_path / 'report.html').read_text(encoding='utf-8')


@pytest.mark.parametrize('method', ['self-training', 'source-free'])
def test_diverged_run_saves_no_model(method, user_config, source, data, tmp_path):
    arguments = dict(method=method, encoder='none', options={'optim_wrapper.optimizer.lr': 1e30} | ALWAYS_TRAIN)
    with pytest.raises(InputError, match='diverged'):
        adapt(user_config, source, data / 'day/images', tmp_path, max_iters=5, **arguments)
    assert not (tmp_path / 'model.pth').exists()


@pytest.mark.parametrize('method', ['source-and-target', 'sm-ppm'])
def test_saved_config_lists_all_hooks(method, user_config, source, data, tmp_path):
    arguments = dict(method=method, encoder='none', config_only=True, **make_labelled_arguments('source', data / 'day'))
    config = read_config(adapt(user_config, source, data / 'night/images', tmp_path, **arguments).config)
    with preserve_global_state():
        hook_names = [type(hook).__name__ for hook in Runner.from_cfg(config).hooks]
    assert sorted(hook_names) == sorted(hook.type for hook in config.default_hooks.values())


def test_student_init_defaults_to_load_from(data, source, tmp_path):
    config = make_self_training_config(data, tmp_path, source, **{'optim_wrapper.optimizer.lr': 0.0})
    del config.model['student_init']
    assert (
        run_training(config)
        .model.backbone.conv1.weight.cpu()
        .equal(read_checkpoint(source).weights['backbone.conv1.weight'])
    )
