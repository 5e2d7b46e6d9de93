"""Two processes on gloo, launched with MMSeg's unmodified scripts and with those in tools/."""

import json
import os
import re

import pytest
import torch
from mmengine.runner import Runner
from safetensors.torch import load
from support import (
    HALVE,
    LABEL,
    LOAD,
    PACK,
    ROOT,
    assert_same_weights,
    make_dataset_config,
    make_ensemble_config,
    make_mean_teacher_config,
    make_one_shot_config,
    make_run_config,
    make_self_training_config,
    make_tiny_model_config,
    run_command,
    run_training,
    save_random_checkpoint,
)

from mmseg_osuda import adapt
from mmseg_osuda.compat import get_mmseg_tools_directory
from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely, read_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason='compares CPU processes with this one'),
]

RANK_HOOK = """
import random
import numpy as np
import torch
from mmengine.hooks import Hook
from mmseg.registry import HOOKS, TRANSFORMS

@TRANSFORMS.register_module()
class RecordLoaderRandomValue:
    def __call__(self, results):
        RecordLoaderRandomValue.last = np.random.rand()
        return results

@HOOKS.register_module()
class SaveRankState(Hook):
    def before_train_iter(self, runner, **_):
        values = [torch.rand(()), np.random.rand(), random.random(), RecordLoaderRandomValue.last]
        self.random_values = torch.tensor(values)

    def after_train(self, runner):
        torch.save((runner.model.module.state_dict(), self.random_values), f'{runner.work_dir}/rank{runner.rank}.pth')
"""


def train_on_two_ranks(config, tmp_path, tools, *flags):
    (tmp_path / 'rank_hook.py').write_text(RANK_HOOK)
    config.custom_imports.imports.append('rank_hook')
    config.custom_hooks = [dict(type='SaveRankState')]
    dataset = config.train_dataloader.dataset
    dataset.pipeline = [dict(type='RecordLoaderRandomValue'), *dataset.get('pipeline', [PACK])]
    write_config(tmp_path / 'config.py', config)
    environment = dict(PYTHONPATH=f'{tmp_path}{os.pathsep}{ROOT}')  # This checkout, whichever one is installed.
    process = run_command('bash', tools / 'dist_train.sh', tmp_path / 'config.py', 2, *flags, env=environment)
    (first, first_random), (second, second_random) = (
        torch.load(f'{config.work_dir}/rank{rank}.pth') for rank in (0, 1)
    )
    assert_same_weights(first, second)
    assert (first_random != second_random).all()
    return process


def parse_logged_miou(process):
    return float(re.findall(r'mIoU: ([\d.]+)', process.stdout)[-1])


def test_one_shot_supports_syncbn_auxiliary_head_and_amp(data, tmp_path):
    auxiliary = dict(type='FCNHead', in_channels=16, in_index=2, channels=4, num_classes=5)
    model = make_tiny_model_config(auxiliary_head=auxiliary, **{'backbone.norm_cfg': dict(type='SyncBN')})
    config = make_one_shot_config(
        data, tmp_path / 'run', save_random_checkpoint(tmp_path / 'source.pth', model), max_iters=3
    )
    config.model.segmentor = model
    config.update(val_dataloader=config.test_dataloader, val_evaluator=config.test_evaluator, val_cfg={})
    process = train_on_two_ranks(config, tmp_path, get_mmseg_tools_directory(), '--amp')
    saved = Runner.from_cfg(make_run_config(data, tmp_path, model, load_from=str(tmp_path / 'run' / 'iter_3.pth')))
    assert parse_logged_miou(process) == pytest.approx(saved.test()['mIoU'], abs=0.01)


@pytest.mark.parametrize('setting', ['source-free', 'multi-source', 'semi-supervised'])
def test_pseudo_labels_match_single_process(setting, encoder, data, source, tmp_path):
    """Five images do not divide between two ranks; the unlabelled split's one image leaves a rank with none."""
    config = make_self_training_config(data, tmp_path / 'one', source)
    if setting == 'multi-source':
        checkpoints = str(source), save_random_checkpoint(tmp_path / 'other.pth', make_tiny_model_config())
        config.model.sources = [dict(model=make_tiny_model_config(), checkpoint=path) for path in checkpoints]
        config.model.refiner = dict(type='FeatureProbeRefiner', encoder=str(encoder), fit_images=3)
    if setting == 'semi-supervised':
        day = make_dataset_config(data / 'day', [LOAD, LABEL, HALVE, PACK])
        config.train_dataloader.dataset.images = dict(
            type='SeededSplit', dataset=day, fraction=7 / 8, part='unlabelled'
        )
    run_training(config)
    config.work_dir = str(tmp_path / 'two')
    train_on_two_ranks(config, tmp_path, get_mmseg_tools_directory() if setting == 'source-free' else ROOT / 'tools')
    single_rank_files, two_rank_files = (
        {path.name: path.read_bytes() for path in (tmp_path / name / 'pseudo_labels').iterdir()}
        for name in ('one', 'two')
    )
    if setting != 'multi-source':
        statistics = [load(files.pop('statistics.safetensors')) for files in (single_rank_files, two_rank_files)]
        torch.testing.assert_close(*statistics, rtol=1e-4, atol=1e-6)
    assert json.loads(single_rank_files['manifest.json']) == json.loads(two_rank_files['manifest.json'])
    assert single_rank_files == two_rank_files


