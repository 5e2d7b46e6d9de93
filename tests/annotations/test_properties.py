"""Seeded property tests: any mask survives each format, and a damaged file raises nothing but `InputError`."""

import base64
import io
import json
import re
import shutil
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from annotation_files import (
    HEIGHT,
    PALETTE,
    STREET,
    UNLABELLED,
    WIDTH,
    assert_labels,
    make_coco,
    make_model,
    make_region,
    make_shape,
    make_task,
    write_coco,
    write_cvat,
    write_geojson,
    write_json,
    write_labelme,
    write_pixels,
    write_text,
)
from PIL import Image
from pycocotools import mask as coco_masks
from rasterio import features

from mmseg_osuda import InputError
from mmseg_osuda.annotations.class_map import ClassMap
from mmseg_osuda.annotations.export import Export
from mmseg_osuda.annotations.formats import read_annotations
from mmseg_osuda.annotations.label_options import LabelOptions
from mmseg_osuda.annotations.label_set import build_label_set
from mmseg_osuda.io.image_files import find_images
from mmseg_osuda.io.mask_files import save_mask

pytestmark = pytest.mark.usefixtures('image_directory')
INVALID_VALUES = [None, True, -1, 0, 0.5, 10**7, 10**30, float('nan'), '', 'x', '\0', '/', [], [[]], [1], {}, {'a': 1}]


