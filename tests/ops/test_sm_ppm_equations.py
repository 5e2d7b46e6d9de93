import pytest
import reference_equations
import torch

from mmseg_osuda.models import PPMWeightedCrossEntropyLoss
from mmseg_osuda.ops import style
from mmseg_osuda.ops.entropy import compute_certainty
from mmseg_osuda.ops.prototypes import compute_patch_prototypes, match_prototypes


def make_random_tensor(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize('eps, unbiased', [(1e-30, False), (1e-6, True), (0.1, True)])
@pytest.mark.parametrize('detach', [False, True])
@pytest.mark.parametrize('variance', [False, True])
def test_style_mixing_matches_reference_eq_3_to_7(eps, unbiased, detach, variance):
    source, target = make_random_tensor(2, 3, 4, 5), 3 * make_random_tensor(1, 3, 6, 2).detach() + 1
    lam, noise = torch.rand(2, 3).double(), torch.randn(2, 2, 3).double()
    source_style = style.compute_style(source.detach() if detach else source, eps, unbiased)
    mixed = style.mix_styles(source_style, style.compute_style(target, eps, unbiased), lam, noise, variance)
    expected = reference_equations.stylize_features(source, target[0], lam, noise, eps, unbiased, detach, variance)
    reference_equations.assert_same_with_gradients(style.apply_style(source, source_style, mixed), expected, source)


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize('size', [1, 4])
def test_apply_style_maps_constant_input_to_output_mean(dtype, size):
    x = torch.full((1, 2, size, size), 200.0, dtype=dtype)
    output = style.apply_style(x, style.compute_style(x, 1e-30, True), torch.tensor([[[1.0, 2.0]], [[5.0, 5.0]]]))
    assert output.dtype == dtype
    assert output[0, :, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize('size, count', [(2, 12), (3, 6), (4, 4), (64, 1), (None, 1)])
def test_prototype_matching_matches_reference_eq_8_to_10(size, count):
    target, features = make_random_tensor(1, 4, 6, 7), make_random_tensor(2, 4, 3, 5)
    prototypes = compute_patch_prototypes(target, size)
    expected = reference_equations.compute_reference_prototypes(target[0], size or 99)
    assert len(prototypes) == count
    reference_equations.assert_same_with_gradients(prototypes, torch.stack(expected), target)
    actual = match_prototypes(features, prototypes)
    reference_equations.assert_same_with_gradients(
        actual, reference_equations.compute_reference_confidence(features, expected), features, target
    )


def test_match_prototypes_has_finite_gradient_for_zero_features():
    features = torch.zeros(1, 4, 2, 2, requires_grad=True)
    output = match_prototypes(features, torch.zeros(3, 4))
    output.sum().backward()
    assert output.abs().sum() == 0
    assert features.grad.isfinite().all()


def test_certainty_is_zero_for_uniform_and_one_for_one_hot():
    probs = torch.tensor([[0.25, 1], [0.25, 0], [0.25, 0], [0.25, 0]])
    torch.testing.assert_close(compute_certainty(probs.log().view(1, 4, 1, 2)).flatten(), torch.tensor([0.0, 1.0]))


@pytest.mark.parametrize(
    'options', [{}, dict(alpha=1.0), dict(use_entropy=False), dict(entropy_grad=True), dict(avg_non_ignore=False)]
)
def test_ppm_loss_matches_reference_eq_11_to_15(options):
    logits, confidence, labels = (
        make_random_tensor(2, 4, 3, 5),
        make_random_tensor(2, 3, 5),
        torch.randint(4, (2, 3, 5)),
    )
    labels[0, 0] = 255
    actual = PPMWeightedCrossEntropyLoss(**options)(logits, labels, confidence)
    reference_equations.assert_same_with_gradients(
        actual,
        reference_equations.compute_reference_ppm_loss(logits, labels, confidence, **options),
        logits,
        confidence,
    )


def test_ppm_loss_applies_class_weights_to_labelled_pixels():
    logits, labels = torch.randn(1, 3, 1, 3), torch.tensor([[[0, 2, 255]]])
    options = dict(alpha=0, use_entropy=False, use_prototypes=False, class_weight=[2.0, 1.0, 0.5])
    loss = PPMWeightedCrossEntropyLoss(**options)(logits, labels)
    log_probs = logits.log_softmax(1)[0, :, 0]
    torch.testing.assert_close(loss, -(2 * log_probs[0, 0] + 0.5 * log_probs[2, 1]) / 2)


def test_ppm_loss_equals_binary_cross_entropy_for_one_channel():
    logits, labels = torch.randn(1, 1, 3, 3), torch.randint(2, (1, 3, 3))
    loss = PPMWeightedCrossEntropyLoss(alpha=0, use_entropy=False, use_prototypes=False)(logits, labels)
    torch.testing.assert_close(loss, torch.nn.functional.binary_cross_entropy_with_logits(logits[0], labels.float()))


def test_ppm_loss_is_zero_if_all_pixels_are_ignored():
    logits = make_random_tensor(1, 3, 2, 2)
    loss = PPMWeightedCrossEntropyLoss()(logits, torch.full((1, 2, 2), 255), torch.ones(1, 2, 2))
    loss.backward()
    assert loss == 0
    assert (logits.grad == 0).all()
