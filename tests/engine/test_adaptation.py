"""Adapters under the real Runner."""

import copy
from unittest import mock

import cv2
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.datasets import RandomCrop
from support import (
    PACK,
    assert_same_weights,
    build_random_model,
    make_ensemble_config,
    make_mean_teacher_config,
    make_one_shot_config,
    make_run_config,
    make_self_training_config,
    make_tiny_model_config,
    run_training,
    save_random_checkpoint,
)

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely, read_checkpoint

CONFIG_FACTORIES = [make_one_shot_config, make_self_training_config, make_mean_teacher_config]
RANDOM_TRANSFORMS = [dict(type='RandomCrop', crop_size=(40, 40)), dict(type='PhotoMetricDistortion'), PACK]


@pytest.mark.parametrize('make_config', CONFIG_FACTORIES)
def test_checkpoint_loads_into_the_stock_model(make_config, data, source, tmp_path):
    # The download would fail: weights that load_from replaces are not fetched.
    init_cfg = {'model.segmentor.backbone.init_cfg': dict(type='Pretrained', checkpoint='absent.pth')}
    run_training(make_config(data, tmp_path, source, **init_cfg))
    before, (after, meta) = read_checkpoint(source).weights, read_checkpoint(tmp_path / 'iter_2.pth')
    build_random_model(make_tiny_model_config()).load_state_dict(after, strict=True)
    assert meta['classes'] == read_checkpoint(source).dataset_meta['classes']
    change = (after['backbone.conv1.weight'] - before['backbone.conv1.weight']).norm()
    assert 0 < change < 0.2 * before['backbone.conv1.weight'].norm()
    assert load_checkpoint_safely(tmp_path / 'iter_2.pth')['osuda']['step'] == 2


@pytest.mark.parametrize(
    'other, message',
    [
        (make_tiny_model_config(7), r'wrong shape: decode_head.conv_seg.weight is \(7, 8, 1, 1\), not \(5, 8, 1, 1\)'),
        (make_tiny_model_config(**{'decode_head.num_convs': 1}), 'missing: decode_head.convs.1.conv.weight'),
        (make_tiny_model_config(**{'backbone.depth': 34}), 'not in the model: backbone.layer1.2.conv1.weight'),
    ],
)
def test_source_checkpoint_loads_strictly(other, message, data, tmp_path):
    checkpoint = save_random_checkpoint(tmp_path / 'other.pth', other)
    config = make_one_shot_config(data, tmp_path, checkpoint)
    config.default_hooks.pop('strict_load')  # An adapter needs no hook for this.
    with pytest.raises(InputError, match=message):
        run_training(config)
    with pytest.raises(InputError, match=f'other.pth does not fit.*{message}'):
        Runner.from_cfg(make_run_config(data, tmp_path, make_tiny_model_config(), load_from=checkpoint)).test()


@pytest.mark.parametrize('make_config', CONFIG_FACTORIES)
def test_run_without_a_source_model_is_refused(make_config, data, tmp_path):
    with pytest.raises(InputError, match='load_from='):
        run_training(make_config(data, tmp_path, None, load_from=None))


def test_one_shot_can_start_without_a_source_model(data, tmp_path):
    assert (
        run_training(make_one_shot_config(data, tmp_path, None, load_from=None, **{'model.from_source': False})).iter
        == 2
    )


def make_augmented_config(make_config, data, work_dir, source, **changes):
    config = make_config(data, work_dir, source, **changes)
    config.train_dataloader.dataset.pipeline = [
        *config.train_dataloader.dataset.get('pipeline', [PACK])[:-1],
        *RANDOM_TRANSFORMS,
    ]
    return config


@pytest.mark.parametrize('make_config', CONFIG_FACTORIES)
def test_resumed_run_matches_an_uninterrupted_one_and_loads_no_batch_twice(make_config, data, source, tmp_path):
    def run(name, **changes):
        with mock.patch.object(RandomCrop, 'transform', autospec=True, side_effect=RandomCrop.transform) as crops:
            runner = run_training(
                make_augmented_config(make_config, data, tmp_path / name, source, **{'max_iters': 6, **changes})
            )
        return copy.deepcopy(runner.model.state_dict()), crops.call_count

    uninterrupted, crops = run('uninterrupted')
    assert_same_weights(run('workers', **{'train_dataloader.num_workers': 1})[0], uninterrupted)
    assert not run('seed', **{'randomness.seed': 1})[0]['backbone.conv1.weight'].equal(
        uninterrupted['backbone.conv1.weight']
    )
    run('interrupted', max_iters=3, resume=True)  # There is nothing to resume yet, so this starts from the source.
    (tmp_path / 'interrupted' / 'last_checkpoint').write_text(str(tmp_path)[:-1])  # As a kill may leave it.
    resumed, later_crops = run('interrupted', resume=True)
    assert_same_weights(resumed, uninterrupted)
    assert later_crops == crops / 2
    with pytest.raises(InputError, match='in the work directory'):
        run('interrupted', resume=True, load_from=str(tmp_path / 'interrupted' / 'iter_3.pth'))


def test_unseeded_run_resumes_with_its_drawn_seed(data, source, tmp_path):
    def run(name, max_iters, seed):
        config = make_augmented_config(
            make_one_shot_config, data, tmp_path / name, source, max_iters=max_iters, resume=True
        )
        config.randomness.seed = seed
        return run_training(config)

    seed = run('interrupted', 2, None).seed
    assert_same_weights(
        run('interrupted', 4, None).model.state_dict(), run('uninterrupted', 4, seed).model.state_dict()
    )