def make_random_label(rng, block_size):
    label = rng.choice(np.uint8([0, 1, 2, UNLABELLED]), (HEIGHT // block_size, WIDTH // block_size))
    label.flat[:3] = range(3)
    return label.repeat(block_size, 0).repeat(block_size, 1)


def list_layers(label):
    return [(index, name, label == index) for index, name in enumerate(STREET)]


def compute_runs(values):
    return [(value, len(list(group))) for value, group in groupby(values.ravel().tolist())]


def write_mask(label):
    return write_pixels('export/a.png', label)


def write_palette_mask(label):
    save_mask(Path('export/a.png'), label, PALETTE)


def write_voc(label):
    write_text(
        'export/labelmap.txt', ''.join(f'{name}:{index},9,9::\n' for index, name in enumerate(['background', *STREET]))
    )
    write_pixels('export/SegmentationClass/a.png', np.dstack(np.broadcast_arrays(label + np.uint8(1), 9, 9)))


def write_roboflow(label):
    write_text(
        'export/_classes.csv', ''.join(f'{index}, {name}\n' for index, name in enumerate(['background', *STREET]))
    )
    write_pixels('export/a_jpg.rf.0f_mask.png', label + np.uint8(1))


def write_labelme_masks(label):
    shapes = []
    for _, name, layer in list_layers(label):
        Image.fromarray(layer).save(png := io.BytesIO(), 'PNG')
        shapes.append(
            make_shape(name, [[0, 0], [WIDTH - 1, HEIGHT - 1]], 'mask', mask=base64.b64encode(png.getvalue()).decode())
        )
    write_labelme('export/a.json', *shapes)


def write_coco_runs(label):
    masks = [coco_masks.encode(np.asfortranarray(layer, np.uint8)) for _, _, layer in list_layers(label)]
    objects = [(1, index, dict(mask, counts=mask['counts'].decode())) for index, mask in enumerate(masks, 1)]
    write_coco(*objects, path='export/coco.json', names=STREET)


def list_row_polygons(label):
    """Return the class index and the corners of each horizontal run."""
    polygons = []
    for y, row in enumerate(label):
        x = 0
        for index, length in compute_runs(row):
            polygons += [(index, [[x, y], [x + length, y], [x + length, y + 1], [x, y + 1]])] * (index != UNLABELLED)
            x += length
    return polygons


def write_coco_polygons(label):
    objects = [(1, index + 1, [sum(corners, [])]) for index, corners in list_row_polygons(label)]
    write_coco(*objects, path='export/coco.json', names=STREET)


def write_labelme_polygons(label):
    write_labelme('export/a.json', *(make_shape(STREET[index], corners) for index, corners in list_row_polygons(label)))


def write_coco_panoptic(label):
    segments = [dict(id=index * 257, category_id=index) for index in (1, 2, 3)]
    write_pixels('export/panoptic/a.png', np.dstack([label + np.uint8(1)] * 2 + [0 * label]))
    write_json(
        'export/panoptic.json',
        make_coco(names=STREET) | dict(annotations=[dict(image_id=1, file_name='a.png', segments_info=segments)]),
    )


def write_cvat_runs(label):
    elements = ''
    for _, name, layer in list_layers(label):
        lengths = [0] * int(layer[0, 0]) + [length for _, length in compute_runs(layer)]
        elements += (
            f'<mask label="{name}" rle="{str(lengths)[1:-1]}" left="0" top="0" width="{WIDTH}" height="{HEIGHT}"/>'
        )
    write_cvat(elements)


def write_label_studio_brushes(label):
    results = []
    for _, name, layer in list_layers(label):
        bits = f'{4 * layer.size:032b}{7:05b}' + '1111' * 4
        for value, length in compute_runs(layer * 255):  # A single pixel is stored as four literal values.
            bits += f'{length > 1:b}00{4 * length - 1:016b}' + f'{value:08b}' * (1 if length > 1 else 4)
        results.append(make_region(rle=np.packbits(list(map(int, bits))).tolist(), brushlabels=[name]))
    write_json('export/tasks.json', [make_task(*results)])


def write_geojson_polygons(label):
    shapes = features.shapes(label, label != UNLABELLED)
    write_geojson(
        'export/a.geojson',
        *(dict(geometry=shape, properties=dict(label=STREET[int(index)])) for shape, index in shapes),
    )


WRITERS = [
    write_mask,
    write_palette_mask,
    write_voc,
    write_roboflow,
    write_labelme_masks,
    write_labelme_polygons,
    write_coco_runs,
    write_coco_polygons,
    write_coco_panoptic,
    write_cvat_runs,
    write_label_studio_brushes,
    write_geojson_polygons,
]


@pytest.mark.parametrize('write_export', WRITERS)
def test_random_label_survives_round_trip(write_export):
    for block_size in (1, 2, 10):
        write_export(label := make_random_label(np.random.default_rng(block_size), block_size))
        assert_labels('export', {'a.jpg': label}, images='images/a.jpg', is_partial=block_size == 2)


def replace_random_value(node, rng):
    """Return parsed JSON with one value, at a random depth, replaced or deleted."""
    if not isinstance(node, dict | list) or not node or rng.random() < 0.1:
        return INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    key = list(node if isinstance(node, dict) else range(len(node)))[rng.integers(len(node))]
    node[key] = replace_random_value(node[key], rng)
    if rng.random() < 0.05:
        del node[key]
    return node


def damage_content(file, data, rng):
    position = rng.integers(len(data))
    if rng.random() < 0.7 and 'json' in file.suffix:
        return json.dumps(replace_random_value(json.loads(data), rng)).encode()
    if rng.random() < 0.7 and file.suffix == '.xml':
        start, end = rng.choice([match.span(1) for match in re.finditer(rb'"(.*?)"', data)])
        return data[:start] + str(INVALID_VALUES[rng.integers(len(INVALID_VALUES))]).encode() + data[end:]
    return data[:position] + (rng.bytes(2) + data[position + 2 :] if rng.random() < 0.7 else b'')


@pytest.mark.parametrize('write_export', WRITERS)
def test_damaged_export_raises_only_input_error(write_export):
    rng, images, encoding = np.random.default_rng(0), find_images('images/a.jpg'), make_model().classes.label_encoding
    write_export(make_random_label(rng, 10))
    shutil.make_archive('export', 'zip', 'export')
    for file in [*sorted(Path('export').rglob('*.*')), Path('export.zip')]:
        data = file.read_bytes()
        for _ in range(10 if file.suffix == '.zip' else 50):
            file.write_bytes(damage_content(file, data, rng))
            with suppress(InputError):
                read_annotations(export := Export(file.parts[0], LabelOptions(), ClassMap(STREET)))
                build_label_set(export, images, {images.files[0]: (HEIGHT, WIDTH)}, encoding, is_partial=True)
        file.write_bytes(data)
