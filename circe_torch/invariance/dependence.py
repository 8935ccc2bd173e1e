"""How outputs depend on the nuisance, given the target, measured on held-out rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from circe_torch.inputs import as_labels, as_numbers, read
from circe_torch.invariance.linear import Losses, orthonormaliser
from circe_torch.invariance.shortcut import Shortcut, Splines
from circe_torch.sampling import seeded

_MAX_MOMENTS = 32  # of each of the two kinds
_DETERMINED = 1e-6  # a residual variance this small, beside the whole, is rounding
_FAR = 12.0  # for one normal output, 2.4 standard deviations
_TRIMMINGS = 3  # stray rows pull the first fit towards themselves
_SWAPS = 4


@dataclass(frozen=True)
class Instruments:
    """Functions tᵢ of the nuisance and the target whose mean is zero for every value of the target.

    Outputs that are independent of the nuisance given the target are uncorrelated with them all.

    Attributes:
        values: (n, m), orthonormal on average.
        shortcuts: How many come first and are made of E[y | z], through which a shortcut pays.
        given: (n, q) functions of the target, whose span is conditioned on.
        balance: (n,) weights under which all classes are equally common; 1 without classes.
    """

    values: Tensor
    shortcuts: int
    given: Tensor
    balance: Tensor

    @staticmethod
    def of(shortcut: Shortcut, nuisance: Tensor, target: Tensor | None) -> "Instruments":
        """For encoded rows of the nuisance. Without a target nothing is conditioned on."""
        given, factors = _functions_of(target, shortcut.classes is not None, nuisance)
        found = given[:, :0]
        counts = []
        for features in shortcut(nuisance).double(), shortcut.splines(nuisance):
            features = _new_directions(features - features.mean(0), given)[:, :_MAX_MOMENTS]
            # Products let the dependence differ with the target, where there are few enough.
            if features.shape[1] * factors.shape[1] <= _MAX_MOMENTS:
                features = (features[:, :, None] * factors[:, None]).flatten(1)
            found = torch.cat([found, _new_directions(features, torch.cat([given, found], 1))], 1)
            counts.append(found.shape[1])
        balance = given[:, 0]
        if target is not None and shortcut.classes is not None:
            balance = balance / target.bincount()[target]
        return Instruments(found, counts[0], given, balance / balance.mean())

    def __getitem__(self, rows: slice | Tensor) -> "Instruments":
        """The same functions on some of the rows."""
        given = self.given[rows]
        values = residuals(self.values[rows], given)
        return Instruments(values, self.shortcuts, given, self.balance[rows])

    def inliers(self, outputs: Tensor) -> Tensor:
        """The rows whose (n, k) outputs are not far from those of others with their target."""
        outputs, kept = outputs.double(), torch.ones(len(outputs), dtype=torch.bool)
        for _ in range(_TRIMMINGS):
            axes = orthonormaliser(self.given[kept], 1e-12)
            fit = axes @ (self.given[kept] @ axes).T @ outputs[kept] / kept.sum()
            distances = (outputs - self.given @ fit).square().sum(1)
            kept = distances <= distances.median() * (1 + _FAR / outputs.shape[1] ** 0.5)
        return kept

    def dependence(self, outputs: Tensor) -> float:
        """The multiple correlation of the outputs' residuals with the instruments, less chance."""
        left = residuals(outputs.double(), self.given)
        total = left.square().sum()
        if not total > _DETERMINED**2 * outputs.double().square().sum():
            return 0.0
        explained = 1 - residuals(left, self.values).square().sum() / total
        chance = self.values.shape[1] / max(len(left) - self.given.shape[1], 1)
        return (explained - chance).clamp_min(0).sqrt().item()


def shifted_loss(
    shortcut: Shortcut, outputs: Tensor, target: Tensor, nuisance: Tensor, losses: Losses
) -> float:
    """Estimate the loss where the nuisance says nothing of the target, from rows where it does.

    Least squares splits the outputs into f(y) + β·s(z) + noise, where s(z) is E[y | z] or the
    logits of p(y | z), and β is one number. Each row then trades its β·s(z) for a random row's.
    Unlike weights p(y) / p(y | z), this holds where the nuisance all but fixes the target.
    """
    given, _ = _functions_of(target, shortcut.classes is not None, nuisance)
    width = outputs.shape[1]
    cues = shortcut(nuisance) if shortcut.classes is None else shortcut.offset(nuisance, width)
    if shortcut.classes is not None and width > 1:
        cues = cues - cues.mean(1, keepdim=True)  # only the differences of logits count
    cues = (cues - cues.mean(0)).double()
    left = residuals(cues, given)
    slope = (left * outputs).sum() / (left.square() + _DETERMINED * cues.square()).sum()
    effects = (slope.nan_to_num() * cues).to(outputs)
    generator = seeded(0)
    swaps = (effects[torch.randperm(len(effects), generator=generator)] for _ in range(_SWAPS))
    return sum(losses(outputs - effects + swap, target).mean().item() for swap in swaps) / _SWAPS


def residuals(values: Tensor, basis: Tensor) -> Tensor:
    """What least squares on the columns of `basis` leaves of `values`."""
    unit = basis @ orthonormaliser(basis, 1e-12)
    return values - unit @ (unit.T @ values) / len(values)


def _new_directions(features: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal columns for what `features` add to `basis`, the largest addition first."""
    left = residuals(features, basis)
    axes = orthonormaliser(left)
    large = axes.square().sum(0) * _DETERMINED * features.square().mean(0).sum() < 1
    return left @ axes[:, large]


def _functions_of(target: Tensor | None, classes: bool, like: Tensor) -> tuple[Tensor, Tensor]:
    """A basis to condition on the target, and a smaller one to multiply the instruments by."""
    constant = like.new_ones(len(like), 1)
    if target is None:
        return constant, constant
    variable = read(as_labels(target) if classes else as_numbers(target), "given")
    splines = Splines.fit(variable, knots=min(7, len(target) // 50), labels=None)
    given = torch.cat([constant, splines(variable.values)], 1)
    simple = given[:, : 1 + splines.encoder.width]
    return given, simple @ orthonormaliser(simple)
