import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.evaluation.view_consistency import ViewConsistency
from mmseg_osuda.inference.view_overlaps import count_view_overlaps
from mmseg_osuda.models.layers.augmented_view import AugmentedView


def build_consistency(*candidates):
    """Each candidate lists, for each image, each class's IoU. Every class has a union and an area of 100 pixels."""
    intersections = torch.tensor(candidates)[:, :, None]
    return ViewConsistency(torch.cat([intersections, *[torch.full_like(intersections, 100)] * 2], 2))


def predict_by_colour(image):
    return image


def predict_by_column(image):
    """Class 1 in the left quarter, whatever the image shows."""
    is_left = (torch.arange(image.shape[3]) < image.shape[3] / 4).expand(1, *image.shape[2:])
    return F.one_hot(is_left.long(), 3).movedim(3, 1).float()


@pytest.fixture
def images(tmp_path):
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :10, 1], pixels[:, 10:, 2] = 200, 200
    Image.fromarray(pixels).save(tmp_path / 'a.png')
    return TargetImages(tmp_path)


@pytest.mark.parametrize(
    'predict, flip, expected',
    [
        (predict_by_colour, True, [[600, 200, 0], [600, 200, 0], [600, 200, 0]]),
        (predict_by_column, True, [[400, 0, 0], [800, 400, 0], [600, 200, 0]]),
        (predict_by_column, False, [[600, 200, 0], [600, 200, 0], [600, 200, 0]]),
    ],
)
def test_counts_compare_the_image_with_its_view(predict, flip, expected, images):
    assert count_view_overlaps(predict, images, AugmentedView(flip=flip), 'Test').tolist() == [expected]


@pytest.mark.parametrize('size_multiple, expected', [(1, (16, 32)), (10, (20, 30))])
def test_view_is_reduced_to_a_size_that_the_model_takes(size_multiple, expected, images):
    sizes = []
    count_view_overlaps(
        lambda image: sizes.append(image.shape[2:]) or image, images, AugmentedView(size_multiple=size_multiple), 'Test'
    )
    assert sizes == [(20, 40), expected]


def test_view_is_padded_for_a_model_of_one_input_size(images):
    def predict(image):
        assert image.shape[2:] == (20, 40)
        return image

    counts = count_view_overlaps(predict, images, AugmentedView(flip=True, needs_full_size=True), 'Test')
    assert counts.tolist() == [[[600, 200, 0]] * 3]


def test_collapsed_candidate_scores_zero_on_classes_that_others_predict():
    varied = [[800, 60, 0], [1000, 100, 1], [900, 99, 1]]  # The last class is under 0.2% of the pixels.
    collapsed = [[1000, 0, 0]] * 3
    assert ViewConsistency(torch.tensor([[varied], [collapsed]])).scores == pytest.approx([70, 50])


@pytest.mark.parametrize('intersection, expected_index', [(20, 0), (80, 1)])
def test_class_that_only_an_untrusted_candidate_predicts_must_be_consistent(intersection, expected_index):
    empty, with_foreground = [[10_000, 0]] * 3, [[9900, intersection], [9980, 100], [9900, 100]]
    consistency = ViewConsistency(torch.tensor([[empty], [with_foreground]]), untrusted_indices=[1])
    assert consistency.select_candidate() == expected_index


def test_standard_error_matches_reference_calculation():
    """With equal unions, the jackknife gives the usual standard error of the mean of each image's lead."""
    baseline, other = np.random.default_rng(0).integers(100, size=(2, 9, 4))
    expected = (other - baseline).mean(1).std(ddof=1) / 3
    assert build_consistency(baseline.tolist(), other.tolist()).estimate_standard_errors(0) == pytest.approx(
        [0, expected]
    )


@pytest.mark.parametrize(
    'scores, arguments, expected',
    [
        ([50, 51, 40], {}, 0),  # The lead does not exceed the margin.
        ([50, 52, 40], {}, 1),
        ([50, 55, 56], {}, 1),  # The smaller change is within the margin of the best.
        ([50, 55, 57], {}, 2),
        ([50, 51, 52], {}, 2),  # The middle one is near the best, but not clearly ahead of the default.
        ([50, 49, 50], dict(default_index=1), 1),
        ([52, 49, 50], dict(default_index=1), 0),
        ([50, 55, 57], dict(penalties=[0, 0, 3]), 1),
    ],
)
def test_selection_favours_the_default_and_then_the_smaller_change(scores, arguments, expected):
    assert build_consistency(*([[score]] * 3 for score in scores)).select_candidate(**arguments) == expected


@pytest.mark.parametrize(
    'other, standard_errors, expected', [([80, 40, 45], 1, 0), ([60, 50, 55], 1, 1), ([60, 50, 55], 2, 0)]
)
def test_lead_must_exceed_its_standard_error(other, standard_errors, expected):
    consistency = build_consistency([[50]] * 3, [[score] for score in other])
    assert consistency.select_candidate(standard_errors=standard_errors) == expected
