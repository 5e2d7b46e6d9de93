"""Every shipped config runs on its miniature data set, and every protocol's runs can be built."""

import math
import runpy
from copy import deepcopy

import miniatures
import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from support import CONFIGS, build_random_model

from mmseg_osuda.experiments.grid import read_protocol
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.models.builder import get_segmentor_config


def shrink_config(node):
    """Reduce every model width and image size in a config, in place."""
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
        shrink_config(child)
    if not isinstance(node, dict):
        return
    overrides = dict(scale=(80, 64), crop_size=(64, 64), stride=(48, 48), size=(64, 64), num_workers=0, pretrained=None)
    overrides.update(persistent_workers=False, max_iters=2)
    node.update({key: value for key, value in overrides.items() if node.get(key) is not None})
    if 'depth' in node.get('backbone', {}):
        node['backbone'].update(depth=18, stem_channels=4, base_channels=4, init_cfg=None)
        stages = node['decode_head'].get('in_index')
        node['decode_head'].update(in_channels=[4 << stage for stage in stages] if isinstance(stages, list) else 32)
        if 'auxiliary_head' in node:
            node['decode_head'].update(channels=8, c1_in_channels=4)
            node['auxiliary_head'].update(in_channels=16)
    elif 'num_layers' in node.get('backbone', {}):
        node['backbone'].update(num_layers=[1] * 4, init_cfg=None)


@pytest.fixture(scope='module')
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp('root')
    miniatures.write_all(directory / 'data')
    return directory


class PredictionRecorder(Hook):
    """Records the test loop's predictions, to compute a reference mIoU."""

    def __init__(self):
        self.pairs = []

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for sample in outputs:
            assert sample.seg_logits.data.isfinite().all()
            assert sample.seg_logits.data.std() > 0
            self.pairs.append(torch.cat([sample.pred_sem_seg.data, sample.gt_sem_seg.data]).flatten(1))

    def compute_miou(self, class_count):
        predicted, label = torch.cat(self.pairs, 1)
        predicted, label = predicted[label != 255], label[label != 255]
        unions = {k: ((predicted == k) | (label == k)).sum().item() for k in range(class_count)}
        ious = [((predicted == k) & (label == k)).sum().item() / union for k, union in unions.items() if union]
        return 100 * sum(ious) / len(ious)


def train_and_test(config, test_only, work_dir):
    """Train and test a reduced ``config``, with random weights for every checkpoint, and return its metrics."""

    def save_checkpoint(model):
        seed = len(list(work_dir.glob('*.pth')))
        save_inference_checkpoint(work_dir / f'{seed}.pth', build_random_model(model, seed).state_dict(), {})
        return str(work_dir / f'{seed}.pth')

    config = Config(config.to_dict())
    shrink_config(config._cfg_dict)
    config.work_dir = str(work_dir)
    sources = config.model.get('sources') or config.model.get('decode_head', {}).get('sources', [])
    for source in sources:
        source.checkpoint = save_checkpoint(source.model)
    if test_only or 'segmentor' in config.model:
        config.load_from = 'none' if test_only and sources else save_checkpoint(get_segmentor_config(config))
    if config.model.get('target', '') is None:
        config.model.target = 'data/streets/dusk/images/train/0.jpg'
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    runner = Runner.from_cfg(config)
    if not test_only:
        runner.train()
        assert runner.iter == 2
        assert 0 < runner.message_hub.get_scalar('train/loss').current() < math.inf
    runner.register_hook(recorder := PredictionRecorder())
    metrics = runner.test()
    assert len(recorder.pairs) == len(runner.test_dataloader.dataset)
    class_count = len(runner.test_dataloader.dataset.metainfo['classes'])
    assert metrics['mIoU'] == pytest.approx(recorder.compute_miou(class_count), abs=0.006)  # MMSeg's IoUMetric rounds.
    return metrics


@pytest.mark.parametrize(
    'path', sorted(CONFIGS.glob('osuda/*/*.py')), ids=lambda path: f'{path.parent.name}/{path.stem}'
)
def test_shipped_config_runs_on_miniature_dataset(path, working_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(working_directory)
    config = read_config(path)
    metrics = train_and_test(config, 'For tools/test.py' in path.read_text(), tmp_path)
    assert {'mIoU', *config.test_evaluator.get('means', ())} <= set(metrics)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['sm_ppm', 'source_free', 'streets'])
def test_protocol_runs_cover_every_row_and_column(name, working_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(working_directory)
    rows = {}
    for run in read_protocol(CONFIGS / 'protocols' / f'{name}.py').values():
        assert (CONFIGS / 'protocols' / run.config).is_file()
        if {'adapt', 'evaluate'} & set(run.options) or 'examples' in run.config:
            continue  # These need the real encoder or real images.
        rows.setdefault((run.table, run.row), run)
        rows.setdefault(run.column, run)
    for index, run in enumerate({run.name: run for run in rows.values()}.values()):
        config = read_config(CONFIGS / 'protocols' / run.config)
        config.merge_from_dict(deepcopy(run.options))
        assert run.metric in train_and_test(config, run.test_only, tmp_path / str(index))


@pytest.mark.parametrize('path', sorted(CONFIGS.glob('osuda/*/*r101*.py')), ids=lambda path: path.stem)
def test_paper_configs_initialise_student_from_imagenet(path):
    model = read_config(path).model
    assert model.get('student_init') == ('imagenet' if model.type == 'SelfTrainingAdapter' else None)


def test_sm_ppm_protocol_has_25_target_and_seed_pairs():
    runs = runpy.run_path(str(CONFIGS / 'protocols' / 'sm_ppm.py'))['runs']
    cell = [run['options'] for run in runs if (run['row'], run['column']) == ('SM-PPM', 'GTA5→Cityscapes')]
    assert len(cell) == len({(options['model.target'], options['randomness.seed']) for options in cell}) == 25


@pytest.mark.parametrize(
    'phase1_path', sorted(CONFIGS.glob('osuda/semi_supervised/phase1*.py')), ids=lambda path: path.stem
)
def test_semi_supervised_phases_use_complementary_splits(phase1_path):
    labelled = read_config(phase1_path).train_dataloader.dataset
    phase2_path = phase1_path.with_name(phase1_path.name.replace('phase1', 'phase2'))
    unlabelled = read_config(phase2_path).train_dataloader.dataset.images
    assert (labelled.part, unlabelled.part) == ('labelled', 'unlabelled')
    assert (labelled.fraction, labelled.seed) == (unlabelled.fraction, unlabelled.seed)
    assert [labelled.dataset[key] for key in ('type', 'data_root')] == [
        unlabelled.dataset[key] for key in ('type', 'data_root')
    ]
