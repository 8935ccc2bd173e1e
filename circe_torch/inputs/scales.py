"""Locations and scales that a few outliers cannot upset."""

import torch
from torch import Tensor

from circe_torch.sampling import subsample

QUANTILE_ROWS = 2048
"""Enough rows to place a quantile to about a percentile."""

FENCE = 12.0
"""In robust standard deviations: beyond any ordinary tail, short of a code such as −9999."""


def centre_and_scale(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and its standard deviation after clipping 5% at either end.

    A column that is nearly all one value falls back on its plain standard deviation, and a
    constant one gets scale 1.
    """
    ordered = subsample(values, QUANTILE_ROWS).T.contiguous().sort().values.T
    rows = len(ordered)
    centre = (ordered[rows // 2] + ordered[(rows - 1) // 2]) / 2
    clipped = ordered.clamp(ordered[rows // 20], ordered[-1 - rows // 20])
    scale = (clipped - centre).std(0, correction=0) if values.numel() else centre
    flat = clipped[0] == clipped[-1]
    if flat.any():
        scale[flat] = (values[:, flat] - centre[flat]).std(0, correction=0)
    return centre, torch.where(scale > 0, scale, 1.0)


def tame(standardised: Tensor) -> Tensor:
    """Leave values within the fence as they are, and let those beyond it grow logarithmically."""
    inside = standardised.clamp(-FENCE, FENCE)
    return inside + (standardised - inside).asinh()


def standardise(values: Tensor) -> Tensor:
    """The columns centred and scaled robustly, with their outliers tamed."""
    centre, scale = centre_and_scale(values)
    return tame((values - centre) / scale)
