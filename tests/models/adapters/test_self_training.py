import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmseg.registry import MODELS
from support import (
    MEAN,
    STD,
    build_random_model,
    make_data_samples,
    make_layer_norm_model_config,
    make_random_batch,
    make_tiny_model_config,
    save_random_checkpoint,
)

from mmseg_osuda import InputError
from mmseg_osuda.apis.demo_scenes import CLASSES
from mmseg_osuda.pseudo_labels.source_ranking import compute_ensemble_weights

THRESHOLDS = [0.2, 0.24, 0.28, 0.32, 0.36]


def compute_logits(model, images):
    return F.interpolate(model(images), images.shape[2:], mode='bilinear', align_corners=False)


@pytest.mark.parametrize('target', ['student', 'source', 'source_on_transformed'])
def test_eq_9_matches_reference(target, tmp_path):
    """Both losses and their gradients, against a stock model, with the mirror as the transform."""
    sources = [
        dict(
            model=make_tiny_model_config(),
            checkpoint=save_random_checkpoint(tmp_path / 's.pth', make_tiny_model_config(), seed=1),
        )
    ]
    options = dict(transforms=dict(names=['mirror']), consistency_target=target, sources=sources)
    adapter = build_random_model(
        dict(type='SelfTrainingAdapter', segmentor=make_tiny_model_config(), **options)
    ).train()
    adapter.configure_losses(THRESHOLDS, [0.2] * 5, build_fusion_head(sources).compute_probabilities)
    stock, source = (
        build_random_model(make_tiny_model_config()).train(),
        build_random_model(make_tiny_model_config(), seed=1).eval(),
    )
    images, labels = make_random_batch()
    torch.manual_seed(1)
    column = adapter.transforms.sample_transform(32, 48).input_transforms[0].keywords['column']
    torch.manual_seed(1)
    losses = adapter.loss(images, make_data_samples(labels))

    columns = [x if (x < column) == (column >= 24) else 2 * column - 1 - x for x in range(48)]
    clean = compute_logits(stock, images)
    running_mean = stock.backbone.bn1.running_mean.clone()
    target_probs = (
        dict(
            student=clean[..., columns],
            source=compute_logits(source, images)[..., columns],
            source_on_transformed=compute_logits(source, images[..., columns]),
        )[target]
        .softmax(1)
        .detach()
    )
    confidence, classes = target_probs.max(1)
    confident = torch.where(confidence > torch.tensor(THRESHOLDS)[classes], classes, 255)
    assert (confident < 255).any()
    mirrored = compute_logits(stock, images[..., columns])
    expected = dict(
        loss_pseudo_label=F.cross_entropy(clean, labels, ignore_index=255),
        loss_consistency=F.cross_entropy(mirrored, target_probs)
        + F.cross_entropy(mirrored, confident, ignore_index=255),
    )
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    gradients = [
        torch.autograd.grad(sum(terms.values()), model.decode_head.conv_seg.weight)
        for terms, model in ((losses, adapter), (expected, stock))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(adapter.backbone.bn1.running_mean, running_mean)
    assert not any('teacher' in key for key in adapter.state_dict())


def test_padding_carries_no_consistency_loss():
    model = build_random_model(
        dict(type='SelfTrainingAdapter', segmentor=make_tiny_model_config(), transforms=dict(names=['blur']))
    ).train()
    targets, (images, labels) = [], make_random_batch(1)
    model.criterion.register_forward_pre_hook(lambda module, args: targets.append(args[1].sum(1)[0]))
    samples = make_data_samples(labels)
    samples[0].set_metainfo(dict(img_shape=(20, 30)))
    model.loss(images, samples)
    assert targets[0][:20, :30].min() > 0.99
    assert targets[0].sum().round() == 20 * 30


def build_fusion_head(sources, classes=CLASSES):
    return MODELS.build(dict(type='EntropyFusionHead', sources=sources, classes=classes))


def test_eq_10_matches_reference_for_heterogeneous_sources(tmp_path):
    """The second source has another architecture, another normalisation, and three classes in another order."""
    other = Config(make_layer_norm_model_config())
    preprocessor = dict(mean=[9, 9, 9], std=[3, 3, 3], bgr_to_rgb=False)
    other.merge_from_dict({'decode_head.num_classes': 3, 'data_preprocessor': preprocessor})
    Config(dict(model=other.to_dict())).dump(tmp_path / 'other.py')
    head = build_fusion_head(
        [
            dict(
                model=make_tiny_model_config(),
                checkpoint=save_random_checkpoint(tmp_path / 'a.pth', make_tiny_model_config()),
            ),
            dict(
                model=str(tmp_path / 'other.py'),
                checkpoint=save_random_checkpoint(tmp_path / 'b.pth', other.to_dict(), ('Car', 'sky', 'road')),
            ),
        ]
    )
    bgr = torch.rand(1, 3, 64, 64) * 255
    rgb = (bgr.flip(1) - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    first = compute_logits(build_random_model(make_tiny_model_config()).eval(), rgb).softmax(1)[0]
    second = compute_logits(build_random_model(other.to_dict()).eval(), (bgr - 9) / 3).softmax(1)[0]
    e1, e2 = (1 / -(p * p.log()).sum(0) for p in (first, second))
    expected = e1 / (e1 + e2) * first
    for source_index, common_index in enumerate((4, 0, 2)):
        expected[common_index] += e2 / (e1 + e2) * second[source_index]
    torch.testing.assert_close(head.compute_probabilities(bgr)[0], expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(head([bgr])[0].softmax(0), expected, rtol=1e-4, atol=1e-5)
    weight = e1 / (e1 + e2 * (0.501 / 0.601) ** 8)  # Only the first source has the class 1.
    torch.testing.assert_close(
        head.compute_probabilities(bgr, compute_ensemble_weights([0.6, 0.5]))[0, 1],
        weight * first[1],
        rtol=1e-4,
        atol=1e-5,
    )


def test_source_with_zero_entropy_dominates_and_stays_finite(tmp_path):
    head = build_fusion_head(
        [
            dict(
                model=make_tiny_model_config(),
                checkpoint=save_random_checkpoint(tmp_path / 'a.pth', make_tiny_model_config()),
            )
        ]
        * 3
    )
    head.sources[1].decode_head.conv_seg.bias.data[3] = 1e4
    logits = head([torch.rand(1, 3, 16, 16) * 255])
    assert logits.isfinite().all()
    assert (logits.softmax(1)[:, 3] > 0.9999).all()


def test_sigmoid_source_labels_at_its_threshold(tmp_path):
    model = make_tiny_model_config(2, **{'decode_head.out_channels': 1, 'decode_head.threshold': 0.3})
    head = build_fusion_head(
        [dict(model=model, checkpoint=save_random_checkpoint(tmp_path / 'a.pth', model, ('no', 'yes')))], ('no', 'yes')
    )
    classifier = head.sources[0].decode_head.conv_seg
    classifier.weight.data.zero_()
    for probability, expected in ((0.25, 0), (0.35, 1)):
        classifier.bias.data.fill_(torch.logit(torch.tensor(probability)))
        assert (head.compute_probabilities(torch.zeros(1, 3, 16, 16)).argmax(1) == expected).all()


def test_sources_that_cannot_be_aligned_are_refused(tmp_path):
    with pytest.raises(InputError, match='a.pth shares no class name'):
        build_fusion_head(
            [
                dict(
                    model=make_tiny_model_config(),
                    checkpoint=save_random_checkpoint(tmp_path / 'a.pth', make_tiny_model_config(), tuple('abcde')),
                )
            ]
        )
    with pytest.raises(InputError, match='b.pth has 3 outputs, not 5'):
        build_fusion_head(
            [
                dict(
                    model=make_tiny_model_config(3),
                    checkpoint=save_random_checkpoint(tmp_path / 'b.pth', make_tiny_model_config(3)),
                )
            ]
        )
    with pytest.raises(InputError, match='b.pth does not fit'):
        build_fusion_head([dict(model=make_tiny_model_config(), checkpoint=str(tmp_path / 'b.pth'))])


def test_only_classes_below_a_frequency_are_upweighted():
    model = build_random_model(
        dict(type='SelfTrainingAdapter', segmentor=make_tiny_model_config(3), class_balance=0.5, balance_below=0.05)
    )
    model.configure_losses([0, 0, 0], [0.9, 0.091, 0.009], None)
    weights = model.class_weights.cpu()
    torch.testing.assert_close(weights / weights[0], torch.tensor([1, 1, (0.051 / 0.01) ** 0.5]))