def test_scheduler_that_saves_a_method_resumes(data, source, tmp_path):
    cycle = dict(type='OneCycleLR', eta_max=0.01, total_steps=5, end=5, by_epoch=False)

    def run(name, max_iters):
        config = make_one_shot_config(
            data, tmp_path / name, source, max_iters=max_iters, resume=True, param_scheduler=[cycle]
        )
        return run_training(config).model.state_dict()

    run('interrupted', 2)
    assert_same_weights(run('interrupted', 4), run('uninterrupted', 4))


def test_state_from_a_newer_release_is_not_used(data, source, tmp_path):
    config = make_self_training_config(data, tmp_path, source, resume=True)
    run_training(copy.deepcopy(config))
    manifest = tmp_path / 'pseudo_labels' / 'manifest.json'
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    run_training(copy.deepcopy(config))
    assert '"format": 1' in manifest.read_text()
    checkpoint = load_checkpoint_safely(tmp_path / 'iter_2.pth')
    checkpoint['osuda']['format'] += 1
    torch.save(checkpoint, tmp_path / 'iter_2.pth')
    with pytest.raises(InputError, match='newer mmseg-osuda'):
        run_training(config)


def test_batch_larger_than_the_dataset_needs_an_infinite_sampler(data, source, tmp_path):
    config = make_self_training_config(data, tmp_path, source, train_dataloader=dict(batch_size=6, drop_last=True))
    assert run_training(copy.deepcopy(config)).iter == 2
    config.train_dataloader.sampler.type = 'DefaultSampler'
    with pytest.raises(InputError, match='gives no batch'):
        run_training(config)


def test_keyboard_interrupt_logs_how_to_resume(data, source, tmp_path, capsys):
    with mock.patch.object(RandomCrop, 'transform', side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run_training(make_augmented_config(make_one_shot_config, data, tmp_path, source))
    assert 'the same command with --resume' in capsys.readouterr().out


def test_resume_works_without_load_from(data, source, tmp_path):
    def run(name, **changes):
        config = make_augmented_config(
            make_self_training_config, data, tmp_path / name, source, load_from=None, resume=True, **changes
        )
        config.model.update(
            student_init='imagenet', sources=[dict(model=make_tiny_model_config(), checkpoint=str(source))]
        )
        return copy.deepcopy(run_training(config).model.state_dict())

    run('interrupted', max_iters=2)
    assert_same_weights(run('interrupted', max_iters=4), run('uninterrupted', max_iters=4))


@pytest.mark.parametrize('quantity, step', [('loss', 3), ('model', 4)])
def test_nan_stops_the_run_and_keeps_the_last_finite_checkpoint(quantity, step, data, source, tmp_path):
    class NanInjectionHook(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter + 1 == step:  # Training does not read the running statistics.
                layer = runner.model.backbone.norm1
                (layer.weight if quantity == 'loss' else layer.running_var).data.fill_(torch.nan)

    saving = {'default_hooks.checkpoint': dict(interval=2, max_keep_ckpts=1)}
    runner = Runner.from_cfg(make_self_training_config(data, tmp_path, source, max_iters=6, **saving))
    runner.register_hook(NanInjectionHook())
    with pytest.raises(InputError, match=f'the {quantity} is not finite at step {step}.*iter_2.pth'):
        runner.train()
    (checkpoint_path,) = tmp_path.glob('*.pth')
    assert all(value.isfinite().all() for value in read_checkpoint(checkpoint_path).weights.values())


def test_visualization_hook_sends_four_images(data, source, tmp_path):
    hooks = [dict(type='OneShotVisualizationHook', interval=2)]
    run_training(
        make_one_shot_config(data, tmp_path, source, max_iters=3, custom_hooks=hooks, **{'visualizer.name': 'pictures'})
    )
    images = {path.stem: cv2.imread(str(path)) for path in tmp_path.glob('*/vis_data/vis_image/*.png')}
    names = ('target', 'stylized_source', 'confidence', 'prediction')
    assert set(images) == {f'{name}_{step}' for name in names for step in (0, 2)}
    original = cv2.resize(cv2.imread(str(data / 'night' / 'images' / '000.png')), (64, 48))
    assert (images['target_0'] == original).all()
    assert all(image.shape == (48, 64, 3) and image.std() > 0 for image in images.values())


def test_student_of_another_architecture_uses_its_own_initialisation(data, source, tmp_path):
    student = make_tiny_model_config(**{'backbone.depth': 34})
    start = build_random_model(student, seed=5).backbone.state_dict()
    torch.save(start, tmp_path / 'imagenet.pth')
    student.backbone.init_cfg = dict(type='Pretrained', checkpoint=str(tmp_path / 'imagenet.pth'))
    model = dict(
        segmentor=student,
        student_init='imagenet',
        sources=[dict(model=make_tiny_model_config(), checkpoint=str(source))],
    )
    config = make_self_training_config(data, tmp_path, source, **{'optim_wrapper.optimizer.lr': 0.0})
    config.merge_from_dict(dict(model=model))
    runner = run_training(config)
    assert runner.model.backbone.conv1.weight.equal(start['conv1.weight'])
    assert runner.model.teacher is None


def test_ensemble_of_identical_sources_scores_as_one(data, source, tmp_path):
    ensemble = make_ensemble_config(source, source)
    hooks = [dict(type='NormStatUpdateHook', amp=False)]
    scores = [
        Runner.from_cfg(make_run_config(data, tmp_path, model, load_from=start, custom_hooks=hooks)).test()['mIoU']
        for model, start in ((ensemble, 'none'), (make_tiny_model_config(), str(source)))
    ]
    assert scores[0] == pytest.approx(scores[1], abs=0.3)  # Log-probabilities and logits enlarge a little differently.
