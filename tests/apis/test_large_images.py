"""Tiles, GeoTIFFs and bands, through the commands."""

import json
from unittest import mock

import numpy as np
import pytest
import rasterio
import torch
from geo import GEOREFERENCE, make_mosaic, read_mask, write_geotiff
from mmseg.datasets.transforms import LoadImageFromNDArray
from PIL import Image
from support import (
    LABEL,
    META,
    PACK,
    REAL_DATA,
    make_tiny_model_config,
    needs_real_data,
    save_random_checkpoint,
    write_modified_config,
)

from mmseg_osuda import InputError, Predictor, adapt, ask, evaluate, label, predict
from mmseg_osuda.cli import main
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.inputs.image_set import check_images, inspect_image
from mmseg_osuda.inputs.source_model import read_source_model
from mmseg_osuda.inputs.tile_sampling import sample_tiles
from mmseg_osuda.io.image_files import find_images
from mmseg_osuda.pseudo_labels.annotated_pixels import render_annotation
from mmseg_osuda.utils.files import read_json
from mmseg_osuda.utils.virtual_paths import split_tile_path

PIPELINE = 'test_dataloader.dataset.pipeline'


@pytest.fixture(scope='module')
def chips(data):
    """A 384 x 512 image and its label, at the scale that the model was trained on."""
    image, ground_truth = (make_mosaic(data / 'day', variant, 8, 8) for variant in ('images', 'labels'))
    return np.array(Image.fromarray(image).reduce(2)), ground_truth[1::2, 1::2]


@pytest.fixture(scope='module')
def user_config(user_config, tmp_path_factory):
    """A config with a small crop, so that tiles have 256 pixels."""
    crop = {'model.data_preprocessor.size': (64, 64), 'model.data_preprocessor.size_divisor': None}
    return write_modified_config(user_config, tmp_path_factory.mktemp('cropping') / 'config.py', **crop)


@pytest.fixture(scope='module')
def aerial_config(user_config, tmp_path_factory):
    """A config that resizes every image to one chip, as Potsdam's does."""
    resize = dict(type='Resize', scale=(128, 128), keep_ratio=True)
    changes = {
        'test_dataloader.dataset.type': 'iSAIDDataset',
        PIPELINE: [dict(type='LoadImageFromFile'), resize, LABEL, PACK],
    }
    return write_modified_config(user_config, tmp_path_factory.mktemp('aerial') / 'config.py', **changes)


def save_pair(directory, image, ground_truth):
    for name, pixels in dict(images=image, labels=ground_truth).items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name / 'big.png')
    return directory / 'images', directory / 'labels'


def test_aerial_config_keeps_native_scale(aerial_config, user_config, source, chips, data, tmp_path, capsys):
    pair = save_pair(tmp_path, *chips)
    chip_miou = evaluate(user_config, source, data / 'day/images', data / 'day/labels').miou
    assert 'resized as the config says, the first from 128x96 to 64x48' in capsys.readouterr().err
    tiled = evaluate(aerial_config, source, *pair).miou
    assert 'keep their own scale, because the config is for aerial images' in capsys.readouterr().err
    assert tiled > evaluate(aerial_config, source, *pair, scale='fit').miou + 15
    untiled = evaluate(user_config, source, *pair, scale=1).miou
    assert tiled == pytest.approx(untiled, abs=2)
    assert tiled > chip_miou - 10


def test_scale_option_inverts_upsampling(user_config, source, chips, tmp_path):
    doubled = [pixels.repeat(2, 0).repeat(2, 1) for pixels in chips]
    native = evaluate(user_config, source, *save_pair(tmp_path / 'native', *chips), scale=1).miou
    assert evaluate(user_config, source, *save_pair(tmp_path, *doubled), scale=0.5).miou == pytest.approx(native, abs=2)
    for scale in (0, 'big', float('nan')):
        with pytest.raises(InputError, match='--scale is'):
            predict(user_config, source, tmp_path / 'images', tmp_path / 'out', scale=scale)


