"""The spectrum of a set of features: its leading axes, and evening it out."""

import torch
from torch import Tensor

from circe_torch.sampling import fixed_normals

SAMPLE_ROWS = 20_000
"""Enough rows to estimate a covariance or a scale."""

SOFTNESS = 0.05
"""Directions with less than this share of the top variance may be mere error."""

UNEVENED = 1e3
"""A softness that leaves the spectrum of a user's kernel as it is."""

_FAINT = 2e-3  # a direction left this share of the largest variance is not worth computing


def sample_rows(width: int) -> int:
    """`SAMPLE_ROWS`, or as many rows of this ``width`` as fit in 64 MB."""
    return min(SAMPLE_ROWS, 2**23 // width)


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


def whitening(features: Tensor, softness: float, count: int) -> Tensor:
    """A matrix that maps ``features`` to at most ``count`` uncorrelated ones, strongest first.

    A direction that has the share s of the largest variance is left a variance in proportion to
    s / (s + ``softness``). Together the variances have a Euclidean norm of 1.
    """
    variances, axes = torch.linalg.eigh(features.T @ features / len(features))
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    evened = variances / (variances + softness * variances[:1])
    kept = (variances > 1e-12) & (evened > _FAINT * evened[:1])
    return axes[:, kept] * (evened[kept] / evened[kept].norm() / variances[kept]).sqrt()
