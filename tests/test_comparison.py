"""The comparison with the standard methods: its protocols, its tables and its chart."""

from copy import deepcopy

import pytest
from support import CONFIGS, build_random_model

from benchmarks.comparison import draw_chart, format_table, read_gains
from mmseg_osuda.experiments.grid import read_protocol
from mmseg_osuda.io.config_files import read_config

RUNS = """table,row,column,repeat,metric,value
Source models,On its first target,day,0,mIoU,99
A folder,Default,day→dusk,0,mIoU,34
A folder,Default,day→dusk,1,mIoU,36
A folder,Default,sim→day,0,mIoU,18
A folder,TENT,sim→day,0,mIoU,21
A stream,Source,day→dusk,0,mIoU,30
A stream,Source,sim→day,0,mIoU,20
"""


@pytest.fixture
def gains(tmp_path):
    (tmp_path / 'runs.csv').write_text(RUNS, encoding='utf-8')
    return read_gains(tmp_path / 'runs.csv')


def test_table_averages_seeds_and_omits_the_mean_of_an_incomplete_row(gains):
    assert list(gains) == ['A folder']
    assert format_table('A folder', gains['A folder']).splitlines()[2:] == [
        '| Default | +5.0 | −2.0 | +1.5 |',
        '| TENT |  | +1.0 |  |',
    ]


def test_chart_has_a_bar_for_each_complete_row(gains):
    [axes] = draw_chart(gains).axes
    assert [bar.get_width() for bar in axes.patches] == [1.5]
    assert list(axes.lines[0].get_xdata()) == [5, -2]


def test_documented_tables_match_the_stored_scores():
    docs = CONFIGS.parent / 'docs'
    tables = [format_table(*item) for item in read_gains(docs / 'comparison.csv').items()]
    assert len(tables) == 3
    assert '\n'.join(tables) in (docs / 'results.md').read_text(encoding='utf-8')


def test_baseline_protocol_runs_every_method_on_every_shift():
    runs = [run for run in read_protocol(CONFIGS / 'protocols/baselines.py').values() if '→' in run.column]
    assert len(runs) == 11 * len({(run.table, run.row, run.repeat) for run in runs})
    [run] = [run for run in runs if (run.table, run.row, run.column) == ('A stream', 'CoTTA', 'kvasir→clinicdb')]
    config = read_config(CONFIGS / 'protocols' / run.config)
    config.merge_from_dict(deepcopy(run.options))
    assert build_random_model(config.model).num_classes == 2


@pytest.mark.parametrize('name', ['baselines', 'baseline_tuning'])
def test_no_run_adapts_on_test_images(name):
    runs = read_protocol(CONFIGS / f'protocols/{name}.py').values()
    arguments = [run.options['adapt'] for run in runs if 'adapt' in run.options]
    assert arguments
    assert '/test' not in str(arguments)
