import math

import numpy as np
import pytest
import torch
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from miniatures import LABEL_IDS, save_image
from mmseg.datasets import CityscapesDataset
from mmseg.registry import METRICS
from support import CONFIGS

from mmseg_osuda import InputError
from mmseg_osuda.evaluation.iou import count_intersection_and_union
from mmseg_osuda.io.config_files import read_config


def evaluate_pairs(pairs, **options):
    metric = METRICS.build(dict(read_config(CONFIGS / '_base_/datasets/cityscapes_val.py').val_evaluator, **options))
    metric.dataset_meta = CityscapesDataset.METAINFO
    for prediction, label in pairs:
        maps = (dict(data=torch.as_tensor(mask)[None]) for mask in (prediction, label))
        metric.process(
            {}, [dict(pred_sem_seg=next(maps), gt_sem_seg=next(maps), seg_map_path='x.png', img_path='x.jpg')]
        )
    return metric.evaluate(len(pairs))


def test_metric_matches_cityscapesscripts(tmp_path):
    official.args.evalInstLevelScore = official.args.evalPixelAccuracy = False
    rng, pairs = np.random.default_rng(0), []
    confusion = official.generateMatrix(official.args)
    for _ in range(3):
        label = rng.choice([*range(18), 255], (30, 40))  # The last class is absent.
        prediction = np.where(
            (rng.random(label.shape) < label / 20) & (label < 255), label, rng.integers(18, size=label.shape)
        )
        pairs.append((prediction, label))
        for name, train_ids in (('prediction', prediction), ('label', label)):
            save_image(tmp_path / f'{name}.png', np.array(LABEL_IDS + [0] * 237, np.uint8)[train_ids])
        official.evaluatePair(
            str(tmp_path / 'prediction.png'), str(tmp_path / 'label.png'), confusion, {}, {}, official.args
        )
    ious = [100 * official.getIouScoreForLabel(label_id, confusion, official.args) for label_id in LABEL_IDS]

    def compute_expected_mean(train_ids):
        return pytest.approx(official.getScoreAverage({k: ious[k] for k in train_ids}, official.args))

    all_ids, stuff_ids = set(range(19)), {0, 1, 2, 3, 4, 8, 9, 10}
    assert math.isnan(ious[18])
    assert evaluate_pairs(pairs) == dict(
        mIoU=compute_expected_mean(all_ids),
        mIoU_19=compute_expected_mean(all_ids),
        mIoU_16=compute_expected_mean(all_ids - {9, 14, 16}),
        mIoU_13=compute_expected_mean(all_ids - {9, 14, 16, 3, 4, 5}),
        mIoU_stuff=compute_expected_mean(stuff_ids),
        mIoU_things=compute_expected_mean(all_ids - stuff_ids),
    )


def test_counts_are_exact_beyond_float32_precision():
    zeros = torch.zeros(2**24 + 1, dtype=torch.uint8)
    assert count_intersection_and_union(zeros, zeros, 2, 'x').tolist() == [[2**24 + 1, 0]] * 2


@pytest.mark.parametrize('invalid_index', [19, 254, 300])
def test_metric_rejects_out_of_range_labels(invalid_index):
    with pytest.raises(InputError, match=f'x.png contains invalid class indices: {invalid_index}'):
        evaluate_pairs([([[0, 1]], [[0, invalid_index]])])


def test_metric_writes_predictions_to_output_dir(tmp_path):
    assert evaluate_pairs([([[0, 1]], [[0, 0]])], output_dir=str(tmp_path))['mIoU'] == 25
    assert (tmp_path / 'x.png').exists()


@pytest.mark.parametrize('dtype', [torch.uint8, torch.int64, torch.float32], ids=str)
def test_counts_support_prediction_dtype(dtype):
    """MMSeg gives a sigmoid head's mask as floats."""
    prediction, label = torch.tensor([0, 1, 1, 1], dtype=dtype), torch.tensor([0, 0, 1, 255], dtype=torch.int32)
    assert count_intersection_and_union(prediction, label, 2, 'A label').tolist() == [[1, 1], [2, 2]]
    assert label.tolist() == [0, 0, 1, 255]
