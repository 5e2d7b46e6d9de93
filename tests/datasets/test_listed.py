import json

import pytest
from mmseg.registry import DATASETS

from mmseg_osuda import InputError

ENTRIES = [dict(img_path='a.png', seg_map_path='a_label.png'), dict(img_path='b.png')]


def test_listed_dataset_data_list_matches_ann_file(tmp_path):
    (ann_file := tmp_path / 'list.json').write_text(json.dumps(ENTRIES))
    from_file = DATASETS.build(dict(type='ListedDataset', ann_file=str(ann_file)))
    from_list = DATASETS.build(dict(type='ListedDataset', data_list=ENTRIES))
    assert [sample['img_path'] for sample in from_list] == ['a.png', 'b.png']
    assert from_list[0]['seg_map_path'] == 'a_label.png'
    assert from_file[0] == dict(from_list[0], seg_map_path=str(tmp_path / 'a_label.png'))
    assert from_file[1] == from_list[1]


@pytest.mark.parametrize('options', [{}, dict(ann_file='list.json', data_list=ENTRIES)])
def test_listed_dataset_requires_exactly_one_list(options):
    with pytest.raises(InputError, match='exactly one of ann_file'):
        DATASETS.build(dict(type='ListedDataset', **options))
