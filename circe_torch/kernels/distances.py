"""Distances between rows, and the median that sets a lengthscale."""

import torch
from torch import Tensor

MEDIAN_ROWS = 200
"""Their 20,000 distances place the median to a few percent."""


def median_positive(distances: Tensor) -> float:
    """The median distance between rows that differ; 1 if none do."""
    positive = distances[distances > 1e-6]
    return positive.median().item() if len(positive) else 1.0


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """All squared Euclidean distances between the rows of ``x`` and ``y``, which are centred."""
    if x.shape[1] == 1:
        return (x - y.T).square()
    norms = x.square().sum(1, keepdim=True) + y.square().sum(1)
    # Shaving off the rounding error leaves equal rows at exactly zero.
    return torch.addmm(norms, x, y.T, beta=1 - 4 * torch.finfo(x.dtype).eps, alpha=-2).clamp_min(0)
