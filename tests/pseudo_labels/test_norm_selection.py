from unittest import mock

import pytest
import torch
from mmengine.device import get_device
from mmengine.runner import Runner
from support import TEST_PIPELINE, make_layer_norm_model_config, make_self_training_config, make_tiny_model_config

from mmseg_osuda import InputError, adapt, evaluate, predict
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.evaluation.view_consistency import ViewConsistency
from mmseg_osuda.inference.batch_predictor import BatchPredictor
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.models.builder import build_segmentor, load_segmentor_weights
from mmseg_osuda.models.layers.augmented_view import AugmentedView
from mmseg_osuda.models.layers.norm_layers import find_shallow_layers
from mmseg_osuda.ops.norm_statistics import compute_mean_distance
from mmseg_osuda.pseudo_labels.norm_selection import (
    NormSelection,
    NormUpdate,
    compute_noise_factor,
    compute_required_standard_errors,
    list_norm_updates,
    select_norm_update,
)
from mmseg_osuda.pseudo_labels.teacher import Teacher

CANDIDATES = [dict(prior=1), dict(prior=0.5), dict(), dict(depth=0.25)]


def build_model_with_head_statistics_only():
    return build_segmentor(
        make_layer_norm_model_config() | dict(decode_head=dict(make_tiny_model_config().decode_head, in_channels=8))
    )


def select_update(image_directory, source):
    model = load_segmentor_weights(build_segmentor(make_tiny_model_config()), read_checkpoint(source).weights).to(
        get_device()
    )
    images = TargetImages(image_directory, TEST_PIPELINE)
    return select_norm_update(
        model, images, list_norm_updates(CANDIDATES, 0, model, len(images)), AugmentedView(), amp=False
    )


def test_mean_distance_matches_reference_calculation():
    first, second = torch.tensor([[0.0, 1.0], [1.0, 2.0]]), torch.tensor([[2.0, 1.5], [3.0, 3.0]])
    assert float(compute_mean_distance(first, second)) == pytest.approx((4 / 4 + 0.25 / 5) / 2, rel=1e-4)


@pytest.mark.parametrize(
    'min_prior, image_count, expected',
    [
        (0.1, 9, [(1, 1), (0.5, 1), (0.1, 1), (0.1, 0.25)]),
        (0.5, 4, [(1, 1), (0.5, 1), (0.5, 0.25)]),
        (0.6, 3, [(1, 1), (0.6, 0.25)]),
        (1, 9, [(1, 1)]),
    ],
)
def test_updates_are_distinct_and_ordered_by_preference(min_prior, image_count, expected):
    updates = list_norm_updates(CANDIDATES, min_prior, build_segmentor(make_tiny_model_config()), image_count)
    assert updates == [NormUpdate(*arguments) for arguments in expected]


@pytest.mark.parametrize('shift_distance, expected', [(None, 1), (0, 2), (0.008, 2), (0.016, 1), (0.16, 0.1)])
def test_larger_shift_requires_a_smaller_margin(shift_distance, expected):
    assert compute_required_standard_errors(shift_distance) == pytest.approx(expected)


@pytest.mark.parametrize('image_count, expected', [(1, 2), (4, 2), (9, 4 / 3), (16, 1), (500, 1)])
def test_shift_distance_is_discounted_for_few_images(image_count, expected):
    assert compute_noise_factor(image_count) == pytest.approx(expected)


def test_head_norm_layers_are_never_shallow():
    model = build_model_with_head_statistics_only()
    assert len(find_shallow_layers(model, 1)) == 3
    assert [update.depth for update in list_norm_updates(CANDIDATES, 0, model, 9)] == [1, 1, 1]


def test_night_images_show_a_shift_and_day_images_do_not(data, settled_source):
    day, night = (select_update(data / name / 'images', settled_source) for name in ('day', 'night'))
    assert (day.shows_shift, day.is_updated) == (False, False)
    assert (night.shows_shift, night.is_updated) == (True, True)
    assert night.shift_distance > 10 * day.shift_distance


