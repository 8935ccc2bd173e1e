"""Functions of a single number, tabulated, so that a training step only looks them up."""

from collections.abc import Callable

import torch
from torch import Tensor

from circe_torch.inputs import centre_and_scale
from circe_torch.sampling import subsample
from circe_torch.state import record

Function = Callable[[Tensor], Tensor]

_KNOTS = 400


@record
class Interpolation:
    """Linear interpolation of ``source`` between knots, and along its end pieces beyond them."""

    source: Function
    starts: Tensor  # where each piece begins
    values: Tensor
    slopes: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        pieces = torch.bucketize(x[:, 0].contiguous(), self.starts[1:, 0])
        starts, values, slopes = (
            column.index_select(0, pieces) for column in (self.starts, self.values, self.slopes)
        )
        return values.addcmul_(slopes, x - starts)


def tabulate(function: Function, sample: Tensor) -> Function:
    """A faster stand-in for a continuous ``function``, if the rows of ``sample`` are scalars."""
    if sample.shape[1] != 1:
        return function
    centre, scale = centre_and_scale(sample)
    # Knots where the data is, and ever sparser ones far into both tails.
    spread = torch.linspace(-8, 8, _KNOTS, dtype=sample.dtype, device=sample.device).sinh()
    dense = subsample(subsample(sample[:, 0], 50 * _KNOTS).sort().values, _KNOTS)
    knots = torch.cat([dense, centre + scale * spread]).unique()[:, None]
    values = function(knots)
    return Interpolation(function, knots[:-1], values[:-1], values.diff(dim=0) / knots.diff(dim=0))


def untabulated(function: Function) -> Function:
    """The function that `tabulate` was given."""
    return function.source if isinstance(function, Interpolation) else function
