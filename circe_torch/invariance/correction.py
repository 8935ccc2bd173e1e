"""Removing the dependence that held-out rows show, by subtracting predictions of the nuisance.

Training rows give directions g(x) ≈ E[t | x] for the instruments t. Held-out rows, on which neither
the model nor the directions were fitted, choose only the few multipliers Λ in f − gΛ.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.invariance.dependence import Instruments, residuals
from circe_torch.invariance.linear import Affine, Losses, minimise, orthonormaliser

_NEGLIGIBLE = 0.03  # as a correlation: outside the shortcut, so little is not worth any accuracy
_PRIORS = torch.cat([torch.zeros(1), 4.0 ** torch.arange(-1, 11)]).double()  # signal-to-noise
_STRENGTHS = torch.cat([torch.zeros(1), torch.logspace(-4, 8, 241)]).double()
_LEAN = 0.5  # in logits; so much bias adds under 5% to a calibrated model's loss
_NEWTON_STEPS = 8
_DAMPING = 0.7
_CONVERGED = 0.02


@dataclass(frozen=True)
class Correction:
    """f ↦ scale · (f − g · multipliers) + bias, for outputs f (n, k) and directions g (n, m)."""

    multipliers: Tensor
    scale: Tensor
    bias: Tensor

    def __call__(self, outputs: Tensor, directions: Tensor) -> Tensor:
        return self.scale * (outputs - directions @ self.multipliers) + self.bias

    def fold(self, model: Affine, directions: Affine) -> Affine:
        """The corrected model, where both it and the directions are linear in the same features."""
        weight = self.scale * (
            model.weight.double() - directions.weight.double() @ self.multipliers
        )
        return Affine(weight, self(model.bias.double(), directions.bias.double()))


class HeldOut(NamedTuple):
    """Rows with a model's outputs (n, k) and the directions' values (n, m).

    Attributes:
        reference: What `independent_part` gave for these rows among many more. As a control
            variate, it takes much of the sampling error out of their moments.
    """

    outputs: Tensor
    directions: Tensor
    target: Tensor
    instruments: Instruments
    reference: Tensor | None = None


def fit_correction(
    rows: HeldOut,
    losses: Losses,
    classifies: bool,
    tolerance: float = 0.0,
    trusted: Tensor | slice = slice(None),
) -> Correction:
    """Solve E[t · (f − gΛ)] = 0 on held-out rows, as far as they give evidence, then recalibrate.

    With two classes the equations are asked of the probability, which moves near the threshold,
    where a gap is measured; Gauss–Newton steps solve them.

    Args:
        tolerance: The correlation that may stay.
        trusted: The rows that the equations are solved on.
    """
    outputs, directions = rows.outputs.double(), rows.directions.double()
    instruments, link = rows.instruments[trusted], _Link(outputs.shape[1], classifies)
    multipliers = outputs.new_zeros(directions.shape[1], link.contrasts.shape[1])
    scale, bias = calibrate(outputs, rows.target, losses)
    basis = instruments.given
    if rows.reference is not None:
        basis = torch.cat([basis, rows.reference[trusted]], 1)
    correction = Correction(multipliers @ link.contrasts.T, scale, bias)
    for _ in range(_NEWTON_STEPS if link.squashes else 1):
        scores, slopes = link(correction(outputs, directions)[trusted])
        effects = residuals(slopes * correction.scale * directions[trusted], basis)
        scores = residuals(scores, basis)
        solved = _solve(scores, effects, multipliers, instruments, tolerance)
        if (solved - multipliers).norm() <= _CONVERGED * solved.norm():
            break
        multipliers = multipliers.lerp(solved, _DAMPING if link.squashes else 1.0)
        full = multipliers @ link.contrasts.T
        correction = Correction(full, *calibrate(outputs - directions @ full, rows.target, losses))
    return correction


def keep_decisions(correction: Correction, rows: HeldOut) -> Correction:
    """Move a two-class threshold towards where each class is chosen as often as it occurs.

    Without the shortcut the scores are weaker, and a calibrated model would choose the rarer class
    ever more seldom: small gaps, bought by deciding nothing.
    """
    logits = correction(rows.outputs.double(), rows.directions.double())
    log_odds = logits[:, 0] if logits.shape[1] == 1 else logits.diff()[:, 0]
    threshold = log_odds.quantile(1 - rows.target.double().mean()).clamp(-_LEAN, _LEAN)
    bias = torch.cat([correction.bias[:-1], correction.bias[-1:] - threshold])
    return replace(correction, bias=bias)


def independent_part(outputs: Tensor, instruments: Instruments, classifies: bool) -> Tensor:
    """Another model's held-out outputs, less all that the target and the instruments explain."""
    scores, _ = _Link(outputs.shape[1], classifies)(outputs.double())
    return residuals(scores, torch.cat([instruments.given, instruments.values], 1))


