"""`TransformConsistencyLoss`, `EntropyFusionHead` and `NormStatUpdateHook` in stock MMSeg configs."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from component_configs import STYLE_MIX, build_config, get_target_path, read_log, record_losses, save_source
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from support import assert_same_weights, make_data_samples, make_random_batch, run_training

from mmseg_osuda import InputError, connect_components
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config

CROSS_ENTROPY, CONSISTENCY = dict(type='CrossEntropyLoss'), dict(type='TransformConsistencyLoss')
FCN = 'fcn/fcn_r50-d8_4xb2-40k_cityscapes-512x1024'


@pytest.mark.parametrize('per_class', [True, False])
def test_consistency_loss_matches_reference_eq_8(per_class, data, tmp_path):
    """With the mirror as the transform. The head's other losses, and the running statistics, are the stock model's."""
    changes = {'load_from': save_source(data, tmp_path), 'model.decode_head.dropout_ratio': 0}
    loss = dict(CONSISTENCY, transforms=dict(names=['mirror']), per_class=per_class, threshold=0.4)
    runners = [
        Runner.from_cfg(build_config(data, tmp_path, changes | {'model.decode_head.loss_decode': losses}))
        for losses in ([CROSS_ENTROPY, loss], [CROSS_ENTROPY])
    ]
    for runner in runners:
        runner.load_or_resume()
    connected, stock = (runner.model.train() for runner in runners)
    (images, labels), inputs = make_random_batch(), []
    connected.backbone.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    torch.manual_seed(1)
    losses = connected.loss(images, make_data_samples(labels))
    torch.manual_seed(1)
    expected = stock.loss(images, make_data_samples(labels))
    torch.testing.assert_close(connected.backbone.stem[1].running_mean, stock.backbone.stem[1].running_mean)

    columns = [next(x for x in range(48) if images[..., x].equal(column)) for column in inputs[1].unbind(3)]
    assert columns != list(range(48))
    original, mirrored = (F.interpolate(stock(x), (32, 48), mode='bilinear') for x in (images, images[..., columns]))
    probabilities = original.softmax(1).detach()[..., columns]
    confidence, classes = probabilities.max(1)
    thresholds = torch.full((5,), 0.4)
    for index in classes.unique() if per_class else ():  # Eq. 2, with the median rounded down to a multiple of 0.004.
        thresholds[index] = min(0.4, ((confidence[classes == index].median() * 250).ceil() - 1) / 250)
    confident = torch.where(confidence > thresholds[classes], classes, 255)
    assert (confident == 255).any()
    assert (confident < 255).any()
    soft, hard = F.cross_entropy(mirrored, probabilities), F.cross_entropy(mirrored, confident, ignore_index=255)
    expected['decode.loss_consistency'] = soft + hard
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    gradients = [
        torch.autograd.grad(terms['decode.loss_consistency'], model.backbone.stem[0].weight)
        for terms, model in ((losses, connected), (expected, stock))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize('wrapper', ['OptimWrapper', pytest.param('AmpOptimWrapper', marks=pytest.mark.slow)])
def test_consistency_loss_trains_together_with_sm_ppm(wrapper, data, tmp_path):
    losses = [dict(type='PPMWeightedCrossEntropyLoss'), CONSISTENCY]
    changes = {'model.backbone': dict(STYLE_MIX, target=get_target_path(data)), 'model.decode_head.loss_decode': losses}
    with mock.patch('mmseg_osuda.utils.precision.has_native_bf16', return_value=True):
        steps = record_losses(build_config(data, tmp_path, changes | {'optim_wrapper.type': wrapper}))
    for step in steps:
        terms = [step[name] for name in ('decode.loss_ppm', 'decode.loss_consistency', 'aux.loss_ce')]
        assert min(terms) > 0
        assert step['loss'] == pytest.approx(sum(terms))


def test_deepcopy_of_connected_model_has_independent_weights(data, tmp_path):
    model = Runner.from_cfg(build_config(data, tmp_path, {'model.decode_head.loss_decode': [CONSISTENCY]})).model
    duplicate, (images, labels) = copy.deepcopy(model), make_random_batch()
    duplicate.loss(images, make_data_samples(labels))['decode.loss_consistency'].backward()
    assert model.decode_head.conv_seg.weight.grad is None
    assert duplicate.decode_head.conv_seg.weight.grad.any()


@pytest.mark.parametrize(
    'changes, message',
    [
        ({'model.auxiliary_head.loss_decode': [CONSISTENCY]}, 'Move it to the loss_decode'),
        ({'model.decode_head.loss_decode': [dict(CONSISTENCY, transforms=dict(names=[]))]}, 'transforms.names'),
    ],
)
def test_consistency_loss_rejects_ineffective_config(changes, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        run_training(build_config(data, tmp_path, changes))


@pytest.mark.slow
def test_consistency_loss_rejects_head_with_multiple_outputs(data, tmp_path):
    base = 'danet/danet_r50-d8_4xb2-40k_cityscapes-512x1024'
    with pytest.raises(InputError, match='DAHead.*SelfTrainingAdapter'):
        run_training(build_config(data, tmp_path, {'model.decode_head.loss_decode': [CONSISTENCY]}, base))


def build_fusion_config(data, work_dir, sources, changes=()):
    head = dict(_delete_=True, type='EntropyFusionHead', sources=sources)
    return build_config(data, work_dir, {'model.decode_head': head, **dict(changes)})


@pytest.mark.parametrize('preprocessor', [{}, dict(mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=False)], ids=str)
def test_fusion_head_matches_reference_eq_10(preprocessor, data, tmp_path):
    """The base's preprocessor, backbone and auxiliary head stay in the config."""
    configs = [build_config(data, tmp_path), build_config(data, tmp_path, base=FCN)]
    checkpoints = [save_source(data, tmp_path), save_source(data, tmp_path, base=FCN)]
    sources = [dict(model=config.model, checkpoint=path) for config, path in zip(configs, checkpoints, strict=True)]
    runner = Runner.from_cfg(build_fusion_config(data, tmp_path, sources, {'model.data_preprocessor': preprocessor}))
    runner.test_dataloader.dataset.pipeline.transforms.pop(1)  # Remove Resize, so that no output is interpolated.
    batch, weighted, weights = next(iter(runner.test_dataloader)), 0, 0
    with torch.no_grad():
        for config, checkpoint in zip(configs, checkpoints, strict=True):
            config.load_from = checkpoint
            (stock := Runner.from_cfg(config)).load_or_resume()
            probabilities = stock.model.eval().test_step(copy.deepcopy(batch))[0].seg_logits.data.softmax(0)
            weight = 1 / -(probabilities * probabilities.log()).sum(0)
            weighted, weights = weighted + weight * probabilities, weights + weight
        fused = runner.model.eval().test_step(batch)[0].seg_logits.data.softmax(0)
    torch.testing.assert_close(fused, weighted / weights, rtol=1e-3, atol=1e-4)


