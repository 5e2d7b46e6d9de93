"""``format`` and ``confidence`` of ``predict`` and ``label``."""

import numpy as np
import pytest
import rasterio
from geo import GEOREFERENCE, make_mosaic, read_mask, write_geotiff
from PIL import Image
from prelabel_exports import FORMATS, accept_prelabels

from mmseg_osuda import InputError, Predictor, evaluate, label, predict


@pytest.fixture(scope='module')
def raster(data, tmp_path_factory):
    """A GeoTIFF of two rows of tiles, with a no-data hole across their seam."""
    pixels = make_mosaic(data / 'day', rows=6, columns=1).clip(1)
    pixels[260:310, 20:100] = 0
    return write_geotiff(tmp_path_factory.mktemp('raster') / 'survey.tif', pixels, nodata=0)


@pytest.mark.parametrize('format_name', FORMATS)
def test_prelabels_of_tiled_raster_return_as_target_labels(format_name, user_config, source, raster, tmp_path, capsys):
    [path] = predict(user_config, source, raster, tmp_path / 'out', adapt=True, format=format_name)
    assert 'Adapting and predicting: 2/2' in capsys.readouterr().err
    options = dict(encoder='none', target_labels=accept_prelabels(tmp_path / 'out', format_name), confidence=True)
    [labelled] = label(user_config, source, raster, tmp_path / 'label', **options)
    mask = read_mask(path)
    assert (mask == 255).sum() == 50 * 80
    np.testing.assert_array_equal(read_mask(labelled), mask)
    np.testing.assert_array_equal(read_mask(tmp_path / 'label/confidence/survey.tif'), 255 * (mask != 255))


def test_label_writes_prelabels_and_confidence_of_annotated_pixels(user_config, source, data, tmp_path):
    images, annotation = data / 'night/images', np.full((96, 128), 255, np.uint8)
    annotation[10:40, 10:40], annotation[50:80, 10:40] = 0, 3
    Image.fromarray(annotation).save(tmp_path / '000.png')
    options = dict(encoder='none', target_labels=tmp_path / '000.png', format='coco', confidence=True)
    label(user_config, source, images, tmp_path / 'out', **options)
    from_masks, from_coco = (evaluate(user_config, source, images, tmp_path / 'out' / n) for n in ('masks', 'coco'))
    np.testing.assert_equal(from_coco.iou, from_masks.iou)
    confidence = read_mask(tmp_path / 'out/confidence/000.png')
    assert (confidence[annotation != 255] == 255).all()
    assert 255 / 5 <= confidence.min() < 200


@pytest.mark.parametrize('is_tiled', [False, True])
def test_confidence_map_matches_predictor(is_tiled, user_config, source, data, raster, tmp_path):
    image = raster if is_tiled else data / 'night/images/000.png'
    [path] = predict(user_config, source, image, tmp_path, float32=True, confidence=True)
    mask, expected = Predictor(user_config, source)(image, confidence=True)
    confidence = read_mask(tmp_path / 'confidence' / path.name)
    np.testing.assert_allclose(confidence, 255 * expected, atol=0.51)
    np.testing.assert_array_equal(confidence == 0, mask == 255)
    if is_tiled:
        with rasterio.open(tmp_path / 'confidence' / path.name) as file:
            assert (file.nodata, file.crs, file.transform) == (0, GEOREFERENCE['crs'], GEOREFERENCE['transform'])


@pytest.mark.parametrize('command', [predict, label])
def test_unknown_format_is_rejected_before_the_model_is_read(command, data, tmp_path):
    with pytest.raises(InputError, match="--format is 'yolo'. Choose from: 'cvat'"):
        command('absent.py', 'absent.pth', data / 'day/images', tmp_path / 'out', format='yolo')
    assert not (tmp_path / 'out').exists()


@pytest.mark.slow
@pytest.mark.parametrize('command, options', [(predict, dict(adapt=True)), (label, dict(encoder='none'))])
def test_two_ranks_write_prelabels_and_confidence_of_all_images(command, options, user_config, source, data, tmp_path):
    arguments = user_config, source, data / 'night/images'
    masks = command(*arguments, tmp_path, format='cvat', confidence=True, device='cpu', devices=2, **options)
    np.testing.assert_equal(evaluate(*arguments, tmp_path / 'cvat').iou, evaluate(*arguments, tmp_path / 'masks').iou)
    assert [path.name for path in sorted((tmp_path / 'confidence').iterdir())] == [path.name for path in masks]
