"""Labels that are aligned with their images by coordinates."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import rasterio
from annotation_files import (
    EYE,
    HEIGHT,
    NOISE,
    POLYP,
    SQUARE,
    SQUARE_SLICE,
    UNLABELLED,
    WIDTH,
    assert_labels,
    make_feature,
    make_label,
    make_model,
    make_parents,
    make_shape,
    make_square,
    read_labels,
    write_geojson,
    write_json,
    write_labelme,
    write_pixels,
)
from rasterio import Affine, warp

from mmseg_osuda import InputError
from mmseg_osuda.annotations.class_map import ClassMap
from mmseg_osuda.annotations.export import Export
from mmseg_osuda.annotations.formats import read_annotations
from mmseg_osuda.annotations.label_options import LabelOptions
from mmseg_osuda.annotations.label_set import build_label_set
from mmseg_osuda.io.image_files import ImageList
from mmseg_osuda.utils.virtual_paths import Window

CRS, TRANSFORM = 'EPSG:32633', Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
IDS = make_label((SQUARE_SLICE, 1), (np.s_[20:], 2), fill=0)


def write_raster(path, pixels, transform=TRANSFORM, crs=CRS, **profile):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    count, height, width = bands.shape
    with rasterio.open(
        make_parents(path), 'w', 'GTiff', width, height, count, crs, transform, bands.dtype, **profile
    ) as dataset:
        dataset.write(bands)
    return path


def shift_transform(x, y=0):
    return TRANSFORM * Affine.translation(x, y)


@pytest.fixture(autouse=True)
def georeferenced_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster('images/a.tif', NOISE)


@pytest.mark.parametrize('is_partial', [False, True])
@pytest.mark.parametrize(
    'pixels, transform, expected',
    [
        (IDS[:, 12:], shift_transform(12), np.where(np.arange(WIDTH) < 12, UNLABELLED, IDS)),
        (np.pad(IDS, 9), shift_transform(-9, -9), IDS),
        (IDS[::5, ::5], TRANSFORM * Affine.scale(5), IDS),
        (IDS.repeat(3, 0).repeat(2, 1), TRANSFORM * Affine.scale(1 / 2, 1 / 3), IDS),
        (IDS[::-1], shift_transform(0, HEIGHT) * Affine.scale(1, -1), IDS),
    ],
)
def test_mask_on_another_grid_is_aligned(pixels, transform, expected, is_partial):
    write_raster('labels/a.tif', pixels, transform)
    with mock.patch('mmseg_osuda.annotations.georeferencing._MAX_WARPED_PIXELS', 2000):
        assert_labels('labels', {'a.tif': expected}, is_partial=is_partial)


def test_mask_in_another_crs_is_aligned():
    west, south, east, north = warp.transform_bounds(
        CRS, 'EPSG:4326', *rasterio.transform.array_bounds(HEIGHT, WIDTH, TRANSFORM)
    )
    transform, pixels = (
        rasterio.transform.from_bounds(west, south, east, north, 200, 200),
        np.zeros((200, 200), np.uint8),
    )
    warp.reproject(IDS, pixels, src_transform=TRANSFORM, src_crs=CRS, dst_transform=transform, dst_crs='EPSG:4326')
    assert_labels(write_raster('a.tif', pixels, transform, 'EPSG:4326'), {'a.tif': IDS})


@pytest.mark.parametrize('dtype, nodata', [('uint8', 0), ('int16', -9999), ('float32', np.nan)])
def test_declared_no_data_is_unlabelled(dtype, nodata):
    write_raster('a.tif', np.where(IDS, IDS.astype(dtype), nodata).astype(dtype), nodata=nodata)
    assert_labels('a.tif', {'a.tif': np.where(IDS, IDS, UNLABELLED)}, make_model(EYE))


def test_mosaic_labels_every_image_that_it_overlaps():
    write_raster('images/b.tif', NOISE, shift_transform(WIDTH))
    write_raster('images/c.tif', NOISE, shift_transform(2 * WIDTH))
    assert_labels(write_raster('mosaic.tif', np.hstack([IDS, 2 - IDS])), {'a.tif': IDS, 'b.tif': 2 - IDS})


def test_mask_tiles_are_merged_unless_they_conflict():
    write_raster('labels/west.tif', IDS[:, :25])
    write_raster('labels/east.tif', IDS[:, 15:], shift_transform(15))
    assert_labels('labels', {'a.tif': IDS}, is_partial=False)
    write_raster('labels/east.tif', 2 - IDS[:, 15:], shift_transform(15))
    with pytest.raises(InputError, match='give one pixel different classes'):
        read_labels('labels')


def test_mask_that_misses_its_image_is_rejected():
    with pytest.raises(InputError, match='a.tif does not overlap images/a.tif'):
        read_labels(write_raster('a.tif', IDS, shift_transform(WIDTH)))


@pytest.mark.parametrize(
    'crs, crs_name',
    [
        ('EPSG:4326', None),
        ('EPSG:4326', 'urn:ogc:def:crs:OGC:1.3:CRS84'),
        ('EPSG:3857', 'urn:ogc:def:crs:EPSG::3857'),
        (CRS, None),
    ],
)
def test_geojson_is_projected_onto_images(crs, crs_name):
    write_raster('images/b.tif', NOISE, shift_transform(1000))
    ring = np.transpose(warp.transform(CRS, crs, *zip(*(TRANSFORM * point for point in SQUARE), strict=True))).tolist()
    members = dict(crs=dict(type='name', properties=dict(name=crs_name))) if crs_name else {}
    write_geojson('survey.geojson', make_feature('Polygon', [ring], osm_id=5), **members)
    assert_labels('survey.geojson', {'a.tif': make_square(1, fill=0)}, make_model(POLYP))


def test_geojson_files_for_separate_classes_are_merged():
    write_geojson('labels/car.geojson', make_feature('Polygon', [[TRANSFORM * point for point in SQUARE]]))
    write_geojson('labels/sky.geojson', make_feature('Point', TRANSFORM * (2.5, 1.5)))
    assert_labels('labels', {'a.tif': make_label((SQUARE_SLICE, 2), ((1, 2), 0))})


def test_geojson_with_crs_needs_georeferenced_image():
    write_geojson('b.geojson', make_feature('Polygon', [SQUARE], label='car'), crs=dict(properties=dict(name=CRS)))
    with pytest.raises(InputError, match='has map coordinates'):
        read_labels('b.geojson', images=write_pixels('b.png', NOISE))


def test_shapes_on_huge_image_are_read_in_windows():
    side, image, model = 30_000, Path('images/a.tif'), make_model()
    path = write_labelme('a.json', make_shape('car'), imageHeight=None)
    read_annotations(export := Export(path, LabelOptions(), ClassMap(model.classes.names)))
    rows = [Window(0, 0, HEIGHT, side)]
    with (
        mock.patch('mmseg_osuda.annotations.label_set.list_row_windows', return_value=rows),
        mock.patch('numpy.full', wraps=np.full) as allocate,
    ):
        label_set, _ = build_label_set(
            export, ImageList(image.parent, [image], 0), {image: (side, side)}, model.classes.label_encoding, True
        )
        np.testing.assert_array_equal(label_set.read(image, Window(0, 0, HEIGHT, WIDTH)), make_square(2))
    assert max(np.prod(call.args[0]) for call in allocate.call_args_list) == HEIGHT * side


@pytest.fixture
def adjacent_tiles():
    Path('images/a.tif').unlink()
    for index in range(3):
        write_raster(f'images/tile_{index}.tif', NOISE, shift_transform(index * WIDTH))


@pytest.mark.parametrize('name', ['survey.tif', 'survey_v2.tif', 'labels_1.tif'])
def test_number_in_mosaic_name_does_not_select_one_tile(name, adjacent_tiles):
    write_raster(name, np.tile(IDS, 3))
    assert_labels(name, {f'tile_{index}.tif': IDS for index in range(3)})


def test_number_in_geojson_name_does_not_select_one_tile(adjacent_tiles):
    squares = [[shift_transform(index * WIDTH) * point for point in SQUARE] for index in range(3)]
    features = [make_feature('Polygon', [square], label='car') for square in squares]
    write_geojson('labels/area1.geojson', *features[:2])
    write_geojson('labels/east.geojson', features[2])
    assert_labels('labels', {f'tile_{index}.tif': make_square(2) for index in range(3)})


def test_images_with_one_footprint_are_matched_by_name():
    write_raster('images/b.tif', NOISE)
    write_raster('labels/b_mask.tif', IDS)
    assert_labels('labels', {'b.tif': IDS})


def test_declared_unannotated_class_applies_to_no_data():
    write_raster('images/b.tif', NOISE, shift_transform(WIDTH))
    expected = {'a.tif': make_square(1, fill=0), 'b.tif': make_label(fill=0)}
    for index, (name, mask) in enumerate(expected.items()):
        write_raster(f'labels/{name}', mask, shift_transform(index * WIDTH), nodata=0)
    with pytest.raises(InputError, match='fewer than two classes.*__unannotated__'):
        read_labels('labels', make_model(POLYP), is_partial=False)
    class_map = write_json('map.json', {'__unannotated__': 'background'})
    assert_labels('labels', expected, make_model(POLYP), is_partial=False, class_map=class_map)


@pytest.mark.filterwarnings('ignore::rasterio.errors.NotGeoreferencedWarning')
@pytest.mark.parametrize('dtype, profile', [('int64', {}), ('uint8', dict(nbits=2)), ('uint8', dict(nbits=4))])
def test_plain_tiff_mask_of_any_depth_is_read(dtype, profile):
    assert_labels(write_raster('labels/a.tif', IDS.astype(dtype), None, None, **profile), {'a.tif': IDS})
