import csv
import shutil
from unittest import mock

import miniatures
import numpy as np
import pytest
from mmengine.runner import IterBasedTrainLoop
from PIL import Image
from support import CONFIGS, make_one_shot_config, make_run_config, make_tiny_model_config

from mmseg_osuda import InputError, evaluate
from mmseg_osuda.cli import main
from mmseg_osuda.experiments import grid_worker
from mmseg_osuda.experiments.grid import grid
from mmseg_osuda.experiments.grid_tables import RunResult, write_tables
from mmseg_osuda.io.config_files import write_config
from mmseg_osuda.utils.files import read_json

PROTOCOL = """
cell = dict(table='T', column='day→night', config='config.py')
runs = [
    dict(cell, row='Trained'),
    dict(cell, row='Tested', test_only=True, checkpoints=dict(load_from=('T', 'Trained', 'day→night', 0))),
    dict(cell, row='Broken', options={'model.type': 'Absent'}),
]
"""


@pytest.mark.slow
def test_grid_runs_dependencies_skips_finished_runs_and_rejects_changed_settings(data, tmp_path, capsys):
    write_config(tmp_path / 'config.py', make_run_config(data, tmp_path, make_tiny_model_config()))
    protocol, out = tmp_path / 'protocol.py', tmp_path / 'out'
    protocol.write_text(PROTOCOL, encoding='utf-8')
    assert main(['grid', str(protocol), '--out', str(out), '--only', 't/tested/*', '--jobs', '2']) == 0
    output = capsys.readouterr()
    trained, tested = csv.DictReader((out / 'runs.csv').read_text(encoding='utf-8').splitlines())
    assert trained['value'] == tested['value']
    assert f'| Tested | {float(tested["value"]):.1f} |' in output.out
    assert output.err.count('Running') == 2
    metrics = read_json(out / 't/tested/day-night/0/result.json')
    class_ious = [value for name, value in metrics.items() if name.startswith('IoU.')]
    assert sum(class_ious) / len(class_ious) == pytest.approx(metrics['mIoU'])
    with pytest.raises(InputError, match=r'1 run\(s\) did not finish. See .*broken.*output.log'):
        grid(protocol, out)
    assert capsys.readouterr().err.count('Running') == 1
    assert [path.name for path in out.glob('**/*.pth')] == ['model.pth']
    assert main(['grid', str(protocol), '--out', str(out), '--cfg-options', 'train_cfg.max_iters=3']) == 1
    assert 'was run with different settings' in capsys.readouterr().err
    shutil.rmtree(out / 't' / 'trained')
    protocol.write_text(
        PROTOCOL.replace("'Trained'),", "'Trained', options={'randomness.seed': 1}),"), encoding='utf-8'
    )
    with pytest.raises(InputError, match='tested.* was run with different settings'):
        grid(protocol, out, only='t/trained/*')


@pytest.mark.slow
def test_grid_runs_adapt_with_simulated_user(data, source, tmp_path):
    write_config(
        tmp_path / 'config.py', make_run_config(data, tmp_path, make_tiny_model_config(), load_from=str(source))
    )
    options = dict(adapt=dict(images=str(data / 'night' / 'images'), encoder='none', max_iters=20))
    options['user'] = dict(labels=str(data / 'night' / 'labels'), questions=10, at_random=True)
    (tmp_path / 'p.py').write_text(
        f"runs = [dict(table='t', row='r', column='c', config='config.py', options={options})]"
    )
    grid(tmp_path / 'p.py', tmp_path / 'out', keep_models=True)
    mious = [
        evaluate(tmp_path / 'config.py', model, data / 'night/images', data / 'night/labels').miou
        for model in (source, tmp_path / 'out/t/r/c/0/model.pth')
    ]
    [row] = csv.DictReader((tmp_path / 'out' / 'runs.csv').read_text().splitlines())
    assert mious[0] + 5 < mious[1] == pytest.approx(float(row['value']), abs=0.05)
    assert (tmp_path / 'out/t/r/c/0/spot_check.json').read_text().strip() == '"adapted"'


