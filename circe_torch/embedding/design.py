"""The coordinates in which the default regression sees the conditioning variable."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.inputs import Variable, varying_columns
from circe_torch.inputs.scales import QUANTILE_ROWS, centre_and_scale, tame
from circe_torch.sampling import subsample
from circe_torch.state import record

_SCORES = torch.linspace(-3, 3, 13, dtype=torch.float64)

SEARCH_ROWS, SEARCH_ENTRIES = 50_000, 400_000
"""Enough to place a step within a few rows in 100,000, in a fraction of the fit's time."""


class Coordinates(NamedTuple):
    """Rows of the conditioning variable, ready for the regression kernel."""

    linear: Tensor  # (n, ·) standardised columns, what taming took off their outliers, steps
    smooth: Tensor  # (n, ·) standardised columns, indices, normal scores of skewed columns, steps
    ranks: Tensor  # (n, d) each column's approximate rank, between 0 and 1
    labels: Tensor  # (n, ·) the columns of three or more labels

    def at(self, rows: Tensor | slice) -> "Coordinates":
        return Coordinates(*(part[rows] for part in self))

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
    stepped: Tensor  # the columns in which the outputs jump, and where
    steps: Tensor

    @staticmethod
    def fit(given: Variable) -> "Design":
        values = given.values
        counts = {j: len(values[:, j].unique()) for j in given.schema.labels}
        labels = [j for j, count in counts.items() if count > 2]
        is_number = varying_columns(values)
        is_number[labels] = False
        both = [j for j in given.schema.either if j not in labels and given.schema.width <= 2]
        counts |= {j: len(values[:, j].unique()) for j in both}
        labels += both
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
            stepped=values.new_zeros(0, dtype=torch.long),
            steps=values.new_zeros(0),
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
        steps = (smooth[:, self.stepped] - self.steps).sign()
        return Coordinates(
            torch.cat([linear, steps], 1),
            torch.cat([smooth, smooth @ self.indices, scores[:, self.skewed], steps], 1),
            torch.special.ndtr(scores / 1.3),
            given[:, self.labels],
        )

    @property
    def columns(self) -> int:
        """The number of numeric columns, which come first among the coordinates."""
        return len(self.numbers)

    def search_rows(self, given: Tensor, outputs: Tensor) -> tuple[Coordinates, Tensor]:
        """The coordinates and the outputs of as many rows as a search can afford."""
        rows = min(SEARCH_ROWS, max(1000, SEARCH_ENTRIES // max(self.columns, 1)))
        return self(subsample(given, rows)), subsample(outputs, rows)
