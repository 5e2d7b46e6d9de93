"""Scalar reference implementations of SM-PPM's equations, which do not import the package."""

import math

import torch


def compute_mean_and_std(channel, eps, unbiased):
    """Return Eq. 3-4 for one (H, W) channel."""
    count = channel.numel()
    mean = channel.sum() / count
    return mean, (((channel - mean) ** 2).sum() / (count - unbiased) + eps).sqrt()


def stylize_features(source, target, lam, noise, eps=1e-6, unbiased=True, detach=True, variance=False):
    """Return Eq. 5-7 for source (B, C, H, W), target (C, h, w), lam (B, C) and noise (2, B, C): mean, then sigma."""
    output = torch.zeros_like(source)
    for b in range(source.shape[0]):
        for c in range(source.shape[1]):
            mu_s, sigma_s = compute_mean_and_std(source[b, c].detach() if detach else source[b, c], eps, unbiased)
            mu_t, sigma_t = compute_mean_and_std(target[c], eps, unbiased)
            power = 0.5 if variance else 1
            r_mu = noise[0, b, c] * (abs((mu_t - mu_s).item()) / 10) ** power
            r_sigma = noise[1, b, c] * (abs((sigma_t - sigma_s).item()) / 10) ** power
            gamma = lam[b, c] * sigma_s + (1 - lam[b, c]) * (sigma_t + r_sigma)
            beta = lam[b, c] * mu_s + (1 - lam[b, c]) * (mu_t + r_mu)
            output[b, c] = gamma * (source[b, c] - mu_s) / sigma_s + beta
    return output


def compute_reference_prototypes(features, size):
    """Return Eq. 8 for one (C, H, W) map."""
    tops, lefts = (range(0, side, size) for side in features.shape[1:])
    return [features[:, top : top + size, left : left + size].mean((1, 2)) for top in tops for left in lefts]


def compute_reference_confidence(features, prototypes):
    """Return Eq. 9-10: the maximum of the cosine maps of all prototypes."""
    maps = []
    for prototype in prototypes:
        dot = (features * prototype[None, :, None, None]).sum(1)
        maps.append(dot / ((features**2).sum(1).sqrt() * (prototype**2).sum().sqrt()))
    return torch.stack(maps).max(0).values


def compute_reference_ppm_loss(
    logits, labels, confidence, alpha=0.5, use_entropy=True, entropy_grad=False, avg_non_ignore=True
):
    """Return Eq. 11-15."""
    unweighted, weighted, count = 0, 0, 0
    for b, h, w in (labels != 255).nonzero().tolist():
        p = logits[b, :, h, w].exp() / logits[b, :, h, w].exp().sum()
        e = -(p * p.log()).sum() / math.log(len(p))
        rectified = confidence[b, h, w] * (1 - (e if entropy_grad else e.detach()) if use_entropy else 1)
        unweighted, weighted = unweighted - p[labels[b, h, w]].log(), weighted - rectified * p[labels[b, h, w]].log()
        count += 1
    count = count if avg_non_ignore else labels.numel()
    return alpha * unweighted / count + weighted / count


def assert_same_with_gradients(actual, expected, *inputs):
    """Assert that two outputs are close, and that so are their gradients under a random weighting."""
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(actual)
    gradients = [
        torch.autograd.grad((output * weights).sum(), inputs, retain_graph=True) for output in (actual, expected)
    ]
    assert all(gradient.abs().sum() > 0 for gradient in gradients[1])
    torch.testing.assert_close(*gradients)
