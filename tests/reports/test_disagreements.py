import numpy as np
import pytest

from mmseg_osuda.reports.disagreements import MaskPair, compute_pixel_effects, sample_disagreements
from mmseg_osuda.reports.spot_check import decide_verdict


def compute_miou(mask, label):
    pairs = [(mask == index, label == index) for index in range(3)]
    return 100 * np.mean([(predicted & actual).sum() / (predicted | actual).sum() for predicted, actual in pairs])


def build_masks(*runs):
    """Decode runs of (pixel count, source class, adapted class, true class) into three (1, N) masks."""
    runs = np.array(runs)
    return runs[:, 1:].repeat(runs[:, 0], 0).T[:, None].astype(np.uint8)


def collect_estimates(source, adapted, label, seed):
    disagreements = sample_disagreements([MaskPair('a.png', source.shape, source, adapted)], 3, seed)
    return [item.get_estimate(label[item.question.y, item.question.x]) for item in disagreements]


@pytest.mark.parametrize('true_class, effect_index', [(1, 0), (0, 1), (2, 2)])
def test_pixel_effect_is_the_change_in_miou_from_relabelling_one_pixel(true_class, effect_index):
    """The second mask equals the label here, so the approximations of the union and the IoU are exact."""
    confusion = np.array([[5000, 400, 300], [200, 900, 100], [150, 50, 700]])
    source, _, label = build_masks(*((count, row, 0, column) for (row, column), count in np.ndenumerate(confusion)))
    changed = source.copy()
    changed[0, np.flatnonzero((source == 0) & (label == true_class))[0]] = 1
    expected = compute_miou(changed, label) - compute_miou(source, label)
    assert compute_pixel_effects(confusion)[0, 1, effect_index] == pytest.approx(expected, rel=0.01)


def test_gain_in_a_small_class_outweighs_more_numerous_errors_in_large_ones():
    masks = build_masks((4500, 0, 0, 0), (4500, 1, 1, 1), (50, 2, 2, 2), (200, 0, 2, 2), (600, 0, 1, 0))
    source, adapted, label = masks
    assert (source == label).sum() > (adapted == label).sum()
    estimates = collect_estimates(*masks, seed=0)
    assert decide_verdict(estimates) == 'adapted'
    assert np.mean(estimates) == pytest.approx(compute_miou(adapted, label) - compute_miou(source, label), abs=2)
    assert decide_verdict(collect_estimates(adapted, source, label, seed=0)) == 'source'


def test_disagreements_are_sampled_by_area_and_never_at_ignored_pixels():
    source, pairs = np.zeros((10, 100), np.uint8), []
    source[5:] = 255
    for index in range(40):
        adapted = source | (np.arange(100) < (90 if index % 2 else 10)).astype(np.uint8)
        pairs.append(MaskPair(f'{index}', (20, 200), source, adapted))
    questions = [item.question for item in sample_disagreements(pairs, 2)]
    assert len(questions) == 30
    assert 23 <= sum(int(question.image) % 2 for question in questions) < 30
    assert max(question.y for question in questions) < 10
    assert all(question.x < (180 if int(question.image) % 2 else 20) for question in questions)


def test_equal_masks_have_no_disagreement():
    mask = np.eye(4, dtype=np.uint8)
    assert sample_disagreements([MaskPair('a.png', (4, 4), mask, mask)], 2) == []