def list_missing_paths(protocol, only='*'):
    """Return the paths that `grid` reports as missing, and assert that it launches no run."""
    with mock.patch('subprocess.run') as run_mock, pytest.raises(InputError, match='--only') as error:
        grid(protocol, 'out', only=only)
    assert not run_mock.called
    assert '\n' not in str(error.value)
    return str(error.value).partition('missing: ')[2].partition('. Create')[0].split(', ')


@pytest.mark.parametrize(
    'only, removed',
    [
        ('source-free/norm_update/day-dusk/*', ['day/labels/train', 'dusk/images/train', 'dusk/labels/test']),
        ('new_student/student/day-dusk/*', ['dusk/images/train']),
        ('one-shot/sm-ppm/day-dusk/0', ['dusk/images/train']),
        ('new_student/student/day+sim*', ['sim', 'sim_rain']),
    ],
)
def test_grid_lists_missing_data_before_any_run(only, removed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    miniatures.write_streets(tmp_path / 'data/streets')
    for directory in ['dusk/labels/train', *removed]:  # No run reads a target's training labels.
        shutil.rmtree(tmp_path / 'data/streets' / directory)
    assert list_missing_paths(CONFIGS / 'protocols/streets.py', only) == [
        f'data/streets/{directory}' for directory in removed
    ]
    assert not (tmp_path / 'out').exists()


def test_grid_checks_only_inputs_of_unfinished_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'zurich').mkdir()
    downloaded = dict(type='RawDarkZurichDataset', data_root='zurich', data_prefix=dict(img_path='ignored'))
    wrapped = dict(type='RepeatDataset', dataset=dict(type='BaseSegDataset', data_root='train'))
    (tmp_path / 'c.py').write_text(
        f"model = dict(target='target.png')\ntrain_dataloader = dict(dataset={wrapped})\n"
        f"test_dataloader = dict(dataset={downloaded})\nval_dataloader = dict(dataset=dict(data_root='unused'))\n"
    )
    rows = dict(
        trained={},
        tested=dict(test_only=True, options=dict(load_from='source.pth')),
        adapted=dict(options=dict(adapt=dict(images='images', encoder='hub/name'), load_from='hf://hub/name')),
        evaluated=dict(options=dict(evaluate=dict(images='zurich', labels='labels'))),
    )
    runs = [dict(table='t', row=row, column='c', config='c.py', **fields) for row, fields in rows.items()]
    (tmp_path / 'p.py').write_text(f'runs = {runs}')
    assert list_missing_paths('p.py') == ['images', 'labels', 'source.pth', 'target.png', 'train']
    assert list_missing_paths('p.py', 't/tested/*') == ['source.pth']
    (tmp_path / 'out/t/trained/c/0').mkdir(parents=True)
    (tmp_path / 'out/t/trained/c/0/result.json').write_text('{"mIoU": 1}')
    assert list_missing_paths('p.py') == ['images', 'labels', 'source.pth']


def test_main_table_has_mean_and_standard_deviation(tmp_path):
    values = [('A', 'x', 1.0), ('A', 'x', 3.0), ('A', 'y', 10.0), ('B', 'y', 5.0)]
    results = [RunResult('T', row, column, '0', 'mIoU', (), dict(mIoU=value)) for row, column, value in values]
    markdown = write_tables(results, tmp_path)
    assert markdown.splitlines()[::2] == ['| T | x | y | Mean |', '| A | 2.0 ± 1.4 | 10.0 | 6.0 |']
    assert markdown.splitlines()[3] == '| B |  | 5.0 |  |'
    assert (tmp_path / 'results.csv').read_text().splitlines()[1] == f'T,A,x,2,2.0,{2**0.5}'