def test_large_image_is_tiled_unless_pipeline_resizes(user_config, source, chips, tmp_path, capsys):
    Image.fromarray(np.tile(chips[0], (6, 4, 1))).save(tmp_path / 'photo.jpg')
    predict(user_config, source, tmp_path / 'photo.jpg', tmp_path / 'shrunk')
    assert 'from 2048x2304 to 48x54' in capsys.readouterr().err
    options = {PIPELINE: [dict(type='LoadImageFromFile'), PACK]}
    [mask] = predict(user_config, source, tmp_path / 'photo.jpg', tmp_path / 'tiled', options=options)
    assert 'tiles of 1024' in capsys.readouterr().err
    assert read_mask(mask).shape == (2304, 2048)


def test_geotiff_mask_keeps_georeferencing(user_config, source, chips, tmp_path):
    [path] = predict(user_config, source, write_geotiff(tmp_path / 'a.tif', chips[0]), tmp_path / 'out')
    [plain] = predict(user_config, source, save_pair(tmp_path, *chips)[0], tmp_path / 'plain', scale=1)
    assert path == tmp_path / 'out/masks/a.tif'
    assert np.array_equal(read_mask(path), read_mask(plain))
    with rasterio.open(path) as mask:
        assert (mask.crs, mask.transform, mask.nodata) == (GEOREFERENCE['crs'], GEOREFERENCE['transform'], 255)
        assert mask.profile['tiled']
        assert mask.compression.name == 'deflate'
        assert [list(mask.colormap(1)[index][:3]) for index in range(5)] == META['palette']


@pytest.mark.parametrize('variant', ['declared', 'option', 'alpha', 'alpha and declared', 'nan'])
@pytest.mark.parametrize('side', [200, 512])
def test_nodata_is_not_predicted_or_scored(variant, side, user_config, source, chips, tmp_path):
    image, ground_truth = (pixels[:side, :side] for pixels in chips)
    image, valid, read_options = image.clip(1), np.indices(ground_truth.shape)[1] >= side * 0.6, {}
    reference = write_geotiff(
        tmp_path / 'reference.tif', np.where(valid[..., None], image, 255).astype('u1'), nodata=255
    )
    if variant.startswith('alpha'):
        pixels = np.dstack([image, valid * np.uint8(255)])
        profile = dict(photometric='rgb', alpha='yes', nodata=None if variant == 'alpha' else 0)
    elif variant == 'nan':
        pixels, profile, read_options = (
            np.where(valid[..., None], image, np.nan).astype('f4'),
            {},
            dict(value_range=(0, 255)),
        )
    else:
        pixels, profile = image * valid[..., None], dict(nodata=0) if variant == 'declared' else {}
        read_options = dict(nodata=0) if variant == 'option' else {}
    file = write_geotiff(tmp_path / 'a.tif', pixels, **profile)
    [mask] = map(read_mask, predict(user_config, source, file, tmp_path / 'out', **read_options))
    assert np.array_equal(mask != 255, valid)
    assert (mask == Predictor(user_config, source)(reference)).mean() > 0.999
    label_path = write_geotiff(tmp_path / 'label.tif', np.where(valid, mask, 4).astype('u1'))
    assert evaluate(user_config, source, file, label_path, **read_options).miou == pytest.approx(100)


def test_predictor_treats_nan_as_nodata(user_config, source, chips):
    pixels, predictor = chips[0].astype('f4'), Predictor(user_config, source, scale=1, value_range=np.array([0, 255]))
    untiled = predictor(pixels)
    pixels[50:52, 60:62, 1] = np.nan
    mask = predictor(pixels)
    assert np.array_equal(mask == 255, np.isnan(pixels).any(2))
    assert (mask == untiled).mean() > 0.999


