from unittest import mock

import pytest
from mmengine.visualization import LocalVisBackend
from mmseg.registry import VISBACKENDS
from support import write_modified_config

from mmseg_osuda import InputError, adapt
from mmseg_osuda.cli import main
from mmseg_osuda.io.config_files import parse_option_value, read_config


@VISBACKENDS.register_module(force=True)
class RecordingVisBackend(LocalVisBackend):
    def __init__(self, save_dir, **options):
        super().__init__(save_dir, scalar_save_file='recorded.json', **options)


def test_source_config_backends_log_to_work_directory(user_config, source, data, tmp_path):
    backends = [dict(type='RecordingVisBackend', save_dir=str(tmp_path / 'original'))]
    config = write_modified_config(user_config, tmp_path / 'a.py', **{'visualizer.vis_backends': backends})
    adapt(config, source, data / 'night/images', tmp_path / 'out', encoder='none', max_iters=2)
    [scalars] = tmp_path.rglob('recorded.json')
    assert scalars.is_relative_to(tmp_path / 'out/work')
    assert 'loss_pseudo_label' in scalars.read_text()


@pytest.mark.parametrize('is_installed', [True, False])
def test_backend_requires_installed_package(is_installed, user_config, source, data, tmp_path, capsys):
    backends = {'visualizer.vis_backends': [dict(type='TensorboardVisBackend')]}
    config, inputs = write_modified_config(user_config, tmp_path / 'a.py', **backends), (source, data / 'night/images')
    with mock.patch('mmseg_osuda.recipes.vis_backends.find_spec', {'tensorboard': is_installed or None}.get):
        saved = read_config(adapt(config, *inputs, tmp_path / 'out', encoder='none', config_only=True).config)
        if not is_installed:
            with pytest.raises(InputError, match='pip install tensorboard'):
                adapt(user_config, *inputs, tmp_path / 'refused', encoder='none', options=backends)
    assert saved.visualizer.vis_backends == [dict(type='TensorboardVisBackend' if is_installed else 'LocalVisBackend')]
    assert ('pip install tensorboard' in capsys.readouterr().err) != is_installed
    assert not (tmp_path / 'refused').exists()


@pytest.mark.parametrize(
    'option',
    [
        "visualizer.vis_backends=[dict(type='RecordingVisBackend')]",
        "visualizer.vis_backends=[{'type': 'RecordingVisBackend'}]",
        'visualizer.vis_backends=RecordingVisBackend',
        'visualizer.vis_backends.0.type=RecordingVisBackend',
    ],
)
def test_cfg_options_set_backends(option, user_config, source, data, tmp_path):
    command = ['adapt', user_config, source, data / 'night/images', '--out', tmp_path, '--encoder', 'none']
    assert main([*map(str, command), '--config-only', '--cfg-options', option]) == 0
    assert read_config(tmp_path / 'config.py').visualizer.vis_backends == [dict(type='RecordingVisBackend')]


def test_parse_option_value_accepts_only_literals():
    assert parse_option_value("[dict(a=(1, -2), b=dict(c='x, y'))]") == [dict(a=(1, -2), b=dict(c='x, y'))]
    assert parse_option_value('[a,1]') == ['a', 1]
    with pytest.raises(InputError, match='is not a literal'):
        parse_option_value('dict(a=len("x"))')
