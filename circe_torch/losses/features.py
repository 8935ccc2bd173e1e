"""Reading the model's features, and putting them on a scale that the model cannot game."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.inputs import Data, read

LENGTHSCALE = 4.0
"""Of the default kernel on standardised features. A narrower one adds more noise than signal."""

_FENCE = 8.0  # in widths of a column's central two thirds
_GROUP_ROWS, _GROUPS = 16, 8


def read_layers(features: Data) -> list[Tensor]:
    """Each layer's features as an (n, d) matrix, all in float32 or all in float64."""
    items = list(features.values()) if isinstance(features, Mapping) else features
    if isinstance(features, Tensor):
        layers = [features]
    elif isinstance(items, list | tuple) and items and all(isinstance(x, Tensor) for x in items):
        layers = list(items) if items[0].ndim else [torch.stack(list(items))]
    else:
        layers = [read(features, "features").values]
    for layer in layers:
        if not layer.ndim or layer.is_complex() or not math.prod(layer.shape[1:]):
            raise ValueError(
                f"features must be real and of shape (n,) or (n, ...), got {layer.dtype} of shape "
                f"{tuple(layer.shape)}"
            )
        if len(layer) != len(layers[0]):
            raise ValueError(f"features has layers of {len(layers[0])} and {len(layer)} rows")
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in layers) else torch.float32
    return [layer.reshape(len(layer), math.prod(layer.shape[1:])).to(dtype) for layer in layers]


class Standardised(NamedTuple):
    """Features whose rows have a mean square of 1, and whether any column varies."""

    values: Tensor
    varies: Tensor


def standardise(x: Tensor, residual: Callable[[Tensor], Tensor] | None = None) -> Standardised:
    """Centre the columns, or take their ``residual``, and scale them alike, all differentiably.

    Constant columns become zero, and do not count towards the width.
    """
    x = _rein_in_outliers(x)
    x = x - x.mean(0) if residual is None else residual(x)
    squares, least = (x * x).sum(0), torch.finfo(x.dtype).tiny ** 0.5
    varies = squares > least
    width = varies.sum(dtype=x.dtype)
    sizes = varies * (len(x) / width.clamp_min(1)).sqrt_()
    return Standardised(x * (sizes * squares.clamp_min(least).rsqrt()), width > 0)


def _rein_in_outliers(x: Tensor) -> Tensor:
    """Shift the columns, and pull values beyond a distant fence back to it.

    The least of several groups' maxima stands in for a quantile: it needs no sort, and holds
    while any one group is free of outliers.
    """
    groups = min(len(x) // _GROUP_ROWS, _GROUPS)
    if groups < 2:
        return x - x[0].detach()
    count = groups * _GROUP_ROWS
    sample = x.detach()[:: len(x) // count][:count].reshape(_GROUP_ROWS, groups, -1)
    low, high = sample.amin(0).amax(0), sample.amax(0).amin(0)
    x = x - low
    fence = (high - low).mul_(_FENCE).masked_fill_(high <= low, math.inf)
    # A constant factor, unlike a clamp, leaves the outlying rows a gradient.
    return x * (fence / x.detach().abs()).clamp_max_(1)
