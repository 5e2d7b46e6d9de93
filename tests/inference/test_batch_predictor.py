"""A batch gives the same result as its images one by one."""

from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.device import get_device
from support import META, TEST_PIPELINE, build_random_model, make_tiny_model_config, save_random_checkpoint

from mmseg_osuda.datasets.image_batch import ImageBatch
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.inference.batch_predictor import BatchPredictor
from mmseg_osuda.models.adapters.labelling_spec import LabellingSettings, LabellingSpec
from mmseg_osuda.pseudo_labels.job import LabellingJob
from mmseg_osuda.pseudo_labels.teacher import build_teacher
from mmseg_osuda.utils.batching import iterate_batches


@pytest.fixture
def loaded_images():
    """Two runs of equally sized images."""
    rng = np.random.default_rng(0)
    images = [
        rng.integers(50 * index + 50, size=(*size, 3), dtype=np.uint8)
        for index, size in enumerate([(24, 32)] * 3 + [(30, 20)] * 2)
    ]
    return [dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2]) for image in images]


@pytest.mark.parametrize('test_cfg', [dict(mode='whole'), dict(mode='slide', crop_size=(16, 16), stride=(12, 12))])
@pytest.mark.parametrize('adapter', [None, 'TwoViewAdapter', 'TestTimeAdapter'])
def test_predict_batches_equal_sizes_and_matches_single_images(adapter, test_cfg, loaded_images):
    config = make_tiny_model_config(test_cfg=test_cfg)
    model = build_random_model(dict(type=adapter, segmentor=config, amp=False) if adapter else config).eval()
    predictor = BatchPredictor(model.to(get_device()), [[dict(type='Pad', size_divisor=16)]])
    with mock.patch.object(model, 'inference', wraps=model.inference) as inference:
        batched = list(
            predictor.predict(loaded_images[:3] + [dict(loaded_images[3], img=np.zeros((40, 8, 3), np.uint8))])
        )
    assert [len(call.args[0]) for call in inference.call_args_list] == [3, 1]
    batched = list(predictor.predict(loaded_images))  # The padding makes one batch of both sizes.
    for results, prediction in zip(loaded_images, batched, strict=True):
        [single] = predictor.predict([results])
        assert prediction.results is results
        assert prediction.compute_mask().shape == results['img'].shape[:2]
        torch.testing.assert_close(prediction.compute_probabilities(), single.compute_probabilities())


def test_teacher_batch_matches_single_images(data, source, tmp_path):
    """The second view uses each image's own statistics, so day and night images must not affect each other."""
    other = save_random_checkpoint(tmp_path / 'other.pth', make_tiny_model_config())
    sources = [dict(model=make_tiny_model_config(), checkpoint=str(path)) for path in (source, other)]
    spec = LabellingSpec(sources, LabellingSettings(amp=False, second_view=dict(zoom=1.5, flip=True)))
    images = TargetImages([data / 'day/images/000.png', data / 'night/images/000.png'], TEST_PIPELINE)
    teacher, [batch] = build_teacher(LabellingJob(spec, images, META)), images.iterate_batches('Test')
    expected = torch.cat([teacher(ImageBatch([sample])) for sample in batch.samples])
    torch.testing.assert_close(teacher(batch), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    'sizes, max_pixels, expected',
    [([4] * 10, 1000, [8, 2]), ([4, 4, 5, 4], 1000, [2, 1, 1]), ([4] * 5, 32, [2, 2, 1]), ([4] * 2, 1, [1, 1])],
)
def test_batches_hold_equal_shapes_within_the_limits(sizes, max_pixels, expected):
    images = [torch.empty(3, size, size) for size in sizes]
    assert list(map(len, iterate_batches(images, lambda image: image, max_pixels))) == expected


def test_batch_norm_without_running_statistics_does_not_mix_images(loaded_images):
    norm_cfg = dict(type='BN', track_running_stats=False)
    model = build_random_model(make_tiny_model_config(**{'backbone.norm_cfg': norm_cfg})).eval().to(get_device())
    predictor, images = BatchPredictor(model), loaded_images[:3]
    for results, prediction in zip(images, predictor.predict(images), strict=True):
        assert np.array_equal(prediction.compute_mask(), predictor(results))
    inputs = torch.stack([torch.from_numpy(results['img']).movedim(2, 0) for results in images])
    torch.testing.assert_close(predictor.predict_logits(inputs)[1:2], predictor.predict_logits(inputs[1:2]))


def test_teacher_cache_is_unaffected_by_changes_to_its_output(data, source):
    sources = [dict(model=make_tiny_model_config(), checkpoint=str(source))]
    spec, images = (
        LabellingSpec(sources, LabellingSettings(), dict(type='ThinClassRefiner')),
        TargetImages(data / 'day/images'),
    )
    teacher, batch = build_teacher(LabellingJob(spec, images, META)), ImageBatch([images[0]])
    teacher(batch).zero_()
    torch.testing.assert_close(teacher(batch).sum(1).cpu(), torch.ones(1, 96, 128))
