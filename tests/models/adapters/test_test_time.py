import copy

import pytest
import torch
import torch.nn.functional as F
from mmseg.apis import inference_model, init_model
from support import (
    assert_same_weights,
    build_random_model,
    make_layer_norm_model_config,
    make_random_batch,
    make_run_config,
    make_tiny_model_config,
)
from torch import nn

from mmseg_osuda import InputError
from mmseg_osuda.models.adapters.test_time import METHODS

SLIDE = dict(mode='slide', crop_size=(32, 32), stride=(16, 16))


def build_adapter(segmentor=None, **options):
    options = dict(dict(lr=0.1, prior_lr=0.5, amp=False, episodic=True, optimizer='sgd'), **options)
    return build_random_model(
        dict(type='TestTimeAdapter', segmentor=segmentor or make_tiny_model_config(), **options)
    ).eval()


def predict_logits(model, images):
    return torch.stack([sample.seg_logits.data for sample in model.predict(images)])


def run_reference_adaptation(model, image, method, prior=None):
    """Adapt ``model`` in place, with hooks that replace its BN outputs by Eq. 1, and return its logits."""
    prior = prior or dict(ptn=0, tent=0, bn=16 / 17).get(method, 0.8)
    prior = torch.tensor(prior, dtype=torch.float64, requires_grad=True)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]

    def normalize_input(layer, args, output):
        x = args[0][0].permute(1, 2, 0)
        mean = prior * layer.running_mean + (1 - prior) * x.mean((0, 1))
        variance = prior * layer.running_var + (1 - prior) * ((x - x.mean((0, 1))) ** 2).mean((0, 1))
        return ((x - mean) / (variance + layer.eps).sqrt() * layer.weight + layer.bias).permute(2, 0, 1)[None].clone()

    def run_inference():
        return model.inference(image, [dict(ori_shape=image.shape[2:], img_shape=image.shape[2:])])

    for layer in layers:
        layer.register_forward_hook(normalize_input)
    if method in ('ptn', 'bn'):
        return run_inference()
    p = run_inference().softmax(1)
    if method == 'pseudo_label':
        confidence, labels = p.detach().max(1)
        for k in labels.unique():
            # The median, rounded down to the next lower confidence bin.
            threshold = min(0.9, ((confidence[labels == k].median() * 250).ceil() - 1) / 250)
            labels[(labels == k) & (confidence <= threshold)] = 255
        loss = F.nll_loss(p.log(), labels, ignore_index=255)
    else:
        loss = -(p * (p / (1 - p) if method == 'likelihood_ratio' else p).log()).sum(1).mean()
    loss.backward()
    with torch.no_grad():
        for weight in nn.ModuleList(layers if method == 'tent' else [model.decode_head.conv_seg]).parameters():
            weight -= 0.1 * weight.grad
        if method != 'tent':
            assert prior.grad != 0
            prior.copy_((prior - 0.5 * prior.grad).clamp(0, 1))
    return run_inference()


@pytest.mark.parametrize('method, test_cfg', [*((method, {}) for method in METHODS), ('pseudo_label', SLIDE)])
def test_adapter_matches_reference_for_each_method(method, test_cfg):
    config, (image, _) = make_tiny_model_config(test_cfg=test_cfg), make_random_batch(1, dtype=torch.float64)
    expected = run_reference_adaptation(build_random_model(config).double().eval(), image, method)
    torch.testing.assert_close(predict_logits(build_adapter(config, method=method).double(), image), expected)


@pytest.mark.parametrize('flip, test_cfg', [(False, {}), (True, {}), (True, SLIDE)])
def test_two_view_adapter_matches_reference(flip, test_cfg):
    config = make_tiny_model_config(test_cfg=test_cfg)

    def predict_reference(image, prior):
        prior = 1 - (1 - prior) * 32 * 32 / image[0, 0].numel() if test_cfg else prior
        return run_reference_adaptation(build_random_model(config).double().eval(), image, 'bn', prior)

    image, _ = make_random_batch(1, dtype=torch.float64)
    upsampled = F.interpolate(image, (48, 72), mode='bilinear')
    augmented_logits = predict_reference(upsampled.flip(3), 0.5).flip(3) if flip else predict_reference(upsampled, 0.5)
    expected = (predict_reference(image, 0.9) + F.interpolate(augmented_logits, (32, 48), mode='bilinear')) / 2
    model = build_random_model(
        dict(type='TwoViewAdapter', segmentor=config, priors=(0.9, 0.5), depth=1, flip=flip, amp=False)
    )
    torch.testing.assert_close(predict_logits(model.double(), image), expected)


