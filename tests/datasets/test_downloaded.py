import shutil
from functools import partial

import cv2
import miniatures
import numpy as np
import pytest
from miniatures import LABEL_IDS, SYNTHIA_IDS, make_stripes, save_image
from mmseg.registry import DATASETS
from PIL import Image
from support import CONFIGS, LABEL, LOAD, REAL_DATA, make_dataset_config, needs_real_data

from mmseg_osuda import InputError
from mmseg_osuda.io.config_files import read_config


def build_dataset(dataset_type, root, **options):
    return DATASETS.build({'type': dataset_type, 'data_root': str(root), 'pipeline': [LOAD, LABEL], **options})


DATASET_CASES = [
    ('GTA5Dataset', miniatures.write_gta5, 'train', 2, 19),
    ('SynthiaDataset', miniatures.write_synthia, 'train', 2, 19),
    ('RawCityscapesDataset', miniatures.write_cityscapes, 'val', 2, 19),
    ('RawCityscapesDataset', partial(miniatures.write_cityscapes, train_ids=True), 'train', 8, 19),
    ('RawDarkZurichDataset', miniatures.write_dark_zurich, 'val', 1, 19),
    ('ACDCDataset', miniatures.write_acdc, 'val', 4, 19),
    ('ACDCDataset', partial(miniatures.write_acdc, flat=True), 'train', 4, 19),
    ('SUNRGBDDataset', miniatures.write_sunrgbd, 'test', 2, 13),
    ('SceneNetDataset', miniatures.write_scenenet, 'train', 4, 13),
    ('CamVidDataset', miniatures.write_camvid, 'val', 1, 11),
]


@pytest.mark.parametrize('dataset_type, write_files, split, sample_count, class_count', DATASET_CASES)
def test_downloaded_dataset_reads_layout_and_maps_classes(
    dataset_type, write_files, split, sample_count, class_count, tmp_path
):
    with pytest.raises(InputError, match='absent does not exist. Set data_root to a directory that contains .*png'):
        build_dataset(dataset_type, tmp_path / 'absent', split=split)
    with pytest.raises(InputError, match='has no .* Set data_root to a directory that contains'):
        build_dataset(dataset_type, tmp_path, split=split)
    write_files(tmp_path)
    dataset = build_dataset(dataset_type, tmp_path, split=split)
    assert len(dataset) == sample_count
    assert len(dataset.metainfo['classes']) == len(dataset.metainfo['palette']) == class_count
    assert (dataset[0]['gt_seg_map'] == make_stripes([*range(class_count), 255])).all()


def test_gta5_skips_missing_labels_resizes_and_rejects_invalid_labels(tmp_path):
    miniatures.write_gta5(tmp_path)
    (tmp_path / 'labels' / '00002.png').unlink()
    save_image(tmp_path / 'labels' / '00001.png', make_stripes([*LABEL_IDS, 0]).repeat(3, 0).repeat(2, 1), palette=True)
    dataset = build_dataset('GTA5Dataset', tmp_path)
    assert len(dataset) == 1
    assert (dataset[0]['gt_seg_map'] == make_stripes([*range(19), 255])).all()
    save_image(tmp_path / 'labels' / '00001.png', make_stripes([7, 99]))
    with pytest.raises(InputError, match='00001.png contains ids .*: 99'):
        dataset[0]
    miniatures.write_random_image(tmp_path / 'labels' / '00001.png')
    with pytest.raises(InputError, match='00001.png contains colours'):
        dataset[0]


def test_downloaded_dataset_requires_labels_only_with_label_loader(tmp_path):
    miniatures.write_cityscapes(tmp_path)
    next(tmp_path.glob('gtFine/val/*/*labelIds.png')).unlink()
    with pytest.raises(InputError, match='labels are missing .*lindau'):
        build_dataset('RawCityscapesDataset', tmp_path, split='val')
    shutil.rmtree(tmp_path / 'gtFine')
    assert len(build_dataset('RawCityscapesDataset', tmp_path, pipeline=[LOAD])) == 8