def test_sample_tiles_skips_nodata(user_config, source, chips, tmp_path):
    pixels = np.tile(chips[0].clip(1), (5, 4, 1))
    pixels[:, 460:] = 0
    model, file = read_source_model(user_config, source), write_geotiff(tmp_path / 'a.tif', pixels, nodata=0)
    images = check_images(find_images(file), model)
    nodata_tile = images.list_tiles(file)[-1]
    tiles = [split_tile_path(tile)[1] for tile in sample_tiles(images, [nodata_tile], max_count=9).files]
    assert len(tiles) == 9
    assert {tile.left for tile in tiles} == {0, 224}


def test_sample_tiles_does_not_decode_empty_tiles_of_large_raster(user_config, source, chips, tmp_path):
    pixels = np.zeros((4200, 4100), np.uint8)
    pixels[3584:3840, 2240:2496] = chips[0][:256, :256, 0].clip(1)
    file = write_geotiff(tmp_path / 'a.tif', pixels, nodata=0, tiled=True, sparse_ok=True)
    images = check_images(find_images(file), read_source_model(user_config, source))
    with mock.patch('mmseg_osuda.inputs.tile_sampling.inspect_image', wraps=inspect_image) as inspect:
        tiles = sample_tiles(images)
    assert tiles.files
    assert all(pixels[split_tile_path(tile)[1].slices].any() for tile in tiles.files)
    assert inspect.call_count <= 9


def test_annotations_on_nodata_are_ignored(tmp_path):
    file = write_geotiff(tmp_path / 'a.tif', np.uint8([[0, 0, 9, 9]] * 2), nodata=0)
    annotations = mock.Mock(**{'render_label.return_value': np.ones((2, 4), 'u1')})
    assert render_annotation(annotations, TargetImages(file)[0]).tolist() == [[255, 255, 1, 1]] * 2


def test_label_accepts_tile_annotated_only_on_nodata(user_config, source, encoder, chips, tmp_path):
    pixels, annotation = chips[0][:200].clip(1), np.full((200, 512), 255, 'u1')
    pixels[:60, 240:], annotation[5:20, 10:300], annotation[150:190, 10:60] = 0, 0, 2
    image, labels = (
        write_geotiff(tmp_path / 'a.tif', pixels, nodata=0),
        write_geotiff(tmp_path / 'annotations/a.tif', annotation),
    )
    [mask] = map(read_mask, label(user_config, source, image, tmp_path / 'out', encoder=encoder, target_labels=labels))
    assert (mask[:60, 240:] == 255).all()
    assert (mask[5:20, 10:240] == 0).all()


def test_predictor_adapts_to_tiled_file_like_predict(user_config, source, data, tmp_path, capsys):
    file = write_geotiff(tmp_path / 'a.tif', make_mosaic(data / 'night', 'images', 8, 8)[::2, ::2].clip(1))
    with mock.patch('mmseg_osuda.evaluation.view_consistency.ViewConsistency.select_candidate', return_value=1):
        [mask] = predict(user_config, source, file, tmp_path / 'out', adapt=True)
        assert '50% target statistics in every layer' in capsys.readouterr().err
        assert np.array_equal(Predictor(user_config, source, adapt=True)(file), read_mask(mask))


def test_geotiff_mask_keeps_crs_in_sidecar(user_config, source, chips, tmp_path):
    file = write_geotiff(tmp_path / 'a.tif', chips[0], crs='+proj=eqearth +datum=WGS84 +lon_0=10')
    [path] = predict(user_config, source, file, tmp_path / 'out')
    with rasterio.open(file) as image, rasterio.open(path) as mask:
        assert mask.crs
        assert mask.crs == image.crs


def test_evaluate_ignores_label_nodata(user_config, source, chips, tmp_path):
    image = write_geotiff(tmp_path / 'a.tif', chips[0])
    ground_truth = Predictor(user_config, source)(image).astype('i2')
    ground_truth[:100] = -9999
    assert (
        evaluate(user_config, source, image, write_geotiff(tmp_path / 'l.tif', ground_truth, nodata=-9999)).miou == 100
    )
    transform = GEOREFERENCE['transform'] * rasterio.Affine.scale(2)
    coarse = write_geotiff(tmp_path / 'half.tif', ground_truth[::2, ::2], nodata=-9999, transform=transform)
    assert evaluate(user_config, source, image, coarse).miou > 75


