"""Archives, and the options for one set of labels."""

import gc
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
from annotation_files import (
    EYE,
    FLAT_SQUARE,
    assert_labels,
    make_model,
    make_parents,
    make_shape,
    make_square,
    read_labels,
    write_coco,
    write_labelme,
)

from mmseg_osuda import InputError
from mmseg_osuda.annotations.label_options import LabelOptions, parse_label_options

pytestmark = pytest.mark.usefixtures('image_directory')


def test_archive_is_named_in_errors_and_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, 'tempdir', str(make_parents(tmp_path / 'temporary/x').parent))
    write_coco((1, 1, FLAT_SQUARE), path='export/annotations/instances_default.json')
    shutil.make_archive('task', 'zip', 'export')
    assert assert_labels('task.zip', {'a.jpg': make_square(2)}).export.list_label_files() == [Path('task.zip')]
    with pytest.raises(InputError, match='"car" in task.zip/annotations/instances_default.json'):
        read_labels('task.zip', make_model(EYE))
    gc.collect()
    assert not list(Path('temporary').iterdir())


@pytest.mark.parametrize('member', ['./a.json', 'labels\\a.json', '../a.json'])
def test_archive_member_names_are_normalized(member):
    with zipfile.ZipFile('labels.zip', 'w') as archive:
        archive.writestr('./', '')
        archive.writestr('__MACOSX/._a.json', 'resource fork')
        archive.writestr(member, Path(write_labelme('a.json', make_shape('car'))).read_text())
    assert_labels('labels.zip', {'a.jpg': make_square(2)})


def test_label_options_apply_to_all_sets_unless_prefixed():
    options = parse_label_options(['coco', 'val=masks'], Path('a=b.json'), 'target=_mask')
    assert options == dict(
        source=LabelOptions('coco', 'a=b.json'),
        val=LabelOptions('masks', 'a=b.json'),
        target=LabelOptions('coco', 'a=b.json', '_mask'),
    )
    with pytest.raises(InputError, match='--label-format has two values'):
        parse_label_options(['coco', 'masks'])
