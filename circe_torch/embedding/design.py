"""The coordinates in which the default regression sees the conditioning variable."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.inputs import Variable, varying_columns
from circe_torch.kernels.scales import QUANTILE_ROWS, centre_and_scale, tame
from circe_torch.sampling import subsample
from circe_torch.state import record

_SCORES = torch.linspace(-3, 3, 13, dtype=torch.float64)
_INDEX_ROWS = 50_000


class Coordinates(NamedTuple):
    """Rows of the conditioning variable, ready for the regression kernel."""

    linear: Tensor  # (n, ·) standardised columns, and what taming took off their outliers
    smooth: Tensor  # (n, ·) standardised columns, indices, and normal scores of skewed columns
    ranks: Tensor  # (n, d) each column's approximate rank, between 0 and 1
    labels: Tensor  # (n, ·) the columns of three or more labels

    def waves(self, count: int) -> Tensor:
        """An (n, d, count) cosine basis for rough functions of one column, each of variance ~1."""
        order = torch.arange(1, count + 1, dtype=self.ranks.dtype, device=self.ranks.device)
        return (self.ranks[:, :, None] * (math.pi * order)).cos() / order


@record
class Design:
    """A fitted map from the conditioning variable to its `Coordinates`."""

    numbers: Tensor  # column positions; two labels are as good as a number
    labels: Tensor
    classes: int  # the number of distinct labels, summed over the label columns
    centre: Tensor
    scale: Tensor
    knots: Tensor  # (d, 13) the quantiles at which the normal score is -3, -2.5, ..., 3
    skewed: Tensor
    wild: Tensor  # the columns with outliers, and the largest excess in each
    wildest: Tensor
    indices: Tensor  # (d, ·) directions along which the outputs vary

    @staticmethod
    def fit(given: Variable) -> "Design":
        values = given.values
        counts = {j: len(values[:, j].unique()) for j in given.schema.labels}
        labels = [j for j, count in counts.items() if count > 2]
        is_number = varying_columns(values)
        is_number[labels] = False
        numbers = values[:, is_number]
        centre, scale = centre_and_scale(numbers)
        standard = (numbers - centre) / scale
        tamed = tame(standard)
        excess = (standard - tamed).abs().amax(0)
        ordered = subsample(tamed, QUANTILE_ROWS).sort(0).values
        knots = ordered[(torch.special.ndtr(_SCORES) * (len(ordered) - 1)).round().long()].T
        below, above = knots[:, 6] - knots[:, 3], knots[:, 9] - knots[:, 6]
        shorter = torch.minimum(below, above)
        return Design(
            numbers=is_number.nonzero()[:, 0],
            labels=torch.tensor(labels, dtype=torch.long, device=values.device),
            classes=sum(counts[j] for j in labels),
            centre=centre,
            scale=scale,
            knots=knots.contiguous(),
            skewed=((shorter > 0) & (4 * shorter < below + above)).nonzero()[:, 0],
            wild=excess.nonzero()[:, 0],
            wildest=excess[excess > 0],
            indices=values.new_zeros(len(centre), 0),
        )

    def __call__(self, given: Tensor) -> Coordinates:
        standard = (given[:, self.numbers] - self.centre) / self.scale
        linear = smooth = tame(standard)
        gaps = self.knots.diff().clamp_min(1e-9)
        passed = (smooth[:, :, None] - (self.knots[:, 1:] + self.knots[:, :-1]) / 2) / gaps
        scores = passed.clamp(-0.5, 0.5).sum(2) / 2
        if len(self.wild):
            # Tails that do follow a line stay on it, and wild values cannot tilt it.
            excess = (standard - smooth)[:, self.wild] / self.wildest
            linear = torch.cat([smooth, 100 * excess.clamp(-2, 2)], 1)
        if len(self.skewed) or self.indices.shape[1]:
            smooth = torch.cat([smooth, smooth @ self.indices, scores[:, self.skewed]], 1)
        return Coordinates(linear, smooth, torch.special.ndtr(scores / 1.3), given[:, self.labels])

    def with_indices(self, given: Tensor, output: Tensor) -> "Design":
        """Add the directions of steepest slope and of most curvature of one output.

        A function of one sum of many columns is easy along that sum and hopeless for a kernel
        that must discover it. A direction counts if two halves of the rows agree on it.
        """
        columns = len(self.numbers)
        if columns < 3 or len(given) < 4 * columns:
            return self
        x = tame((subsample(given, _INDEX_ROWS)[:, self.numbers] - self.centre) / self.scale)
        x, y = x - x.mean(0), subsample(output, _INDEX_ROWS)
        variances, axes = torch.linalg.eigh(x.T @ x / len(x))
        whitening = axes * (variances + 0.01).rsqrt()
        x, y = x @ whitening, y - y.mean()
        whole, first, second = (
            _slope_and_curvature(x[rows], y[rows])
            for rows in (slice(None), slice(0, None, 2), slice(1, None, 2))
        )
        agreed = (first * second).sum(0).square() > min(0.7, 6 / columns)
        agreed[1] &= ~agreed[0] | ((whole[:, 0] @ whole[:, 1]).square() < 0.5)
        return replace(self, indices=whitening @ whole[:, agreed])


def _slope_and_curvature(x: Tensor, y: Tensor) -> Tensor:
    """Unit vectors along the least-squares slope and the principal Hessian direction."""
    gram = x.T @ x + torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    slope = torch.linalg.solve(gram, x.T @ y)
    residual = y - x @ slope
    curvatures, axes = torch.linalg.eigh((x * (residual - residual.mean())[:, None]).T @ x)
    directions = torch.stack([slope, axes[:, curvatures.abs().argmax()]], 1)
    return torch.nn.functional.normalize(directions, dim=0)