def test_predict_rejects_mixed_and_damaged_geotiffs(user_config, source, chips, tmp_path):
    file = write_geotiff(tmp_path / 'in' / 'a.tif', chips[0])
    Image.fromarray(chips[0]).save(tmp_path / 'in' / 'b.png')
    with pytest.raises(InputError, match='a.tif is georeferenced.*b.png is not'):
        predict(user_config, source, tmp_path / 'in', tmp_path / 'out')
    file.write_bytes(file.read_bytes()[:200_000])
    with pytest.raises(InputError, match='a.tif cannot be read'):
        predict(user_config, source, file, tmp_path / 'out')
    assert not (tmp_path / 'out').exists()


def test_bands_and_range_convert_raster_to_rgb(user_config, source, chips, tmp_path, capsys):
    red, green, blue = np.moveaxis(chips[0].astype('i2') * 10 + 100, 2, 0)
    file = write_geotiff(tmp_path / 'a.tif', np.dstack([red // 2, blue, green, red, red // 3]))
    command = ['predict', str(user_config), str(source), str(file), '--out', str(tmp_path / 'out')]
    for read_options, message in (
        ('', '--bands'),
        ('--bands 4 3 2', '--range'),
        ('--bands 4 3 9', 'no band 9'),
        ('--bands 1 2', 'takes 3'),
    ):
        assert main(command + read_options.split()) == 1
        assert message in capsys.readouterr().err
    assert main(command + ['--bands', '4', '3', '2', '--range', '100', '2650']) == 0
    assert np.array_equal(read_mask(tmp_path / 'out/masks/a.tif'), Predictor(user_config, source, scale=1)(chips[0]))


@pytest.mark.parametrize('channels, dtype', [(1, 'u2'), (4, 'u1'), (8, 'f4')])
def test_remote_sensing_loader_passes_stored_bands(channels, dtype, user_config, encoder, chips, tmp_path):
    preprocessor = dict(mean=[100.0], std=[50.0], bgr_to_rgb=False)
    model = make_tiny_model_config(**{'backbone.in_channels': channels, 'data_preprocessor': preprocessor})
    changes = {'model': model, PIPELINE: [dict(type='LoadSingleRSImageFromFile'), LABEL, PACK]}
    config, checkpoint = (
        write_modified_config(user_config, tmp_path / 'config.py', **changes),
        save_random_checkpoint(tmp_path / 'm.pth', model),
    )
    pixels = (chips[0][..., np.arange(channels) % 3] // 2 + np.arange(channels)).astype(dtype)
    pixels[20:29, 20:29, -1] = 0  # A fourth band is no alpha.
    network_inputs = []

    def record_input(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.kernel_size == (7, 7):
            network_inputs.append(inputs[0][0].movedim(0, 2) * 50 + 100)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_input):
        [mask] = predict(config, checkpoint, write_geotiff(tmp_path / 'a.tif', pixels[:99, :99]), tmp_path / 'out')
    np.testing.assert_allclose(network_inputs[-1], pixels[:99, :99], atol=1e-3)
    assert read_mask(mask).max() < 5
    result = adapt(
        config,
        checkpoint,
        write_geotiff(tmp_path / 'b.tif', np.tile(pixels, (2, 1, 1))),
        tmp_path / 'run',
        encoder=encoder,
        max_iters=1,
    )
    assert result.summary['files']['image_count'] > 1


@pytest.mark.slow
def test_commands_accept_single_large_raster(user_config, source, encoder, chips, data, tmp_path):
    night = np.array(Image.fromarray(make_mosaic(data / 'night', 'images', 12, 10)).reduce(2)).clip(1)
    ground_truth = make_mosaic(data / 'night', 'labels', 12, 10)[1::2, 1::2]
    night[:, :40] = 0
    shared_options = dict(encoder=encoder, options={'model.labelling.only_refined': False})
    model = user_config, source, write_geotiff(tmp_path / 'in/big.tif', night, nodata=0)
    ask(*model, tmp_path / 'ask', questions=30, **shared_options)
    answers = read_json(tmp_path / 'ask/questions.json')
    points = answers['points']
    assert {point['image'] for point in points} == {'big.tif'}
    assert min(point['x'] for point in points) >= 40
    assert max(point['y'] for point in points) > 256
    for point in points:
        point['class'] = META['classes'][ground_truth[point['y'], point['x']]]
    (tmp_path / 'answers.json').write_text(json.dumps(answers))
    annotation = np.full_like(ground_truth, 255)
    annotation[200:300, 200:300] = 3
    shared_options.update(
        answers=tmp_path / 'answers.json', target_labels=write_geotiff(tmp_path / 'annotations/big.tif', annotation)
    )

    [mask] = map(read_mask, label(*model, tmp_path / 'label', **shared_options))
    assert (mask[:, :40] == 255).all()
    assert (mask[:, 40:] < 5).all()
    assert (mask[annotation == 3] == 3).mean() > 0.999
    assert np.mean([mask[p['y'], p['x']] == ground_truth[p['y'], p['x']] for p in points]) > 0.9

    labelled = dict(
        source_images=write_geotiff(tmp_path / 'day.tif', chips[0]),
        source_labels=save_pair(tmp_path, *chips)[1] / 'big.png',
    )
    result = adapt(*model, tmp_path / 'run', max_iters=2, **shared_options, **labelled)
    assert result.summary['iterations'] == 2
    assert result.summary['method'] == 'source-and-target'
    images = read_json(tmp_path / 'run/work/pseudo_labels/manifest.json')['images']
    assert len(images) == 9
    for index, image in enumerate(images):
        window, stored = split_tile_path(image)[1], read_mask(tmp_path / f'run/work/pseudo_labels/{index:06d}.png')
        assert np.array_equal(stored == 255, night[window.slices][..., 0] == 0)
    assert (
        adapt(*model, tmp_path / 'run', max_iters=2, resume=True, **shared_options, **labelled).summary
        == result.summary
    )


def test_custom_loader_is_tiled(user_config, source, chips, tmp_path):
    class LoadArray(LoadImageFromNDArray):
        def transform(self, results):
            return super().transform(dict(img=np.load(results['img_path']))) | dict(img_path=results['img_path'])

    np.save(tmp_path / 'a.npy', np.tile(chips[0], (2, 1, 1))[..., ::-1])
    [mask] = predict(
        user_config, source, tmp_path / 'a.npy', tmp_path / 'out', scale=1, options={f'{PIPELINE}.0.type': LoadArray}
    )
    assert np.array_equal(read_mask(mask), Predictor(user_config, source, scale=1)(np.tile(chips[0], (2, 1, 1))))


@needs_real_data
@pytest.mark.parametrize(
    'name, read_options',
    [
        ('rgb_2048', dict(nodata=0)),
        ('spacenet_pan_16bit', dict(value_range=(0, 8191))),
        ('landsat7_8band_16bit', dict(bands=(3, 2, 1), value_range=(0, 2000))),
    ],
)
def test_predict_supports_real_geotiffs(name, read_options, user_config, source, tmp_path, capfd):
    file = REAL_DATA / 'geotiff' / f'{name}.tif'
    [path] = predict(user_config, source, file, tmp_path / 'out', **read_options)
    assert 'grfmt_tiff' not in capfd.readouterr().err  # OpenCV would complain, were it given the file.
    with rasterio.open(file) as image, rasterio.open(path) as mask:
        assert (mask.crs, mask.transform, mask.shape) == (image.crs, image.transform, image.shape)
        is_black, is_nodata = ~image.read().any(0), mask.read(1) == 255
    assert abs(is_nodata.mean() - is_black.mean()) < 0.01