def test_default_recipe_resumes_from_two_rank_training(encoder, user_config, data, source, tmp_path):
    """The three commands of docs/commands.md, with a second source model that is more accurate than the first."""
    arguments = (
        user_config,
        save_random_checkpoint(tmp_path / 'poor.pth', make_tiny_model_config()),
        data / 'day' / 'images',
        tmp_path / 'out',
    )
    keyword_arguments = dict(teachers=[(user_config, source)], encoder=encoder, max_iters=3)
    config = read_config(adapt(*arguments, **keyword_arguments, config_only=True).config)
    train_on_two_ranks(config, tmp_path, get_mmseg_tools_directory())
    result = adapt(*arguments, **keyword_arguments, resume=True)
    assert (result.summary['iterations'], result.summary['guard']['kept']) == (3, 'adapted')
    trained, source_weights = torch.load(f'{config.work_dir}/rank1.pth')[0], read_checkpoint(source).weights
    source_weight = result.summary['selection']['source_share']
    parameter_keys = [key for key in trained if key.endswith(('weight', 'bias'))]
    expected = trained | {key: trained[key].lerp(source_weights[key], source_weight) for key in parameter_keys}
    assert_same_weights(read_checkpoint(result.model).weights, expected)


def test_mean_teacher_trains_on_two_ranks(data, source, tmp_path):
    train_on_two_ranks(make_mean_teacher_config(data, tmp_path / 'run', source, max_iters=3), tmp_path, ROOT / 'tools')
    checkpoint = load_checkpoint_safely(tmp_path / 'run/iter_3.pth')
    models = checkpoint['osuda']['teachers']['ema'], checkpoint['state_dict'], read_checkpoint(source).weights
    teacher, student, initial = (weights['backbone.conv1.weight'] for weights in models)
    assert 0 < (teacher - initial).norm() < (student - initial).norm()


@pytest.mark.parametrize('method', ['tent', 'cotta'])
def test_baseline_resumes_from_two_rank_training(method, user_config, data, source, tmp_path):
    arguments, options = (
        (user_config, source, data / 'night/images', tmp_path / 'out'),
        dict(method=method, max_iters=3),
    )
    config = read_config(adapt(*arguments, **options, config_only=True).config)
    train_on_two_ranks(config, tmp_path, ROOT / 'tools')
    result = adapt(*arguments, **options, resume=True)
    assert_same_weights(read_checkpoint(result.model).weights, torch.load(f'{config.work_dir}/rank1.pth')[0])


def test_rank_failure_terminates_job(own_data, source, tmp_path):
    """Only the second rank reads the damaged image, while the first waits for it."""
    (own_data / 'night' / 'images' / '001.png').write_text('not an image')
    config = make_self_training_config(own_data, tmp_path, source, **{'train_dataloader.dataset.load_pipeline': None})
    write_config(tmp_path / 'config.py', config)
    process = run_command('bash', get_mmseg_tools_directory() / 'dist_train.sh', tmp_path / 'config.py', 2, check=False)
    assert process.returncode
    assert '001.png' in process.stderr
    assert not list(tmp_path.rglob('manifest.json'))


@pytest.mark.parametrize('setting', ['test-time', 'norm-updated ensemble'])
def test_distributed_scores_match_single_process(setting, data, source, tmp_path):
    if setting == 'test-time':
        config = make_run_config(
            data, tmp_path, dict(type='TestTimeAdapter', segmentor=make_tiny_model_config(), amp=False)
        )
    else:
        model, source = (
            make_ensemble_config(source, save_random_checkpoint(tmp_path / 'other.pth', make_tiny_model_config())),
            'none',
        )
        config = make_run_config(data, tmp_path, model, custom_hooks=[dict(type='NormStatUpdateHook', amp=False)])
        config.test_dataloader.dataset.indices = 1  # Fewer than the ranks.
    write_config(tmp_path / 'config.py', config)
    tools = get_mmseg_tools_directory() if setting == 'test-time' else ROOT / 'tools'
    process = run_command('bash', tools / 'dist_test.sh', tmp_path / 'config.py', source, 2)
    config.load_from = str(source)
    assert parse_logged_miou(process) == pytest.approx(Runner.from_cfg(config).test()['mIoU'], abs=0.01)
