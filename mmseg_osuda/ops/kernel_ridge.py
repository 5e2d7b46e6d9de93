"""Kernel ridge regression on unit feature vectors."""

import torch
from torch import Tensor


def compute_similarity(first: Tensor, second: Tensor, sharpness: float) -> Tensor:
    """Return the (..., N) Gaussian kernel of (..., C) and (N, C) unit vectors."""
    return (sharpness * (first @ second.T - 1)).exp()


def fit_ridge(kernel: Tensor, targets: Tensor, ridge: float, groups: Tensor) -> tuple[Tensor, float]:
    """Fit (N, K) ``targets`` with an (N, N) ``kernel``.

    Returns:
        The (N, K) coefficients, and the squared error when each of the (N,) ``groups`` is predicted from the others.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + ridge * torch.eye(len(kernel)).to(kernel)))
    coefficients, error = inverse @ targets, 0.0
    for group in groups.unique():
        indices = (groups == group).nonzero()[:, 0]
        error += float(torch.linalg.solve(inverse[indices[:, None], indices], coefficients[indices]).square().sum())
    return coefficients, error
