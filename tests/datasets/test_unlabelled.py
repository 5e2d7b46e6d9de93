"""The data sets and the transform of the standard methods."""

import numpy as np
import pytest
from mmseg.registry import DATASETS, TRANSFORMS
from PIL import Image
from support import LABEL, LOAD, META, PACK, make_dataset_config


def build_pairs(data, **options):
    return DATASETS.build(dict(type='DomainPairDataset', images=str(data / 'night/images'), metainfo=META, **options))


@pytest.mark.parametrize('has_source', [True, False])
def test_batch_holds_donors_and_then_targets_without_their_labels(has_source, data):
    labelled = make_dataset_config(data / 'day', [LOAD, LABEL, PACK]) if has_source else None
    dataset = build_pairs(data, labelled=labelled, load_pipeline=[LOAD, dict(type='Pad', size=(140, 96)), LABEL, PACK])
    *donors, first, second = (sample['data_samples'] for sample in dataset.__getitems__([3, 1]))
    assert [donor.is_source for donor in donors] == [has_source] * 2
    assert ['/day/' in donor.img_path for donor in donors] == [has_source] * 2
    assert (first.img_path[-13:], second.img_path[-7:]) == ('mages/003.png', '001.png')
    np.testing.assert_array_equal(
        first.gt_sem_seg.data[0], np.pad(np.zeros((96, 128)), ((0, 0), (0, 12)), constant_values=255)
    )


def test_rare_class_sampling_draws_crops_of_the_rarest_class(own_data):
    for index, path in enumerate(sorted((own_data / 'day/labels').iterdir())):
        label = np.zeros((96, 128), np.uint8)
        label[:30], label[60:, 40:70] = 1, 3 * (index == 5)
        Image.fromarray(label).save(path)
    pipeline = [LOAD, LABEL, dict(type='RandomCrop', crop_size=(96, 48)), PACK]
    dataset = build_pairs(own_data, labelled=make_dataset_config(own_data / 'day', pipeline), rare_class_sampling={})
    np.random.seed(0)
    donors = [sample['data_samples'] for sample in dataset.__getitems__([0] * 20)[:20]]
    assert all(donor.img_path.endswith('005.png') for donor in donors)
    assert all((donor.gt_sem_seg.data == 3).any() for donor in donors)


def test_fda_with_lowest_frequency_transfers_the_mean_colour(tmp_path):
    Image.new('RGB', (20, 10), (90, 110, 130)).save(tmp_path / 'target.png')
    image = np.random.default_rng(0).integers(0, 60, (32, 48, 3), np.uint8)
    transform = TRANSFORMS.build(dict(type='FourierDomainAdaptation', target=str(tmp_path), beta=0))
    output = transform(dict(img=image))['img']
    assert output.dtype == np.uint8
    np.testing.assert_allclose(output, image - image.mean((0, 1)) + (130, 110, 90), atol=0.51)