def test_detail_table_has_per_class_columns_and_metrics_csv_has_every_metric(tmp_path):
    repeats = [{'mIoU_16': 40, 'mIoU_13': 50, 'IoU.road': 80}, {'mIoU_16': 42, 'mIoU_13': 50, 'IoU.road': 90}]
    results = [
        RunResult('T', 'A', 'x', str(index), 'mIoU_13', ['IoU.*', 'mIoU_16'], metrics)
        for index, metrics in enumerate(repeats)
    ]
    lines = write_tables(results, tmp_path).splitlines()
    assert lines[-3::2] == ['| T, x | IoU.road | mIoU_16 |', '| A | 85.0 ± 7.1 | 41.0 ± 1.4 |']
    rows = list(csv.DictReader((tmp_path / 'metrics.csv').read_text().splitlines()))
    assert [(row['metric'], float(row['mean'])) for row in rows] == [('mIoU_16', 41), ('mIoU_13', 50), ('IoU.road', 85)]


def test_change_table_has_signs_and_worst_run(tmp_path):
    cases = [('T', 'A', 3.0), ('T', 'B', -1.0), ('U', 'C', -0.5)]
    results = [
        RunResult(table, row, 'x', '0', None, ['*'], {'Source': 50, 'Δ adapt': value}) for table, row, value in cases
    ]
    lines = write_tables(results, tmp_path).splitlines()
    assert lines[2:5] == ['| A | 50.0 | +3.0 |', '| B | 50.0 | −1.0 |', '| Mean |  | +1.0 |']
    assert lines[-1] == '| Δ adapt | −1.0 | T: B |'


@pytest.mark.parametrize('adapter', [False, True])
def test_worker_resumes_interrupted_run(adapter, data, source, tmp_path):
    for max_iters in (2, 3):
        config = make_one_shot_config(data, tmp_path, source, max_iters=max_iters)
        config.model = config.model if adapter else make_tiny_model_config()
        write_config(tmp_path / 'run.py', config)
        with mock.patch.object(
            IterBasedTrainLoop, 'run_iter', autospec=True, side_effect=IterBasedTrainLoop.run_iter
        ) as run_iter:
            grid_worker.execute_run(tmp_path, train=True)
    assert run_iter.call_count == 1


def test_worker_scores_a_test_set_through_its_class_map(data, source, tmp_path):
    config = make_run_config(data, tmp_path, make_tiny_model_config(), load_from=str(source))
    images, labels = data / 'day/images', data / 'day/labels'
    class_map = np.roll(np.arange(config.model.decode_head.num_classes, dtype=np.uint8), 1)
    (tmp_path / 'labels').mkdir()
    for path in labels.iterdir():
        label = np.array(Image.open(path))
        Image.fromarray(np.where(label == 255, label, class_map.take(label, mode='clip'))).save(
            tmp_path / 'labels' / path.name
        )
    config.test_set = dict(images=str(images), labels=str(tmp_path / 'labels'), class_map=class_map.tolist())
    write_config(tmp_path / 'run.py', config)
    grid_worker.execute_run(tmp_path, train=True)
    expected = evaluate(tmp_path / 'run.py', source, images, labels).miou
    assert read_json(tmp_path / 'result.json') == dict(mIoU=pytest.approx(expected, abs=0.01))


@pytest.mark.parametrize(('adapter', 'drifts'), [('TestTimeAdapter', True), ('TwoViewAdapter', False)])
def test_later_test_pass_continues_the_stream(adapter, drifts, data, source, tmp_path):
    model = dict(type=adapter, segmentor=make_tiny_model_config(), **dict(method='tent', lr=0.01) if drifts else {})
    mious = []
    for pass_count in (1, 2):
        config = make_run_config(data, tmp_path, model, load_from=str(source), test_passes=pass_count)
        write_config(tmp_path / 'run.py', config)
        grid_worker.execute_run(tmp_path, train=False)
        mious.append(read_json(tmp_path / 'result.json')['mIoU'])
    assert (mious[0] != mious[1]) == drifts
