"""The schedule scales with the final batch size and the number of ranks."""

from unittest import mock

import pytest
import torch
from mmengine.runner import IterBasedTrainLoop
from support import ROOT, run_command

from mmseg_osuda import adapt
from mmseg_osuda.io.config_files import read_config

BATCH_SIZE = 'train_dataloader.batch_size'
# 24 crops, in batches of 4 by default.
SHORT_SCHEDULE = {
    'schedule': dict(per_image=0, least_crops=24, least=2, batch_pixels=10**7, largest_batch=4),
    'param_scheduler': [dict(type='PolyLR', power=1, by_epoch=False)],
    'default_hooks.checkpoint.interval': 3,
}


@pytest.fixture
def run_adapt(user_config, source, data, tmp_path):
    def run(options, **arguments):
        return adapt(user_config, source, data / 'night/images', tmp_path, encoder='none', options=options, **arguments)

    return run


@pytest.mark.parametrize(
    'options, max_iters, expected',
    [
        ({}, None, 300),
        ({BATCH_SIZE: 1}, None, 600),
        ({'train_dataloader': dict(batch_size=3)}, None, 200),
        ({BATCH_SIZE: 64}, None, 150),
        ({BATCH_SIZE: 1, 'schedule.batch_pixels': 10**7}, None, 1200),  # The recipe's batch is 8, for 150 steps.
        ({BATCH_SIZE: 1, 'schedule.most': 400}, None, 400),
        ({BATCH_SIZE: 1, 'train_cfg.max_iters': 300}, None, 300),
        ({BATCH_SIZE: 1}, 7, 7),
    ],
    ids=str,
)
def test_saved_max_iters_scales_with_batch_size(options, max_iters, expected, run_adapt):
    options = {'schedule.batch_pixels': 1} | options
    config = read_config(run_adapt(options, max_iters=max_iters, config_only=True).config)
    assert config.train_cfg.max_iters == expected
    assert ('crop_budget' in config.default_hooks) == (max_iters is None and 'train_cfg.max_iters' not in options)


@pytest.mark.parametrize('completed_steps', [0, 3])
def test_resume_with_smaller_batch_trains_on_remaining_crops(completed_steps, run_adapt):
    run_iter, batch_sizes, learning_rates = IterBasedTrainLoop.run_iter, [], []

    def record_step(loop, batch):
        if len(batch['inputs']) == 4 and loop.iter == completed_steps:
            raise KeyboardInterrupt
        batch_sizes.append(len(batch['inputs']))
        learning_rates.append(loop.runner.optim_wrapper.get_lr()['lr'][0])
        run_iter(loop, batch)

    with mock.patch.object(IterBasedTrainLoop, 'run_iter', record_step):
        with pytest.raises(KeyboardInterrupt):
            run_adapt(SHORT_SCHEDULE)
        result = run_adapt(SHORT_SCHEDULE | {BATCH_SIZE: 1}, resume=True)
    remaining_steps = 24 - 4 * completed_steps
    assert batch_sizes == [4] * completed_steps + [1] * remaining_steps
    assert result.summary['iterations'] == len(batch_sizes)
    first_rate = 2e-4 * (1 - completed_steps / 5)  # The linear decay continues from there, and ends at 0.
    expected = [first_rate * (1 - step / (remaining_steps - 1)) for step in range(remaining_steps)]
    assert learning_rates[completed_steps:] == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason='starts two CPU processes')
def test_two_ranks_halve_step_count_and_resume_adds_no_step(run_adapt, tmp_path):
    config = run_adapt(SHORT_SCHEDULE, config_only=True).config
    assert read_config(config).train_cfg.max_iters == 6
    run_command('bash', ROOT / 'tools' / 'dist_train.sh', config, 2)
    assert [path.name for path in tmp_path.glob('work/iter_*')] == ['iter_3.pth']
    assert run_adapt(SHORT_SCHEDULE, resume=True).summary['iterations'] == 3
