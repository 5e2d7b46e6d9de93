"""The programmatic interface: `Predictor`, file lists, Config objects, quiet, devices, resuming and JSON output."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from geo import read_mask
from mmengine.config import Config
from mmengine.device import get_device
from mmseg.apis import inference_model, init_model
from PIL import Image

from mmseg_osuda import InputError, Predictor, adapt, evaluate, predict
from mmseg_osuda.cli import main
from mmseg_osuda.inference.batch_predictor import BatchPredictor
from mmseg_osuda.inference.prediction import Prediction


@pytest.mark.parametrize('is_adapting', [False, True])
def test_predictor_matches_predict_for_every_input_type(is_adapting, user_config, source, data, tmp_path):
    file, predictor = data / 'night/images/001.png', Predictor(user_config, source, adapt=is_adapting)
    [expected] = map(read_mask, predict(user_config, source, file, tmp_path, adapt=is_adapting))
    with mock.patch('mmseg_osuda.inputs.source_model.build_segmentor', side_effect=AssertionError):
        for image in (file, str(file), np.array(Image.open(file)), Image.open(file)):
            assert np.array_equal(predictor(image), expected)
        assert predictor(np.zeros((30, 50), np.uint8)).shape == (30, 50)


def test_predictor_confidence_is_max_probability(user_config, source, data):
    image = np.array(Image.open(data / 'day/images/000.png').reduce(2))
    mask, confidence = Predictor(user_config, source)(image, confidence=True)
    logits = inference_model(init_model(str(user_config), str(source), 'cpu'), image[..., ::-1].copy()).seg_logits.data
    assert np.array_equal(mask, logits.argmax(0))
    np.testing.assert_allclose(confidence, logits.softmax(0).amax(0), atol=1e-4)


@pytest.mark.parametrize(
    'image, message',
    [
        (np.zeros((3, 40, 40), 'u1'), 'channels last'),
        (np.zeros((40, 40, 3)), 'range is unknown'),
        (np.zeros(9), 'shape'),
        ('absent.png', 'not a file'),
    ],
)
def test_predictor_rejects_invalid_images(image, message, user_config, source):
    with pytest.raises(InputError, match=message):
        Predictor(user_config, source)(image)


def test_apis_accept_file_lists_and_config_objects_and_print_nothing_if_quiet(
    user_config, source, data, tmp_path, capfd
):
    config, files = Config(Config.fromfile(user_config).to_dict()), sorted((data / 'night/images').iterdir())[:3]
    original_config, labels = config.to_dict(), [data / 'night/labels' / file.name for file in files]
    masks = predict(config, source, [files[0], data / 'day/images/000.png'], tmp_path / 'out', quiet=True)
    assert masks == [tmp_path / f'out/masks/{name}/images/000.png' for name in ('night', 'day')]
    assert len(evaluate(config, source, files, labels, quiet=True).counts) == 3
    result = adapt(config, source, files, tmp_path / 'run', encoder='none', max_iters=1, quiet=True)
    assert result.summary['files']['image_count'] == 3
    assert config.to_dict() == original_config
    assert capfd.readouterr() == ('', '')
    with pytest.raises(InputError, match='empty'):
        predict(config, source, [], tmp_path / 'none')


def test_predict_resumes_after_interrupt(user_config, source, data, tmp_path, capsys):
    command = ['predict', str(user_config), str(source), str(data / 'day/images'), '--out']
    original_compute_mask, predicted_paths = Prediction.compute_mask, []

    def interrupt_sixth_call(prediction):
        predicted_paths.append(prediction.results['img_path'])
        if len(predicted_paths) == 6:
            raise KeyboardInterrupt
        return original_compute_mask(prediction)

    with mock.patch.object(Prediction, 'compute_mask', interrupt_sixth_call):
        assert main([*command, str(tmp_path / 'out')]) == 130
        assert '--resume' in capsys.readouterr().err
        assert main([*command, str(tmp_path / 'out')]) == 1
        assert '--resume' in capsys.readouterr().err
        assert main([*command, str(tmp_path / 'out'), '--resume', '--scale', '2']) == 1
        assert main([*command, str(tmp_path / 'out'), '--resume']) == 0
    assert len(predicted_paths) == 8 + 1
    for path in predict(user_config, source, data / 'day/images', tmp_path / 'uninterrupted'):
        assert path.read_bytes() == (tmp_path / 'out/masks' / path.name).read_bytes()


def test_evaluate_prints_json_and_applies_cfg_options(user_config, source, data, capsys):
    arguments = user_config, source, data / 'day/images', data / 'day/labels'
    assert main(['evaluate', *map(str, arguments), '--json']) == 0
    printed_scores, scores = json.loads(capsys.readouterr().out), evaluate(*arguments)
    assert printed_scores == dict(miou=scores.miou, iou=scores.iou)
    option = 'model.data_preprocessor.bgr_to_rgb=False'
    assert main(['evaluate', *map(str, arguments), '--json', '--cfg-options', option]) == 0
    assert json.loads(capsys.readouterr().out)['miou'] < scores.miou - 5
    with pytest.raises(InputError, match='nothing reads'):
        evaluate(*arguments, options={'model.test_cfg.mood': 'slide'})


@pytest.mark.parametrize('detected_device, requested_device', [('mps', None), ('cuda', 'cpu')])
def test_adapt_uses_cpu_if_requested_or_on_mps(detected_device, requested_device, user_config, source, data, tmp_path):
    with mock.patch('mmengine.device.utils.DEVICE', detected_device):
        result = adapt(
            user_config, source, data / 'night/images', tmp_path, encoder='none', max_iters=1, device=requested_device
        )
        assert result.summary['iterations'] == 1
        assert get_device() == detected_device
    with pytest.raises(InputError, match='This machine has: cpu'):
        Predictor(user_config, source, device='cuda:99')


def test_predict_reports_out_of_memory_as_input_error(user_config, source, data, tmp_path):
    def exhaust_memory(*args):
        return torch.empty(1 << 55)

    with (
        mock.patch.object(BatchPredictor, '_predict_batch', exhaust_memory),
        pytest.raises(InputError, match='out of memory.*--scale'),
    ):
        predict(user_config, source, data / 'day/images', tmp_path)
