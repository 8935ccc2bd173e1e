"""Locations, scales and distances that a few outliers cannot upset."""

import torch
from torch import Tensor

from circe_torch.inputs.scales import (  # noqa: F401
    FENCE,
    QUANTILE_ROWS,
    centre_and_scale,
    standardise,
    tame,
)
from circe_torch.sampling import fixed_normals

MEDIAN_ROWS = 200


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


def principal_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The ``count`` largest variances of centred data and their axes, as columns."""
    rows, width = centred.shape
    if min(rows, width) <= 2 * count + 20:
        basis = torch.linalg.qr(centred.T).Q if rows < width else None
    else:  # two rounds of subspace iteration find the leading axes well enough
        basis = fixed_normals(width, count + 10, centred)
        for _ in range(2):
            basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    scores = centred if basis is None else centred @ basis
    variances, axes = torch.linalg.eigh(scores.T @ scores / rows)
    axes = axes if basis is None else basis @ axes
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    kept = variances > 1e-12 * variances[:1].clamp_min(0)
    return variances[kept], axes[:, kept]
