"""``predict --resume`` on a directory whose images change."""

import os
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
from geo import make_mosaic, read_mask, write_geotiff
from PIL import Image
from support import LOAD, PACK

from mmseg_osuda import InputError, predict
from mmseg_osuda.io.image_files import compute_content_digest
from mmseg_osuda.reports.mask_writer import MaskWriter
from mmseg_osuda.utils.digests import compute_file_digest, compute_settings_digest, get_file_signatures
from mmseg_osuda.utils.files import read_json, write_json

PIPELINE = 'test_dataloader.dataset.pipeline'
# What that version stored for `user_config`.
VERSION_0_2_CONFIG_DIGEST = '3f4d1e6df67abe95afd47ad2fc4a3bb51c61cea59aee97f43f4cca039f8bd61e'


@pytest.fixture
def images(tmp_path):
    (tmp_path / 'images').mkdir()
    return tmp_path / 'images'


@pytest.fixture
def save_scene(data, images):
    return lambda index, name: Image.open(data / f'day/images/{index:03d}.png').save(images / name)


@pytest.fixture
def run(user_config, source, images, tmp_path):
    """Resumes ``out``, and returns the names of the masks that it wrote."""

    def run_predict(out='out', images=images, **options):
        with mock.patch.object(MaskWriter, 'write_mask', autospec=True, side_effect=MaskWriter.write_mask) as write:
            predict(user_config, source, images, tmp_path / out, resume=True, **options)
        return sorted(str(call.args[1]) for call in write.call_args_list)

    return run_predict


def read_outputs(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob('[!.]*.*')}


def test_resume_predicts_only_new_and_changed_images(run, save_scene, images, tmp_path, capsys):
    run = partial(run, confidence=True)
    for index, name in enumerate(['a.bmp', 'b.bmp', 'c.bmp']):
        save_scene(index, name)
    assert run(format='geojson') == ['a', 'b', 'c']
    assert run(format='coco') == []
    status = (images / 'b.bmp').stat()
    for index, name in enumerate(['a.png', 'b.bmp', 'd.png'], 3):  # a.png renames the outputs of a.bmp.
        save_scene(index, name)
    for name in ('b.bmp', 'c.bmp'):
        os.utime(images / name, ns=(0, status.st_mtime_ns))
    (tmp_path / 'out/geojson/b.geojson').write_text('corrected')
    assert run() == ['a.png', 'b', 'd']
    assert f'their files move to {tmp_path}/out/.replaced/1: b.bmp' in capsys.readouterr().err
    assert (tmp_path / 'out/.replaced/1/geojson/b.geojson').read_text() == 'corrected'
    shutil.rmtree(tmp_path / 'out/.replaced')
    for format_name in ('geojson', 'coco'):
        run('fresh', format=format_name)
    assert read_outputs(tmp_path / 'out') == read_outputs(tmp_path / 'fresh')


def test_absent_image_keeps_outputs_until_its_name_is_reused(run, save_scene, images, tmp_path):
    for index, name in enumerate(['a.png', 'b.png', 'c.png', 'd.png']):
        save_scene(index, name)
    run()
    for name in ('a.png', 'b.png', 'c.png'):
        (images / name).unlink()
    assert run() == []
    assert len(list((tmp_path / 'out/masks').iterdir())) == 4
    for index, name in [(0, 'a.png'), (5, 'b.png'), (6, 'c.jpg')]:
        save_scene(index, name)
    assert run() == ['b', 'c']


def test_interrupted_resume_leaves_no_stale_mask(run, save_scene):
    save_scene(0, 'a.png')
    run()
    save_scene(1, 'a.png')
    with mock.patch.object(MaskWriter, 'write_images', side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run()
    assert run() == ['a']


def test_resume_with_adapt_keeps_corrected_files(run, save_scene, tmp_path):
    save_scene(0, 'a.png')
    run(adapt=True, format='geojson')
    for name in ('masks/a.png', 'geojson/a.geojson'):
        (tmp_path / 'out' / name).write_text('corrected')
    save_scene(1, 'b.png')
    assert run(adapt=True, format='geojson') == ['b']
    assert (tmp_path / 'out/geojson/a.geojson').read_text() == 'corrected'
    assert read_json(tmp_path / 'out/geojson/b.geojson')['features']


def test_new_raster_may_widen_the_display_range(run, data, images):
    pixels = make_mosaic(data / 'day', rows=1, columns=5).astype(np.float32)
    write_geotiff(images / 'a.tif', pixels / 2 + 20)
    run(value_range=(0, 255))
    write_geotiff(images / 'b.tif', pixels)
    assert run(value_range=(0, 255)) == ['b']


def test_image_is_predicted_again_if_its_tiling_changes(run, save_scene, data, images):
    run = partial(run, options={PIPELINE: [LOAD, PACK], 'test_pipeline': [LOAD, PACK]})
    save_scene(0, 'small.png')
    Image.fromarray(make_mosaic(data / 'day', rows=1, columns=5)).save(images / 'wide.png')
    run()
    assert run(scale=1) == ['wide']


def test_resume_rejects_other_directory_or_flags(run, save_scene, images, tmp_path):
    save_scene(0, 'a.png')
    run()
    changes = dict(images=shutil.copytree(images, tmp_path / 'other'), float32=True, confidence=True, adapt=True)
    for key, value in changes.items():
        with pytest.raises(InputError, match=f"the run's: {key}\\."):
            run(**{key: value})


def test_run_of_version_0_2_resumes_and_grows(run, save_scene, source, images, tmp_path):
    def store_request(*names):
        request = dict(config=VERSION_0_2_CONFIG_DIGEST, checkpoint=compute_file_digest(source), adapt=False)
        signatures = get_file_signatures([(images / name).resolve() for name in names], True)
        write_json(tmp_path / 'out/.request.json', dict(request, images=compute_settings_digest(signatures)))

    save_scene(0, 'a.png')
    run()
    mask = read_mask(tmp_path / 'out/masks/a.png')
    save_scene(1, 'b.png')
    store_request('a.png', 'b.png')  # Interrupted. That version did not store the precision.
    assert run(float32=True) == ['b']
    store_request('a.png', 'b.png')  # Finished.
    save_scene(2, 'c.png')
    assert run() == ['c']
    np.testing.assert_array_equal(read_mask(tmp_path / 'out/masks/a.png'), mask)
    store_request('a.png', 'b.png', 'c.png')
    with pytest.raises(InputError, match="the run's: confidence"):
        run(confidence=True)
    os.utime(images / 'a.png', (1, 1))
    with pytest.raises(InputError, match="the run's: images"):
        run()


def test_run_with_one_content_digest_resumes_and_grows(run, save_scene, images, tmp_path):
    save_scene(0, 'a.png')
    run()
    files, request = [(images / 'a.png').resolve()], read_json(tmp_path / 'out/.request.json')
    request = {key: request[key] for key in ('checkpoint', 'classes', 'adapt', 'float32')}
    request.update(
        config=VERSION_0_2_CONFIG_DIGEST, images=compute_settings_digest([files, compute_content_digest(files)])
    )
    write_json(tmp_path / 'out/.request.json', request)
    save_scene(1, 'b.png')
    assert run() == ['b']
