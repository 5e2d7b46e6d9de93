import copy

import cv2
import pytest
import reference_equations
import torch
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmseg.registry import DATASETS, MODELS
from support import (
    LABEL,
    LOAD,
    MEAN,
    PACK,
    STD,
    UNET,
    assert_same_weights,
    build_random_model,
    make_data_samples,
    make_dataset_config,
    make_layer_norm_model_config,
    make_random_batch,
    make_tiny_model_config,
)

from mmseg_osuda import InputError, connect_components
from mmseg_osuda.engine.mixed_precision import Bf16OptimWrapper
from mmseg_osuda.utils.precision import has_native_bf16


@pytest.fixture
def target(data):
    return str(data / 'night' / 'images' / '000.png')


def build_adapter(target, segmentor=None, **options):
    return build_random_model(
        dict(type='OneShotAdapter', segmentor=segmentor or make_tiny_model_config(), target=target, **options)
    ).train()


def compute_reference_loss(model, target, images, labels, target_pass, confidence_grad):
    """Return the loss of Algorithm 1 on a stock model."""

    def forward_to_layer3(x):
        net = model.backbone
        return net.layer3(net.layer2(net.layer1(net.maxpool(net.relu(net.bn1(net.conv1(x)))))))

    def upsample(x, size):
        return F.interpolate(x, size, mode='bilinear', align_corners=False)

    def mix_styles(source, style):
        shape = source.shape[:2]
        return reference_equations.stylize_features(
            source, style[0], torch.rand(shape).to(source), torch.randn(2, *shape).to(source)
        )

    with torch.no_grad():
        model.train(target_pass == 'train')
        target3 = forward_to_layer3(target)
        target4 = model.backbone.layer4(target3)
        model.decode_head([target4])
        prototypes = reference_equations.compute_reference_prototypes(upsample(target4, (8, 16))[0], 4)
    model.train()
    source4 = model.backbone.layer4(mix_styles(forward_to_layer3(mix_styles(images, target)), target3))
    confidence = reference_equations.compute_reference_confidence(
        source4 if confidence_grad else source4.detach(), prototypes
    )
    size = labels.shape[1:]
    return reference_equations.compute_reference_ppm_loss(
        upsample(model.decode_head([source4]), size), labels, upsample(confidence[:, None], size)[:, 0]
    )


@pytest.mark.parametrize('target_pass, confidence_grad', [('train', False), ('eval', True)])
def test_adapter_matches_reference_algorithm_1(target, target_pass, confidence_grad, monkeypatch):
    """Losses, weights and running statistics match a float64 reference over three steps."""
    options = dict(target_interval=1, patch_size=4, feature_size=(8, 16), train_norm_affine=True)
    adapted = build_adapter(target, target_pass=target_pass, confidence_grad=confidence_grad, **options).double()
    stock = build_random_model(make_tiny_model_config()).double()
    rgb = torch.from_numpy(cv2.imread(target)).flip(2).double()
    image = ((rgb - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)[None]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (adapted, stock)]
    batches = [make_random_batch(2, 16, 24, dtype=torch.float64) for _ in range(3)]
    # Both models sample lambda and the noise from one float32 stream.
    monkeypatch.setattr(torch, 'rand_like', lambda like: torch.rand(like.shape).to(like))
    monkeypatch.setattr(torch, 'randn_like', lambda like: torch.randn(like.shape).to(like))
    monkeypatch.setattr(torch, 'randint', lambda high, size, device: torch.zeros(size, dtype=torch.long))
    for step, (images, labels) in enumerate(batches):
        torch.manual_seed(step)
        loss = adapted.loss(images, make_data_samples(labels))['loss_ppm']
        torch.manual_seed(step)
        expected = compute_reference_loss(stock, image, images, labels, target_pass, confidence_grad)
        torch.testing.assert_close(loss, expected)
        for optimizer, value in zip(optimizers, (loss, expected), strict=True):
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
    weights = [{k: v for k, v in m.state_dict().items() if 'num_batches' not in k} for m in (adapted, stock)]
    assert_same_weights(*weights, rtol=1e-6, atol=1e-7)


