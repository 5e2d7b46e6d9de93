"""Value ranges, bands, arrays, screening, resuming and the feature cache, through the commands."""

import os
from unittest import mock

import cv2
import numpy as np
import pytest
import rasterio
from geo import GEOREFERENCE, make_mosaic, write_geotiff
from mmcv.transforms import Pad
from PIL import Image
from support import make_tiny_model_config, save_random_checkpoint, write_modified_config

from mmseg_osuda import InputError, Predictor, adapt, evaluate, label
from mmseg_osuda.datasets.transforms.tracked_compose import TrackedCompose
from mmseg_osuda.inputs.adaptation_inputs import InputPaths, read_inputs
from mmseg_osuda.inputs.read_options import ReadOptions
from mmseg_osuda.pseudo_labels.encoders.disk_cache import DiskCache

RANGE = (0, 255 * 16)


@pytest.fixture(scope='module')
def predictor(user_config, source):
    return Predictor(user_config, source)


@pytest.fixture(scope='module')
def rgb(data):
    return np.array(Image.open(data / 'day/images/000.png'))


def convert_to_12_bits(directory):
    for file in directory.iterdir():
        cv2.imwrite(str(file), cv2.imread(str(file)).astype(np.uint16) * 16)
    return directory


def test_ambiguous_bit_depth_needs_range(user_config, source, predictor, rgb, own_data):
    images, labels = own_data / 'day/images', own_data / 'day/labels'
    expected = evaluate(user_config, source, images, labels)
    with pytest.raises(InputError, match='000.png.* is ambiguous.*--range 0 4095'):
        evaluate(user_config, source, convert_to_12_bits(images), labels)
    assert evaluate(user_config, source, images, labels, value_range=RANGE) == expected
    with pytest.raises(InputError, match='is ambiguous'):
        predictor(rgb.astype(np.uint16) * 4)


def test_adapted_checkpoint_stores_range(user_config, source, rgb, own_data, tmp_path, capsys):
    images = convert_to_12_bits(own_data / 'night/images')
    result = adapt(user_config, source, images, tmp_path / 'out', method='norm-update', value_range=RANGE)
    assert 'stock MMSeg does not apply: scaling from the range 0 to 4080' in capsys.readouterr().err
    adapted = Predictor(user_config, result.model)
    np.testing.assert_array_equal(adapted(rgb.astype(np.uint16) * 16), adapted(rgb))


def test_run_with_stored_bit_depth_resumes_without_range(user_config, source, own_data, tmp_path):
    arguments = user_config, source, convert_to_12_bits(own_data / 'night/images'), tmp_path / 'out'
    with mock.patch('mmseg_osuda.apis.adapt.ReadOptions', return_value=ReadOptions(bits=12)):
        adapt(*arguments, encoder='none', config_only=True)
    adapt(*arguments, encoder='none', config_only=True, resume=True)


@pytest.mark.parametrize('is_same_sensor', [True, False])
def test_bands_and_range_apply_to_source_of_same_sensor(is_same_sensor, user_config, source, rgb, data, tmp_path):
    bands = rgb[..., [2, 1, 0, 0]].astype(np.float32) / 255
    source_image = write_geotiff(tmp_path / 'source.tif', bands if is_same_sensor else rgb)
    target_image = write_geotiff(tmp_path / 'target.tif', bands[::-1])
    paths = InputPaths(user_config, source, target_image, source_image, data / 'day/labels/000.png')
    inputs = read_inputs(paths, ReadOptions(bands=(3, 2, 1), value_range=(0, 1)))
    np.testing.assert_array_equal(inputs.source.images.load(source_image)['img'], rgb[..., ::-1])


def test_predictor_converts_palette_image(predictor, rgb):
    image = Image.fromarray(rgb).quantize()
    np.testing.assert_array_equal(predictor(image), predictor(np.array(image.convert('RGB'))))


def test_predictor_treats_masked_pixels_as_nodata(predictor, rgb):
    pixels = np.ma.array(rgb.copy())
    pixels[:20, :30] = np.ma.masked
    np.testing.assert_array_equal(predictor(pixels) == 255, pixels.mask.any(2))


@pytest.mark.parametrize('band_count', [1, 3, 4, 13])
def test_predictor_rejects_channels_first_array(band_count, predictor):
    with pytest.raises(InputError, match='channels-first'):
        predictor(np.zeros((band_count, 48, 64), np.uint8))


