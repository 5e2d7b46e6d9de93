import json
import shutil

import numpy as np
import pytest
from browser import answer_questions, launch_chromium
from PIL import Image
from support import HALVE, LOAD, META, PACK, make_labelled_arguments, write_modified_config

from mmseg_osuda import InputError, adapt, ask, evaluate, label
from mmseg_osuda.cli import main
from mmseg_osuda.inputs.adaptation_inputs import InputPaths, read_inputs
from mmseg_osuda.utils.files import read_json

CLASSES = META['classes']


def read_masks(directory):
    return np.stack([np.array(Image.open(path)) for path in sorted(directory.glob('*.png'))])


def get_true_class(data, point):
    return CLASSES[np.array(Image.open(data / 'night/labels' / point['image']))[point['y'], point['x']]]


def save_answers(path, points, data):
    answered = [{**point, 'class': get_true_class(data, point)} for point in points]
    path.write_text(json.dumps(dict(format=1, classes=CLASSES, points=answered)))
    return path


@pytest.mark.slow
def test_ask_answers_from_browser_improve_adapted_model(encoder, user_config, source, data, tmp_path, capsys):
    inputs = [user_config, source, data / 'night/images', '--encoder', encoder]
    assert main(list(map(str, ['ask', *inputs, '--out', tmp_path / 'first', '--questions', 20]))) == 0
    assert str(tmp_path / 'first/questions.html') in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.glob('first/[!.]*')) == ['questions.html', 'questions.json']
    first_answers = answer_questions(tmp_path / 'first', lambda point: get_true_class(data, point))
    command = ['ask', *inputs, '--out', tmp_path / 'more', '--questions', 10, '--answers', first_answers]
    assert main(list(map(str, command))) == 0
    all_answers = answer_questions(tmp_path / 'more', lambda point: get_true_class(data, point))
    assert len({(point['image'], point['x'], point['y']) for point in read_json(all_answers)['points']}) == 30

    out = tmp_path / 'adapted'
    assert main(list(map(str, ['adapt', *inputs, '--out', out, '--answers', all_answers, '--max-iters', 30]))) == 0
    night = data / 'night/images', data / 'night/labels'
    assert evaluate(user_config, out / 'model.pth', *night).miou > evaluate(user_config, source, *night).miou + 5
    assert all(0 <= teacher['right'] <= 100 for teacher in read_json(out / 'summary.json')['teachers'])
    with launch_chromium() as browser:
        browser.open(out / 'report.html')
        for question in json.loads(browser.find('#spot-data').get_property('textContent'))['widget']['questions']:
            browser.click_answers(get_true_class(data, question['point']))
        assert 'adapted' in browser.find('#spot-verdict').text.lower()
        assert not browser.get_logged_errors()


def test_answers_improve_labels_with_flip_and_pad_transforms(encoder, user_config, source, data, tmp_path):
    transforms = [LOAD, HALVE, dict(type='Pad', size=(80, 56)), dict(type='RandomFlip', prob=1.0), PACK]
    config = write_modified_config(user_config, tmp_path / 'a.py', **{'test_dataloader.dataset.pipeline': transforms})
    inputs, ground_truth = (config, source, data / 'night/images'), read_masks(data / 'night/labels')
    ask(*inputs, tmp_path / 'asked', questions=60, encoder=encoder)
    points = read_json(tmp_path / 'asked/questions.json')['points']
    assert len(points) == 60
    assert len({get_true_class(data, point) for point in points}) >= 4
    label(*inputs, tmp_path / 'baseline', encoder=encoder)
    label(*inputs, tmp_path / 'with_answers', encoder=encoder, answers=save_answers(tmp_path / 'a.json', points, data))
    baseline, with_answers = read_masks(tmp_path / 'baseline/masks'), read_masks(tmp_path / 'with_answers/masks')
    assert (with_answers != ground_truth).mean() < 0.8 * (baseline != ground_truth).mean()
    indices = tuple(np.array([(int(point['image'][:3]), point['y'], point['x']) for point in points]).T)
    assert (with_answers[indices] == ground_truth[indices]).all()
    assert (baseline[indices] != ground_truth[indices]).any()


def test_adapt_trains_on_corrected_masks_from_label(encoder, user_config, source, data, tmp_path):
    inputs = user_config, source, data / 'night/images'
    masks = label(*inputs, tmp_path / 'labelled', encoder=encoder)
    ground_truth = Image.open(data / 'night/labels/002.png')
    ground_truth.putpalette(Image.open(masks[2]).getpalette())
    for mask in masks:
        mask.unlink()
    ground_truth.save(masks[2])
    arguments = dict(encoder=encoder, target_labels=tmp_path / 'labelled', max_iters=2)
    adapt(*inputs, tmp_path / 'out', config_only=True, **arguments)
    moved = shutil.move(tmp_path / 'out', tmp_path / 'moved')
    with pytest.raises(InputError, match='target annotations differ'):
        adapt(*inputs, moved, resume=True, encoder=encoder, max_iters=2)
    adapt(*inputs, moved, resume=True, **arguments)
    assert (read_masks(moved / 'work/pseudo_labels')[2] == np.array(ground_truth.resize((64, 48), Image.NEAREST))).all()
    assert 2 in read_json(moved / 'work/pseudo_labels/manifest.json')['trained_on']


def test_unused_answers_validation_overlap_and_excess_questions_are_rejected(
    encoder, user_config, source, data, tmp_path
):
    answers = save_answers(tmp_path / 'a.json', [dict(image='000.png', x=1, y=1)], data)
    inputs = user_config, source, data / 'night/images', tmp_path / 'out'
    with pytest.raises(InputError, match='does not use --answers'):
        adapt(*inputs, answers=answers, method='self-training')
    with pytest.raises(InputError, match='among the images that you have labelled'):
        adapt(*inputs, answers=answers, encoder=encoder, **make_labelled_arguments('val', data / 'night'))
    with pytest.raises(InputError, match='--questions must be'):
        ask(*inputs, questions=5000)
    assert not (tmp_path / 'out').exists()
    assert len(label(*inputs, answers=answers, encoder=encoder)) == 5


def test_answer_with_ignored_class_has_no_label(user_config, source, data, tmp_path):
    config = write_modified_config(user_config, tmp_path / 'config.py', **{'test_dataloader.dataset.ignore_index': 0})
    points = [{'image': '000.png', 'x': x, 'y': 0, 'class': name} for x, name in enumerate(CLASSES[:2])]
    (tmp_path / 'answers.json').write_text(json.dumps(dict(format=1, classes=CLASSES, points=points)))
    inputs = read_inputs(InputPaths(config, source, data / 'night/images', answers=tmp_path / 'answers.json'))
    assert [answer.label for answer in inputs.answers] == [None, 1]