def test_target_interval_skips_passes_but_updates_running_statistics(target):
    results = {}
    for interval in (1, 5):
        model, passes = build_adapter(target, target_interval=interval), []
        model.backbone.register_forward_hook(lambda *_, passes=passes: passes.append(torch.is_grad_enabled()))
        for _ in range(10):
            images, labels = make_random_batch()
            model.loss(images, make_data_samples(labels))
        assert passes.count(False) == 10 // interval
        results[interval] = model.state_dict()
    assert_same_weights(results[1], results[5])


def test_frozen_norm_stats_are_not_updated(target):
    model, (images, labels) = build_adapter(target, norm_stats='frozen'), make_random_batch()
    before = copy.deepcopy(model.state_dict())
    model.loss(images, make_data_samples(labels))['loss_ppm'].backward()
    assert_same_weights(model.state_dict(), before)
    assert model.backbone.bn1.weight.grad is None
    assert model.backbone.conv1.weight.grad.abs().sum() > 0


def test_each_ablation_option_changes_loss(target):
    variants = [
        {},
        *(dict(style_mix=dict(stages=stages)) for stages in ([], 'image', 'layer1', 'layer2', 'layer3', 'layer4')),
        *(dict(style_mix=option) for option in (dict(adain=True), dict(noise='variance'), dict(unbiased=False))),
        *(dict(patch_size=size) for size in (8, 16, 64, None)),
        dict(use_prototypes=False),
        dict(loss=dict(use_entropy=False)),
        dict(feature_size=None, patch_size=2),
        dict(feature_index=2),
        dict(target_pass='eval'),
    ]
    images, labels = make_random_batch()
    losses = {
        build_adapter(target, **options).loss(images, make_data_samples(labels))['loss_ppm'].item()
        for options in variants
    }
    assert len(losses) == len(variants)


def test_adain_samples_style_from_target_images(data):
    model = build_adapter(
        [data / 'night' / 'images' / '000.png', data / 'day' / 'images' / '000.png'], style_mix=dict(adain=True)
    )
    means = set()
    for _ in range(8):
        snapshot, (images, labels) = model.request_snapshot(), make_random_batch(1)
        model.loss(images, make_data_samples(labels))
        means.add(round(snapshot['stylized'].mean().item(), 3))
    assert means == {round(image.mean().item(), 3) for image in model.target_pass.images}
    assert len(model.target_pass.observations['prototypes']) == 2 * 32


SWIN = dict(_delete_=True, type='SwinTransformer', embed_dims=4, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1))
AUXILIARY = dict(type='FCNHead', in_channels=16, in_index=2, channels=4, num_classes=5)


@pytest.mark.parametrize(
    'segmentor, stages, size',
    [
        (make_tiny_model_config(), ['image', 'layer3'], (3, 33, 47)),
        (
            make_tiny_model_config(**{'decode_head.type': 'PSPHead'}, auxiliary_head=AUXILIARY),
            ['image', 'layer3'],
            (1, 32, 48),
        ),
        (make_layer_norm_model_config(), ['image', 'layers.2.2'], (1, 64, 64)),
        (make_tiny_model_config(backbone=SWIN), ['image', 'stages.2'], (2, 64, 64)),
        (
            # UNet rejects sizes that 4 does not divide, such as that of the resized target image.
            make_tiny_model_config(
                backbone=UNET, test_cfg=dict(mode='slide', crop_size=(16, 16)), **{'decode_head.in_channels': 4}
            ),
            ['image', 'encoder.2'],
            (2, 16, 16),
        ),
    ],
    ids=['resnet', 'psp-at-batch-size-1', 'mit', 'swin', 'unet-by-windows'],
)
def test_adapter_supports_backbone_and_input_size(target, segmentor, stages, size):
    model = build_adapter(target, segmentor, target_pipeline=[LOAD, dict(type='Resize', scale=(70, 50))])
    images, labels = make_random_batch(*size)
    model.loss(images, make_data_samples(labels))['loss_ppm'].backward()
    assert model.target_pass.stages == stages
    assert len(model.target_pass.observations['styles']) >= 2
    first_gradient = next(model.backbone.parameters()).grad
    assert first_gradient.isfinite().all()
    assert first_gradient.abs().sum() > 0


