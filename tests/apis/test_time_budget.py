"""The size of a run: ``--time-budget``, and the default on a GPU."""

from unittest import mock

import pytest

from mmseg_osuda import InputError, adapt
from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.apis.duration_estimate import RunCosts
from mmseg_osuda.apis.time_budget import allocate_time
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.recipes.recipe import load_recipe
from mmseg_osuda.utils.files import read_json

COSTS = RunCosts(fixed=100, per_image=100, per_iteration=100)


@pytest.mark.parametrize('seconds, expected', [(1100, (200, 1200)), (10_100, (300, 18_800)), (150, (16, 36))])
def test_allocation_fills_the_budget(seconds, expected):
    assert allocate_time(RunCosts(100, 2, 0.5), seconds, 16, 300) == expected


@pytest.mark.slow
def test_budget_is_recorded_and_not_measured_again_on_resume(user_config, source, tmp_path):
    demo_scenes.write_scenes(tmp_path / 'night', 24, seed=1, night=True)
    arguments, options = (user_config, source, tmp_path / 'night/images', tmp_path / 'out'), dict(encoder='none')
    with mock.patch('mmseg_osuda.apis.time_budget.measure_costs', return_value=COSTS) as measure_costs:
        config = read_config(adapt(*arguments, time_budget=91, config_only=True, **options).config)
        summary = adapt(*arguments, time_budget=91, resume=True, **options).summary
    assert measure_costs.call_count == 1
    assert config.time_budget == dict(minutes=91, image_count=21, iteration_count=32)
    assert config.train_cfg.max_iters == summary['iterations'] == 32
    assert len(read_json(tmp_path / 'out/work/inputs/target.json')) == 21
    with pytest.raises(InputError, match='Pass --time-budget 91'):
        adapt(*arguments, resume=True, **options)


@pytest.mark.parametrize('method', ['source-free', 'dacs'])
def test_measured_schedule_grows_with_the_budget(method, user_config, source, data, encoder, tmp_path, monkeypatch):
    monkeypatch.delenv('OSUDA_CACHE')  # Features are then cached in the output directory.
    counts = []
    for minutes in (2, 200):
        arguments = user_config, source, data / 'night/images', tmp_path / str(minutes)
        result = adapt(*arguments, method=method, encoder=encoder, time_budget=minutes, config_only=True)
        counts.append(read_config(result.config).train_cfg.max_iters)
    assert counts[0] < counts[1] <= 20_000


@pytest.mark.parametrize(
    'options, message',
    [
        (dict(time_budget=0.001), r'too short .* Pass at least \d'),
        (dict(time_budget=float('nan')), 'positive number'),
        (dict(time_budget=5, max_iters=3), 'Omit either'),
        (dict(time_budget=5, method='norm-update'), 'Omit --time-budget'),
    ],
)
def test_invalid_budget_is_refused(options, message, user_config, source, data, tmp_path):
    with pytest.raises(InputError, match=message):
        adapt(user_config, source, data / 'night/images', tmp_path / 'out', encoder='none', **options)
    assert not (tmp_path / 'out').exists()


@pytest.mark.parametrize(
    'device, options, expected',
    [
        ('cpu', {}, (500, 500)),
        ('cuda', {}, (2000, 1000)),
        ('cuda', {'schedule.factor': 1, 'by_size.label_one_in': 4}, (500, 250)),
    ],
)
def test_gpu_gets_more_steps_and_every_image(device, options, expected):
    with mock.patch('mmengine.device.utils.DEVICE', device):
        recipe = load_recipe('source-free', options)
    iteration_count = recipe.schedule.compute_crop_budget(1000, False, 8).compute_iters(8)
    assert (iteration_count, recipe.by_size.compute_label_count(1000)) == expected
