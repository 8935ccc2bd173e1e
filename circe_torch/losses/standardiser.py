"""The residual u = (x − its regression on ``given``) / its spread, and the trust ω in it.

Both the regression and the spread are running means, so a batch may be as small as one row.
"""

import math

import torch
from torch import Tensor

from circe_torch.losses.probes import ProbeRows
from circe_torch.state import record

_TRUST = 50.0  # ω = 1 / (1 + u⁴ / this) is 0.76 at two standard deviations, and 0.16 at four
TRUSTED_SHARE = 0.83  # E[ω u²] for a normal u
_SPREAD_ROWS, _ROWS_PER_TERM = 64, 8  # short memories, since the model moves
_NORMAL_SPREAD = 1.25  # a normal variable's standard deviation, in mean absolute deviations
_LEAST_SPREAD = 0.03  # of the mean column's, so that a nearly dead unit is not magnified
_LEAST_SHARE = 1e-3
_TINY = 1e-30


@record
class Standardiser:
    """A running regression of d columns on q orthogonal functions of ``given``, and its spreads.

    Attributes:
        coefficients: (d, q).
        basis_mass: (q,) the recent sum of each function's square.
        spread: (d,) the running mean of |x − regression|.
        centre: (d,) of x.
        whole_spread: (d,) of |x − centre|.
        rows: (2,) decaying counts of the known rows and of all rows.
    """

    coefficients: Tensor
    basis_mass: Tensor
    spread: Tensor
    centre: Tensor
    whole_spread: Tensor
    rows: Tensor

    @staticmethod
    def start(x: Tensor, terms: int) -> "Standardiser":
        """The state before any row, for (n, d) features."""
        width, zeros = x.shape[1], x.new_zeros
        spread, centre, whole_spread = (zeros(width) for _ in range(3))
        return Standardiser(
            zeros(width, terms), zeros(terms), spread, centre, whole_spread, zeros(2)
        )

    def __call__(self, x: Tensor, batch: ProbeRows, count: float) -> tuple[Tensor, Tensor]:
        """u and ω for (d, n) features, of which about ``count`` rows are known."""
        n, basis, known = x.shape[1], batch.basis, batch.known.sum()
        residuals = torch.addmm(x * batch.known, self.coefficients, basis, alpha=-1)
        known_rows, all_rows = self.rows.mul_(math.exp(-count / _SPREAD_ROWS))
        excess = residuals.abs().sum(1).addcmul_(self.spread, known, value=-1)
        self.spread.addcdiv_(excess, known_rows.add_(known).clamp_min(_TINY))
        rate = n / all_rows.add_(n)
        self.centre.lerp_(x.mean(1), rate)
        self.whole_spread.lerp_((x - self.centre[:, None]).abs_().mean(1), rate)

        scale = torch.add(self.spread, self.spread.mean(), alpha=_LEAST_SPREAD)
        u = residuals / scale.mul_(_NORMAL_SPREAD).clamp_min_(_TINY)[:, None]
        trust = u.square().square_().add_(_TRUST).reciprocal_().mul_(_TRUST)

        decay = math.exp(-count / (_ROWS_PER_TERM * len(basis)))
        mass = self.basis_mass.mul_(decay).add_(batch.basis_mass)
        self.coefficients.addcdiv_(residuals.mul_(trust) @ basis.T, mass + 1)
        return u, trust

    def unexplained(self) -> Tensor:
        """The share v of the features' spread that ``given`` does not explain."""
        return self.spread.mean().div_(self.whole_spread.mean().clamp_min_(_TINY)).clamp_max_(1)

    def known_share(self) -> Tensor:
        """The share of recent rows that had a known nuisance."""
        return (self.rows[0] / self.rows[1]).clamp_min_(_LEAST_SHARE)
