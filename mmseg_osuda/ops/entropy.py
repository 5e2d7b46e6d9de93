"""Entropy, and the weights and losses that are derived from it."""

import math

import torch
from torch import Tensor


def compute_entropy(log_probs: Tensor) -> Tensor:
    """Return the (..., H, W) entropy of (..., K, H, W) ``log_probs``, in nats. A value of -inf contributes 0."""
    return -(log_probs.exp() * log_probs.clamp_min(torch.finfo(log_probs.dtype).min)).sum(-3)


def compute_certainty(log_probs: Tensor) -> Tensor:
    """Return one minus SM-PPM Eq. 11, (..., H, W): 1 for a one-hot prediction, 0 for a uniform one."""
    return 1 - compute_entropy(log_probs) / math.log(log_probs.shape[-3])


def compute_fusion_weights(entropies: Tensor) -> Tensor:
    """Convert the (S, ...) entropies of S models to (S, ...) weights that sum to 1 (source-free Eq. 10).

    Models with zero entropy divide the total weight equally.
    """
    reciprocal = entropies.clamp_min(1e-12).reciprocal()
    return reciprocal / reciprocal.sum(0)


def compute_likelihood_ratio_loss(log_probs: Tensor) -> Tensor:
    """Return the (B, H, W) soft likelihood ratio loss, -sum_k p_k log(p_k / (1 - p_k)), of a (B, K, H, W) input."""
    probs = log_probs.exp()
    return -(probs * (log_probs - (1 - probs).clamp_min(1e-6).log())).sum(1)
