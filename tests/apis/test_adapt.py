import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import META, UNET, make_tiny_model_config, run_command, save_random_checkpoint

from mmseg_osuda import adapt, evaluate
from mmseg_osuda.cli import main
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config

STOCK_INFERENCE_SCRIPT = """
import sys
sys.modules['mmseg_osuda'] = None
from mmseg.apis import inference_model, init_model
model = init_model(sys.argv[1], sys.argv[2], 'cpu')
print(model.dataset_meta['classes'], inference_model(model, sys.argv[3]).pred_sem_seg.shape)
"""


def test_adapt_cli_writes_stock_checkpoint_summary_and_report(user_config, source, data, tmp_path, capsys):
    out, images, labels = tmp_path / 'out', data / 'night' / 'images', data / 'night' / 'labels'
    command = ['adapt', user_config, source, images, '--out', out, '--max-iters', 10, '--method', 'self-training']
    command = [*map(str, command), '--seed', '3', '--val-images', str(images), '--val-labels', str(labels)]
    assert main(command) == 0
    stdout, stderr = capsys.readouterr()
    assert all(text in stderr for text in ('Method: self-training, because', 'Labelling: 5/5', 'Training: 10/10'))
    assert 'mmengine' not in stdout
    assert str(out / 'report.html') in stdout

    saved, original = torch.load(out / 'model.pth', weights_only=True), read_checkpoint(source)
    assert list(saved['state_dict']) == list(original.weights)
    assert saved['meta']['dataset_meta'] == original.dataset_meta
    process = run_command(
        sys.executable, '-c', STOCK_INFERENCE_SCRIPT, user_config, out / 'model.pth', images / '000.png'
    )
    assert process.stdout.splitlines()[-1] == f'{META["classes"]} (96, 128)'

    summary = json.loads((out / 'summary.json').read_text())
    assert (summary['seed'], summary['iterations'], summary['versions']['torch']) == (3, 10, torch.__version__)
    for key, checkpoint in (('before', source), ('after', out / 'model.pth')):
        assert summary['validation'][key]['miou'] == evaluate(user_config, checkpoint, images, labels).miou
    assert summary['validation']['after']['miou'] > summary['validation']['before']['miou']
    assert str(labels) not in (out / 'config.py').read_text()
    page = (out / 'report.html').read_text(encoding='utf-8')
    assert page.count('src="data:image/jpeg') == page.count('src=') == 15
    assert page.count('<polyline') == 2
    changed_percentages = [float(part.rpartition('>')[2]) for part in page.split('% changed')[:-1]]
    assert changed_percentages == sorted(changed_percentages, reverse=True)
    assert len(changed_percentages) == 5

    modified_time = (out / 'model.pth').stat().st_mtime_ns
    assert main(command) == 1
    assert 'Choose another --out' in capsys.readouterr().err
    assert main([*command, '--resume']) == 0
    assert 'already finished' in capsys.readouterr().err
    assert main([*command, '--resume', '--seed', '4']) == 1
    assert "seed=4 differs from the run's seed=3. Pass --seed 3" in capsys.readouterr().err
    assert (out / 'model.pth').stat().st_mtime_ns == modified_time


@pytest.mark.parametrize('method', ['sm-ppm', 'self-training', 'source-and-target'])
def test_adapt_supports_sigmoid_head_with_size_divisor(method, encoder, user_config, data, tmp_path):
    """The model needs sizes divisible by 4, has one output channel and class name, and a missing class_weight file."""
    loss = dict(type='CrossEntropyLoss', use_sigmoid=True)
    model = make_tiny_model_config(
        2, backbone=UNET, decode_head=dict(in_channels=4, out_channels=1, loss_decode=loss, ignore_index=7)
    )
    checkpoint = save_random_checkpoint(tmp_path / 'a.pth', model, ('vessel',))
    config = read_config(user_config)
    config.model = dict(type='SegTTAModel', module=model)
    config.model.module.decode_head.loss_decode.class_weight = 'absent.npy'
    config.merge_from_dict({'test_dataloader.dataset.pipeline.1.scale': (70, 50)})
    config.test_dataloader.dataset.metainfo = dict(palette=None)
    write_config(tmp_path / 'a.py', config)
    arguments = dict(method=method, max_iters=2, encoder=encoder)
    for split, domain in dict(val='night', source='day').items():
        (tmp_path / split).mkdir()
        for label in (data / domain / 'labels').iterdir():
            Image.fromarray(np.array(Image.open(label)) == 2).save(tmp_path / split / label.name)
        if split == 'val' or method != 'self-training':
            arguments |= {f'{split}_images': data / domain / 'images', f'{split}_labels': tmp_path / split}
    result = adapt(tmp_path / 'a.py', checkpoint, data / 'night/images', tmp_path / 'out', **arguments)
    assert list(result.summary['validation']['after']['iou']) == ['class 0', 'vessel']
    assert read_checkpoint(result.model).dataset_meta['classes'] == ('vessel',)
