import shutil
from unittest import mock

import pytest
from filelock import FileLock
from mmengine.logging import print_log
from mmengine.runner import Runner
from support import (
    assert_same_weights,
    make_tiny_model_config,
    save_random_checkpoint,
)

from mmseg_osuda import InputError, adapt
from mmseg_osuda.engine.hooks.divergence_hook import DivergenceHook
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.utils.global_state import preserve_global_state


def test_resume_refuses_changed_inputs(user_config, source, own_data, tmp_path):
    checkpoint, images = shutil.copy(source, tmp_path / 'a.pth'), own_data / 'night' / 'images'
    adapt(user_config, checkpoint, images, tmp_path / 'out', config_only=True, encoder='none')
    save_random_checkpoint(checkpoint, make_tiny_model_config())
    (images / '000.png').unlink()
    with pytest.raises(InputError, match="the checkpoints differ from the run's; the images' paths or sizes differ"):
        adapt(user_config, checkpoint, images, tmp_path / 'out', resume=True, encoder='none')


def test_adapt_refuses_output_directory_containing_symlink(user_config, source, data, tmp_path):
    (tmp_path / 'work').symlink_to(data)
    with pytest.raises(InputError, match='already exists and is not an empty'):
        adapt(user_config, source, data / 'night/images', tmp_path, encoder='none')


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob('*') if file.is_file()}


@pytest.fixture
def run_adapt(user_config, source, data):
    def run_adapt(out, **overrides):
        arguments = dict(encoder='none', max_iters=4, options={'default_hooks.checkpoint.interval': 2}) | overrides
        return adapt(user_config, source, data / 'night' / 'images', out, **arguments)

    return run_adapt


def read_last_weights(out):
    return read_checkpoint(out / 'work' / 'iter_4.pth').weights


def run_until_interrupted(run_adapt, out, **overrides):
    def raise_interrupt(self, runner, batch_idx, **_):
        if batch_idx == 3:
            raise KeyboardInterrupt

    with mock.patch.object(DivergenceHook, 'after_train_iter', raise_interrupt), pytest.raises(KeyboardInterrupt):
        run_adapt(out, **overrides)


@pytest.mark.parametrize(
    'initial, changed, message',
    [
        (dict(seed=3), dict(seed=4), "seed=4 differs from the run's seed=3. Pass --seed 3"),
        (dict(max_iters=None), dict(), "max_iters=4 differs from the run's max_iters=None. Omit --max-iters"),
        (
            dict(),
            dict(method='self-training', seed=1),
            "method=self-training differs from the run's method=source-free; seed=1 differs from the run's seed=0. "
            'Pass --method source-free; pass --seed 0',
        ),
        (dict(), dict(options={}), "the config overrides differ from the run's. Pass the run's --cfg-options"),
    ],
    ids=['seed', 'omitted', 'several', 'digest'],
)
def test_resume_error_names_the_difference_and_the_fix(initial, changed, message, run_adapt, tmp_path):
    run_adapt(tmp_path, config_only=True, **initial)
    with pytest.raises(InputError) as error:
        run_adapt(tmp_path, resume=True, **changed)
    assert str(error.value) == f'Cannot resume {tmp_path}: {message}, or use a new --out.'


@pytest.mark.parametrize('relocation', ['moved', 'copied', 'moved, and trained by the Runner'])
@pytest.mark.slow
def test_resume_uses_relocated_run_directory(relocation, run_adapt, tmp_path):
    first, second = tmp_path / 'first', tmp_path / 'second'
    run_adapt(tmp_path / 'uninterrupted')
    run_until_interrupted(run_adapt, first)
    (shutil.copytree if relocation == 'copied' else shutil.move)(first, second)
    if relocation != 'copied':  # Another run reuses the original path, with checkpoints of the same names.
        run_until_interrupted(run_adapt, first, seed=5)
    original_files = read_files(first)
    if 'Runner' in relocation:
        config = read_config(second / 'config.py')
        config.resume = True
        with preserve_global_state():
            Runner.from_cfg(config).train()
    else:
        run_adapt(second, resume=True)
    assert read_files(first) == original_files
    assert_same_weights(read_last_weights(second), read_last_weights(tmp_path / 'uninterrupted'))


@pytest.mark.parametrize('locked_directory', ['.', 'work'])
def test_lock_refuses_concurrent_run(locked_directory, run_adapt, tmp_path):
    config = run_adapt(tmp_path, config_only=True).config
    with FileLock(tmp_path / locked_directory / '.lock'):
        with pytest.raises(InputError, match='Another run is using'):
            run_adapt(tmp_path, resume=True)
        if locked_directory == 'work':
            with preserve_global_state(), pytest.raises(InputError, match='Another run is using'):
                Runner.from_cfg(read_config(config)).train()
    assert not list(tmp_path.glob('work/iter_*'))
    assert run_adapt(tmp_path, resume=True).model.exists()


def test_lock_refuses_directory_populated_during_input_validation(run_adapt, tmp_path):
    def write_other_model(message):
        (tmp_path / 'model.pth').write_text('other model')

    with (
        mock.patch('mmseg_osuda.inputs.image_set.logger.info', write_other_model),
        pytest.raises(InputError, match='not an empty'),
    ):
        run_adapt(tmp_path)
    assert (tmp_path / 'model.pth').read_text() == 'other model'


def test_consecutive_runs_write_only_to_their_directories(run_adapt, tmp_path):
    run_adapt(tmp_path / 'first')
    original_files = read_files(tmp_path / 'first')
    run_adapt(tmp_path / 'second')
    print_log('After both.', 'current')
    assert read_files(tmp_path / 'first') == original_files
    assert b'After both' not in b''.join(read_files(tmp_path).values())
    shutil.rmtree(tmp_path)
    assert run_adapt(tmp_path / 'third').model.exists()