def test_downloaded_dataset_remaps_metainfo_class_subset(tmp_path):
    miniatures.write_cityscapes(tmp_path)
    label = build_dataset('RawCityscapesDataset', tmp_path, metainfo=dict(classes=['sky', 'road']))[0]['gt_seg_map']
    assert (label == make_stripes([1, *[255] * 9, 0, *[255] * 9])).all()


def test_acdc_selects_and_validates_conditions(tmp_path):
    miniatures.write_acdc(tmp_path)
    assert ['night' in item['img_path'] for item in build_dataset('ACDCDataset', tmp_path, conditions='night')] == [
        True
    ]
    shutil.rmtree(tmp_path / 'rgb_anon' / 'snow')
    with pytest.raises(InputError, match='no images for snow'):
        build_dataset('ACDCDataset', tmp_path)


def test_scenenet_selects_and_caches_frames_by_class_count(tmp_path):
    def list_frames(max_frames):
        dataset = build_dataset('SceneNetDataset', tmp_path, max_frames=max_frames)
        return [dataset.get_data_info(index)['img_path'].partition('/train/')[2] for index in range(len(dataset))]

    miniatures.write_scenenet(tmp_path)
    assert list_frames(2) == ['0/0/photo/0.jpg', '0/1/photo/0.jpg']
    assert len(list_frames(None)) == 4
    (tmp_path / 'train/0/1/instance/0.png').write_bytes(b'broken')
    assert len(list_frames(2)) == 2  # From the index: no label is read again.
    assert list_frames(1) == ['0/0/photo/0.jpg']  # The trajectory with fewer classes is not read.
    shutil.rmtree(tmp_path / 'pySceneNetRGBD')
    with pytest.raises(InputError, match='git clone'):
        list_frames(1)


@needs_real_data
@pytest.mark.parametrize('name', ['gta5', 'synthia'])
def test_source_only_config_decodes_real_labels(name):
    config = read_config(CONFIGS / 'osuda' / 'source_only' / f'deeplabv2_r101_{name}.py').train_dataloader.dataset
    sample = DATASETS.build(dict(config, data_root=str(REAL_DATA / 'raw' / name)))[0]
    path = sample['data_samples'].seg_map_path
    ids = np.array(Image.open(path)) if name == 'gta5' else cv2.imread(path, cv2.IMREAD_UNCHANGED)[..., 2]
    expected = np.full(ids.shape, 255, np.uint8)
    for train_id, label_id in enumerate(LABEL_IDS if name == 'gta5' else SYNTHIA_IDS):
        expected[ids == label_id] = train_id
    label = sample['data_samples'].gt_sem_seg.data[0].numpy()
    assert sample['inputs'].shape == (3, 760, 1280)
    assert len(np.unique(label)) > 8
    assert np.array_equal(label, Image.fromarray(expected).resize((1280, 760), Image.NEAREST))


@pytest.mark.slow
def test_seeded_split_is_nested_disjoint_and_reproducible(data):
    def list_paths(part, fraction, seed):
        config = dict(
            type='SeededSplit', dataset=make_dataset_config(data / 'day', []), fraction=fraction, seed=seed, part=part
        )
        return {item['img_path'] for item in DATASETS.build(config)}

    for seed in range(3):
        eighth, quarter, complement = (
            list_paths('labelled', 1 / 8, seed),
            list_paths('labelled', 1 / 4, seed),
            list_paths('unlabelled', 1 / 4, seed),
        )
        assert (len(eighth), len(quarter), len(complement)) == (1, 2, 6)
        assert eighth < quarter
        assert not quarter & complement
    assert list_paths('labelled', 1 / 4, 0) == list_paths('labelled', 1 / 4, 0) != list_paths('labelled', 1 / 4, 1)