@pytest.mark.parametrize('method, amp', [('pseudo_label', False), ('pseudo_label', True), ('tent', False)])
def test_adapter_is_invariant_to_batching_and_restores_model(method, amp):
    model, (images, _) = build_adapter(method=method, amp=amp), make_random_batch(3)
    model.backbone.bn1.requires_grad_(False)
    before, flags = copy.deepcopy(model.state_dict()), [p.requires_grad for p in model.parameters()]
    batched = predict_logits(model, images)
    with torch.inference_mode():
        sequential = torch.cat([predict_logits(model, images[[index]]) for index in (2, 1, 0)]).flip(0)
    assert batched.equal(sequential)
    assert batched.dtype == torch.float32
    assert_same_weights(model.state_dict(), before)
    assert [p.requires_grad for p in model.parameters()] == flags
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize('steps', [1, 2])
def test_online_tent_matches_reference_and_resets(steps):
    config, (images, _) = make_tiny_model_config(), make_random_batch(3, dtype=torch.float64)
    reference = build_random_model(config).double().train()
    layers = nn.ModuleList(layer for layer in reference.modules() if isinstance(layer, nn.BatchNorm2d))
    optimizer, expected = torch.optim.Adam(layers.parameters(), 0.01), []
    for image in images.split(1):
        for _ in range(steps):
            logits = reference.encode_decode(image, [dict(img_shape=image.shape[2:])])
            optimizer.zero_grad()
            (-(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()).backward()
            optimizer.step()
        expected.append(logits.detach())
    options = dict(type='TestTimeAdapter', segmentor=config, method='tent', lr=0.01, steps=steps, amp=False)
    model = build_random_model(options).double().eval()
    weights = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(predict_logits(model, images), torch.cat(expected))
    assert_same_weights(model.state_dict(), weights)
    assert not torch.allclose(predict_logits(model, images[:1]), expected[0], atol=1e-3)
    model.load_state_dict(weights)
    torch.testing.assert_close(predict_logits(model, images[:1]), expected[0])


def test_cotta_matches_reference():
    config, (images, _) = make_tiny_model_config(), make_random_batch(3, 64, 96, dtype=torch.float64)
    source, student, teacher = (build_random_model(config).double().train() for _ in range(3))
    optimizer, expected, confident_fractions = torch.optim.Adam(student.parameters(), 0.01), [], []

    def predict_probs(model, image):
        return model.encode_decode(image, [dict(img_shape=image.shape[2:])]).softmax(1)

    torch.manual_seed(1)
    for image in images.split(1):
        with torch.no_grad():
            views = []
            for size in ((32, 48), (96, 144)):
                scaled = F.interpolate(image, size, mode='bilinear')
                views += [predict_probs(teacher, scaled), predict_probs(teacher, scaled.flip(3)).flip(3)]
            average = torch.stack([F.interpolate(view, (64, 96), mode='bilinear') for view in views]).mean(0)
            is_confident = predict_probs(source, image).amax(1, keepdim=True) >= 0.28
            expected.append(torch.where(is_confident, predict_probs(teacher, image), average))
            confident_fractions.append(is_confident.double().mean())
        optimizer.zero_grad()
        (-(expected[-1] * predict_probs(student, image).log()).sum(1).mean()).backward()
        optimizer.step()
        with torch.no_grad():
            for original, weight, mean in zip(*(m.parameters() for m in (source, student, teacher)), strict=True):
                mean.copy_(0.7 * mean + 0.3 * weight)
                weight.copy_(torch.where(torch.rand_like(weight) < 0.2, original, weight))
    assert 0.05 < min(confident_fractions) < max(confident_fractions) < 0.95
    options = dict(lr=0.01, momentum=0.7, restore_probability=0.2, confidence_threshold=0.28, scales=(0.5, 1.5))
    model = build_random_model(dict(type='CoTTAAdapter', segmentor=config, amp=False, **options)).double().eval()
    torch.manual_seed(1)
    torch.testing.assert_close(predict_logits(model, images).exp(), torch.cat(expected), rtol=1e-5, atol=1e-6)


def test_cotta_without_views_or_updates_gives_masks_of_sigmoid_head():
    config = make_tiny_model_config(2, **{'decode_head.out_channels': 1, 'decode_head.threshold': 0.4})
    adapter = dict(type='CoTTAAdapter', segmentor=config, lr=0, prior=1, scales=[1], flip=False, amp=False)
    images, _ = make_random_batch()
    logits, expected = (predict_logits(build_random_model(model).eval(), images) for model in (adapter, config))
    torch.testing.assert_close(logits, expected)


def test_adapter_requires_trainable_weights_without_norm_statistics():
    with pytest.raises(InputError, match='the model has none'):
        build_adapter(make_layer_norm_model_config(), method='ptn')
    images, _ = make_random_batch(1, 64, 64)
    source_logits = predict_logits(build_random_model(make_layer_norm_model_config()).eval(), images)
    for method in ('pseudo_label', 'tent'):
        assert (
            predict_logits(build_adapter(make_layer_norm_model_config(), method=method), images) - source_logits
        ).abs().max() > 1e-3


def test_adapter_supports_mmseg_inference_model(data, source, tmp_path):
    image = str(data / 'night' / 'images' / '000.png')
    results = []
    for model in (make_tiny_model_config(), dict(type='TestTimeAdapter', segmentor=make_tiny_model_config())):
        results.append(inference_model(init_model(make_run_config(data, tmp_path, model), str(source), 'cpu'), image))
    assert results[1].pred_sem_seg.shape == (96, 128)
    assert not results[0].pred_sem_seg.data.equal(results[1].pred_sem_seg.data)
