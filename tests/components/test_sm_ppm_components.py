"""`StyleMixResNet` and `PPMWeightedCrossEntropyLoss` in stock MMSeg configs."""

import pytest
import reference_equations
import torch
import torch.nn.functional as F
from component_configs import PPM_LOSS, STYLE_MIX, build_config, get_target_path, record_losses, save_source
from mmengine.runner import Runner
from PIL import Image
from support import (
    assert_same_weights,
    build_random_model,
    make_data_samples,
    make_random_batch,
    make_tiny_model_config,
    run_training,
)

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely, read_checkpoint

VARIANTS = dict(ResNet={}, ResNetV1c=dict(deep_stem=True), ResNetV1d=dict(deep_stem=True, avg_down=True))


def build_sm_ppm_config(data, work_dir, source, changes=()):
    model = dict(backbone=dict(STYLE_MIX, target=get_target_path(data)), decode_head=dict(loss_decode=PPM_LOSS))
    return build_config(data, work_dir, dict(model=model, load_from=source, **dict(changes)))


@pytest.mark.parametrize('batch_size', [pytest.param(1, marks=pytest.mark.slow), 2])
def test_component_losses_match_one_shot_adapter(batch_size, data, tmp_path):
    """Three steps, with a second target pass at the last. The adapter trains no auxiliary head."""
    source = save_source(data, tmp_path)
    common = {'train_cfg.max_iters': 3, 'train_dataloader.batch_size': batch_size, 'model.auxiliary_head': None}
    stock = build_sm_ppm_config(data, tmp_path / 'stock', source, {**common, 'model.backbone.target_interval': 2})
    wrapped = build_config(data, tmp_path / 'wrapped', dict(common, load_from=source))
    options = dict(target=get_target_path(data), target_interval=2, train_norm_affine=True)
    wrapped.model = dict(type='OneShotAdapter', segmentor=wrapped.model, **options)
    expected = [losses['loss_ppm'] for losses in record_losses(wrapped)]
    assert [losses['decode.loss_ppm'] for losses in record_losses(stock)] == pytest.approx(expected, rel=1e-5)
    assert_same_weights(
        *(read_checkpoint(tmp_path / name / 'iter_3.pth').weights for name in ('stock', 'wrapped')), rtol=0, atol=1e-5
    )


def test_ppm_loss_matches_reference_eq_8_to_15(data, tmp_path):
    """Eq. 8-15 from the backbone's outputs. The auxiliary head's loss is unchanged."""
    changes = {
        'model.decode_head.loss_decode.patch_size': 4,
        'model.decode_head.loss_decode.feature_size': None,
    }
    config = build_sm_ppm_config(data, tmp_path, None)
    config.merge_from_dict(changes)
    model, features, logits = Runner.from_cfg(config).model.train(), [], []
    model.backbone.layer4.register_forward_hook(lambda module, args, output: features.append(output))
    model.decode_head.conv_seg.register_forward_hook(lambda module, args, output: logits.append(output))
    images, labels = make_random_batch(2, 16, 24)
    losses = model.loss(images, make_data_samples(labels))
    target_features, source_features = features
    confidence = reference_equations.compute_reference_confidence(
        source_features, reference_equations.compute_reference_prototypes(target_features[0], 4)
    )
    confidence, upsampled = (F.interpolate(x, (16, 24), mode='bilinear') for x in (confidence[:, None], logits[-1]))
    assert confidence.mean() < 0.95
    assert losses['aux.loss_ce'] > 0
    torch.testing.assert_close(
        losses['decode.loss_ppm'], reference_equations.compute_reference_ppm_loss(upsampled, labels, confidence[:, 0])
    )


def test_target_pass_uses_model_preprocessor_and_interval(data, tmp_path):
    backbone = dict(STYLE_MIX, target=str(data / 'night' / 'images'), target_interval=3)
    config = build_config(data, tmp_path, {'model.backbone': backbone, 'train_cfg.max_iters': 4})
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    runner, inputs = Runner.from_cfg(config), []
    runner.model.backbone.stem.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    runner.train()
    assert [len(batch) for batch in inputs] == [1] * 5 + [2] * 3 + [1] * 5 + [2]
    with Image.open(get_target_path(data)) as image:
        pixel = torch.tensor(image.getpixel((3, 2)))
    mean, std = (torch.tensor(config.model.data_preprocessor[key]) for key in ('mean', 'std'))
    torch.testing.assert_close(inputs[0][0, :, 2, 3], (pixel - mean) / std)


@pytest.mark.parametrize('variant', VARIANTS)
def test_backbone_replaces_each_resnet_variant(variant, data, tmp_path):
    source = save_source(data, tmp_path, {'model.backbone.type': variant})
    backbone = dict(VARIANTS[variant], type='StyleMixResNet')
    changes = {
        'model.backbone': backbone,
        'load_from': source,
        'optim_wrapper.optimizer.lr': 0,
        'param_scheduler': None,
    }
    run_training(build_config(data, tmp_path, changes))
    saved, expected = (read_checkpoint(path).weights for path in (tmp_path / 'iter_2.pth', source))
    assert list(saved) == list(expected)
    assert all(saved[key].equal(expected[key]) for key in saved if key.endswith('weight'))