class _Link:
    """What of k outputs is made independent: of logits, only their differences."""

    def __init__(self, outputs: int, classifies: bool) -> None:
        self.contrasts = torch.eye(outputs, dtype=torch.float64)
        if classifies and outputs > 1:
            self.contrasts = torch.linalg.qr(self.contrasts[:, 1:] - 1 / outputs).Q
        self.squashes = classifies and outputs <= 2

    def __call__(self, outputs: Tensor) -> tuple[Tensor, Tensor | float]:
        """The scores, and their derivative along the contrasts."""
        scores = outputs @ self.contrasts
        if not self.squashes:
            return scores, 1.0
        steepness = self.contrasts.abs().sum()  # makes log-odds of a contrast
        decisions = (steepness * scores).sigmoid()
        return decisions, steepness * decisions * (1 - decisions)


def calibrate(outputs: Tensor, target: Tensor, losses: Losses) -> tuple[Tensor, Tensor]:
    """The scale and the k biases with the least loss, which keep independence as it is.

    A weak prior, worth about one row, holds them where the rows are separable or lack a class.
    """
    centre = outputs.mean(0)
    centred, before = outputs - centre, losses(outputs, target).mean().clamp_min(1e-12)
    spread = centred.square().mean().sqrt().clamp_min(1e-12)

    def objective(change: Tensor, shift: Tensor) -> Tensor:
        prior = ((change * spread).square() + shift.square().sum()) / unit**2 / len(outputs)
        return losses(outputs + change * centred + shift, target).mean() / before + prior

    unit = spread.maximum(before.sqrt())
    start = [outputs.new_zeros(()), torch.zeros_like(centre)]
    change, shift = minimise(objective, start, (unit / spread, unit))
    return 1 + change, shift - change * centre


def _solve(
    scores: Tensor,
    effects: Tensor,
    current: Tensor,
    instruments: Instruments,
    tolerance: float,
) -> Tensor:
    """The posterior mean of Λ in the linear model m = AΛ + noise, by empirical Bayes.

    Here m = mean(tᵢ rᵢᵀ) are the uncorrected moments and A = mean(tᵢ gᵢᵀ), both in units of the
    moments' sampling error. The prior of Λ is normal, with one variance for the shortcut's
    directions and one for all; the pair under which m is likeliest is taken. So moments within
    their noise are left alone, as are those that no direction can move at a fair price.
    """
    t, n = instruments.values, len(scores)
    spread = scores.square().mean(0).sqrt()
    if not t.shape[1] or not spread.min() > 1e-9 * spread.max():
        return torch.zeros_like(current)
    scores = scores / spread
    sensitivity = t.T @ effects / n
    moments = t.T @ scores / n + sensitivity @ current / spread
    # Every row adds some noise, since the few rows of a rare group may all agree by chance.
    noise = (t * (scores.square().mean(1, keepdim=True) + 0.1)).T @ t / n**2
    noise.diagonal()[instruments.shortcuts :] += _NEGLIGIBLE**2
    squares, axes = torch.linalg.eigh(noise)
    units = (axes / squares.clamp_min(1e-6 / n).sqrt()).T
    observed, identity = units @ moments, torch.eye(len(units), dtype=torch.float64)

    kinds = []
    for count in instruments.shortcuts, t.shape[1]:
        axes = orthonormaliser(effects[:, :count])
        axes = torch.cat([axes, axes.new_zeros(t.shape[1] - count, axes.shape[1])])
        reach = torch.linalg.matrix_norm(units @ sensitivity @ axes, 2) if axes.numel() else 1.0
        kinds.append(axes @ axes.T / reach**2)
    pairs = torch.cartesian_prod(_PRIORS, _PRIORS)
    priors = torch.einsum("pk,kij->pij", pairs, torch.stack(kinds))
    design = units @ sensitivity
    marginals = identity + design @ priors @ design.T
    misfit = (observed * torch.linalg.solve(marginals, observed[None])).sum((1, 2))
    costs = misfit + scores.shape[1] * marginals.logdet()
    prior = priors[costs.argmin()]

    multipliers = prior @ design.T @ torch.linalg.solve(marginals[costs.argmin()], observed)
    if tolerance and multipliers.any():
        multipliers = _relax(multipliers, prior, sensitivity, instruments, tolerance)
    return multipliers * spread


def _relax(
    full: Tensor, prior: Tensor, sensitivity: Tensor, instruments: Instruments, tolerance: float
) -> Tensor:
    """The least change, by the prior's measure, that leaves a correlation of `tolerance`.

    Every class counts alike in that correlation, so that a gap in a rare one is not overlooked.
    """
    t = instruments.values
    balanced = t * instruments.balance[:, None].sqrt()
    squares, axes = torch.linalg.eigh(balanced.T @ balanced / len(t))
    design = (axes * squares.clamp_min(0).sqrt()).T @ sensitivity
    reach = design @ prior @ design.T
    strengths = _STRENGTHS[:, None, None] / reach.trace()
    identity = torch.eye(len(reach), dtype=torch.float64)
    left = torch.linalg.solve(identity + strengths * reach, (design @ full)[None])
    within = (left.square().mean(2).sum(1) <= tolerance**2).nonzero()[:, 0]
    return (strengths * prior @ design.T @ left)[within[0]] if len(within) else full
