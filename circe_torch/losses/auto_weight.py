"""A weight for a penalty that is found during training, from the training batches alone."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from circe_torch.inputs import Data
from circe_torch.losses.base import Measurement
from circe_torch.losses.residual_penalty import ResidualPenalty
from circe_torch.state import Fitted, record

_FIRST_WEIGHT = 0.01
_LOG_BOUNDS = (math.log(1e-12), math.log(1e14))  # wide enough for a squared error in any units

_EVIDENCE_STEPS = 20  # the z-scores are averaged over about this many batches
_SIGNIFICANT = 0.7  # over four standard errors of that average
_RISE = 0.022  # of the log weight, in a step, for each unit of z
_DRIFT = 0.01  # of the log weight in a step, while no dependence shows

_GAIN = 0.025  # the share of the penalty's push that the multiplier keeps from each batch
_MEMORY_STEPS = 2000
_DAMPING = 20.0  # the weight for each unit of the multiplier's norm; with less the two oscillate


@record
class Controller:
    """What `AutoWeight` has learned so far."""

    log_weight: Tensor
    log_ceiling: Tensor
    evidence: Tensor
    multiplier: Tensor | None


class AutoWeight(Fitted[Controller]):
    """Weigh a penalty just enough to remove the dependence, with no shifted data to tune on.

    An augmented Lagrangian method for the constraint ‖m‖ ≤ ``tolerance``, where m holds the
    cross-covariances that the penalty sums. The value is `weight` times the penalty. The weight
    starts small and rises while batches show significant dependence. The gradient also has a
    term ⟨λ, m⟩, whose multiplier λ adds up past batches: it removes dependence too weak to show in
    any one of them. Both adapt in training mode only, and are part of the state dict.

    Args:
        penalty: A `CIRCE`, `KCI`, `HSIC` or `GCM`.
        tolerance: How much dependence may remain, on the scale of a correlation. Raise it, to 0.05
            say, to give up some invariance for accuracy.

    Example:
        >>> from circe_torch import CIRCE
        >>> target, noise = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
        >>> penalty = AutoWeight(CIRCE()).fit(target + noise, given=target)
        >>> first = penalty.weight
        >>> for _ in range(50):
        ...     loss = penalty(noise, target + noise, given=target)
        >>> bool(penalty.weight > 10 * first)
        True
    """

    def __init__(self, penalty: ResidualPenalty, *, tolerance: float = 0.0) -> None:
        super().__init__()
        if not isinstance(penalty, ResidualPenalty):
            raise TypeError(
                "penalty must be a CIRCE, KCI, HSIC or GCM, which average zero under independence; "
                f"got {type(penalty).__name__}: multiply that by a fixed weight instead"
            )
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")
        self.penalty = penalty
        self.tolerance = float(tolerance)
        start = torch.tensor(math.log(_FIRST_WEIGHT), dtype=torch.float32)
        self.store(Controller(start, start.clone(), torch.zeros_like(start), None))

    @property
    def is_fitted(self) -> bool:
        """Whether the penalty is fitted."""
        return self.penalty.is_fitted

    @property
    def weight(self) -> Tensor:
        """The weight that the next call will apply, as a scalar tensor."""
        return self.fitted().log_weight.exp()

    def fit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Fit the penalty. The weight stays, and the multiplier starts afresh."""
        self.penalty.fit(nuisance, given=given)
        return self._forget()

    def refit(self, nuisance: Data, *, given: Data = None) -> Self:
        """Refit the penalty. The weight stays, and the multiplier starts afresh."""
        self.penalty.refit(nuisance, given=given)
        return self._forget()

    def forward(self, features: Data, nuisance: Data, *, given: Data = None) -> Tensor:
        """The weighted penalty on a batch. The arguments are the penalty's."""
        batch = self.penalty.measure(features, nuisance, given, steering=self.training)
        state = self.fitted(batch.value.device)
        loss = _snapshot(state.log_weight).exp() * batch.value
        if not self.training or batch.alignment is None:
            return loss
        if (moments := batch.moments) is not None:
            multiplier = state.multiplier
            if multiplier is None or multiplier.shape != moments.shape:
                multiplier = torch.zeros_like(moments, dtype=torch.float32)
                self._fitted = state = replace(state, multiplier=multiplier)  # on the same device
            push = (_snapshot(multiplier) * (moments - moments.detach())).sum()
            loss = loss.add(push.to(loss.dtype), alpha=2)  # zero, with a gradient
        with torch.no_grad():
            self._advance(state, batch)
        return loss

    def _advance(self, state: Controller, batch: Measurement) -> None:
        """Update the state in place, which is what a CUDA graph can replay."""
        assert batch.alignment is not None
        fit = self.penalty.fitted()
        # A finite training set has some dependence by chance, which no model should be made to fit.
        allowed = self.tolerance**2 + 4 / fit.nuisance.rows
        z = (batch.alignment.float() - allowed).mul_(batch.rows / 2**0.5).clamp_(-3, 3)
        evidence = torch.lerp(state.evidence, z, 1 / _EVIDENCE_STEPS)
        usable = z.isfinite()  # a NaN in the features must leave no trace

        multiplier, drift = state.multiplier, torch.full_like(z, -_DRIFT / 10)
        if batch.moments is not None and multiplier is not None:
            weight = state.log_weight.exp()
            grown = self._accumulate(multiplier, batch.moments.float(), _GAIN * weight)
            multiplier.copy_(torch.where(usable, grown, multiplier))
            drift = (_DAMPING * multiplier.norm() - weight).sign_().mul_(_DRIFT)

        significant = evidence > _SIGNIFICANT
        log_weight = state.log_weight + torch.where(significant, _RISE * z, drift)
        headroom = _headroom(fit.schema.all_labels, batch.rows)
        ceiling = torch.where(significant, log_weight + math.log(headroom), state.log_ceiling)
        log_weight = log_weight.minimum(ceiling).clamp_(*_LOG_BOUNDS)
        state.log_weight.copy_(torch.where(usable, log_weight, state.log_weight))
        state.log_ceiling.copy_(ceiling)
        state.evidence.copy_(torch.where(usable, evidence, state.evidence))

    def _accumulate(self, multiplier: Tensor, moments: Tensor, step: Tensor) -> Tensor:
        """One step of dual ascent, then the shrinkage that the tolerance allows."""
        grown = (multiplier * (1 - 1 / _MEMORY_STEPS)).addcmul_(moments, step)
        if not self.tolerance:
            return grown
        return grown * (1 - self.tolerance * step / grown.norm()).clamp_min(0)

    def _forget(self) -> Self:
        self.store(replace(self.fitted(), multiplier=None))
        return self

    def extra_repr(self) -> str:
        return f"weight={self.weight:.3g}, tolerance={self.tolerance}"


def _snapshot(state: Tensor) -> Tensor:
    """A copy for the backward pass. A compiler would drop a clone, and read the updated state."""
    return _opaque_copy(state) if torch.compiler.is_compiling() else state.clone()


@torch.library.custom_op("circe_torch::opaque_copy", mutates_args=())
def _opaque_copy(state: Tensor) -> Tensor:
    return state.clone()


_opaque_copy.register_fake(lambda state: torch.empty_like(state))


def _headroom(labels: bool, rows: int) -> float:
    """By what factor the weight may exceed the last one that left visible dependence.

    A shift only reweighs labels, but carries numbers far beyond their usual range, which magnifies
    what dependence is left. The price of more weight is noise, which falls as √rows.
    """
    return 1.2 if labels else min(0.8 * rows**0.5, 13.0)