def test_fusion_head_with_one_source_matches_source_score(data, source, user_config, tmp_path):
    config = build_fusion_config(data, tmp_path, [dict(model=str(user_config), checkpoint=str(source))])
    stock = build_config(data, tmp_path, dict(load_from=str(source)))
    stock.model = read_config(user_config).model
    for run_config in (config, stock):
        run_config.test_dataloader.dataset.data_root = str(data / 'day')
    runner, expected = Runner.from_cfg(config), Runner.from_cfg(stock).test()['mIoU']
    assert expected > 30
    assert runner.test()['mIoU'] == pytest.approx(expected, abs=0.3)
    with pytest.raises(InputError, match='does not train'):
        runner.train()


def test_fusion_head_from_init_model_requires_connect_components(data, source, user_config, tmp_path):
    config = build_fusion_config(data, tmp_path, [dict(model=str(user_config), checkpoint=str(source))])
    config.test_pipeline, image = read_config(user_config).test_pipeline, str(data / 'day/images/000.png')
    model = init_model(config, None, 'cpu')
    with pytest.raises(InputError, match='connect_components'):
        inference_model(model, image)
    mask = inference_model(connect_components(model), image).pred_sem_seg.data
    stock = init_model(str(user_config), None, 'cpu')
    stock.load_state_dict(read_checkpoint(source).weights)
    assert (mask == inference_model(stock, image).pred_sem_seg.data).float().mean() > 0.99


