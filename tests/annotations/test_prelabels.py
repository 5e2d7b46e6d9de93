"""Masks that are written in a labelling tool's format, and read back."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from annotation_files import HEIGHT, NOISE, POLYP, WIDTH, make_label, make_model, read_labels, write_pixels
from geo import GEOREFERENCE, write_geotiff
from PIL import Image
from prelabel_exports import FORMATS, accept_prelabels
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine, from_origin

from mmseg_osuda import InputError
from mmseg_osuda.annotations.formats import geojson
from mmseg_osuda.inference.strips import Strip
from mmseg_osuda.inputs.image_set import check_images, find_input_images
from mmseg_osuda.reports.mask_writer import MaskWriter, compute_output_names
from mmseg_osuda.reports.prelabel_writer import PrelabelWriter
from mmseg_osuda.utils.files import read_json

OUT = Path('out')
# A ring with a hole that has an island, a no-data corner, and speckles that touch diagonally.
MASK = make_label((np.s_[2:14, 3:20], 1), (np.s_[5:11, 6:16], 0), (np.s_[7, 8], 2), (np.s_[:4, 30:], 255), fill=0)
MASK[18:] = np.random.default_rng(0).choice([0, 1, 2, 255], (HEIGHT - 18, WIDTH))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_masks(masks, model=None):
    """Write ``masks``, by path in ``images``, as `predict` does. Missing images are created."""
    model, masks = model or make_model(), {Path('images', name): mask for name, mask in masks.items()}
    for file, mask in masks.items():
        if not file.exists():
            write_pixels(file, np.resize(NOISE, (*mask.shape, 3)))
    images = check_images(find_input_images('images', model), model)
    writer = MaskWriter(OUT, model.classes, images, compute_output_names(images.root, images.files), confidence=True)
    writer.write_class_list()
    for file, mask in masks.items():
        strip = Strip(0, mask, np.zeros((*mask.shape, 3), np.uint8), np.ones(mask.shape, np.float32).copy)
        writer.write_mask(writer.names[file], mask.shape, [strip])
    return writer


def assert_masks_read(path, masks, model=None, **options):
    label_set = read_labels(path, model, **options)
    assert set(label_set.labels) == {Path('images', name) for name in masks}
    for name, mask in masks.items():
        np.testing.assert_array_equal(label_set.read(Path('images', name)), mask)


def assert_round_trip(format_name, masks, model=None):
    PrelabelWriter(write_masks(masks, model), format_name).write_prelabels()
    assert_masks_read(accept_prelabels(OUT, format_name), masks, model)


@pytest.mark.parametrize('reduce_zero_label', [False, True])
@pytest.mark.parametrize('format_name', FORMATS)
def test_round_trip_keeps_pixels_and_special_names(format_name, reduce_zero_label):
    names = ['a.jpg', 'a.png', 'büro/a.jpg', 'b & "c" <1>+%20#?.v2.jpg']
    model = make_model(['<sky> & "air"', 'unlabelled', "bed's $price "], reduce_zero_label=reduce_zero_label)
    assert_round_trip(format_name, {name: np.roll(MASK, 7 * index, 1) for index, name in enumerate(names)}, model)


@pytest.mark.parametrize('format_name', FORMATS)
def test_no_data_is_not_read_as_background(format_name):
    assert_round_trip(format_name, {'a.jpg': make_label((np.s_[:9], 255), fill=1)}, make_model(POLYP))


@pytest.mark.parametrize('format_name', FORMATS)
def test_round_trip_across_strips_blocks_and_long_runs(format_name, monkeypatch):
    monkeypatch.setattr(geojson, '_BLOCK_SIDE', 300)
    mask = np.zeros((600, 1024), np.uint8)
    mask[16:32], mask[280:320, 290:310], mask[500:530, 500:540], mask[-1, -1] = 1, 2, MASK, 2  # 16 rows: 2**16 values.
    write_geotiff(Path('images/a.tif'), np.resize(NOISE, (*mask.shape, 3)))
    assert_round_trip(format_name, {'a.tif': mask})


@pytest.mark.parametrize(
    'georeference, crs_name',
    [
        ({}, 'urn:ogc:def:crs:EPSG::32633'),
        (dict(transform=GEOREFERENCE['transform'] * Affine.rotation(30)), 'urn:ogc:def:crs:EPSG::32633'),
        (dict(crs='EPSG:4326', transform=from_origin(13, 52, 1e-7, 1e-7)), None),
        (dict(crs='+proj=tmerc +lon_0=14.5 +x_0=400000 +ellps=GRS80'), None),
        (dict(crs='LOCAL_CS["site",UNIT["metre",1]]', transform=from_origin(5, 9, 0.1, 0.1)), None),
        (dict(crs=None), None),
    ],
    ids=['projected', 'rotated', 'geographic', 'custom', 'local', 'undeclared'],
)
def test_geojson_round_trip_in_map_coordinates(georeference, crs_name):
    for name in ('a.tif', 'b.tif'):  # They overlap.
        write_geotiff(Path('images', name), NOISE, **georeference)
    assert_round_trip('geojson', {'a.tif': MASK, 'b.tif': MASK[::-1].copy()})
    collection = read_json(OUT / 'geojson/a.geojson')
    assert collection.get('crs', {}).get('properties', {}).get('name') == crs_name
    assert {'class': 'dirt road'} in [feature['properties'] for feature in collection['features']]


def test_pycocotools_reads_masks_boxes_and_areas():
    PrelabelWriter(write_masks({'a.jpg': MASK, 'b.jpg': MASK}), 'coco').write_prelabels()
    coco = COCO(OUT / 'coco/annotations/instances_prelabels.json')
    assert [category['name'] for category in coco.cats.values()] == ['sky', 'dirt road', 'car', 'unlabelled']
    assert len(coco.anns) == 8
    for annotation in coco.anns.values():
        np.testing.assert_array_equal(coco.annToMask(annotation), [0, 1, 2, 255][annotation['category_id'] - 1] == MASK)
        assert annotation['bbox'] == coco_masks.toBbox(coco.annToRLE(annotation)).tolist()
        assert annotation['area'] == coco_masks.area(coco.annToRLE(annotation))


def test_cvat_labels_match_shapes_and_correction_covers_prelabels():
    model = make_model(['sky', 'bed ', 'car'])
    PrelabelWriter(write_masks({'a.jpg': MASK}, model), 'cvat').write_prelabels()
    labels, tree = read_json(OUT / 'cvat/labels.json'), ElementTree.parse(OUT / 'cvat/prelabels.xml')
    assert labels[1] == dict(name='bed', color='#966e46', type='any', attributes=[])
    assert {mask.get('label') for mask in tree.iter('mask')} == {label['name'] for label in labels}
    ElementTree.SubElement(tree.find('image'), 'box', label='car', xtl='0', ytl='0', xbr='9', ybr='6', z_order='0')
    tree.write('corrected.xml')
    assert_masks_read('corrected.xml', {'a.jpg': make_label((np.s_[:], MASK), (np.s_[:6, :9], 2))}, model)


@pytest.mark.parametrize('name, url_path', [('a b.jpg', 'images/a%20b.jpg'), ('a.tif', 'images/a.png')])
def test_label_studio_tasks_match_config_and_name_a_browser_image(name, url_path):
    PrelabelWriter(write_masks({name: MASK}, make_model(['sky', '$road', 'car'])), 'label-studio').write_prelabels()
    [task], config = read_json(OUT / 'label-studio/tasks.json'), ElementTree.parse(OUT / 'label-studio/config.xml')
    assert task['data'] == dict(image=f'/data/local-files/?d={url_path}')
    assert not any('$' in label.get('value') for label in config.iter('Label'))
    assert {result['value']['brushlabels'][0] for result in task['predictions'][0]['result']} == {
        label.get('alias', label.get('value')) for label in config.iter('Label')
    }
    copies = [np.array(Image.open(path)).tolist() for path in OUT.glob('label-studio/images/*')]
    assert copies == ([NOISE.tolist()] if name == 'a.tif' else [])
    assert_masks_read(OUT, {name: MASK}, make_model(['sky', '$road', 'car']))
    with pytest.raises(InputError, match='tasks to import into Label Studio'):
        read_labels(OUT / 'label-studio/tasks.json')


def test_output_directory_with_masks_and_prelabels_needs_label_format():
    PrelabelWriter(write_masks({'a.jpg': MASK}), 'cvat').write_prelabels()
    with pytest.raises(InputError, match='several formats.*--label-format'):
        read_labels(OUT)
    for label_format in ('masks', 'cvat'):
        assert_masks_read(OUT, {'a.jpg': MASK}, label_format=label_format)


@pytest.mark.parametrize('format_name', ['cvat', 'label-studio', 'coco'])
def test_bitmap_formats_reject_huge_raster(format_name):
    writer = write_masks({'a.jpg': MASK})
    writer.images = writer.images.replace_images([replace(writer.images.statistics[0], shape=(20_000, 20_000, 3))])
    with pytest.raises(InputError, match='a.jpg has over .* --format geojson'):
        PrelabelWriter(writer, format_name)


def test_cvat_rejects_name_that_xml_cannot_hold():
    with pytest.raises(InputError, match=r'a\\x07.jpg.* control character'):
        PrelabelWriter(write_masks({'a\a.jpg': MASK}), 'cvat')


def test_geojson_rejects_control_points():
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in [(0, 0), (0, 9), (9, 0)]]
    write_geotiff(Path('images/a.tif'), NOISE, transform=None, gcps=points)
    with pytest.raises(InputError, match='a.tif is georeferenced without a geotransform'):
        PrelabelWriter(write_masks({'a.tif': MASK}), 'geojson')


@pytest.mark.parametrize(
    'edit',
    [
        lambda image: image.convert('RGB'),
        lambda image: image.remap_palette([2, 1, 0]),
        lambda image: image.resize((9, 9)),
        lambda image: Image.new('L', image.size, 3),
    ],
    ids=['rgb', 'palette', 'size', 'id'],
)
def test_reencoded_mask_is_not_converted(edit):
    writer = write_masks({'a.jpg': MASK})
    edit(Image.open(OUT / 'masks/a.png')).save(OUT / 'masks/a.png')
    with pytest.raises(InputError, match='a.png no longer has'):
        PrelabelWriter(writer, 'cvat').write_prelabels()
    assert not (OUT / 'cvat/prelabels.xml').exists()
