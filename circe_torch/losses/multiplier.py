"""One step of the method of multipliers for the constraint E[φ(u) tᵀ] = 0.

For standardised features u with trust ω, and probes t, with bars for running means:

    evidence    m = mean of ω φ(u) tᵀ over the batch
    multiplier  M = Λ + K m̄, and then Λ ← (1 − leak) shrink(Λ + K m̄ / τ)
    gradient    ω φ′(u)ᵀ M t, less the row's own part of M and less its regression on given

The gradient is in units of the task's, and its root mean square is the *push*. Two bounds scale it
down: on the push, and on the *work* ⟨M, m̄⟩, which stays large if the model does not give way.
The curves among the φ then yield first, since a strong push on a sine traps rows in its troughs.

Nothing is differentiated but φ, so noise and inflation earn the model nothing. The gain K makes
‖K m̄‖² = a²√d + b²‖Λ‖²: a push grows exponentially while the evidence keeps its direction, and stays
small where there is only noise. The shrinking leaves each moment what the training rows show by
chance, which the model could remove only by overfitting.

Matrices have a column for each row of the batch, which suits narrow features. The state changes
in place and no value is read back, so that a CUDA graph can replay the step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.kernels import Kernel
from circe_torch.losses.moments import Straight, choose_features
from circe_torch.losses.probes import ProbeRows, Probes
from circe_torch.losses.standardiser import Standardiser
from circe_torch.state import record

MAX_PUSH = 20.0
"""Times the task's gradient. A shortcut with a tenth of the honest inputs' error needs about 9."""

_DOUBTED_PUSH = 0.2  # over ρ²: what wrong labels leave of that, beyond the shortcut's reward
_MAX_WORK = 0.75  # ⟨M, m̄⟩, beside the task's gradient times the features' spread
_LEAST_STEP, _REWARD_STEP = 0.6, 0.7  # a² = the first² + (the second × the shortcut's reward)²
_GROWTH = 2.0  # b
_NOISY_ROWS = 40  # a and b shrink by √(n / (n + this)), as the batch's own noise grows
_MAX_GAIN, _TIGHT_GAIN = 300.0, 3.0
_ROWS_PER_GAIN, _AMPLE_ROWS = 1300, 30_000
_EVIDENCE_ROWS, _EVIDENCE_STEPS = 1600, 20  # m̄ spans the shorter; a longer lag would oscillate
_POWER_STEPS, _PUSH_ROWS = 20, 128  # the spans of ‖m̄‖² and of the push, for the gain and the bound
_INTEGRAL_STEPS, _INTEGRAL_ROWS = 60, 80  # τ is the sum of the two
_MEMORY_STEPS = 1500
_ROWS_LEAK = 2.0  # over the training rows, a further leak
_SLACK, _MAIN_SLACK = 1.4, 0.3  # in standard errors; the second for u with the probes s and e
_UNWINDING = 0.3  # Λ shrinks by this power of whatever factor the bounds take from the push
_RECOVERY = 1.01  # so does the curves' share, which grows back by this factor a step
_LEAST_SHARE = 0.01  # from which it can grow back in 500 steps
_CENTRING_ROWS = 64  # a smaller batch tells too little of the gradient's regression to remove it
_METER_ROWS, _METER_STEPS = 2048, 16  # the dependence is read over the longer


class Setting(NamedTuple):
    """What a step needs to know of the penalty.

    Attributes:
        kernel: The user's, on the features.
        training_rows: How many have a known nuisance.
        known_share: And their share of all.
    """

    probes: Probes
    kernel: Kernel | None
    tolerance: float
    training_rows: int
    known_share: float


@record
class Meter:
    """Slowly decaying sums with no trust in them, from which the dependence is read.

    Attributes:
        moments: (F, P) of φ(u) tᵀ.
        squares: (F,) of φ(u)².
        weights: Of the known rows' weights in those sums.
        squared_weights: Which with that gives the size of chance.
    """

    moments: Tensor
    squares: Tensor
    weights: Tensor
    squared_weights: Tensor

    def add(self, phi: Tensor, batch: ProbeRows, count: float) -> None:
        decay, known = 1 - min(count / _METER_ROWS, 1 / _METER_STEPS), batch.known.sum()
        self.moments.addmm_(phi, batch.probes.T, beta=decay)
        self.squares.addmv_(phi.square(), batch.known, beta=decay)
        self.weights.mul_(decay).add_(known)
        self.squared_weights.mul_(decay**2).add_(known)


@record
class Multiplier:
    """What is remembered of d columns of features, for F functions φ and P probes.

    Attributes:
        evidence: (F, P) m̄.
        power: The running mean of ‖m̄‖².
        multiplier: (F, P) Λ.
        slack: (F, P) how much of each moment is left to chance.
        shares: (F, 1) how much of each function's pull acts; 1 for u itself.
        squared_push: Its running mean, before the bounds.
        limit: The share of the last push that the bounds let through.
    """

    features: Straight
    standardiser: Standardiser
    meter: Meter
    evidence: Tensor
    power: Tensor
    multiplier: Tensor
    slack: Tensor
    shares: Tensor
    squared_push: Tensor
    limit: Tensor

    @staticmethod
    def start(x: Tensor, setting: Setting) -> "Multiplier":
        """The state before any evidence, for (n, d) features."""
        features, probes, zeros = choose_features(x, setting.kernel), setting.probes, x.new_zeros
        shape = features.count, len(probes.variances)
        slack = x.new_full(shape, _SLACK)
        slack[: x.shape[1], : probes.mix.shape[1]] = _MAIN_SLACK
        return Multiplier(
            features,
            Standardiser.start(x, probes.terms),
            Meter(zeros(shape), zeros(features.count), zeros(()), zeros(())),
            evidence=zeros(shape),
            power=zeros(()),
            multiplier=zeros(shape),
            slack=slack.mul_((probes.variances / setting.training_rows).sqrt()),
            shares=x.new_ones(features.count, 1),
            squared_push=zeros(()),
            limit=x.new_ones(()),
        )

    @property
    def width(self) -> int:
        return len(self.standardiser.centre)

    def suits(self, probes: Probes) -> bool:
        """Whether the shapes still agree: the penalty may have been fitted again on its own."""
        shapes = self.evidence.shape[1], len(self.standardiser.basis_mass)
        return shapes == (len(probes.variances), probes.terms)

    def step(self, x: Tensor, batch: ProbeRows, setting: Setting) -> Tensor:
        """Take in (d, n) features, and return their (d, n) gradient in units of the task's."""
        n, t = x.shape[1], batch.probes
        count = n * setting.known_share
        u, trust = self.standardiser(x, batch, count)
        unexplained = self.standardiser.unexplained()
        per_known_row = self.standardiser.known_share().reciprocal_()
        phi, pull_back = self.features(u, setting.kernel)
        self.meter.add(phi, batch, count)
        phi = self.features.trusted(phi, trust)

        rate = min(max(count / _EVIDENCE_ROWS, 1 / _EVIDENCE_STEPS), 1.0)
        row_weight = per_known_row * (rate / n)
        self.evidence.mul_(1 - rate).addcmul_(phi @ t.T, row_weight)
        gain = self._gain(setting.probes, count).minimum(_ceiling(setting, unexplained, self.width))
        total = torch.addcmul(self.multiplier, gain, self.evidence)
        if setting.tolerance:
            allowed = gain * setting.tolerance
            kept = (1 - allowed / self._correlation(total, setting.probes)).clamp_min_(0)
            total, gain = total * kept.nan_to_num_(0), gain * kept

        # A row's own term in m̄ would pull it towards the regression, which favours the shortcut.
        own = t.square().sum(0).mul_(gain * row_weight)
        pull = (total @ t).addcmul_(phi, own, value=-1).mul_(self.shares)
        gradient = pull_back(pull).mul_(trust)
        # What is a function of `given` in the gradient is only noise, to a mean and slope at that.
        fitted = (gradient @ batch.basis.T).div_(batch.basis_mass + _CENTRING_ROWS)
        gradient.addmm_(fitted, batch.basis, alpha=-1).mul_(per_known_row)

        self._set_limit(gradient, total, unexplained, setting.probes)
        self._integrate(total, gain, count, setting)
        return gradient.mul_(self.limit)

    def dependence(self, probes: Probes) -> Tensor:
        """The multiple correlation of φ(u) with the probes in recent batches, less chance."""
        meter = self.meter
        chance = probes.rank * meter.squared_weights / meter.weights.square()
        correlation = self._correlation(meter.moments / meter.weights, probes)
        return (correlation.square() - chance).clamp(0, 1).sqrt().nan_to_num(0)

    def _gain(self, probes: Probes, count: float) -> Tensor:
        """K. A sudden rise of m̄ counts at once, so that it cannot meet an old, high gain."""
        variances = probes.variances.to(self.power.dtype)
        power = (self.evidence.square() @ variances).sum()
        torch.maximum(self.power.lerp_(power, 1 / _POWER_STEPS), power.div_(2), out=self.power)
        wanted = (self.multiplier.square() @ variances).sum().mul_(_GROWTH**2)
        least = _LEAST_STEP**2 + (_REWARD_STEP * min(probes.reward, MAX_PUSH)) ** 2
        wanted.add_(math.sqrt(self.width) * least).mul_(count / (count + _NOISY_ROWS))
        return wanted.div_(self.power).sqrt_().clamp_max_(_MAX_GAIN)

    def _set_limit(
        self, gradient: Tensor, total: Tensor, unexplained: Tensor, probes: Probes
    ) -> None:
        """Find by what factor the work, or the recent push, is too large.

        Where labels are wrong, an accurate model still shows dependence in proportion to ρ. A push
        beyond the shortcut's reward would remove that by using the shortcut backwards.
        """
        work = (total * self.evidence).mul_(self.shares).sum()
        work.mul_(unexplained).div_(self.width * _MAX_WORK)
        tie = probes.squared_correlation
        per_push = self.standardiser.doubt * (tie / (tie * probes.reward + _DOUBTED_PUSH))
        per_push.clamp_min_(1 / MAX_PUSH)
        self.squared_push.lerp_(gradient.square().mean(), min(gradient.shape[1] / _PUSH_ROWS, 1.0))
        push = self.squared_push.sqrt().mul_(per_push)
        torch.reciprocal(torch.maximum(work, push).clamp_min_(1), out=self.limit)

    def _integrate(self, total: Tensor, gain: Tensor, count: float, setting: Setting) -> None:
        leak = 1 / _MEMORY_STEPS + min(_ROWS_LEAK / setting.training_rows, 0.5)
        rate = 1 / (_INTEGRAL_STEPS + _INTEGRAL_ROWS / count)
        slack = self.slack * (gain * rate)
        self.multiplier.lerp_(total, rate).sub_(self.multiplier.clamp(-slack, slack))
        unwinding = self.limit.pow(_UNWINDING)
        self.multiplier.mul_(unwinding * (1 - leak))
        self.shares[self.width :].mul_(unwinding.mul_(_RECOVERY)).clamp_(_LEAST_SHARE, 1)

    def _correlation(self, moments: Tensor, probes: Probes) -> Tensor:
        """Of (F, P) moments: the root mean square over columns, for the strongest kind of φ."""
        explained = (moments @ probes.whitener.to(moments.dtype)).square().sum(1)
        shares = (explained * self.meter.weights / self.meter.squares).nan_to_num_(0, 0, 0)
        return self.features.strongest(shares, self.width).sqrt()


def _ceiling(setting: Setting, unexplained: Tensor, width: int) -> Tensor:
    """The largest gain, (3 / (1 − ρ²)² + N / (1300 v³)) / √d.

    A small dependence is worth a large push only if a tight shortcut magnifies it, which ρ, the
    nuisance's correlation with ``given``, tells; or if N training rows show that it is real. The
    task's gradient on one of d logits is sparse, so a push of the same size moves it √d times more.
    """
    by_rows = min(setting.training_rows, _AMPLE_ROWS) / _ROWS_PER_GAIN
    by_shortcut = _TIGHT_GAIN / (1 - setting.probes.squared_correlation) ** 2
    return unexplained.pow(-3).mul_(by_rows).add_(by_shortcut).div_(math.sqrt(width))
