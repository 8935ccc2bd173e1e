"""The residual u = (x − its regression on ``given``) / its spread, and how far to trust each row.

A mislabelled row lies far out, and on the side of the other targets' features. So the regression
weighs rows by 1 / (1 + u⁴ / 50), and the share of its slope that this sets aside estimates the
share of wrong labels. As that rises from 1.2% to 3.2%, the *doubt* rises to 1, and

    trust       ω = 1 / (1 + doubt · u⁴ / 50)

Without doubt the outlying rows count too, or the model would keep the shortcut in them. All of
these are running means, so a batch may be as small as one row.
"""

import math

import torch
from torch import Tensor

from circe_torch.losses.probes import ProbeRows
from circe_torch.state import record

_OUTLYING = 50.0  # a weight of 0.76 at two standard deviations, and 0.16 at four
_SKEW, _SURELY_MISLABELLED = 0.012, 0.032  # skewed features alone set aside up to the first
_LEAST_DOUBT = 0.05
_FAINT_SLOPE = 0.1  # a regression that varies less, beside the spread, tells nothing of the labels
_DOUBT_ROWS, _DOUBT_STEPS = 2000, 20  # the doubt is read over the longer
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
        centre: (d,) of the regression.
        whole_spread: (d,) of |x − centre|.
        rows: (2,) decaying counts of the known rows and of all rows.
        slopes: (2,) what the weights set aside of the regression's slope, and the whole of it.
        doubt: That the labels are right, from 0 to 1.
    """

    coefficients: Tensor
    basis_mass: Tensor
    spread: Tensor
    centre: Tensor
    whole_spread: Tensor
    rows: Tensor
    slopes: Tensor
    doubt: Tensor

    @staticmethod
    def start(x: Tensor, terms: int) -> "Standardiser":
        """The state before any row, for (n, d) features."""
        width = x.shape[1]
        shapes = (width, terms), (terms,), (width,), (width,), (width,), (2,), (2,), ()
        return Standardiser(*(x.new_zeros(shape) for shape in shapes))

    def __call__(self, x: Tensor, batch: ProbeRows, count: float) -> tuple[Tensor, Tensor]:
        """u and ω for (d, n) features, of which about ``count`` rows are known."""
        n, basis, known = x.shape[1], batch.basis, batch.known.sum()
        fitted = self.coefficients @ basis
        residuals = (x * batch.known).sub_(fitted)
        known_rows, all_rows = self.rows.mul_(math.exp(-count / _SPREAD_ROWS))
        memory = known_rows.add_(known).clamp_min(_TINY)
        for mean, values in (self.spread, residuals.abs()), (self.centre, fitted):
            mean.addcdiv_(values.sum(1).addcmul_(mean, known, value=-1), memory)
        centre = self.centre[:, None]
        self.whole_spread.lerp_((x - centre).abs_().mean(1), n / all_rows.add_(n))

        scale = torch.add(self.spread, self.spread.mean(), alpha=_LEAST_SPREAD)
        scale = scale.mul_(_NORMAL_SPREAD).clamp_min_(_TINY)[:, None]
        u = residuals / scale
        distance = u.square().square_().div_(_OUTLYING)
        kept = residuals / (distance + 1)

        decay = math.exp(-count / (_ROWS_PER_TERM * len(basis)))
        mass = self.basis_mass.mul_(decay).add_(batch.basis_mass)
        self.coefficients.addcdiv_(kept @ basis.T, mass + 1)
        if len(basis) > 1:  # with nothing given there are no labels
            offsets = fitted.addcmul_(centre, batch.known, value=-1).div_(scale)
            self._weigh_labels(kept.sub_(residuals).div_(scale), offsets, count)
        return u, distance.mul_(self.doubt.clamp_min(_LEAST_DOUBT)).add_(1).reciprocal_()

    def unexplained(self) -> Tensor:
        """The share v of the features' spread that ``given`` does not explain."""
        return self.spread.mean().div_(self.whole_spread.mean().clamp_min_(_TINY)).clamp_max_(1)

    def known_share(self) -> Tensor:
        """The share of recent rows that had a known nuisance."""
        return (self.rows[0] / self.rows[1]).clamp_min_(_LEAST_SHARE)

    def _weigh_labels(self, set_aside: Tensor, offsets: Tensor, count: float) -> None:
        """Regress what was set aside on the regression's ``offsets`` from its centre."""
        sums = torch.stack([set_aside, offsets]).flatten(1) @ offsets.flatten()
        sums.nan_to_num_(0, 0, 0)  # they overflow if `given` fixes the features exactly
        self.slopes.lerp_(
            sums.div_(len(offsets) * count), min(count / _DOUBT_ROWS, 1 / _DOUBT_STEPS)
        )
        mislabelled = self.slopes[0] / (self.slopes[1] + _FAINT_SLOPE)
        mislabelled.sub_(_SKEW).div_(_SURELY_MISLABELLED - _SKEW)
        torch.clamp(mislabelled, 0, 1, out=self.doubt)
