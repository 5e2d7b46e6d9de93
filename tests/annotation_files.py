"""Writes small annotation files in every format, and reads them for a stub model.

Paths are relative to the working directory, whose ``images`` has the images.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mmengine.config import Config
from PIL import Image
from support import LABEL, LOAD, META, PACK

from mmseg_osuda.annotations.label_options import LabelOptions
from mmseg_osuda.inputs.class_spec import ClassSpec
from mmseg_osuda.inputs.image_set import check_images, find_input_images
from mmseg_osuda.inputs.label_reading import exclude_label_files, open_export, read_label_set
from mmseg_osuda.inputs.pipeline_spec import read_pipeline_spec
from mmseg_osuda.utils.virtual_paths import Window

HEIGHT, WIDTH, UNLABELLED = 30, 40, 255
STREET, POLYP, EYE = ['sky', 'dirt road', 'car'], ['background', 'polyp'], ['background', 'disc', 'cup']
PALETTE = [[70, 130, 180], [150, 110, 70], [220, 20, 60]]
SQUARE, SQUARE_SLICE = [[10, 5], [20, 5], [20, 15], [10, 15]], np.s_[5:15, 10:20]
FLAT_SQUARE = [sum(SQUARE, [])]
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def make_parents(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_text(path, text):
    make_parents(path).write_text(text)
    return path


def write_json(path, content):
    return write_text(path, json.dumps(content))


def write_pixels(path, pixels, **options):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(make_parents(path), **options)
    return path


def write_images(*names, **options):
    for name in names:
        write_pixels(f'images/{name}', NOISE, **options)


def make_label(*regions, fill=UNLABELLED):
    """Each region is an index expression and a value."""
    label = np.full((HEIGHT, WIDTH), fill, np.uint8)
    for index, value in regions:
        label[index] = value
    return label


def make_square(value, fill=UNLABELLED):
    return make_label((SQUARE_SLICE, value), fill=fill)


def make_shape(label, points=SQUARE, shape_type='polygon', **fields):
    return dict(label=label, points=points, shape_type=shape_type, **fields)


def write_labelme(path, *shapes, **fields):
    content = dict(shapes=shapes, imagePath=f'{Path(path).stem}.jpg', imageHeight=HEIGHT, imageWidth=WIDTH)
    return write_json(path, content | fields)


def make_coco(*objects, images=('a.jpg', 'b.jpg'), names=('car', 'dirt_road', 'unused')):
    """Each object is its image id and its category id, both from 1, and its segmentation."""
    return dict(
        images=[dict(id=index, file_name=name, height=HEIGHT, width=WIDTH) for index, name in enumerate(images, 1)],
        categories=[dict(id=index, name=name) for index, name in enumerate(names, 1)],
        annotations=[dict(zip(('image_id', 'category_id', 'segmentation'), entry, strict=True)) for entry in objects],
    )


def write_coco(*objects, path='coco.json', **options):
    return write_json(path, make_coco(*objects, **options))


def write_cvat(elements, path='export/annotations.xml', name='a.jpg'):
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    images = f'<image name="{name}" {size}>{elements}</image><image name="b.jpg" {size}/>'
    return write_text(path, f'<annotations><version>1.1</version>{images}</annotations>')


def write_cvat_masks(names, ids):
    """Write an export with ``ids`` on a, and nothing on b."""
    colours = np.array([[0, 0, 0], [250, 50, 83], [51, 221, 255]], np.uint8)
    lines = [f'{name}:{r},{g},{b}::' for name, (r, g, b) in zip(['background', *names], colours, strict=False)]
    write_text('export/labelmap.txt', '\n'.join(['# label:color_rgb:parts:actions', *lines]))
    for name, image_ids in dict(a=ids, b=make_label(fill=0)).items():
        write_pixels(f'export/SegmentationClass/{name}.png', colours[image_ids])
        write_pixels(f'export/SegmentationObject/{name}.png', colours[image_ids] // 2)
    return 'export'


def make_region(**value):
    return dict(original_width=WIDTH, original_height=HEIGHT, value=value)


def make_task(*results, url='/data/upload/3/5c0de1ab-a.jpg'):
    return dict(id=1, data=dict(image=url), annotations=[dict(result=results, was_cancelled=False)])


def make_feature(geometry_type, coordinates, **properties):
    return dict(type='Feature', properties=properties, geometry=dict(type=geometry_type, coordinates=coordinates))


def write_geojson(path, *features, **members):
    return write_json(path, dict(type='FeatureCollection', features=features, **members))


def make_model(names=STREET, palette=PALETTE, reduce_zero_label=False, ignored_ids=(), pipeline=(LOAD, LABEL, PACK)):
    classes = ClassSpec(names, palette[: len(names)], reduce_zero_label, {}, list(ignored_ids))
    config = Config(dict(model={}, test_pipeline=list(pipeline)))
    return SimpleNamespace(classes=classes, channel_count=3, dataset_meta={}, config=config, crop_size=(HEIGHT, WIDTH))


def read_labels(path, model=None, images='images', is_partial=True, **options):
    model = model or make_model()
    image_list = find_input_images(images, model)
    export = open_export(path, image_list, model, LabelOptions(**options))
    image_set = check_images(exclude_label_files(image_list, [export]), model)
    pipeline = read_pipeline_spec(model.config, image_set.load(image_set.files[0]))
    return read_label_set(export, image_set, model, pipeline, is_partial)


def assert_labels(path, expected, *arguments, **options):
    """``expected`` has the label of each labelled image, by its path in ``images``."""
    label_set = read_labels(path, *arguments, **options)
    assert [file.relative_to('images').as_posix() for file in label_set.labels] == list(expected)
    for file, expected_label in zip(label_set.labels, expected.values(), strict=True):
        label = label_set.read(file, Window(0, 0, HEIGHT, WIDTH))
        assert label.dtype == np.uint8
        np.testing.assert_array_equal(label, expected_label)
        np.testing.assert_array_equal(label_set.read(file, Window(7, 12, 20, 25)), expected_label[7:27, 12:37])
    return label_set


def write_row_answers(path, *points):
    """Each point is (x, class index or None), in row 5 of the first image."""
    names = dict(enumerate(META['classes']))
    entries = [{'image': '000.png', 'x': x, 'y': 5, 'class': names.get(index)} for x, index in points]
    path.write_text(json.dumps(dict(format=1, points=entries)))
    return path


def write_strip_mask(directory, name, columns, index):
    mask = np.full((96, 128), 255, np.uint8)
    mask[40:60, columns] = index
    directory.mkdir(exist_ok=True)
    Image.fromarray(mask).save(directory / name)
    return directory
