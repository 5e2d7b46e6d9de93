"""The exported file gives the masks of `Predictor`, also at sizes that `export` did not check."""

import json
import re
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from mmseg.models import FCNHead
from PIL import Image
from support import (
    HALVE,
    LOAD,
    META,
    PACK,
    REAL_DATA,
    ROOT,
    UNET,
    make_layer_norm_model_config,
    make_tiny_model_config,
    save_random_checkpoint,
)

from mmseg_osuda import InputError, Predictor, predict
from mmseg_osuda.apis.export import export
from mmseg_osuda.inference import batch_predictor
from mmseg_osuda.inference.onnx_network import create_session, import_onnx_runtime
from mmseg_osuda.io.config_files import read_config

ERFNET = REAL_DATA.parent / 'models/erfnet'
SLIDE = dict(mode='slide', crop_size=(48, 40), stride=(32, 24))
UNET_MODEL = {'backbone': UNET, 'decode_head.in_channels': 4}
GREY_MODEL = {'backbone.in_channels': 1, 'data_preprocessor': dict(mean=[120], std=[60], bgr_to_rgb=False)}
NORMALIZE = dict(type='Normalize', mean=[10, 20, 30], std=[1, 2, 0.5])
# Values: changes to the tiny model, and the test pipeline without its last transform.
CASES = {
    'no resizing': ({}, [LOAD]),
    'fixed size': ({}, [LOAD, dict(type='Resize', scale=(56, 40))]),
    'scale factor': ({}, [LOAD, dict(type='Resize', scale_factor=0.7, keep_ratio=True)]),
    'shortest edge': ({}, [LOAD, dict(type='ResizeShortestEdge', scale=48, max_size=100)]),
    'multiple': ({}, [LOAD, dict(type='ResizeToMultiple', size_divisor=32)]),
    'padding': ({}, [LOAD, HALVE, dict(type='Pad', size=(72, 80), pad_val=9), NORMALIZE]),
    'square padding': ({}, [LOAD, dict(type='Pad', pad_to_square=True, size_divisor=16)]),
    'float loader': ({}, [dict(LOAD, to_float32=True), HALVE]),
    'rgb loader': ({}, [dict(LOAD, imdecode_backend='tifffile')]),
    'grey': (GREY_MODEL, [dict(LOAD, color_type='grayscale'), HALVE]),
    'aligned corners': ({'decode_head.align_corners': True}, [LOAD, HALVE]),
    'preprocessor divisor': ({'data_preprocessor.test_cfg': dict(size_divisor=32)}, [LOAD]),
    'preprocessor size': ({'data_preprocessor': dict(test_cfg=dict(size=(80, 96)), pad_val=1)}, [LOAD]),
    'slide': (dict(test_cfg=SLIDE), [LOAD]),
    'size divisor': (UNET_MODEL, [LOAD]),
    'size divisor and slide': (dict(UNET_MODEL, test_cfg=SLIDE), [LOAD]),
    'sigmoid': ({'decode_head': dict(num_classes=2, out_channels=1, threshold=0.4)}, [LOAD, HALVE]),
}


def make_image(height, width):
    return cv2.resize(np.random.default_rng(1).integers(256, size=(9, 9, 3), dtype=np.uint8), (width, height))


def run_graph(path, image):
    [mask] = create_session(path.read_bytes()).run(None, dict(image=image))
    return mask


@pytest.fixture
def make_model(user_config, tmp_path):
    """Return a function that gives a config, and a random checkpoint whose masks have several classes."""

    def make(model, pipeline=(LOAD,)):
        config, classes = read_config(user_config), META['classes'][: model.decode_head.num_classes]
        config.model = model
        config.model.data_preprocessor.update(size=(64, 64), size_divisor=None)
        config.test_pipeline = config.test_dataloader.dataset.pipeline = [*pipeline, PACK]
        path = save_random_checkpoint(tmp_path / 'model.pth', model, classes)
        predictor, checkpoint, outputs = Predictor(config, path), torch.load(path), []
        predictor._model.decode_head.conv_seg.register_forward_hook(lambda *values: outputs.append(values[2]))
        predictor(make_image(96, 96))
        offset = np.log(0.4 / 0.6) if len(classes) == 2 else 0  # The sigmoid head's threshold.
        checkpoint['state_dict']['decode_head.conv_seg.bias'] += offset - outputs[0].mean((0, 2, 3))
        torch.save(checkpoint, path)
        return config, path

    return make


def assert_graph_matches_predictor(config, checkpoint, path, sizes=((37, 151), (131, 75))):
    predictor = Predictor(config, checkpoint)
    for size in sizes:
        mask, expected = run_graph(path, make_image(*size)), predictor(make_image(*size))
        assert len(np.unique(expected)) > 1, 'a uniform mask would match trivially'
        assert (mask.dtype, mask.shape) == (np.uint8, size)
        assert np.mean(mask != expected) < 0.001


@pytest.mark.parametrize('case', CASES)
def test_graph_matches_predictor(case, make_model, tmp_path):
    changes, pipeline = CASES[case]
    model = make_model(make_tiny_model_config(**changes), pipeline)
    export(*model, tmp_path / 'model.onnx')
    assert_graph_matches_predictor(*model, tmp_path / 'model.onnx')


def test_attention_accepts_any_token_count(make_model, tmp_path):
    model = make_model(make_layer_norm_model_config())
    export(*model, tmp_path / 'model.onnx')
    assert_graph_matches_predictor(*model, tmp_path / 'model.onnx')