@pytest.mark.parametrize(
    'stored, configured, message',
    [
        (dict(type='ResNetV1c'), {}, 'options model.backbone.deep_stem=True$'),
        (dict(type='ResNetV1d'), {}, 'deep_stem=True model.backbone.avg_down=True$'),
        (dict(type='ResNet'), dict(deep_stem=True), 'deep_stem=False$'),
        (dict(depth=34), dict(deep_stem=True), "backbone's depth"),
    ],
)
@pytest.mark.parametrize('key', ['load_from', pytest.param('model.pretrained', marks=pytest.mark.slow)])
def test_weight_mismatch_error_names_option(key, stored, configured, message, data, tmp_path):
    source = save_source(data, tmp_path, {'model.backbone': stored})
    if key == 'model.pretrained':
        weights = read_checkpoint(source).weights
        torch.save({name.removeprefix('backbone.'): value for name, value in weights.items()}, source)
    config = build_config(data, tmp_path, {'model.backbone': dict(configured, type='StyleMixResNet'), key: source})
    with pytest.raises(InputError, match=message):
        run_training(config)


@pytest.mark.slow
def test_backbone_allows_fine_tuning_to_other_classes(data, tmp_path):
    source = save_source(data, tmp_path, {'model.decode_head.num_classes': 7})
    assert run_training(build_sm_ppm_config(data, tmp_path, source)).iter == 2


@pytest.mark.slow
@pytest.mark.parametrize('has_state', [True, False])
def test_resume_loads_checkpoint_from_work_dir(has_state, data, tmp_path):
    """`load_from` still names the source model. A checkpoint of the stock Runner has no stored target pass."""
    source, changes = save_source(data, tmp_path), {'train_cfg.max_iters': 3, 'default_hooks.checkpoint.interval': 1}
    expected = run_training(build_sm_ppm_config(data, tmp_path / 'run', source, changes)).model.state_dict()
    checkpoint = load_checkpoint_safely(path := tmp_path / 'run' / 'iter_2.pth')
    if not has_state:
        torch.save({key: value for key, value in checkpoint.items() if key != 'osuda'}, path)
    (tmp_path / 'run' / 'last_checkpoint').write_text(str(path))
    assert len(record_losses(build_sm_ppm_config(data, tmp_path / 'run', source, dict(changes, resume=True)))) == 1
    if has_state:
        assert_same_weights(read_checkpoint(tmp_path / 'run' / 'iter_3.pth').weights, expected)


@pytest.mark.slow
def test_backbone_trains_with_contiguous_only_head(data, tmp_path):
    base = 'dmnet/dmnet_r50-d8_4xb2-40k_cityscapes-512x1024'
    assert run_training(build_config(data, tmp_path, {'model.backbone': STYLE_MIX}, base)).iter == 2


@pytest.mark.parametrize(
    'changes, message',
    [
        ({'model.decode_head.loss_decode': PPM_LOSS}, 'no target.*use_prototypes=False'),
        ({'model.backbone': STYLE_MIX, 'train_dataloader.batch_size': 1}, 'model.backbone.target=IMAGE'),
        (
            {
                'model.backbone': dict(STYLE_MIX, target='unread.png'),
                'model.decode_head.loss_decode': PPM_LOSS,
                'model.auxiliary_head.loss_decode': dict(PPM_LOSS, patch_size=8),
            },
            'the same patch_size',
        ),
        (
            {
                'model.decode_head.loss_decode': dict(PPM_LOSS, use_prototypes=False),
                'model.decode_head.sampler': dict(type='OHEMPixelSampler'),
            },
            'Add thresh',
        ),
    ],
)
def test_misconfigured_components_raise_only_in_training(changes, message, data, tmp_path):
    runner = Runner.from_cfg(build_config(data, tmp_path, changes))
    with pytest.raises(InputError, match=message):
        runner.train()
    assert 'mIoU' in runner.test()


def test_ppm_loss_without_prototypes_weights_by_entropy_only(data, tmp_path):
    config = build_config(data, tmp_path, {'model.decode_head.loss_decode': dict(PPM_LOSS, use_prototypes=False)})
    model, (images, labels) = Runner.from_cfg(config).model.eval(), make_random_batch(1, 8, 8)
    expected = reference_equations.compute_reference_ppm_loss(
        F.interpolate(model(images), (8, 8), mode='bilinear'), labels, torch.ones(1, 8, 8)
    )
    torch.testing.assert_close(model.loss(images, make_data_samples(labels))['decode.loss_ppm'], expected)


@pytest.mark.parametrize(
    'changes',
    [
        {'backbone': dict(type='StyleMixResNet', target='unread.png')},
        {'decode_head.loss_decode': dict(type='PPMWeightedCrossEntropyLoss')},
        {'decode_head.loss_decode': dict(type='TransformConsistencyLoss')},
    ],
)
def test_unconnected_component_raises_in_loss(changes):
    images, labels = make_random_batch()
    with pytest.raises(InputError, match='connect_components'):
        build_random_model(make_tiny_model_config(**changes)).train().loss(images, make_data_samples(labels))
