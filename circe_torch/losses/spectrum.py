"""Evening out a kernel's spectrum, so that dependence cannot hide in its weak directions."""

import torch
from torch import Tensor

SAMPLE_ROWS = 20_000
"""Enough rows to estimate a covariance or a scale."""

UNEVENED = 1e3
"""A softness that leaves the spectrum of a user's kernel as it is."""


def whitening(features: Tensor, softness: float, count: int) -> Tensor:
    """A matrix that maps ``features`` to at most ``count`` uncorrelated ones, strongest first.

    A direction that has the share s of the largest variance is left a variance in proportion to
    s / (s + ``softness``). Together the variances have a Euclidean norm of 1.
    """
    variances, axes = torch.linalg.eigh(features.T @ features / len(features))
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    evened = variances / (variances + softness * variances[:1])
    kept = (variances > 1e-12) & (evened > 2e-3 * evened[:1])
    return axes[:, kept] * (evened[kept] / evened[kept].norm() / variances[kept]).sqrt()