def test_style_mixer_rejects_unknown_and_uncalled_stages(target):
    with pytest.raises(InputError, match="no 'layer9'.*layer1"):
        build_adapter(target, style_mix=dict(stages=['layer9']))
    model, (images, labels) = (
        build_adapter(target, make_layer_norm_model_config(), style_mix=dict(stages=['layers.2'])),
        make_random_batch(1, 64, 64),
    )
    with pytest.raises(InputError, match='never calls layers.2'):
        model.loss(images, make_data_samples(labels))


@pytest.mark.skipif(torch.cuda.is_available() or not has_native_bf16('cpu'), reason='needs a CPU with bfloat16')
def test_bf16_step_with_target_pass_updates_all_weights(data, target):
    model, dtypes = build_adapter(target), []
    model.backbone.conv1.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    wrapper = build_optim_wrapper(model, dict(type=Bf16OptimWrapper, optimizer=dict(type='SGD', lr=0.1)))
    before = {name: p.clone() for name, p in model.named_parameters() if p.requires_grad}
    model.train_step(
        pseudo_collate([DATASETS.build(make_dataset_config(data / 'day', [LOAD, LABEL, PACK]))[0]]), wrapper
    )
    assert dtypes == [torch.bfloat16] * 2
    for name, value in before.items():
        assert model.get_parameter(name).isfinite().all(), name
        assert not model.get_parameter(name).equal(value), name


def test_autocast_cache_preserves_gradients(target):
    model, (images, labels) = build_adapter(target), make_random_batch()
    with torch.autocast('cpu', torch.bfloat16, cache_enabled=True):
        loss = model.loss(images, make_data_samples(labels))['loss_ppm']
    loss.backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


class TestStyleMixResNet:
    @staticmethod
    def make_config(**options):
        changes = {f'backbone.{key}': value for key, value in dict(type='StyleMixResNet', **options).items()}
        return make_tiny_model_config(**changes)

    def test_eval_mode_matches_resnet(self):
        adapted, stock, (images, _) = (
            build_random_model(self.make_config()).eval(),
            build_random_model(make_tiny_model_config()).eval(),
            make_random_batch(),
        )
        assert_same_weights(adapted.state_dict(), stock.state_dict())
        torch.testing.assert_close(adapted(images), stock(images))

    @pytest.mark.parametrize('has_target', [True, False])
    def test_stock_segmentor_mixes_styles(self, target, has_target):
        options = (
            dict(target=target, data_preprocessor=make_tiny_model_config().data_preprocessor) if has_target else {}
        )
        model, input_means = (
            connect_components(build_random_model(self.make_config(style_mix=dict(adain=True), **options))).train(),
            [],
        )
        model.backbone.conv1.register_forward_pre_hook(lambda module, args: input_means.append(args[0].mean((2, 3))))
        images, labels = make_random_batch()
        model.loss(images, make_data_samples(labels))['decode.loss_ce'].backward()
        torch.testing.assert_close(
            input_means[-1], input_means[0].expand(2, 3) if has_target else images.mean((2, 3)).flip(0)
        )

    def test_adapter_mixes_styles_once(self, target):
        images, labels = make_random_batch()
        style_mix = dict(stages=['layer2'])
        losses = [
            build_adapter(target, segmentor, **options).loss(images, make_data_samples(labels))['loss_ppm']
            for segmentor, options in ((self.make_config(style_mix=style_mix), {}), (None, dict(style_mix=style_mix)))
        ]
        torch.testing.assert_close(*losses)


def test_deeplabv2_head_sums_dilated_convolutions():
    head = MODELS.build(dict(type='DeepLabV2Head', in_channels=3, num_classes=4))
    x, weights = torch.randn(1, 3, 30, 30), head.state_dict()
    branches = [
        (weights[f'branches.{n}.weight'], weights[f'branches.{n}.bias'], 1, 6 * n + 6, 6 * n + 6) for n in range(4)
    ]
    assert len(weights) == 8
    torch.testing.assert_close(head([x]), sum(F.conv2d(x, *branch) for branch in branches))
