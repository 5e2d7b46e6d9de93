import json
import shutil
from unittest import mock

import pytest
import torch
from support import META, make_layer_norm_model_config, save_random_checkpoint, write_modified_config

from mmseg_osuda import InputError, adapt, evaluate
from mmseg_osuda.evaluation.view_consistency import ViewConsistency
from mmseg_osuda.pseudo_labels import teacher


@pytest.fixture(scope='module')
def assessments(user_config, settled_source, data):
    return {name: evaluate(user_config, settled_source, data / name / 'images') for name in ('day', 'night')}


def test_adapting_is_advised_only_after_a_shift(assessments):
    day, night = assessments.values()
    assert (day.should_adapt, night.should_adapt) == (False, True)
    assert day.shift_distance < day.shift_threshold < night.shift_distance
    assert 'unlikely to help: no domain shift' in str(day)
    assert 'mmseg-osuda ask' in day.next_step
    assert 'is likely to help' in str(night)
    assert 'Run `mmseg-osuda adapt`' in str(night)


def test_json_and_text_list_classes_and_images(assessments, data):
    day = assessments['day']
    result = json.loads(json.dumps(day.as_json(), allow_nan=False))
    assert list(result['class_consistency']) == list(META['classes'])
    assert set(result['image_agreement']) == set(map(str, (data / 'day/images').iterdir()))
    assert list(result['image_agreement'].values()) == sorted(result['image_agreement'].values())
    assert [path in str(day) for path in result['image_agreement']] == [True] * 5 + [False] * 3
    assert all(name in str(day) for name in META['classes'])


@pytest.mark.slow
@pytest.mark.parametrize('domain', ['day', 'night'])
def test_assessment_matches_the_early_stop_of_adapt(
    domain, assessments, user_config, settled_source, data, encoder, tmp_path
):
    assessment, images = assessments[domain], data / domain / 'images'
    summary = adapt(user_config, settled_source, images, tmp_path, encoder=encoder, max_iters=1).summary
    has_stopped = any('No domain shift' in note for note in summary['refiner_notes'])
    assert assessment.should_adapt != has_stopped


def test_images_outside_the_selection_sample_get_their_own_score(user_config, settled_source, data, tmp_path):
    for index in range(3):
        shutil.copytree(data / 'day/images', tmp_path / str(index))
    agreements = evaluate(user_config, settled_source, tmp_path).image_agreement
    assert len(agreements) == 24
    for path in (min(agreements, key=agreements.get), max(agreements, key=agreements.get)):
        alone = evaluate(user_config, settled_source, path).image_agreement
        assert alone == {path: pytest.approx(agreements[path], abs=0.5)}


def test_pixel_agreement_is_the_intersection_over_the_area():
    counts = torch.tensor([[[[50, 25], [75, 50], [60, 40]], [[0, 0], [0, 0], [0, 0]]]])
    assert ViewConsistency(counts).compute_pixel_agreements(0) == [75, 0]


def test_scores_describe_the_model_without_its_norm_update(user_config, settled_source, data):
    selections, select = [], teacher.select_norm_update
    with mock.patch.object(teacher, 'select_norm_update', lambda *a: selections.append(select(*a)) or selections[0]):
        assessment = evaluate(user_config, settled_source, data / 'night/images')
    [selection] = selections
    assert selection.is_updated
    assert assessment.consistency == ViewConsistency(selection.consistency.counts[:1]).scores[0]


def test_one_image_is_referred_to_predict(user_config, settled_source, data):
    assessment = evaluate(user_config, settled_source, data / 'night/images/000.png')
    assert assessment.next_step.startswith('Run `mmseg-osuda predict --adapt`')


def test_collapsed_model_without_norm_statistics(user_config, data, tmp_path):
    model = make_layer_norm_model_config()
    config = write_modified_config(user_config, tmp_path / 'config.py', model=dict(model, _delete_=True))
    checkpoint = torch.load(path := save_random_checkpoint(tmp_path / 'model.pth', model))
    checkpoint['state_dict']['decode_head.conv_seg.bias'][0] = 1000
    torch.save(checkpoint, path)
    assessment = evaluate(config, path, data / 'day/images')
    assert (assessment.shift_distance, assessment.is_collapsed, assessment.should_adapt) == (None, True, True)
    assert list(assessment.class_consistency.values()) == [100, None, None, None, None]
    assert 'uninformative' in str(assessment)


def test_options_apply_to_the_model_config(user_config, settled_source, data):
    options = {'model.data_preprocessor.mean': [0, 0, 0]}
    assert evaluate(user_config, settled_source, data / 'day/images', options=options).should_adapt


@pytest.mark.parametrize('arguments, flag', [(dict(adapt=True), '--adapt'), (dict(class_map='a.json'), '--class-map')])
def test_options_that_need_labels_are_refused(arguments, flag):
    with pytest.raises(InputError, match=f'{flag} needs LABELS'):
        evaluate('config.py', 'model.pth', 'images', **arguments)
