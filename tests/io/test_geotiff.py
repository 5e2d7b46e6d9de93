"""Rasters as GDAL declares them, and GeoTIFF masks."""

import io
import os

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from geo import GEOREFERENCE, limit_file_size, read_mask, write_geotiff
from PIL import Image, PngImagePlugin
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

from mmseg_osuda import InputError
from mmseg_osuda.io.decode_options import DecodeOptions
from mmseg_osuda.io.geotiff import is_georeferenced, open_geotiff_writer
from mmseg_osuda.io.image_files import compute_content_digest, find_images, open_raster
from mmseg_osuda.io.rasters import create_array_raster, get_full_window

RGB = np.random.default_rng(0).integers(1, 256, (48, 64, 3), np.uint8)


def read_raster(path, **options):
    raster = open_raster(path, DecodeOptions(**dict(is_colour=True) | options))
    return raster.read(get_full_window(raster))


def write_mask(path, image_path):
    with open_geotiff_writer(path, image_path, 255, np.zeros((256, 3), np.uint8)) as write_rows:
        write_rows(0, RGB[..., 0])
    return path


@pytest.mark.parametrize('georeference', [{}, dict(crs=None, transform=None)], ids=['georeferenced', 'plain'])
@pytest.mark.parametrize(
    'attributes',
    [
        dict(colorinterp=[ColorInterp[name] for name in ('blue', 'green', 'red', 'undefined', 'undefined')]),
        dict(descriptions=['Blue', 'Green', 'Red', 'NIR', 'SWIR']),
    ],
)
def test_raster_is_read_in_declared_band_order(attributes, georeference, tmp_path):
    bands = RGB[..., [2, 1, 0, 0, 1]]
    path = write_geotiff(tmp_path / 'a.tif', bands, attributes, photometric='minisblack', **georeference)
    np.testing.assert_array_equal(read_raster(path)[0], RGB)
    np.testing.assert_array_equal(read_raster(path, is_colour=False)[0], bands)


@pytest.mark.parametrize(
    'name, options',
    [
        ('a.tif', dict(profile='BASELINE')),
        ('a.jp2', dict(reversible=True, quality=100)),
        ('a.vrt', {}),
        ('a.png', dict(worldfile=True)),
        ('a.img', dict(driver='HFA')),
    ],
)
def test_mask_keeps_georeferencing_of_any_format(name, options, tmp_path):
    (tmp_path / 'images').mkdir()
    rasterio.shutil.copy(write_geotiff(tmp_path / 'original.tif', RGB), tmp_path / 'images' / name, **options)
    [path] = find_images(tmp_path / 'images').files
    assert is_georeferenced(path)
    np.testing.assert_array_equal(read_raster(path)[0], RGB)
    with rasterio.open(write_mask(tmp_path / 'mask.tif', path)) as mask:
        assert mask.transform.almost_equals(GEOREFERENCE['transform'])


@pytest.mark.parametrize('stem', ['a', os.fsdecode(b'caf\xe9')], ids=['ascii', 'latin1'])
def test_world_file_georeferences_image_and_changes_its_digest(stem, tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / f'{stem}.jpg')
    digest = compute_content_digest([path])
    assert not is_georeferenced(path)
    path.with_suffix('.jgw').write_text('2\n0\n0\n-2\n5\n5\n')
    assert is_georeferenced(path)
    assert compute_content_digest([path]) != digest


def test_mask_keeps_control_points_without_crs(tmp_path):
    points = [GroundControlPoint(*values) for values in ((0, 0, 10, 50), (0, 64, 11, 50), (48, 0, 10, 49))]
    path = write_geotiff(tmp_path / 'a.tif', RGB, transform=None, crs=rasterio.CRS(), gcps=points)
    with rasterio.open(write_mask(tmp_path / 'mask.tif', path)) as mask:
        assert len(mask.gcps[0]) == 3


