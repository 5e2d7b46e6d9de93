"""``predict`` and ``evaluate``."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from PIL import Image
from support import META, make_tiny_model_config, save_random_checkpoint, write_modified_config

from mmseg_osuda import InputError, Predictor, evaluate, predict
from mmseg_osuda.cli import main
from mmseg_osuda.inference import prediction
from mmseg_osuda.inputs.source_model import read_source_model
from mmseg_osuda.io.config_files import read_config, write_config


@pytest.mark.parametrize(
    'changes',
    [
        {},
        {'model.test_cfg': dict(mode='slide', crop_size=(32, 32), stride=(20, 20))},
        {'model.data_preprocessor.test_cfg': dict(size_divisor=28), 'model.decode_head.align_corners': True},
    ],
    ids=['whole', 'slide', 'padded'],
)
def test_predict_matches_stock_mmseg(changes, user_config, source, data, tmp_path):
    config = write_modified_config(user_config, tmp_path / 'config.py', **changes)
    model = init_model(str(config), str(source), 'cpu')
    for path in predict(config, source, data / 'day' / 'images', tmp_path / 'out'):
        expected = inference_model(model, str(data / 'day' / 'images' / path.name)).pred_sem_seg.data[0].numpy()
        mask = Image.open(path)
        assert len(np.unique(expected)) > 1
        assert (np.array(mask) != expected).mean() < 1e-3
        assert mask.mode == 'P'
        assert mask.getpalette()[:15] == sum(META['palette'], [])


def test_predict_handles_nested_directories_exif_and_name_collisions(user_config, source, data, tmp_path, capsys):
    image_directory, upright = tmp_path / 'my images', Image.open(data / 'day' / 'images' / '000.png')
    (image_directory / 'büro').mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save(image_directory / 'a.b.PNG')
    upright.transpose(Image.Transpose.ROTATE_90).save(image_directory / 'büro' / 'a.b.png', exif=exif)
    upright.resize((300, 500)).save(image_directory / 'c.jpg')
    upright.convert('L').save(image_directory / 'c.bmp')
    (image_directory / '.DS_Store').touch()
    assert main(['predict', str(user_config), str(source), str(image_directory), '--out', str(tmp_path / 'out')]) == 0
    assert 'passed over 1 hidden' in capsys.readouterr().err
    masks = {
        str(path.relative_to(tmp_path / 'out/masks')): Image.open(path) for path in tmp_path.glob('out/masks/**/*.png')
    }
    assert set(masks) == {'a.b.png', 'büro/a.b.png', 'c.jpg.png', 'c.bmp.png'}
    assert masks['a.b.png'].tobytes() == masks['büro/a.b.png'].tobytes()
    assert masks['c.jpg.png'].size == Image.open(tmp_path / 'out/overlays/c.jpg.jpg').size == (300, 500)
    with pytest.raises(InputError, match='already exists'):
        predict(user_config, source, image_directory, tmp_path / 'out')


@pytest.mark.parametrize('align_corners', [False, True])
@pytest.mark.parametrize('chunk_size', [1, 700, 1 << 24])
def test_upsampled_argmax_matches_interpolate_for_any_chunk_size(chunk_size, align_corners, monkeypatch):
    monkeypatch.setattr(prediction, '_MAX_CHUNK_VALUES', chunk_size)
    for shape, size in itertools.product([(15, 16), (1, 4), (5, 1)], [(47, 30), (15, 16), (4, 33), (1, 1)]):
        logits = torch.randn(1, 7, *shape, dtype=torch.float64)
        expected = torch.nn.functional.interpolate(logits, size, mode='bilinear', align_corners=align_corners)
        assert prediction.compute_upsampled_argmax(logits, size, align_corners).long().equal(expected.argmax(1)[0])


def test_evaluate_matches_mmseg_iou_metric(user_config, source, data, tmp_path, capsys):
    config = read_config(user_config)
    config.merge_from_dict({'test_dataloader.dataset.data_root': str(data / 'day'), 'load_from': str(source)})
    config.work_dir = str(tmp_path)
    expected = Runner.from_cfg(config).test()['mIoU']
    capsys.readouterr()
    assert main(['evaluate', *map(str, (user_config, source, data / 'day/images', data / 'day/labels'))]) == 0
    *table, last_line = (line.split() for line in capsys.readouterr().out.splitlines())
    assert [row[0] for row in table[1:]] == list(META['classes'])
    assert float(last_line[1]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize('reduce_zero_label', [False, True])
@pytest.mark.parametrize('adapt', [False, True])
def test_evaluate_scores_predicted_masks_100(reduce_zero_label, adapt, user_config, source, data, tmp_path):
    option = {'test_dataloader.dataset.reduce_zero_label': reduce_zero_label}
    arguments = write_modified_config(user_config, tmp_path / 'config.py', **option), source, data / 'day' / 'images'
    masks = predict(*arguments, tmp_path / 'out', adapt=adapt)
    assert np.array(Image.open(masks[0])).min() == reduce_zero_label
    assert evaluate(*arguments, tmp_path / 'out' / 'masks', adapt=adapt).miou == 100
    assert evaluate(*arguments, tmp_path / 'out' / 'masks', adapt=not adapt).miou < 100


def test_evaluate_uses_config_classes_if_checkpoint_has_none(user_config, source, data, tmp_path):
    torch.save(torch.load(source, weights_only=False)['state_dict'], tmp_path / 'bare.pth')
    scores = evaluate(user_config, tmp_path / 'bare.pth', data / 'day/images', data / 'day/labels')
    assert tuple(scores.iou) == META['classes']


def test_label_encoding_follows_dataset_config(user_config, source, tmp_path):
    dataset = dict(
        type='CityscapesDataset', metainfo=dict(_delete_=True, classes=('road', 'car', 'bus')), ignore_index=15
    )
    config = write_modified_config(user_config, tmp_path / 'config.py', **{'test_dataloader.dataset': dataset})
    Image.fromarray(np.array([[0, 1, 13, 15]], np.uint8)).save(tmp_path / 'label.png')
    encoding = read_source_model(config, source).classes.label_encoding
    assert encoding.read(tmp_path / 'label.png').tolist() == [[0, 255, 1, 255]]


def test_evaluate_reports_invalid_input_in_one_line(user_config, source, own_data, tmp_path, capsys):
    images, labels = own_data / 'day' / 'images', own_data / 'day' / 'labels'

    def assert_rejected(*expected_texts, config=user_config, checkpoint=source):
        assert main(['evaluate', *map(str, (config, checkpoint, images, labels))]) == 1
        stdout, stderr = capsys.readouterr()
        last_line = stderr.splitlines()[-1]
        assert not stdout
        assert 'Scoring' not in stderr
        assert last_line.startswith('error: ')
        for text in expected_texts:
            assert text in last_line

    mismatched_checkpoint = save_random_checkpoint(tmp_path / 'seven.pth', make_tiny_model_config(7))
    assert_rejected('seven.pth does not fit', 'conv_seg', checkpoint=mismatched_checkpoint)
    assert_rejected('absent.py does not exist', config=tmp_path / 'absent.py')
    assert_rejected('iter_60.pth does not load as a config', config=source)
    Image.new('L', (128, 96), 9).save(labels / '005.png')
    assert_rejected('005.png holds the id 9')
    Image.new('L', (96, 128)).save(labels / '005.png')
    assert_rejected('005.png is 96x128', 'EXIF')
    (images / '002.png').write_bytes((images / '002.png').read_bytes()[:999])
    assert_rejected('002.png cannot be read')
    shutil.move(images / '002.png', tmp_path)
    assert_rejected('No image', 'labels/002.png')


def test_second_view_is_upsampled_only_if_model_supports_it(user_config, source, data, tmp_path):
    def get_scale_factor(config):
        return Predictor(config, source, adapt=True)._model.views[1].zoom

    backbone = dict(type='BEiT', img_size=(48, 64), embed_dims=32, num_layers=1, num_heads=1, out_indices=[0])
    config = read_config(user_config)
    assert get_scale_factor(user_config) == 1  # The training pipeline has a single scale.
    config.train_dataloader.dataset.pipeline.insert(2, dict(type='RandomResize', scale=(64, 48), ratio_range=(1, 2)))
    write_config(tmp_path / 'a.py', config)
    assert get_scale_factor(tmp_path / 'a.py') == 1.5
    config.model = make_tiny_model_config(backbone=dict(backbone, _delete_=True))
    write_config(tmp_path / 'a.py', config)
    files = tmp_path / 'a.py', save_random_checkpoint(tmp_path / 'a.pth', config.model)
    assert len(predict(*files, data / 'night' / 'images', tmp_path / 'out', adapt=True)) == 5
