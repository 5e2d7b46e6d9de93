import math

import pytest
import reference_equations
import torch

from mmseg_osuda.models import TransformConsistencyLoss
from mmseg_osuda.ops import norm_statistics
from mmseg_osuda.ops import thresholds as threshold_ops
from mmseg_osuda.ops.cross_entropy import compute_hard_cross_entropy
from mmseg_osuda.ops.entropy import compute_fusion_weights, compute_likelihood_ratio_loss


def make_random_tensor(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize('memory_format', [torch.contiguous_format, torch.channels_last])
def test_mix_statistics_matches_reference_eq_1(memory_format):
    x, source, source_statistics_weight = (
        make_random_tensor(2, 3, 4, 5),
        torch.rand(2, 3).double(),
        torch.tensor(0.8).double().requires_grad_(),
    )
    actual = norm_statistics.mix_statistics(
        source,
        norm_statistics.compute_batch_statistics(x.contiguous(memory_format=memory_format)),
        source_statistics_weight,
    )
    expected = torch.zeros(2, 3).double()
    for c in range(3):
        mean = x[:, c].sum() / 40
        expected[0, c] = source_statistics_weight * source[0, c] + (1 - source_statistics_weight) * mean
        expected[1, c] = (
            source_statistics_weight * source[1, c]
            + (1 - source_statistics_weight) * ((x[:, c] - mean) ** 2).sum() / 40
        )
    reference_equations.assert_same_with_gradients(actual, expected, x, source_statistics_weight)


def test_batch_statistics_of_bfloat16_have_float32_accuracy():
    x = (torch.randn(1, 3, 50, 50) + 10).bfloat16()
    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    torch.testing.assert_close(
        norm_statistics.compute_batch_statistics(x), torch.stack([mean, variance]), rtol=1e-4, atol=1e-4
    )


def test_pooled_statistics_include_variance_between_images():
    images = [torch.randn(1, 2, 3, width).double() + 10 * width for width in (2, 3, 7)]
    sums = sum(
        norm_statistics.convert_to_sums(norm_statistics.compute_batch_statistics(x), x[0, 0].numel()) for x in images
    )
    values = torch.cat([x[0].flatten(1) for x in images], 1)
    torch.testing.assert_close(
        norm_statistics.compute_pooled_statistics(sums), torch.stack([values.mean(1), values.var(1)])
    )


def test_thresholds_from_accumulated_histogram_match_reference_eq_2():
    logits = torch.randn(6, 4, 20, 20) * torch.tensor([1.0, 1.0, 12.0, 1.0]).view(4, 1, 1)
    logits[:, 3] = -99  # Never predicted.
    probs = logits.softmax(1)
    histogram = sum(
        threshold_ops.compute_confidence_histogram(*threshold_ops.quantize_predictions(p[None]), 4) for p in probs
    )
    thresholds = threshold_ops.compute_class_thresholds(histogram, 0.9)
    confidence, classes = probs.max(1)
    exact = [min(0.9, confidence[classes == k].median().item()) for k in range(3)]
    assert exact[0] < 0.9 == exact[2]
    for actual, expected in zip(thresholds.tolist(), [*exact, 0.9], strict=True):
        assert 0 <= expected - actual / 250 <= 0.004
    labels = threshold_ops.apply_thresholds(*threshold_ops.quantize_predictions(probs), thresholds)
    for label, k, p in zip(*(t.flatten().tolist() for t in (labels, classes, confidence)), strict=True):
        assert label == (k if p > thresholds[k].item() / 250 else 255)
    assert threshold_ops.compute_class_thresholds(histogram, 0.9, per_class=False).tolist() == [225] * 4


def test_hard_cross_entropy_matches_reference_eq_5():
    logits, labels = make_random_tensor(2, 3, 2, 2), torch.tensor([[[0, 255], [2, 1]], [[255, 255], [255, 0]]])
    terms = [-logits[b, :, h, w].softmax(0)[labels[b, h, w]].log() for b, h, w in (labels < 255).nonzero()]
    reference_equations.assert_same_with_gradients(
        compute_hard_cross_entropy(logits.log_softmax(1), labels), sum(terms) / 4, logits
    )


@pytest.mark.parametrize('soft, hard', [(1, 1), (1, 0), (0, 1), (0.5, 2)])
def test_consistency_loss_matches_reference_eq_8(soft, hard):
    logits, target, thresholds = (
        make_random_tensor(2, 3, 4, 4),
        (2 * make_random_tensor(2, 3, 4, 4)).softmax(1),
        [0.6, 0.9, 0.8],
    )
    target = target * (torch.arange(4) > 0)  # The first column is zero padding.
    soft_terms, hard_terms = [], []
    for b, h, w in torch.cartesian_prod(torch.arange(2), torch.arange(4), torch.arange(1, 4)):
        p, q = logits[b, :, h, w].softmax(0), target[b, :, h, w].detach()
        soft_terms.append(-(q * p.log()).sum())
        if q.max() > thresholds[q.argmax()]:
            hard_terms.append(-p[q.argmax()].log())
    assert 0 < len(hard_terms) < len(soft_terms)
    expected = soft * sum(soft_terms) / len(soft_terms) + hard * sum(hard_terms) / len(hard_terms)
    actual = TransformConsistencyLoss(soft, hard)(logits, target, thresholds=torch.tensor([150, 225, 200]))
    reference_equations.assert_same_with_gradients(actual, expected, logits)
    assert torch.autograd.grad(actual, target, allow_unused=True) == (None,)


def test_consistency_loss_is_zero_without_valid_pixels():
    logits = make_random_tensor(1, 3, 2, 2)
    loss = TransformConsistencyLoss()(logits, torch.zeros_like(logits))
    loss.backward()
    assert loss == 0
    assert (logits.grad == 0).all()


def test_fusion_weights_match_reference_eq_10():
    entropies = torch.tensor([[0.5, 0.0, 0.0], [2.0, 1.0, 0.0]])
    torch.testing.assert_close(
        compute_fusion_weights(entropies), torch.tensor([[2 / 2.5, 1, 0.5], [0.5 / 2.5, 0, 0.5]])
    )


def test_likelihood_ratio_loss_matches_reference():
    p = [0.7, 0.2, 0.1]
    expected = -sum(p[k] * math.log(p[k] / sum(p[:k] + p[k + 1 :])) for k in range(3))
    assert compute_likelihood_ratio_loss(torch.tensor(p).log().view(1, 3, 1, 1)).item() == pytest.approx(expected)