def build_norm_update_config(data, work_dir, checkpoint, changes=(), **options):
    hook = dict(type='NormStatUpdateHook', prior=0.5, images=str(data / 'night' / 'images'), amp=False) | options
    return build_config(data, work_dir, dict(changes, load_from=str(checkpoint), custom_hooks=[hook]))


def test_norm_update_saves_evaluated_model(data, tmp_path):
    """With a prior of 0.5, a second update would move the statistics again."""
    source, saved = save_source(data, tmp_path), tmp_path / 'first' / 'norm_updated.pth'
    first = Runner.from_cfg(build_norm_update_config(data, tmp_path / 'first', source))
    metrics = first.test()
    assert 'updated the statistics of' in read_log(first)
    assert str(saved) in read_log(first)
    weights, before = torch.load(saved, weights_only=True)['state_dict'], read_checkpoint(source).weights
    assert_same_weights(weights, first.model.state_dict())
    changed_keys = [key for key in weights if not weights[key].equal(before[key])]
    assert changed_keys
    assert all('running_' in key for key in changed_keys)
    assert Runner.from_cfg(build_config(data, tmp_path, dict(load_from=str(saved)))).test()['mIoU'] == metrics['mIoU']

    for images, is_changed in ((data / 'night' / 'images', False), (data / 'day' / 'images', True)):
        runner = Runner.from_cfg(
            build_norm_update_config(data, tmp_path / images.parent.name, saved, images=str(images))
        )
        runner.test()
        assert runner.model.backbone.stem[1].running_mean.equal(weights['backbone.stem.1.running_mean']) != is_changed
        assert ('already had this update' in read_log(runner)) != is_changed


@pytest.mark.parametrize(
    'changes, options',
    [
        ({'model.backbone.norm_eval': True}, {}),
        ({'model.backbone.norm_eval': True}, dict(images=None)),
        ({'train_cfg.val_interval': 1}, dict(when='after_train')),
    ],
)
def test_norm_update_checkpoint_reproduces_validation_score(changes, options, data, tmp_path):
    trained = run_training(build_norm_update_config(data, tmp_path, save_source(data, tmp_path), changes, **options))
    log = read_log(trained)
    assert log.count('updated the statistics of') == 1
    assert ('training overwrites the statistics' in log) == ('when' not in options)
    assert (log.index('Iter(val)') < log.index('updated the statistics of')) == ('when' in options)
    tested = Runner.from_cfg(build_norm_update_config(data, tmp_path, tmp_path / 'iter_2.pth', changes, **options))
    assert tested.test()['mIoU'] == trained.message_hub.get_scalar('val/mIoU').current()
    assert_same_weights(tested.model.state_dict(), trained.model.state_dict())


@pytest.mark.parametrize(
    'options, message', [({}, "when='after_train'.*norm_eval=True"), (dict(prior=1), 'Lower prior')]
)
def test_norm_update_rejects_ineffective_training_config(options, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        run_training(build_norm_update_config(data, tmp_path, save_source(data, tmp_path), **options))
    assert not list(tmp_path.glob('iter_*'))


def test_norm_update_rejects_prediction_time_statistics(data, tmp_path):
    config = build_norm_update_config(data, tmp_path, save_source(data, tmp_path))
    config.model = dict(type='TestTimeAdapter', segmentor=config.model, method='ptn')
    with pytest.raises(InputError, match='does not use the stored statistics'):
        Runner.from_cfg(config).test()
