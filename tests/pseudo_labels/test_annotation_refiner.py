import json

import numpy as np
import pytest
import torch
from PIL import Image
from refiner_helpers import apply_to_images, make_refiner_inputs

from mmseg_osuda.annotations.sparse_annotations import StoredAnnotations
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.ops import kernel_ridge
from mmseg_osuda.pseudo_labels.queries import select_query_points
from mmseg_osuda.pseudo_labels.refiners.annotation_refiner import KnownLabelRefiner
from mmseg_osuda.pseudo_labels.teacher_selection import select_teacher_by_sign_test
from mmseg_osuda.utils.placement import Placement


def test_ridge_cross_validation_matches_refitting_without_each_group():
    unit, targets = torch.nn.functional.normalize(torch.randn(12, 5).double()), torch.randn(12, 3).double()
    groups, matrix = torch.arange(12) // 5, kernel_ridge.compute_similarity(unit, unit, 2)
    assert float(matrix[0, 1]) == pytest.approx(np.exp(2 * (float(unit[0] @ unit[1]) - 1)))
    coefficients, error = kernel_ridge.fit_ridge(matrix, targets, 0.3, groups)
    torch.testing.assert_close(matrix @ coefficients + 0.3 * coefficients, targets)
    expected = 0
    for is_held_out in (groups == group for group in range(3)):
        fitted = torch.linalg.solve(
            matrix[~is_held_out][:, ~is_held_out] + 0.3 * torch.eye(int((~is_held_out).sum())), targets[~is_held_out]
        )
        expected += (matrix[is_held_out][:, ~is_held_out] @ fitted - targets[is_held_out]).square().sum()
    assert error == pytest.approx(float(expected))


def test_point_annotation_survives_downsampling_flipping_and_padding(tmp_path):
    (tmp_path / 'a.json').write_text(json.dumps([dict(img_path='a', shape=(40, 80), points=[(9, 30, 2)], mask=None)]))
    placement = Placement(((0, 1), (0, 0.5))).compose_with(Placement.from_flip('horizontal'))
    label = StoredAnnotations(tmp_path / 'a.json').render_label('a', (10, 40), placement)
    assert np.argwhere(label != 255).tolist() == [[7, 37]]
    assert label[7, 37] == 2
    assert placement.map_pixel_to_image((7, 37), (10, 40), (40, 80)) == (30, 10)


def write_annotations(directory, masks):
    entries = []
    for index, (path, mask) in enumerate(masks.items()):
        Image.fromarray(mask.astype(np.uint8)).save(directory / f'{index}.png')
        entries.append(dict(img_path=path, shape=mask.shape, points=[], mask=f'{index}.png'))
    (directory / 'a.json').write_text(json.dumps(entries))
    return StoredAnnotations(directory / 'a.json')


def test_single_mask_pixel_survives_downsampling(tmp_path):
    mask = np.full((40, 80), 255)
    mask[4, 8] = 1
    assert np.argwhere(write_annotations(tmp_path, dict(a=mask)).render_label('a', (10, 20)) == 1).tolist() == [[1, 2]]


@pytest.mark.parametrize('annotation_type', ['one class', 'one scribble'])
@pytest.mark.slow
def test_annotations_of_one_class_do_not_overwrite_the_others(annotation_type, encoder, data, tmp_path):
    images = TargetImages(data / 'day/images')
    ground_truth = {path: np.array(Image.open(path.replace('images', 'labels'))) for path in images.paths}
    masks = {path: np.where(ground_truth[path] == 0, 0, 255) for path in images.paths[:3]}
    if annotation_type == 'one scribble':
        masks = {images.paths[0]: np.pad(np.zeros((2, 9)), ((0, 94), (0, 119)), constant_values=255)}

    def predict_sample(sample):
        return torch.eye(5)[torch.from_numpy(ground_truth[sample.path]).long()].movedim(2, 0)[None].softmax(1)

    inputs = make_refiner_inputs(
        images, predict_sample, 'abcde', encoder, annotations=write_annotations(tmp_path, masks)
    )
    refinement, notes, _ = KnownLabelRefiner().fit(inputs)
    if annotation_type == 'one scribble':
        assert refinement is None
        assert 'only where they were given' in notes[0]
    else:
        assert (apply_to_images(refinement, inputs)[5].argmax(0).numpy() == ground_truth[images.paths[5]]).mean() > 0.9


def test_queries_lie_inside_regions_and_cover_rare_and_absent_classes(data):
    scores = torch.zeros(1, 4, 96, 128)
    scores[0, 0], scores[0, 1, 50:], scores[0, 2, 10:18, 10:18], scores[0, 3, 70:90, 90:120] = 1, 2, 2, 1.5
    points = select_query_points(
        TargetImages(data / 'day/images'),
        lambda batch: scores.softmax(1).expand(len(batch), -1, -1, -1),
        None,
        None,
        20,
        seed=0,
    )
    mask, pixels = scores[0].argmax(0), [point.pixel for point in points]
    assert len(set(points)) == 20
    assert {int(mask[pixel]) for pixel in pixels} == {0, 1, 2}
    assert all((mask[y - 2 : y + 3, x - 2 : x + 3] == mask[y, x]).sum() == 25 for y, x in pixels)
    assert sum(scores[0, 3][pixel] > 0 for pixel in pixels) >= 2


@pytest.mark.parametrize('wins, losses, expected_index', [(9, 1, 1), (6, 3, 0), (0, 0, 0)])
def test_sign_test_overrides_the_teacher_only_if_significant(wins, losses, expected_index):
    is_correct = torch.tensor([(0, 1)] * wins + [(1, 0)] * losses + [(1, 1)] * 50).T.float()
    assert select_teacher_by_sign_test(0, is_correct) == expected_index
