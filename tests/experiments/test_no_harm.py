import runpy

import pytest
from support import CONFIGS

from mmseg_osuda import evaluate
from mmseg_osuda.experiments.no_harm import NoHarmCase


@pytest.mark.slow
def test_measured_changes_match_evaluate(user_config, source, data, encoder, tmp_path):
    night, day = ([str(data / domain / name) for name in ('images', 'labels')] for domain in ('night', 'day'))
    arguments = dict(encoder=encoder, max_iters=5)
    metrics = NoHarmCase(user_config, source, tmp_path, *night, night, day, arguments=arguments).measure_changes()
    for name, split in (('Δ adapt', night), ('Δ source domain', day)):
        before, after = (evaluate(user_config, model, *split).miou for model in (source, tmp_path / 'adapt/model.pth'))
        assert metrics[name] == pytest.approx(after - before)
    test_time_miou = evaluate(user_config, source, *night, adapt=True).miou
    assert metrics['Δ predict --adapt'] == pytest.approx(test_time_miou - metrics['Source'], abs=0.1)
    assert metrics['Δ norm update'] > 5
    assert metrics['Δ adapt to best norm'] == pytest.approx(metrics['Δ adapt'] - metrics['Δ norm update'])
    assert (metrics['Advised'], metrics['Advice correct']) == (1, metrics['Δ adapt'] >= 1)
    assert not (tmp_path / 'forced').exists()


@pytest.mark.slow
def test_advice_not_to_adapt_is_checked_by_training(user_config, settled_source, data, encoder, tmp_path):
    day = [str(data / 'day' / name) for name in ('images', 'labels')]
    case = NoHarmCase(
        user_config, settled_source, tmp_path, *day, day, day, arguments=dict(encoder=encoder, max_iters=2)
    )
    metrics = case.measure_advice(source_score=100, adapted_score=100)
    forced_miou = evaluate(user_config, tmp_path / 'forced/model.pth', *day).miou
    assert (metrics['Advised'], metrics['Advice correct']) == (0, 1)
    assert metrics['Δ forced adapt'] == pytest.approx(forced_miou - 100)
    assert list((tmp_path / 'forced/work').glob('iter_*.pth'))
    assert case.measure_advice(source_score=0, adapted_score=0)['Advice correct'] == 0


def test_protocol_never_adapts_on_test_images():
    runs = runpy.run_path(str(CONFIGS / 'protocols/no_harm.py'))['runs']
    cases = [run['options']['no_harm'] for run in runs if 'no_harm' in run['options']]
    assert len(cases) > 30
    assert not [case for case in cases if '/test' in str(case['images'])]
