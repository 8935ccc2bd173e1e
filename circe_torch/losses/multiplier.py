"""One step of the method of multipliers for the constraint E[φ(u) tᵀ] = 0, on one layer.

For features x and probes t, with bars for running means:

    residual    u = (x − its regression on given) / its spread
    trust       ω = 1 / (1 + u⁴ / 50)
    evidence    m = mean of ω φ(u) tᵀ over the batch, for φ(u) = [u, sines and cosines of u]
    multiplier  M = Λ + K m̄, and then Λ ← (1 − leak) (Λ + K m̄ / τ)
    gradient    ω φ′(u)ᵀ M t, less the row's own part of M and less its regression on given

The gradient is in units of the task's, and its root mean square is the *push*. Two bounds scale it
down: on the push, and on the *work* ⟨M, m̄⟩, which stays large if the model does not give way.

Nothing is differentiated but φ, so noise and inflation earn the model nothing. The trust keeps
mislabelled rows from setting the push. The gain K makes ‖K m̄‖² = a² + b²‖Λ‖²: a push grows
exponentially while the evidence keeps its direction, and noise cannot make it large.

Matrices have a column for each row of the batch, which suits narrow features. The state changes
in place and no value is read back, so that a CUDA graph can replay the step.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from circe_torch.kernels import Kernel, Linear
from circe_torch.losses.probes import ProbeRows, Probes
from circe_torch.losses.standardiser import TRUSTED_SHARE, Standardiser
from circe_torch.sampling import fixed_normals
from circe_torch.state import record

MAX_PUSH = 20.0
"""Times the task's gradient. A shortcut with a tenth of the honest inputs' error needs about 9."""

_MAX_WORK = 0.5  # ⟨M, m̄⟩, beside the task's gradient times the features' spread
_LEAST_STEP, _GROWTH = 1.35, 0.85  # a and b
_NOISY_ROWS = 40  # both shrink by √(n / (n + this)), as the batch's own noise grows
_MAX_GAIN, _TIGHT_GAIN = 300.0, 1.2
_ROWS_PER_GAIN, _AMPLE_ROWS = 4000, 30_000
_WIDTH_POWER = 0.3  # a wide layer has more ways to hide a dependence than to remove it
_EVIDENCE_ROWS, _EVIDENCE_STEPS = 1300, 16  # m̄ spans the shorter; a longer lag would oscillate
_POWER_STEPS = 20
_INTEGRAL_STEPS, _INTEGRAL_ROWS = 30, 80  # τ is the sum of the two
_MEMORY_STEPS = 600
_CURVED_MEMORY_STEPS = 60
_CHANCE = 2.0  # over the training rows, a further leak: a few rows show dependence by chance
_UNWINDING = 0.3  # Λ shrinks by this power of whatever factor the bounds take from the push

_CENTRING_ROWS = 64  # a smaller batch tells too little of that function to remove it
_CURVED_COLUMNS = 4  # of wider features only the linear moments are kept
_FREQUENCIES, _AMPLITUDE = (0.85, 1.7), 0.6
_LANDMARKS = 16
_METER_ROWS, _METER_STEPS = 2048, 16  # the dependence is read over the longer

PullBack = Callable[[Tensor], Tensor]


@record
class Waves:
    """φ(u) = [u, α (sin(f u + phase) − its mean for a normal u), ...], each of shape (H, 1, 1)."""

    frequencies: Tensor
    phases: Tensor
    means: Tensor

    @staticmethod
    def of(like: Tensor) -> "Waves":
        frequencies = like.new_tensor(_FREQUENCIES).repeat_interleave(2)[:, None, None]
        phases = like.new_tensor([0, math.pi / 2] * len(_FREQUENCIES))[:, None, None]
        means = phases.sin() * (-frequencies.square() / 2).exp()
        return Waves(frequencies, phases, -_AMPLITUDE * means)

    def __call__(self, u: Tensor) -> tuple[Tensor, PullBack]:
        angles = torch.addcmul(self.phases, self.frequencies, u)
        curves = torch.add(self.means, angles.sin(), alpha=_AMPLITUDE).flatten(0, 1)
        slopes = angles.cos_().mul_(self.frequencies)

        def pull_back(pull: Tensor) -> Tensor:
            curved = slopes.mul_(pull[len(u) :].view_as(slopes)).sum(0)
            return torch.add(pull[: len(u)], curved, alpha=_AMPLITUDE)

        return torch.cat([u, curves]), pull_back


class Setting(NamedTuple):
    """What a step needs to know of the penalty.

    Attributes:
        kernel: The user's, whose features replace the waves in φ.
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
    """What `AutoWeight` remembers of a layer of d columns, for F features φ and P probes.

    Attributes:
        landmarks: The points at which a user's kernel is evaluated.
        evidence: (F, P) m̄.
        power: The running mean of ‖m̄‖².
        multiplier: (F, P) Λ.
        push: Of the last step.
        limit: The share of it that the bounds let through.
    """

    waves: Waves | None
    landmarks: Tensor | None
    standardiser: Standardiser
    meter: Meter
    evidence: Tensor
    power: Tensor
    multiplier: Tensor
    push: Tensor
    limit: Tensor

    @staticmethod
    def start(x: Tensor, probes: Probes, kernel: Kernel | None) -> "Multiplier":
        """The state before any evidence, for (n, d) features."""
        width, zeros = x.shape[1], x.new_zeros
        waves = Waves.of(x) if kernel is None and width <= _CURVED_COLUMNS else None
        linear = kernel is None or isinstance(kernel, Linear)
        landmarks = None if linear else fixed_normals(_LANDMARKS, width, x)
        count = width * (1 + 2 * len(_FREQUENCIES)) if waves else width + _LANDMARKS * (not linear)
        shape = count, len(probes.variances)
        return Multiplier(
            waves,
            landmarks,
            Standardiser.start(x, probes.terms),
            Meter(zeros(shape), zeros(count), zeros(()), zeros(())),
            evidence=zeros(shape),
            power=zeros(()),
            multiplier=zeros(shape),
            push=zeros(()),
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
        """Take in (n, d) features, and return their (n, d) gradient in units of the task's."""
        n, t = len(x), batch.probes
        count, variances = n * setting.known_share, setting.probes.variances.to(x.dtype)
        u, trust = self.standardiser(x.T, batch, count)
        unexplained = self.standardiser.unexplained()
        per_known_row = self.standardiser.known_share().reciprocal_()
        phi, pull_back = self._features(u, setting.kernel)
        self.meter.add(phi, batch, count)
        phi = self._trusted(phi, trust)

        rate = min(max(count / _EVIDENCE_ROWS, 1 / _EVIDENCE_STEPS), 1.0)
        row_weight = per_known_row * (rate / n)
        self.evidence.mul_(1 - rate).addcmul_(phi @ t.T, row_weight)
        gain = self._gain(variances, count).minimum(_ceiling(setting, unexplained, self.width))
        total = torch.addcmul(self.multiplier, gain, self.evidence)
        if setting.tolerance:
            allowed = gain * (setting.tolerance * TRUSTED_SHARE)
            kept = (1 - allowed / self._correlation(total, setting.probes)).clamp_min_(0)
            total, gain = total * kept.nan_to_num_(0), gain * kept

        # A row's own term in m̄ would pull it towards the regression, which favours the shortcut.
        own = t.square().sum(0).mul_(gain * row_weight)
        gradient = pull_back(torch.addcmul(total @ t, phi, own, value=-1)).mul_(trust)
        # What is a function of `given` in the gradient is only noise, to a mean and slope at that.
        fitted = (gradient @ batch.basis.T).div_(batch.basis_mass + _CENTRING_ROWS)
        gradient.addmm_(fitted, batch.basis, alpha=-1).mul_(per_known_row)

        self._bound(gradient, total, variances, unexplained)
        self._integrate(total, count, setting)
        return gradient.T

    def dependence(self, probes: Probes) -> Tensor:
        """The multiple correlation of φ(u) with the probes in recent batches, less chance."""
        meter = self.meter
        chance = probes.rank * meter.squared_weights / meter.weights.square()
        correlation = self._correlation(meter.moments / meter.weights, probes)
        return (correlation.square() - chance).clamp(0, 1).sqrt().nan_to_num(0)

    def _features(self, u: Tensor, kernel: Kernel | None) -> tuple[Tensor, PullBack]:
        """The (F, n) features φ(u), and a function that multiplies by φ′(u)ᵀ."""
        if self.waves is not None:
            return self.waves(u)
        if self.landmarks is None or kernel is None:
            return u, lambda pull: pull
        fitted, landmarks = kernel.fit(self.landmarks), self.landmarks
        means = fitted.gram(landmarks, landmarks).mean(1, keepdim=True)
        curves, vjp = torch.func.vjp(lambda v: fitted.gram(landmarks, v.T) - means, u)[:2]
        return torch.cat([u, curves]), lambda pull: pull[: len(u)] + vjp(pull[len(u) :])[0]

    def _trusted(self, phi: Tensor, trust: Tensor) -> Tensor:
        """Each feature times the trust in its column; a kernel's, times the row's mean trust."""
        if self.landmarks is not None:
            return phi * torch.cat([trust, trust.mean(0).expand(len(self.landmarks), -1)])
        return (phi.view(-1, *trust.shape) * trust).flatten(0, 1)

    def _gain(self, variances: Tensor, count: float) -> Tensor:
        """K. A sudden rise of m̄ counts at once, so that it cannot meet an old, high gain."""
        power = (self.evidence.square() @ variances).sum()
        torch.maximum(self.power.lerp_(power, 1 / _POWER_STEPS), power.div_(2), out=self.power)
        wanted = (self.multiplier.square() @ variances).sum().mul_(_GROWTH**2)
        wanted.add_(self.width * _LEAST_STEP**2).mul_(count / (count + _NOISY_ROWS))
        return wanted.div_(self.power).sqrt_().clamp_max_(_MAX_GAIN)

    def _bound(
        self, gradient: Tensor, total: Tensor, variances: Tensor, unexplained: Tensor
    ) -> None:
        """Scale ``gradient`` down if the work, the push expected of M or its own is too large."""
        work = (total * self.evidence).sum().mul_(unexplained).div_(self.width * _MAX_WORK)
        expected = (total.square() @ variances).sum().div_(self.width * MAX_PUSH**2).sqrt_()
        torch.reciprocal(torch.maximum(work, expected).clamp_min_(1), out=self.limit)
        push = torch.linalg.vector_norm(gradient).div_(math.sqrt(gradient.numel()))
        factor = (MAX_PUSH / push).minimum(self.limit)
        torch.mul(push, factor, out=self.push)
        gradient *= factor

    def _integrate(self, total: Tensor, count: float, setting: Setting) -> None:
        leak = 1 / _MEMORY_STEPS + min(_CHANCE / setting.training_rows, 0.5)
        self.multiplier.lerp_(total, 1 / (_INTEGRAL_STEPS + _INTEGRAL_ROWS / count))
        self.multiplier.mul_(self.limit.pow(_UNWINDING).mul_(1 - leak))
        # A large multiplier on a sine makes the loss far from convex. A classifier's bounded
        # gradient withstands that, but a regression's grows with the error, and the push with it.
        if not setting.probes.has_classes:
            self.multiplier[self.width :].mul_(1 - 1 / _CURVED_MEMORY_STEPS)

    def _correlation(self, moments: Tensor, probes: Probes) -> Tensor:
        """Of (F, P) moments: the root mean square over columns, for the strongest kind of φ."""
        explained = (moments @ probes.whitener.to(moments.dtype)).square().sum(1)
        shares = (explained * self.meter.weights / self.meter.squares).nan_to_num_(0, 0, 0)
        if self.landmarks is not None:
            return shares[: self.width].mean().maximum(shares[self.width :].mean()).sqrt()
        return shares.view(-1, self.width).mean(1).max().sqrt()


def _ceiling(setting: Setting, unexplained: Tensor, width: int) -> Tensor:
    """The largest gain, (1.2 / (1 − ρ²)² + N / (4000 v³)) / d^0.3.

    A small dependence is worth a large push only if a tight shortcut magnifies it, which ρ, the
    nuisance's correlation with ``given``, tells; or if N training rows show that it is real.
    """
    by_rows = min(setting.training_rows, _AMPLE_ROWS) / _ROWS_PER_GAIN
    by_shortcut = _TIGHT_GAIN / (1 - setting.probes.squared_correlation) ** 2
    return unexplained.pow(-3).mul_(by_rows).add_(by_shortcut).div_(width**_WIDTH_POWER)
