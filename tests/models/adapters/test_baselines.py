"""The training adapters of the standard methods, against literal calculations."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import build_random_model, make_data_samples, make_random_batch, make_tiny_model_config

from mmseg_osuda import InputError
from mmseg_osuda.models.layers.strong_augmentation import PatchMasking, StrongAugmentation

THRESHOLD = 0.28


def predict_logits(model, images):
    return model.encode_decode(images, [dict(img_shape=images.shape[2:])] * len(images))


def build_adapter(adapter_type, **options):
    return build_random_model(dict(type=adapter_type, segmentor=make_tiny_model_config(), **options)).double().train()


def compute_reference_losses(student, teacher, images, labels, has_source):
    """The augmentation halves its input, the masking hides the top rows, and ClassMix takes the lowest class ids."""

    def label_images(images, labels):
        confidence, classes = predict_logits(teacher, images).softmax(1).max(1)
        quality = [(c[label != 255] > THRESHOLD).double().mean() for c, label in zip(confidence, labels, strict=True)]
        assert 0 < min(quality) < max(quality) < 1
        return classes.where(labels != 255, 255), torch.stack(quality)[:, None, None].expand_as(confidence)

    def compute_loss(images, labels, weights):
        losses = F.cross_entropy(predict_logits(student, images), labels, ignore_index=255, reduction='none')
        return (losses * weights)[labels != 255].mean()

    target_labels, target_weights = label_images(images[2:], labels[2:])
    donor_labels, donor_weights = (labels[:2], torch.ones_like(target_weights))
    losses = dict(loss_source=compute_loss(images[:2], donor_labels, 1)) if has_source else {}
    if not has_source:
        donor_labels, donor_weights = label_images(images[:2], labels[:2])
    mixed, mixed_labels, weights = images[2:].clone(), target_labels.clone(), target_weights.clone()
    for index, label in enumerate(donor_labels):
        classes = label[label != 255].unique()
        mask = torch.isin(label, classes[: (len(classes) + 1) // 2])
        mixed[index][:, mask], mixed_labels[index][mask] = images[index][:, mask], label[mask]
        weights[index][mask] = donor_weights[index][mask]
    losses['loss_mixed'] = compute_loss(mixed / 2, mixed_labels, weights)
    losses['loss_masked'] = compute_loss(F.pad(images[2:, :, 8:] / 2, (0, 0, 8, 0)), target_labels, target_weights)
    return losses


@pytest.mark.parametrize(('has_source', 'warm_up'), [(True, True), (False, True), (False, False)])
def test_mean_teacher_matches_reference_over_several_steps(has_source, warm_up):
    model = build_adapter('MeanTeacherAdapter', momentum=0.6, threshold=THRESHOLD, masking={}, momentum_warm_up=warm_up)
    model.augmentation, model.masking = lambda images, _: images / 2, lambda x: F.pad(x[:, :, 8:], (0, 0, 8, 0))
    student, teacher = (copy.deepcopy(model.segmentor).train() for _ in range(2))
    optimizers = [torch.optim.SGD(module.parameters(), 0.05) for module in (model, student)]
    for momentum in (0, 1 / 2 if warm_up else 0.6, 0.6):
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data = momentum * average.data + (1 - momentum) * weight.data
        images, labels = make_random_batch(4, dtype=torch.float64)
        samples = make_data_samples(labels)
        samples[0].set_metainfo(dict(is_source=has_source))
        with mock.patch('torch.rand', return_value=torch.arange(5.0).expand(2, 5)):
            losses = model.loss(images, samples)
        expected = compute_reference_losses(student, teacher, images, labels, has_source)
        torch.testing.assert_close(losses, expected)
        for optimizer, terms in zip(optimizers, (losses, expected), strict=True):
            optimizer.zero_grad()
            sum(terms.values()).backward()
            optimizer.step()
    assert list(model.state_dict()) == list(student.state_dict())


def test_mean_teacher_refuses_an_ordinary_dataset():
    images, labels = make_random_batch(dtype=torch.float64)
    with pytest.raises(InputError, match='DomainPairDataset'):
        build_adapter('MeanTeacherAdapter').loss(images, make_data_samples(labels))


def test_tent_and_supervised_losses_match_reference():
    images, labels = make_random_batch(dtype=torch.float64)
    logits = predict_logits(build_random_model(make_tiny_model_config()).double().train(), images)
    tent, supervised = build_adapter('TentAdapter'), build_adapter('SupervisedAdapter')
    entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)[labels != 255].mean()
    torch.testing.assert_close(tent.loss(images, make_data_samples(labels)), dict(loss_entropy=entropy))
    expected = dict(loss_source=F.cross_entropy(logits, labels, ignore_index=255))
    torch.testing.assert_close(supervised.loss(images, make_data_samples(labels)), expected)
    for layer in tent.modules():
        assert all(p.requires_grad == isinstance(layer, torch.nn.BatchNorm2d) for p in layer.parameters(recurse=False))


def test_cotta_training_matches_reference_over_several_steps():
    model = build_adapter(
        'CoTTATrainingAdapter', momentum=0.6, restore_probability=0.3, confidence_threshold=THRESHOLD, scales=[1]
    )
    student, teacher, source = (copy.deepcopy(model.segmentor).train() for _ in range(3))
    optimizers = [torch.optim.SGD(module.parameters(), 0.05) for module in (model, student)]

    def make_draws(weight):
        return torch.linspace(0, 1, weight.numel()).view(weight.shape)

    for _ in range(3):
        for weight, average, initial in zip(*(m.parameters() for m in (student, teacher, source)), strict=True):
            average.data = 0.6 * average.data + 0.4 * weight.data
            weight.data = torch.where(make_draws(weight) < 0.3, initial.data, weight.data)
        images, labels = make_random_batch(dtype=torch.float64)
        with torch.no_grad():
            probs, mirrored = (predict_logits(teacher, view).softmax(1) for view in (images, images.flip(3)))
            is_confident = predict_logits(source, images).softmax(1).amax(1, keepdim=True) >= THRESHOLD
        assert 0 < is_confident.float().mean() < 1
        targets = torch.where(is_confident, probs, (probs + mirrored.flip(3)) / 2)
        expected = F.cross_entropy(predict_logits(student, images), targets, reduction='none')[labels != 255].mean()
        with mock.patch('torch.rand_like', make_draws):
            [loss] = model.loss(images, make_data_samples(labels)).values()
        torch.testing.assert_close(loss, expected)
        for optimizer, term in zip(optimizers, (loss, expected), strict=True):
            optimizer.zero_grad()
            term.backward()
            optimizer.step()


def test_strong_augmentation_keeps_colours_in_range():
    preprocessor = build_random_model(make_tiny_model_config()).data_preprocessor
    inputs = (255 * torch.rand(4, 3, 16, 16) - preprocessor.mean) / preprocessor.std
    assert StrongAugmentation(jitter_probability=0, blur_probability=0)(inputs, preprocessor) is inputs
    jittered = StrongAugmentation(jitter_probability=1, blur_probability=0)(inputs, preprocessor)
    colours = jittered * preprocessor.std + preprocessor.mean
    assert (colours.min(), colours.max()) == pytest.approx((0, 255), abs=1e-3)
    assert (jittered - inputs).abs().mean() > 0.05
    blurred = StrongAugmentation(jitter_probability=0, blur_probability=1, blur_sigma=(1, 1))(inputs, preprocessor)
    assert blurred.std() < inputs.std() / 2


def test_patch_masking_hides_its_ratio_in_whole_patches():
    masked = PatchMasking(ratio=0.7)(torch.ones(8, 1, 64, 128))
    assert masked.mean() == pytest.approx(0.3, abs=0.03)
    assert F.max_pool2d(masked, 4).equal(F.avg_pool2d(masked, 4))
