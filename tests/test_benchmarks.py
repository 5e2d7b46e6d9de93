"""The speed benchmark's cases run, and its test-time baseline matches TestTimeAdapter."""

import pytest
from support import build_random_model, make_data_samples, make_random_batch, make_tiny_model_config

from benchmarks.cases import prepare_cases
from benchmarks.literal import LiteralTestTime
from benchmarks.measure import WARM_UP_STEPS, measure_steps
from benchmarks.speed import compute_ratios, measure_interleaved
from mmseg_osuda.io.config_files import write_config

pytestmark = pytest.mark.slow


def test_measure_times_every_case(tmp_path):
    cases = {}
    for name, config in prepare_cases('deeplabv2_r18', tmp_path, 0.04, WARM_UP_STEPS + 1).items():
        write_config(tmp_path / 'case.py', config)
        result = measure_steps(str(tmp_path / 'case.py'))
        assert len(result['steps']) == 1
        assert (result['refresh'] > 0) == (name in ('one_shot', 'one_shot_fp32'))
        cases[name] = dict(result, seconds=result['steps'][0])
    cases['one_shot']['seconds'], cases['one_shot_plain_fp32']['seconds'] = 2, 4
    for baseline_seconds, speedup in ((6, 3), (10, 3.5)):  # The baseline's time is capped at 1.75 plain steps.
        cases['one_shot_literal']['seconds'] = baseline_seconds
        assert compute_ratios(cases)['one_shot_speedup'] == speedup


def test_cases_run_interleaved_in_subprocesses(tmp_path):
    configs = prepare_cases('deeplabv2_r18', tmp_path, 0.04, WARM_UP_STEPS + 2)
    results = measure_interleaved({name: configs[name] for name in ('source_free', 'test_time')}, tmp_path)
    assert [len(result['steps']) for result in results.values()] == [2, 2]


def test_test_time_baseline_matches_adapter():
    head = dict(type='DeepLabV2Head', in_channels=32, num_classes=5)
    model, (image, labels) = dict(make_tiny_model_config(), decode_head=head), make_random_batch(1)
    configs = dict(model, type=LiteralTestTime), dict(type='TestTimeAdapter', segmentor=model, amp=False), model
    models = [build_random_model(config).eval() for config in configs]
    for model in models:  # A random model's confidences would all fall in one histogram bin.
        model.decode_head.branches[0].weight.data *= 30
    expected, actual, unadapted = (
        model.predict(image, make_data_samples(labels))[0].seg_logits.data for model in models
    )
    assert (expected - actual).abs().max() < 0.02 * (unadapted - actual).abs().max()
