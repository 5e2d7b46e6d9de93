from pathlib import Path

import pytest
from geo import read_mask
from support import META

from mmseg_osuda.experiments.simulated import SimulatedUser
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.utils.files import read_json


@pytest.mark.parametrize('at_random', [False, True])
def test_answers_are_correct_except_for_wrong_share(at_random, user_config, source, data, encoder, tmp_path):
    user = SimulatedUser(data / 'night/labels', questions=20, at_random=at_random, wrong_share=0.1, images=2)
    paths = user.write_annotations(user_config, source, data / 'night/images', tmp_path, encoder=encoder)
    points = read_json(paths['answers'])['points']
    indices = [read_mask(data / 'night/labels' / point['image'])[point['y'], point['x']] for point in points]
    true_classes = [META['classes'][index] for index in indices]
    assert len(points) == 20
    assert sum(point['class'] != true_class for point, true_class in zip(points, true_classes, strict=True)) == 2
    assert sorted(path.name for path in paths['target_labels'].iterdir()) == ['001.png', '003.png']


def test_label_score_and_spot_check_use_ground_truth(user_config, source, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user, images = SimulatedUser(data / 'day/labels', images=8), data / 'day/images'
    paths = user.write_annotations(user_config, source, images, tmp_path)
    assert user.score_labels(user_config, source, images, tmp_path, encoder='none', **paths) == 100
    assert user.score_labels(user_config, source, images, Path('relative'), encoder='none') < 95
    weights, meta = read_checkpoint(source)
    key = 'decode_head.conv_seg.weight'
    save_inference_checkpoint(tmp_path / 'bad.pth', weights | {key: weights[key].flip(0)}, meta)
    assert user.run_spot_check(user_config, source, tmp_path / 'bad.pth', images) == 'source'
    assert user.run_spot_check(user_config, tmp_path / 'bad.pth', source, images) == 'adapted'