def test_mask_writer_keeps_sidecar_crs_in_directory_that_is_not_utf8(tmp_path):
    path = write_geotiff(tmp_path / 'a.tif', RGB, crs='+proj=eqearth +lon_0=11 +ellps=GRS80')
    directory = write_mask(tmp_path / os.fsdecode(b'caf\xe9.d') / 'mask.tif', path).parent.rename(tmp_path / 'out')
    assert sorted(os.listdir(directory)) == ['mask.tif', 'mask.tif.aux.xml']
    with rasterio.open(directory / 'mask.tif') as mask, rasterio.open(path) as image:
        assert mask.crs == image.crs


def test_mask_writer_raises_on_full_disk(tmp_path):
    path = write_geotiff(tmp_path / 'a.tif', RGB)
    complete = write_mask(tmp_path / 'complete.tif', path)
    np.testing.assert_array_equal(read_mask(complete), RGB[..., 0])
    with pytest.raises(OSError, match='mask.tif'), limit_file_size(complete.stat().st_size * 9 // 10):
        write_mask(tmp_path / 'out/mask.tif', path)
    assert not any((tmp_path / 'out').iterdir())


@pytest.mark.parametrize('value', [-9999, np.nan])
def test_nodata_counts_only_in_selected_bands(value, tmp_path):
    pixels = np.dstack([RGB, np.full((48, 64), value)]).astype(np.float32)
    path = write_geotiff(tmp_path / 'a.tif', pixels, nodata=value)
    assert read_raster(path, bands=(1, 2, 3))[1] is None
    assert not read_raster(path, bands=(1, 2, 4))[1].any()
    assert create_array_raster(pixels, DecodeOptions(bands=(1, 2, 3), nodata=value)).valid.all()


def test_black_is_nodata_only_by_option_or_mask_band(tmp_path):
    expected = np.indices((48, 64))[1] >= 30
    path = write_geotiff(tmp_path / 'a.tif', RGB * expected[..., None])
    assert read_raster(path)[1] is None
    np.testing.assert_array_equal(read_raster(path, nodata=0)[1], expected)
    with rasterio.open(path, 'r+') as dataset:
        dataset.write_mask(expected)
    np.testing.assert_array_equal(read_raster(path)[1], expected)


@pytest.mark.parametrize('dtype', [np.uint8, np.uint16])
def test_white_is_zero_tiff_is_inverted(dtype, tmp_path):
    grey = RGB[..., 0].astype(dtype) * (np.iinfo(dtype).max // 255)
    path = write_geotiff(tmp_path / 'a.tif', ~grey, photometric='miniswhite', crs=None, transform=None)
    np.testing.assert_array_equal(read_raster(path)[0], grey)


@pytest.mark.parametrize('dtype', [np.uint8, np.uint16])
def test_cmyk_tiff_is_converted_to_rgb(dtype, tmp_path):
    cmyk = np.dstack([255 - RGB, np.zeros_like(RGB[..., 0])]).astype(dtype) * (np.iinfo(dtype).max // 255)
    path = write_geotiff(tmp_path / 'a.tif', cmyk, photometric='cmyk', crs=None, transform=None)
    np.testing.assert_array_equal(read_raster(path)[0], RGB)


@pytest.mark.parametrize('has_world_file', [False, True])
def test_truncated_png_is_refused(has_world_file, tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / 'a.png')
    if has_world_file:
        path.with_suffix('.pgw').write_text('0.5\n0\n0\n-0.5\n100\n200\n')
    np.testing.assert_array_equal(read_raster(path)[0], RGB)
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match='a.png cannot be read'):
        read_raster(path)


def test_png_orientation_in_trailing_xmp_is_applied(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / 'a.png')
    content, chunk = path.read_bytes(), io.BytesIO()
    PngImagePlugin.putchunk(chunk, b'iTXt', b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="3"/>')
    path.write_bytes(content[:-12] + chunk.getvalue() + content[-12:])
    np.testing.assert_array_equal(read_raster(path)[0], RGB[::-1, ::-1])