@pytest.mark.parametrize('band_count, scale', [(7, 0.3), (130, 2)])
def test_scale_supports_any_band_count(band_count, scale, user_config, tmp_path):
    preprocessor = dict(mean=[100.0], std=[50.0], bgr_to_rgb=False)
    model = make_tiny_model_config(**{'backbone.in_channels': band_count, 'data_preprocessor': preprocessor})
    pipeline = [dict(type='LoadSingleRSImageFromFile'), dict(type='PackSegInputs')]
    changes = {'model': model, 'test_dataloader.dataset.pipeline': pipeline}
    config = write_modified_config(user_config, tmp_path / 'config.py', **changes)
    image = write_geotiff(tmp_path / 'a.tif', np.random.default_rng(0).random((70, 90, band_count), np.float32))
    assert Predictor(config, save_random_checkpoint(tmp_path / 'm.pth', model), scale=scale)(image).shape == (70, 90)


@pytest.mark.parametrize('left, is_trained_on', [(20, True), (700, False)])
def test_validation_chip_must_lie_outside_annotated_tiles(left, is_trained_on, user_config, source, data, tmp_path):
    pixels, ground_truth = (make_mosaic(data / 'day', name, 2, 7) for name in ('images', 'labels'))
    annotation = np.where(np.indices(ground_truth.shape)[1] < 150, ground_truth, np.uint8(255))
    transform = GEOREFERENCE['transform'] * rasterio.Affine.translation(left, 10)
    chip = np.s_[10:110, left : left + 100]
    paths = InputPaths(
        user_config,
        source,
        write_geotiff(tmp_path / 'a.tif', pixels),
        val_images=write_geotiff(tmp_path / 'chip.tif', pixels[chip], transform=transform),
        val_labels=write_geotiff(tmp_path / 'chip_label.tif', ground_truth[chip], transform=transform),
        target_labels=write_geotiff(tmp_path / 'labels/a.tif', annotation),
    )
    if is_trained_on:
        with pytest.raises(InputError, match='also among the images that you have labelled.*chip.tif'):
            read_inputs(paths)
    else:
        assert read_inputs(paths).validation


def test_keep_all_images_disables_screening(user_config, source, own_data):
    Image.new('RGB', (128, 96), 'white').save(own_data / 'night/images/white.png')
    paths = InputPaths(user_config, source, own_data / 'night/images')
    assert len(read_inputs(paths).excluded_files) == 1
    assert not read_inputs(paths, ReadOptions(keep_all_images=True)).excluded_files


def test_resume_compares_content_not_size_or_time(user_config, source, rgb, tmp_path):
    options = dict(encoder='none', config_only=True)
    (images := tmp_path / 'images').mkdir()
    for index in range(2):
        Image.fromarray(np.roll(rgb, 40 * index, 1)).save(path := images / f'{index}.bmp')
    adapt(user_config, source, images, tmp_path / 'out', **options)
    os.utime(path, (1, 1))
    adapt(user_config, source, images, tmp_path / 'out', resume=True, **options)
    Image.fromarray(rgb[::-1]).save(path)
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match="files' contents differ"):
        adapt(user_config, source, images, tmp_path / 'out', resume=True, **options)


@pytest.mark.parametrize('is_shared', [False, True])
def test_features_outlive_command_only_with_cache(is_shared, user_config, source, encoder, data, tmp_path, monkeypatch):
    monkeypatch.delenv('OSUDA_CACHE')
    directory = tmp_path / ('shared' if is_shared else 'out')
    with mock.patch.object(DiskCache, 'put', autospec=True, side_effect=DiskCache.put) as put:
        options = dict(encoder=encoder, cache=directory if is_shared else None)
        label(user_config, source, data / 'night/images/000.png', tmp_path / 'out', **options)
    assert put.call_args.args[0]._path.is_relative_to(directory)
    assert any(tmp_path.rglob('*.osuda-features')) == is_shared


def test_pad_runs_once_for_each_image(rgb):
    with mock.patch.object(Pad, 'transform', autospec=True, side_effect=Pad.transform) as transform:
        results = TrackedCompose([dict(type='Pad', size=(160, 100))])(dict(img=rgb))
    assert transform.call_count == 1
    assert results['placement'].get_content_slices((100, 160)) == (slice(0, 96), slice(0, 128))
