"""Every command's label options take every format, and the options that settle ambiguous labels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from annotation_files import write_json, write_pixels
from mmseg.registry import DATASETS
from PIL import Image
from rasterio import features
from support import META

from mmseg_osuda import InputError, adapt, ask, evaluate, label
from mmseg_osuda.cli import main
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.recipes.run_directory import relocate_config


def read_mask(path):
    return np.array(Image.open(path))


@pytest.fixture
def polygon_labels(data, tmp_path):
    """The day labels as a zip of GeoJSON files, in which the first class is called "heaven"."""
    names = ['heaven', *META['classes'][1:]]
    for path in (data / 'day/labels').iterdir():
        shapes = [
            dict(geometry=shape, properties=dict(label=names[int(index)]))
            for shape, index in features.shapes(read_mask(path))
        ]
        write_json(tmp_path / f'polygons/{path.stem}.geojson', dict(type='FeatureCollection', features=shapes))
    return shutil.make_archive(tmp_path / 'polygons', 'zip', tmp_path / 'polygons')


@pytest.fixture
def class_map(tmp_path):
    return write_json(tmp_path / 'map.json', dict(heaven=META['classes'][0]))


def test_evaluate_scores_polygons_as_masks(polygon_labels, class_map, user_config, source, data, capsys):
    arguments = user_config, source, data / 'day/images'
    assert (
        main(
            [
                'evaluate',
                *map(str, arguments),
                polygon_labels,
                f'--class-map={class_map}',
                '--label-format=geojson',
                '--json',
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)['miou'] == evaluate(*arguments, data / 'day/labels').miou


def test_adapt_stores_converted_source_labels_in_run(polygon_labels, class_map, user_config, source, data, tmp_path):
    arguments = user_config, source, data / 'night/images', tmp_path / 'out'
    options = dict(source_images=data / 'day/images', source_labels=polygon_labels, encoder='none', config_only=True)
    adapt(*arguments, class_map=f'source={class_map}', **options)
    write_json(class_map, dict(heaven=None))
    with pytest.raises(InputError, match='label options differ.*--class-map'):
        adapt(*arguments, class_map=class_map, resume=True, **options)
    config = relocate_config(read_config((tmp_path / 'out').rename(tmp_path / 'moved') / 'config.py'))
    dataset_config = config.train_dataloader.dataset.labelled
    sample = DATASETS.build(dict(dataset_config, pipeline=dataset_config.pipeline[:2]))[0]
    np.testing.assert_array_equal(sample['gt_seg_map'], read_mask(data / 'day/labels' / Path(sample['img_path']).name))


def test_label_reads_converted_source_labels(polygon_labels, class_map, user_config, source, data, encoder, tmp_path):
    arguments, options = (
        (user_config, source, data / 'night/images/000.png'),
        dict(source_images=data / 'day/images', encoder=encoder),
    )
    [actual] = label(*arguments, tmp_path / 'a', source_labels=polygon_labels, class_map=class_map, **options)
    [expected] = label(*arguments, tmp_path / 'b', source_labels=data / 'day/labels', **options)
    np.testing.assert_array_equal(read_mask(actual), read_mask(expected))


def test_ask_records_image_sizes(user_config, source, data, tmp_path):
    image = write_pixels(tmp_path / 'a.png', read_mask(data / 'night/images/000.png'))
    page = ask(user_config, source, image, tmp_path / 'out', encoder='none', questions=2)
    content = json.loads(page.with_suffix('.json').read_text())
    assert content['image_sizes'] == {'a.png': dict(width=128, height=96)}
    assert '"image_sizes"' in page.read_text(encoding='utf-8')
