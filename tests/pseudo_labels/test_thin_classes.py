import pytest
import torch
from mmseg.registry import DATASETS
from refiner_helpers import apply_to_images, make_refiner_inputs
from support import LABEL, LOAD, PACK, make_dataset_config
from vessels import make_coarse_probabilities, write_vessels

from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.pseudo_labels.refiners.thin_classes import ThinClassRefiner


def fit_refiner(root, teacher_probs, labelled=None):
    images = TargetImages(root / 'images')
    inputs = make_refiner_inputs(
        images,
        lambda sample: teacher_probs[images.paths.index(sample.path)],
        ('tissue', 'vessel'),
        labelled_source=labelled,
    )
    return inputs, *ThinClassRefiner().fit(inputs)[:2]


@pytest.mark.parametrize('with_source_labels', [False, True])
def test_refiner_aligns_lines_with_the_image_and_preserves_their_area(with_source_labels, tmp_path):
    ground_truth = write_vessels(tmp_path)
    teacher_probs = [
        make_coarse_probabilities(label, shift) for label, shift in zip(ground_truth, (1, -1, 2, -2), strict=True)
    ]
    labelled = DATASETS.build(make_dataset_config(tmp_path, [LOAD, LABEL, PACK])) if with_source_labels else None
    inputs, refinement, notes = fit_refiner(tmp_path, teacher_probs, labelled)
    before = torch.cat(teacher_probs).argmax(1)
    after = apply_to_images(refinement, inputs).argmax(1)
    iou_before, iou_after = ((mask & ground_truth).sum() / (mask | ground_truth).sum() for mask in (before, after))
    assert notes == ['Refined pixel by pixel: vessel.']
    assert iou_after > iou_before + 0.05
    assert after.sum() / before.sum() == pytest.approx(1, abs=0.04)


def test_refiner_declines_wide_classes_and_invisible_lines(tmp_path):
    ground_truth = write_vessels(tmp_path, visible=False)
    assert fit_refiner(tmp_path, [make_coarse_probabilities(label) for label in ground_truth])[1:] == (None, [])
    ground_truth = write_vessels(tmp_path / 'visible')
    assert fit_refiner(tmp_path / 'visible', [make_coarse_probabilities(label, grow=8) for label in ground_truth])[
        1:
    ] == (None, [])


def test_refiner_declines_labels_that_are_already_aligned(tmp_path):
    assert fit_refiner(tmp_path, [make_coarse_probabilities(label, shift=0) for label in write_vessels(tmp_path)])[
        1:
    ] == (
        None,
        [],
    )