@pytest.mark.parametrize('failing_scale, expected_zoom', [(0.8, 1.5), (1.5, 1)])
def test_zoom_is_dropped_if_the_model_fails_on_enlarged_images(failing_scale, expected_zoom, data):
    images = TargetImages(data / 'day/images')

    def predict_scores(_, image):
        return -image if image.shape[3] == round(128 * failing_scale) else image

    with mock.patch.object(BatchPredictor, 'predict_logits', predict_scores):
        selection = select_norm_update(
            build_segmentor(make_tiny_model_config()), images, [NormUpdate(1)], AugmentedView(zoom=1.5), False
        )
    assert selection.second_view == AugmentedView(zoom=expected_zoom)


@pytest.mark.parametrize('weakest_intersection, expected', [(60, True), (80, False)])
def test_without_shallow_statistics_a_weak_class_shows_a_shift(weakest_intersection, expected):
    counts = torch.tensor([[[[95, weakest_intersection], [100, 100], [100, 100]]]])
    assert NormSelection([NormUpdate(1)], [{}], ViewConsistency(counts), None, 0).shows_shift == expected


def test_collapsed_model_shows_a_shift_and_has_no_class_consistency():
    selection = NormSelection([NormUpdate(1)], [{}], ViewConsistency(torch.tensor([[[[100, 0]] * 3]])), None, 0)
    assert selection.shows_shift
    assert Teacher(mock.Mock(sources=[None]), False, [], selection=selection).class_consistency is None


def test_checkpoint_with_nan_is_refused(user_config, source, data, tmp_path):
    weights, metainfo = read_checkpoint(source)
    weights['backbone.conv1.weight'][0] = torch.nan
    save_inference_checkpoint(tmp_path / 'nan.pth', weights, metainfo)
    with pytest.raises(InputError, match='predicts NaN'):
        adapt(user_config, tmp_path / 'nan.pth', data / 'night/images', tmp_path / 'out', encoder='none')


@pytest.mark.parametrize('index, changed_count', [(0, 0), (1, 23), (2, 6)])
def test_student_starts_with_the_selected_statistics(index, changed_count, data, source, tmp_path):
    config = make_self_training_config(data, tmp_path, source, **{'optim_wrapper.optimizer.lr': 0.0})
    config.model.norm_stats = 'frozen'
    config.model.labelling.candidates = [dict(prior=1), dict(), dict(depth=0.25)]
    with mock.patch.object(ViewConsistency, 'select_candidate', return_value=index):
        student = Runner.from_cfg(config).train().state_dict()
    source_weights = read_checkpoint(source).weights
    is_changed = [
        not student[key].cpu().equal(source_weights[key]) for key in source_weights if key.endswith('running_mean')
    ]
    assert is_changed == [True] * changed_count + [False] * (23 - changed_count)


def test_predict_adapt_selects_an_update_given_four_images(user_config, source, data, tmp_path, capsys):
    images, labels = data / 'night/images', data / 'night/labels'
    before, after = (evaluate(user_config, source, images, labels, adapt=flag).miou for flag in (False, True))
    assert 'target statistics' in capsys.readouterr().err
    assert after > before + 5
    predict(user_config, source, sorted(images.iterdir())[:3], tmp_path, adapt=True)
    assert 'target statistics' not in capsys.readouterr().err


@pytest.mark.parametrize('domain, expected_prior', [('day', 0.85), ('night', 0.6)])
def test_second_view_mixes_less_if_no_update_wins(domain, expected_prior, user_config, settled_source, data, tmp_path):
    with mock.patch.object(AugmentedView, 'predict', autospec=True, side_effect=AugmentedView.predict) as predict_view:
        predict(user_config, settled_source, data / domain / 'images', tmp_path, adapt=True)
    assert {call.args[0].prior for call in predict_view.call_args_list} == {1, expected_prior}


@pytest.mark.parametrize('has_encoder', [False, True])
def test_report_lists_the_teachers(has_encoder, encoder, user_config, source, data, tmp_path):
    result = adapt(
        user_config, source, data / 'night/images', tmp_path, encoder=encoder if has_encoder else 'none', max_iters=2
    )
    teachers, page = result.summary['teachers'], result.report.read_text(encoding='utf-8')
    assert sorted(teacher['chosen'] for teacher in teachers) == [False, False, False, True]
    assert not teachers[0]['chosen']  # At night, the model without an update predicts little but one class.
    for teacher in teachers:
        assert teacher['name'] in page