def test_documented_program_gives_the_mask_of_predict(user_config, source, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = export(user_config, source, 'model.onnx', data / 'day/images')
    assert json.loads(json.dumps(result.as_json()))['checked_sizes'][-1] == '128x96'
    assert str(result).startswith('Wrote model.onnx')
    Image.open(data / 'day/images/003.png').save('photo.jpg')
    import_onnx_runtime()
    exec(re.search(r'```python\n(.*?)```', (ROOT / 'docs/export.md').read_text(), re.S)[1], variables := {})
    [mask_path] = predict(user_config, source, 'photo.jpg', 'masks', float32=True)
    assert np.mean(variables['mask'] != np.array(Image.open(mask_path))) < 0.001
    assert variables['classes'] == list(META['classes'])
    assert variables['palette'] == list(map(list, META['palette']))


def test_stored_value_range_is_in_the_metadata(user_config, source, tmp_path):
    checkpoint = dict(state_dict=Predictor(user_config, source)._model.state_dict())
    checkpoint['meta'] = dict(dataset_meta=dict(META, value_ranges=dict(uint16=[0, 4000])))
    torch.save(checkpoint, tmp_path / 'model.pth')
    path = export(user_config, tmp_path / 'model.pth', tmp_path / 'model.onnx', size=(64, 48)).path
    metadata = create_session(path.read_bytes()).get_modelmeta().custom_metadata_map
    assert json.loads(metadata['value_ranges']) == dict(uint16=[0, 4000])


def test_output_that_predict_would_downsample_is_accepted(make_model, tmp_path):
    model = make_model(make_tiny_model_config())
    with mock.patch.object(batch_predictor, 'MAX_PREDICTION_VALUES', 1000):
        assert export(*model, tmp_path / 'model.onnx').min_agreement > 0.999


def patch_head(change_logits):
    forward = FCNHead.forward
    return mock.patch.object(FCNHead, 'forward', lambda head, inputs: change_logits(forward(head, inputs)))


def test_size_dependent_model_exports_only_for_one_size(make_model, tmp_path):
    model, path = make_model(make_tiny_model_config()), tmp_path / 'new/model.onnx'
    with patch_head(lambda logits: logits.roll(int(logits.shape[3]) % 5, 1)):
        with pytest.raises(InputError, match=r"of the mask's pixels differ.*--size WIDTH HEIGHT"):
            export(*model, path)
        assert not path.parent.exists()
        assert export(*model, path, size=(151, 37)).checked_sizes == ['151x37']
        assert_graph_matches_predictor(*model, path, [(37, 151)])
    assert create_session(path.read_bytes()).get_inputs()[0].shape == [37, 151, 3]


def test_wrong_scores_are_refused_although_the_masks_match(make_model, tmp_path):
    model = make_model(make_tiny_model_config())
    with (
        patch_head(lambda logits: logits + float(logits[0, 0, 0, 0])),
        pytest.raises(InputError, match='scores differ'),
    ):
        export(*model, tmp_path / 'model.onnx', size=(64, 64))
    assert not (tmp_path / 'model.onnx').exists()


def test_unsupported_operator_is_named(make_model, tmp_path):
    model = make_model(make_tiny_model_config())
    with patch_head(torch.digamma), pytest.raises(InputError, match='does not export.*digamma'):
        export(*model, tmp_path / 'model.onnx')


@pytest.mark.parametrize(
    'pipeline, expected',
    [
        ([LOAD, dict(type='CLAHE')], 'transform CLAHE in'),
        ([LOAD, dict(HALVE, interpolation='bicubic')], "Resize with interpolation='bicubic'"),
        ([LOAD, dict(type='Pad', size_divisor=48), HALVE], 'Resize after Pad'),
        ([LOAD, dict(type='TestTimeAug', transforms=[[HALVE, dict(HALVE, scale=(96, 72))], [PACK]])], 'TestTimeAug'),
        ([dict(type='LoadImageFromNpyFile')], 'LoadImageFromNpyFile'),
    ],
)
def test_unsupported_pipeline_is_refused_by_name(pipeline, expected, user_config, source, tmp_path):
    options = dict.fromkeys(('test_pipeline', 'test_dataloader.dataset.pipeline'), pipeline)
    with pytest.raises(InputError, match=expected):
        export(user_config, source, tmp_path / 'model.onnx', options=options)


def test_invalid_arguments_are_refused(user_config, source, tmp_path):
    (path := tmp_path / 'model.onnx').write_text('deployed')
    with pytest.raises(InputError, match='already exists'):
        export(user_config, source, path)
    assert path.read_text() == 'deployed'
    with pytest.raises(InputError, match='--size is'):
        export(user_config, source, tmp_path / 'new.onnx', size=(0, 64))
    hide_packages = mock.patch('mmseg_osuda.inference.onnx_network.find_spec', return_value=None)
    with hide_packages, pytest.raises(InputError, match=r'mmseg-osuda\[onnx\]'):
        export(user_config, source, tmp_path / 'new.onnx')


@pytest.mark.slow
@pytest.mark.skipif(not ERFNET.is_dir(), reason='the published ERFNet is absent; see OSUDA_TEST_DATA')
def test_published_erfnet_on_real_images(tmp_path):
    model = ERFNET / 'config.py', ERFNET / 'model.pth'
    first, *_, last = sorted((REAL_DATA / 'streets/dusk/images/test').iterdir())
    export(*model, tmp_path / 'model.onnx', first)
    [mask_path] = predict(*model, last, tmp_path / 'masks', float32=True)
    mask = run_graph(tmp_path / 'model.onnx', np.array(Image.open(last)))
    assert len(np.unique(mask)) > 4
    assert np.mean(mask != np.array(Image.open(mask_path))) < 1e-4
