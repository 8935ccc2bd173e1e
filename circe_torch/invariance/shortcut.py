"""What the nuisance alone says about the target, which is what a shortcut has to offer."""

from dataclasses import replace

import torch
from torch import Tensor

from circe_torch.inputs import Data, Encoder, Schema, Variable
from circe_torch.invariance.linear import (
    Affine,
    fit_linear_model,
    principal_components,
    ridge_regression,
    softmax_losses,
)
from circe_torch.sampling import spread_rows, subsample
from circe_torch.state import record

_MAX_BENDS = 12  # over all columns; many columns are fitted linearly
_WORK = 2**17  # rows times classes to fit on
_ROWS_PER_CLASS = 30  # at least, however many classes there are
_LEAST_CHANCE = 1e-3  # of a class, beside its share: no class is ever ruled out by the nuisance


@record
class Splines:
    """An indicator for each label; for each number, itself and max(x − knot, 0) at quantiles."""

    encoder: Encoder
    knots: Tensor  # (knots, numbers)

    @staticmethod
    def fit(variable: Variable, knots: int = 3, labels: int | None = 256) -> "Splines":
        """A column with more than so many `labels` gets as many random codes instead."""
        encoder = Encoder.fit(variable, max_indicators=labels)
        numbers = encoder.numbers(subsample(variable.values, 2048))
        knots = min(knots, _MAX_BENDS // max(numbers.shape[1], 1))
        places = torch.arange(1, knots + 1) * len(numbers) // (knots + 1)
        return Splines(encoder, numbers.sort(0).values[places])

    def __call__(self, values: Tensor) -> Tensor:
        encoded = self.encoder(values)
        bends = (encoded[:, None, : self.knots.shape[1]] - self.knots).relu()
        return torch.cat([encoded, bends.flatten(1)], 1)


@record
class Shortcut:
    """A cross-validated regression of the target y on splines of the nuisance z.

    Attributes:
        model: Gives the logits of p(y | z) over `classes`, or E[y | z] for a numeric target.
        classes: The classes that occurred; `None` for a numeric target.
        shares: Their frequencies p(y).
    """

    schema: Schema
    splines: Splines
    model: Affine
    classes: Tensor | None
    shares: Tensor | None

    @staticmethod
    def fit(nuisance: Variable, target: Tensor, classifies: bool) -> "Shortcut":
        """Fit on class indices of shape (n,), or on numbers of shape (n, k)."""
        nuisance = replace(nuisance, values=nuisance.values.cpu())
        splines = Splines.fit(nuisance)
        if not classifies:
            rows = spread_rows(len(target), _WORK // 4)
            model, _ = ridge_regression(
                principal_components(splines(nuisance.values[rows])), target[rows].double()
            )
            return Shortcut(nuisance.schema, splines, model, None, None)
        count = max(len(target.unique()), 8)
        rows = spread_rows(len(target), max(_WORK // count, _ROWS_PER_CLASS * count))
        classes, codes, counts = target[rows].unique(return_inverse=True, return_counts=True)
        inputs, shares = splines(nuisance.values[rows]).float(), counts / len(codes)
        model, _ = fit_linear_model(
            principal_components(inputs), codes, softmax_losses, shares.log(), folds=3, stride=2
        )
        return Shortcut(nuisance.schema, splines, model, classes, shares)

    def encode(self, nuisance: Data) -> Tensor:
        """A batch of the nuisance as a matrix on the CPU, with NaN where it is unknown."""
        return self.schema.encode(nuisance).cpu()

    def __call__(self, nuisance: Tensor) -> Tensor:
        """For encoded rows of the nuisance, E[y | z] or the centred logits of p(y | z)."""
        outputs = self.model(self.splines(nuisance))
        return outputs if self.classes is None else outputs - outputs.mean(1, keepdim=True)

    def offset(self, nuisance: Tensor, outputs: int) -> Tensor:
        """log p(y | z) − log p(y), as (n, outputs) logits; 0 where the nuisance is unknown."""
        assert self.classes is not None
        assert self.shares is not None
        ratios = (self(nuisance.nan_to_num()).softmax(1) / self.shares + _LEAST_CHANCE).log()
        ratios = ratios.masked_fill(nuisance.isnan().any(1, keepdim=True), 0)
        logits = ratios.new_zeros(len(ratios), max(outputs, 2)).index_copy(1, self.classes, ratios)
        return logits if outputs > 1 else logits.diff()

    def strength(self, nuisance: Tensor) -> float:
        """How much the logits vary over these rows; for two classes, the log-odds' spread."""
        return 2 * self(subsample(nuisance, 2048)).var(0).mean().sqrt().item()

    def explained(self, nuisance: Tensor, target: Tensor) -> float:
        """The share of a numeric target's variance that E[y | z] explains."""
        return 1 - ((target - self(nuisance)).var(0).sum() / target.var(0).sum()).item()

    def class_weights(self, target: Tensor) -> Tensor:
        """Row weights of mean 1 that give the classes of `target` the shares that `fit` saw."""
        if self.classes is None or self.shares is None:
            return target.new_ones(len(target))
        width = int(max(target.max(), self.classes.max())) + 1
        shares = self.shares.new_zeros(width).index_copy(0, self.classes, self.shares)
        weights = (shares.clamp_min(self.shares.min()) / target.bincount(minlength=width))[target]
        return weights / weights.mean()
