"""Repeated --answers and --target-labels merge. The later one wins where they conflict."""

import json
import zipfile

import numpy as np
import pytest
from annotation_files import write_row_answers, write_strip_mask
from PIL import Image
from support import META

from mmseg_osuda import InputError, adapt
from mmseg_osuda.cli import main
from mmseg_osuda.utils.files import read_json


@pytest.fixture
def annotations(tmp_path):
    first = write_row_answers(tmp_path / 'first.json', (1, 1), (2, 1), (3, 1))
    second = write_row_answers(tmp_path / 'second.json', (2, 4), (3, None), (4, 3))
    write_strip_mask(tmp_path / 'first', '001.png', slice(0, 20), 4)
    write_strip_mask(tmp_path / 'first', '002.png', slice(0, 20), 3)
    write_strip_mask(tmp_path / 'second', '001.png', slice(10, 30), 1)
    with zipfile.ZipFile(tmp_path / 'second.zip', 'w') as archive:
        archive.write(tmp_path / 'second/001.png', '001.png')
    return dict(answers=[first, second], target_labels=[tmp_path / 'first', tmp_path / 'second.zip'])


def run_main(command, inputs, output_directory, annotations, *flags):
    options = [f'--{name.replace("_", "-")}={path}' for name, paths in annotations.items() for path in paths]
    assert main([command, *map(str, inputs), f'--out={output_directory}', '--encoder=none', *options, *flags]) == 0


def test_label_merges_repeated_annotations(annotations, user_config, source, data, tmp_path):
    run_main('label', (user_config, source, data / 'night/images'), tmp_path / 'out', annotations)
    masks = [np.array(Image.open(tmp_path / f'out/masks/00{index}.png')) for index in range(3)]
    assert masks[0][5, 1:5].tolist() == [1, 4, 1, 3]
    assert (masks[1][40:60, :10] == 4).all()
    assert (masks[1][40:60, 10:30] == 1).all()
    assert (masks[2][40:60, :20] == 3).all()


def test_ask_keeps_the_answers_of_every_file(annotations, user_config, source, data, tmp_path):
    run_main('ask', (user_config, source, data / 'night/images'), tmp_path / 'out', annotations, '--questions=3')
    page = (tmp_path / 'out/questions.html').read_text(encoding='utf-8')
    compact_page = ''.join(page.split())
    for x, index in ((1, 1), (2, 4), (4, 3)):
        point = {'class': META['classes'][index], 'image': '000.png', 'x': x, 'y': 5}
        assert json.dumps(point, separators=(',', ':')) in compact_page


def test_adapt_takes_lists_and_resumes_only_in_the_same_order(annotations, user_config, source, data, tmp_path):
    arguments = user_config, source, data / 'night/images', tmp_path / 'out'
    adapt(*arguments, encoder='none', config_only=True, **annotations)
    entries = read_json(tmp_path / 'out/work/inputs/known.json')
    assert entries[0]['points'] == [[1, 5, 1], [2, 5, 4], [3, 5, 1], [4, 5, 3]]
    assert [bool(entry['mask']) for entry in entries] == [False, True, True]
    annotations['target_labels'].reverse()
    with pytest.raises(InputError, match='target annotations differ'):
        adapt(*arguments, encoder='none', resume=True, **annotations)
