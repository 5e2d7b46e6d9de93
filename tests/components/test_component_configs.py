"""The configs in configs/components, in one process and under dist_train.sh."""

import shutil

import pytest
import torch
from component_configs import (
    PPM_LOSS,
    STYLE_MIX,
    build_config,
    get_target_path,
    narrow_config,
    record_losses,
    save_source,
)
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from support import CONFIGS, ROOT, run_command

from mmseg_osuda.compat import get_mmseg_tools_directory
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config

FCN = 'fcn/fcn_r50-d8_4xb2-40k_cityscapes-512x1024'
LOSS_NAMES = {'consistency-loss': 'decode.loss_consistency', 'ppm-loss': 'decode.loss_ppm'}
needs_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason='starts two CPU processes')


@pytest.fixture(scope='module')
def project_directory(data, tmp_path_factory):
    """A directory with the files that the configs refer to."""
    init_default_scope('mmseg')  # A module's fixture is set up before the autouse one that does this.
    directory = tmp_path_factory.mktemp('home')
    shutil.copytree(data / 'night/images', directory / 'data/target')
    shutil.copy(get_target_path(data), directory / 'data/target.png')
    (directory / 'checkpoints').mkdir()
    shutil.move(save_source(data, directory), directory / 'checkpoints/pspnet_r50_cityscapes.pth')
    shutil.move(save_source(data, directory, base=FCN), directory / 'checkpoints/fcn_r50_cityscapes.pth')
    write_config(directory / 'checkpoints/fcn_r50_cityscapes.py', build_config(data, directory, base=FCN))
    return directory


@pytest.mark.parametrize('path', sorted(CONFIGS.glob('components/*.py')), ids=lambda path: path.stem)
def test_shipped_component_config_runs(path, project_directory, data, tmp_path, monkeypatch):
    monkeypatch.chdir(project_directory)
    config, name = narrow_config(read_config(path), data, tmp_path), path.stem.partition('_')[0]
    assert 'runner_type' not in config
    assert config.model.type == 'EncoderDecoder'
    if 'For tools/test.py' in path.read_text():
        config.load_from = 'none' if name == 'entropy-fusion' else 'checkpoints/pspnet_r50_cityscapes.pth'
        assert Runner.from_cfg(config).test()['mIoU'] > 0
        assert (tmp_path / 'norm_updated.pth').exists() == (name == 'norm-update')
    else:
        assert all(losses[LOSS_NAMES.get(name, 'decode.loss_ce')] > 0 for losses in record_losses(config))


@pytest.mark.slow
@needs_cpu
@pytest.mark.parametrize('tools', [ROOT / 'tools', get_mmseg_tools_directory()], ids=['ours', 'mmseg'])
def test_components_train_on_two_ranks(tools, data, tmp_path):
    """The saved file loads in the unchanged config, and has the score that the two ranks validated."""
    source = save_source(data, tmp_path)
    changes = {
        'model.backbone': dict(STYLE_MIX, target=get_target_path(data)),
        'model.decode_head.loss_decode': [dict(type=PPM_LOSS['type']), dict(type='TransformConsistencyLoss')],
        'load_from': source,
    }
    if tools == ROOT / 'tools':
        changes['custom_hooks'] = [dict(type='NormStatUpdateHook', when='after_train', amp=False)]
    write_config(tmp_path / 'config.py', build_config(data, tmp_path / 'run', changes))
    output = run_command('bash', tools / 'dist_train.sh', tmp_path / 'config.py', 2).stdout
    assert ('updated the statistics of' in output) == ('custom_hooks' in changes)
    saved = tmp_path / 'run/iter_2.pth'
    assert list(read_checkpoint(saved).weights) == list(read_checkpoint(source).weights)
    stock = Runner.from_cfg(build_config(data, tmp_path, dict(load_from=str(saved))))
    assert type(stock) is Runner
    assert float(output.rpartition('mIoU: ')[2].split()[0]) == pytest.approx(stock.test()['mIoU'], abs=0.02)


@pytest.mark.slow
@needs_cpu
def test_fusion_head_on_two_ranks_matches_single_process(project_directory, data, tmp_path, monkeypatch):
    monkeypatch.chdir(project_directory)
    config = narrow_config(read_config(next(CONFIGS.glob('components/entropy-fusion*.py'))), data, tmp_path)
    write_config(tmp_path / 'config.py', config)
    output = run_command('bash', ROOT / 'tools/dist_test.sh', tmp_path / 'config.py', 'none', 2).stdout
    expected = Runner.from_cfg(config).test()['mIoU']
    assert float(output.rpartition('mIoU: ')[2].split()[0]) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_train_script_reports_input_error_without_traceback(data, tmp_path):
    write_config(tmp_path / 'config.py', build_config(data, tmp_path, {'model.decode_head.loss_decode': PPM_LOSS}))
    result = run_command('python', ROOT / 'tools/train.py', tmp_path / 'config.py', check=False)
    assert result.returncode == 1
    assert 'Traceback' not in result.stderr
    assert result.stderr.splitlines()[-1].startswith('error: PPMWeightedCrossEntropyLoss has no target')
