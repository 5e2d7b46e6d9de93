import json
import os
import shutil
from unittest import mock

import pytest
import torch
import yapf  # noqa: F401  # Its first import writes a cache file, which concurrent workers would read half written.
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from safetensors.torch import save_file
from support import make_run_config, make_tiny_model_config, run_training

from mmseg_osuda import adapt
from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.io.config_files import write_config


@pytest.fixture(autouse=True, scope='session')
def skip_runner_logging():
    """Disable environment logging and config formatting, which take seconds per Runner."""
    format_text = Config.pretty_text.fget

    def get_unformatted_text(config):
        object.__setattr__(config, '_format_python_code', False)
        return format_text(config)

    with (
        mock.patch.object(Runner, '_log_env'),
        mock.patch.object(Config, 'pretty_text', property(get_unformatted_text)),
    ):
        yield


@pytest.fixture(autouse=True, scope='session')
def isolate_feature_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, OSUDA_CACHE=str(tmp_path_factory.mktemp('features'))):
        yield


@pytest.fixture(autouse=True)
def reset_scope_and_seed():
    init_default_scope('mmseg')
    torch.manual_seed(0)


@pytest.fixture(scope='session')
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp('scenes')
    demo_scenes.write_scenes(root / 'day', 8, seed=0, night=False)
    demo_scenes.write_scenes(root / 'night', 5, seed=1, night=True)
    return root


@pytest.fixture
def own_data(data, tmp_path):
    """A copy of `data` that the test may modify."""
    return shutil.copytree(data, tmp_path / 'data')


@pytest.fixture(scope='session')
def source(data, tmp_path_factory):
    """A standard MMSeg training checkpoint of a stock model after 60 iterations on the day scenes."""
    work_dir = tmp_path_factory.mktemp('source')
    optimizer = dict(_delete_=True, type='AdamW', lr=0.01)
    run_training(
        make_run_config(
            data, work_dir, make_tiny_model_config(), max_iters=60, **{'optim_wrapper.optimizer': optimizer}
        )
    )
    return work_dir / 'iter_60.pth'


@pytest.fixture(scope='session')
def user_config(tmp_path_factory):
    """The config of `source`, without plugin settings, and with data paths that do not exist."""
    path = tmp_path_factory.mktemp('user') / 'model.py'
    config = make_run_config(
        path.parent / 'absent', path.parent, make_tiny_model_config(), test_evaluator=dict(type='IoUMetric')
    )
    config.pop('custom_imports')
    config.pop('runner_type')
    del config.default_hooks['norm_stats'], config.default_hooks['strict_load']
    write_config(path, config)
    return path


@pytest.fixture(scope='session')
def settled_source(user_config, source, data, tmp_path_factory):
    """`source` with converged running statistics. After 60 iterations they still lag behind the weights."""
    output_directory = tmp_path_factory.mktemp('settled')
    return adapt(user_config, source, data / 'day/images', output_directory, method='norm-update', quiet=True).model


@pytest.fixture(scope='session')
def encoder(tmp_path_factory):
    """An encoder directory in DINOv2's format, with no transformer layers: a random projection of each patch."""
    directory, width, generator = tmp_path_factory.mktemp('encoder'), 32, torch.Generator().manual_seed(0)
    config = dict(model_type='dinov2', patch_size=2, num_hidden_layers=0, layer_norm_eps=1e-6)
    (directory / 'config.json').write_text(json.dumps(config))
    weights = {
        'embeddings.cls_token': torch.zeros(1, 1, width),
        'embeddings.position_embeddings': torch.zeros(1, 5, width),
        'embeddings.patch_embeddings.projection.weight': torch.randn(width, 3, 2, 2, generator=generator),
        'embeddings.patch_embeddings.projection.bias': torch.randn(width, generator=generator),
        'layernorm.weight': torch.ones(width),
        'layernorm.bias': torch.zeros(width),
    }
    save_file(weights, directory / 'model.safetensors')
    return directory
