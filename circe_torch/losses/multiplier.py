"""One step of the method of multipliers for the constraint E[φ(u) tᵀ] = 0, on one layer.

For features x and probes t, with bars for running means:

    u = (x − regression of x on given) / its spread      ω = 1 / (1 + u⁴ / 50)
    m = mean of ω φ(u) tᵀ over the batch                 φ(u) = [u, sines and cosines of u]
    M = Λ + K m̄                                          Λ ← (1 − leak) (Λ + K m̄ / τ)
    push on a row = ω φ′(u)ᵀ M t                         in units of the task's gradient

Nothing is differentiated but φ, so noise and inflation earn the model nothing. The trust ω keeps
mislabelled rows from setting the push. The gain K makes ‖K m̄‖² = a² + b²‖Λ‖²: a push grows
exponentially while the evidence keeps its direction, and noise cannot make it large. But K stays
below (1.2 / (1 − ρ²)² + N / (4000 v³)) / d^0.3, for the nuisance's correlation ρ with ``given``,
N training rows, and the share v of the d columns' spread that is left in u. A small dependence is
worth a large push only if a tight shortcut magnifies it, or many rows show that it is real.

Matrices have a column for each row of the batch, which suits narrow features. The state changes
in place and no value is read back, so that a CUDA graph can replay the step.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from circe_torch.kernels import Kernel, Linear
from circe_torch.losses.probes import ProbeRows, Probes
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
_CURVED_MEMORY_STEPS = 60  # a large multiplier on a sine would make the loss far from convex
_CHANCE = 2.0  # over the training rows, a further leak: a few rows show dependence by chance
_UNWINDING = 0.3  # Λ shrinks by this power of whatever factor the bounds take from the push

_CENTRING_ROWS = 64  # a smaller batch tells too little of that function to remove it
_TRUST = 50.0
_TRUSTED_SHARE = 0.83  # E[ω u²] for a normal u
_SPREAD_ROWS, _ROWS_PER_TERM = 64, 8
_LEAST_SPREAD = 0.03  # of the mean column's, so that a nearly dead unit is not magnified
_CURVED_COLUMNS = 4  # of wider features only the linear moments are kept
_FREQUENCIES, _AMPLITUDE = (0.85, 1.7), 0.6
_LANDMARKS = 16
_READING_ROWS, _READING_STEPS = 2048, 16  # the dependence is read over the longer
_LEAST_SHARE = 1e-3
_TINY = 1e-30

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


@record
class Multiplier:
    """What `AutoWeight` remembers of a layer of d columns, for F features φ and P probes.

    Attributes:
        coefficients: (d, q) of the regression on ``given``.
        basis_mass: (q,) the recent sum of each basis function's square.
        spreads: (3, d) running means of |x − regression|, x and |x − its mean|.
        counts: Decaying sums: of the known rows and all rows for those means, and of the known
            rows' weights and squared weights for the reading.
        evidence: (F, P) m̄.
        power: The running mean of ‖m̄‖².
        multiplier: (F, P) Λ.
        moments: (F, P) a slower sum of φ(u) tᵀ with no trust, to read the dependence from.
        squares: (F,) the same of φ(u)².
        push: The size of the last push.
        limit: The share of it that the bounds let through.
    """

    waves: Waves | None
    landmarks: Tensor | None
    coefficients: Tensor
    basis_mass: Tensor
    spreads: Tensor
    counts: Tensor
    evidence: Tensor
    power: Tensor
    multiplier: Tensor
    moments: Tensor
    squares: Tensor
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
        shape, terms = (count, len(probes.variances)), probes.terms
        return Multiplier(
            waves,
            landmarks,
            coefficients=zeros(width, terms),
            basis_mass=zeros(terms),
            spreads=zeros(3, width),
            counts=zeros(4),
            evidence=zeros(shape),
            power=zeros(()),
            multiplier=zeros(shape),
            moments=zeros(shape),
            squares=zeros(count),
            push=zeros(()),
            limit=x.new_ones(()),
        )

    def suits(self, probes: Probes) -> bool:
        """Whether the shapes still agree: the penalty may have been fitted again on its own."""
        return (self.evidence.shape[1], len(self.basis_mass)) == (
            len(probes.variances),
            probes.terms,
        )

    def step(
        self,
        x: Tensor,
        rows: ProbeRows,
        probes: Probes,
        kernel: Kernel | None,
        tolerance: float,
        sizes: tuple[float, int],
    ) -> Tensor:
        """Take in (n, d) features, and return the (n, d) push, whose mean square is `push`².

        Args:
            sizes: The share of training rows with a known nuisance, and their number.
        """
        n, width = x.shape
        share, training_rows = sizes
        informative, t = n * share, rows.probes
        u, trust, unexplained, known_share = self._standardise(x.T, rows, informative)
        phi, pull_back = self._features(u, kernel)
        self._record(phi, rows, informative)
        trusted = self._trusted(phi, trust)

        rate = min(max(informative / _EVIDENCE_ROWS, 1 / _EVIDENCE_STEPS), 1.0)
        per_row = known_share.reciprocal_().mul_(rate / n)
        evidence = self.evidence.mul_(1 - rate).addcmul_(trusted @ t.T, per_row)
        variances = probes.variances.to(x.dtype)
        ceiling = _gain_ceiling(probes, training_rows, unexplained, width)
        gain = self._gain(variances, width, informative).minimum(ceiling)
        total = torch.addcmul(self.multiplier, gain, evidence)
        if tolerance:
            kept = 1 - gain * (tolerance * _TRUSTED_SHARE) / self._correlation(total, probes)
            total *= kept.clamp_min_(0).nan_to_num_(0)
            own_gain = gain * kept
        else:
            own_gain = gain

        # A row's own term in m̄ would pull it towards the regression, which favours the shortcut.
        own = t.square().sum(0).mul_(own_gain * per_row)
        push = pull_back(torch.addcmul(total @ t, trusted, own, value=-1)).mul_(trust)
        # What is a function of `given` in the push is only noise, to a mean and slope at that.
        mass = rows.basis.square().sum(1).add_(_CENTRING_ROWS)
        push.addmm_((push @ rows.basis.T).div_(mass), rows.basis, alpha=-1)
        push *= per_row.mul_(n / rate)
        size = torch.linalg.vector_norm(push).div_(math.sqrt(n * width))

        work = (total * evidence).sum().mul_(unexplained).div_(width * _MAX_WORK)
        usual = (total.square() @ variances).sum().div_(width * MAX_PUSH**2).sqrt_()
        limit = torch.maximum(work, usual).clamp_min_(1).reciprocal_()
        factor = (MAX_PUSH / size).minimum(limit)
        self.limit.copy_(limit)
        torch.mul(size, factor, out=self.push)

        leak = 1 / _MEMORY_STEPS + min(_CHANCE / training_rows, 0.5)
        self.multiplier.lerp_(total, 1 / (_INTEGRAL_STEPS + _INTEGRAL_ROWS / informative))
        self.multiplier.mul_(limit.pow_(_UNWINDING).mul_(1 - leak))
        self.multiplier[width:].mul_(1 - 1 / _CURVED_MEMORY_STEPS)
        return push.mul_(factor).T

    def dependence(self, probes: Probes) -> Tensor:
        """The multiple correlation of φ(u) with the probes in recent batches, less chance."""
        _, _, rows, squared_weights = self.counts
        chance = probes.rank * squared_weights / rows.square()
        correlation = self._correlation(self.moments / rows, probes)
        return (correlation.square() - chance).clamp(0, 1).sqrt().nan_to_num(0)

    def _standardise(
        self, x: Tensor, rows: ProbeRows, informative: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """u and ω, the share of x's spread that is left in u, and the share of known rows."""
        n, basis = x.shape[1], rows.basis
        residuals = torch.addmm(x * rows.known, self.coefficients, basis, alpha=-1)
        known, counts = (
            rows.known.sum(),
            self.counts[:2].mul_(math.exp(-informative / _SPREAD_ROWS)),
        )
        counts[0].add_(known)
        counts[1].add_(n)
        spread, centre, whole = self.spreads
        seen = counts[0].clamp_min(_TINY)
        spread.addcdiv_(residuals.abs().sum(1).addcmul_(spread, known, value=-1), seen)
        weight = n / counts[1]
        centre.lerp_(x.mean(1), weight)
        whole.lerp_((x - centre[:, None]).abs_().mean(1), weight)

        mean = spread.mean()
        # For a normal variable the standard deviation is 1.25 mean absolute deviations.
        scale = torch.add(spread, mean, alpha=_LEAST_SPREAD).mul_(1.25).clamp_min_(_TINY)
        u = residuals / scale[:, None]
        trust = u.square().square_().add_(_TRUST).reciprocal_().mul_(_TRUST)

        decay = math.exp(-informative / (_ROWS_PER_TERM * len(basis)))
        mass = self.basis_mass.mul_(decay).add_(basis.square().sum(1))
        self.coefficients.addcdiv_(residuals.mul_(trust) @ basis.T, mass + 1)
        unexplained = mean.div_(whole.mean().clamp_min_(_TINY)).clamp_max_(1)
        return u, trust, unexplained, (seen / counts[1]).clamp_min_(_LEAST_SHARE)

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

    def _record(self, phi: Tensor, rows: ProbeRows, informative: float) -> None:
        decay = 1 - min(informative / _READING_ROWS, 1 / _READING_STEPS)
        self.moments.addmm_(phi, rows.probes.T, beta=decay)
        self.squares.addmv_(phi.square(), rows.known, beta=decay)
        known = rows.known.sum()
        self.counts[2].mul_(decay).add_(known)
        self.counts[3].mul_(decay**2).add_(known)

    def _gain(self, variances: Tensor, width: int, informative: float) -> Tensor:
        """K. A sudden rise of m̄ counts at once, so that it cannot meet an old, high gain."""
        power = (self.evidence.square() @ variances).sum()
        torch.maximum(self.power.lerp_(power, 1 / _POWER_STEPS), power.div_(2), out=self.power)
        wanted = (self.multiplier.square() @ variances).sum().mul_(_GROWTH**2)
        wanted.add_(width * _LEAST_STEP**2).mul_(informative / (informative + _NOISY_ROWS))
        return wanted.div_(self.power).sqrt_().clamp_max_(_MAX_GAIN)

    def _correlation(self, moments: Tensor, probes: Probes) -> Tensor:
        """Of (F, P) moments: the root mean square over columns, for the strongest kind of φ."""
        width = len(self.coefficients)
        explained = (moments @ probes.whitener.to(moments.dtype)).square().sum(1)
        shares = (explained * self.counts[2] / self.squares).nan_to_num_(0, 0, 0)
        if self.landmarks is not None:
            return shares[:width].mean().maximum(shares[width:].mean()).sqrt()
        return shares.view(-1, width).mean(1).max().sqrt()


def _gain_ceiling(probes: Probes, training_rows: int, unexplained: Tensor, width: int) -> Tensor:
    ample = min(training_rows, _AMPLE_ROWS) / _ROWS_PER_GAIN
    tight = _TIGHT_GAIN / (1 - probes.squared_correlation) ** 2
    return unexplained.pow(-3).mul_(ample).add_(tight).div_(width**_WIDTH_POWER)
