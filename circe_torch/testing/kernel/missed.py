"""How much of a regression's residuals may be signal that it missed.

No data can settle this, since a function that is rough enough looks like noise (Shah and Peters,
arXiv 1804.07203). The constants here were set on generated problems whose true means are known.
"""

import torch
from torch import Tensor

from circe_torch.embedding.regression_kernel import RegressionKernel
from circe_torch.embedding.ridge import hat_root, left_out
from circe_torch.embedding.smoother import Smoother
from circe_torch.inputs import class_codes
from circe_torch.sampling import fixed_normals, spread_rows
from circe_torch.testing.kernel.split import one_of_each

SIMPLE_FIT, MAX_MARGIN = 50, 12
"""Up to 50 degrees of freedom, a fit misses no more than its kernel expects. An intricate one is
also intricate in ways that the kernel does not foresee, and misses up to 12 times as much."""

HIDDEN_RATIO, MAX_HIDDEN = 1.5, 0.5
"""Curves too thinly spread to be fitted may hold 1.5 times the variance of those that were found,
up to half of the noise's."""

FEWEST_ROWS, MOST_ROWS = 500, 40_000
"""Neighbours are compared among so many rows. Of fewer, tuning has itself seen nearly all."""

NEIGHBOURS, NEIGHBOUR_COLUMNS = 3, 6
"""In more columns, no two rows are near."""

CHANCE, NEIGHBOUR_MARGIN = 2.0, 2.5
"""Two standard errors may be chance. Neighbours lie apart, and share only part of the signal."""

LINE_ROWS = 4000
"""Enough to compare two errors on the same rows."""


def missed_share(
    kernel: RegressionKernel,
    smoother: Smoother,
    given: Tensor,
    outputs: Tensor,
    groups: Tensor | None,
) -> float:
    """A bound on E‖δ‖² / E‖r‖², for the residuals r of ``outputs`` and the signal δ in them.

    It is the larger of what the kernel expects, with what could hide from it, and what
    neighbouring residuals show. The arguments hold the smoother's fitting rows first.
    """
    ratio = _expected(smoother) + _hidden(kernel, smoother, given, outputs)
    return max(ratio / (1 + ratio), _shown(kernel, smoother, given, outputs, groups))


def _expected(smoother: Smoother) -> float:
    """margin · tr(QKQ) / tr(Q²): what Q leaves of a draw from the kernel K, over its noise.

    The margin is (degrees of freedom / 50)³, kept between 1 and 12.
    """
    margin = min(max((smoother.freedom / SIMPLE_FIT) ** 3, 1), MAX_MARGIN)
    return margin * smoother.missed / smoother.variance[: smoother.fitting].sum().item()


def _hidden(kernel: RegressionKernel, smoother: Smoother, given: Tensor, outputs: Tensor) -> float:
    """(M / (M + n))² · min(1.5 · found, 0.5), as n rows cannot fit the M terms of a wide cubic.

    ``found`` is the leave-one-out error of a straight line over that of the smoother, less 1.
    """
    rows = spread_rows(smoother.fitting, LINE_ROWS)
    x = kernel.design(given[rows]).linear[:, : kernel.design.columns]
    x, y = x - x.mean(0), outputs[rows] - outputs[rows].mean(0)
    gram = x.T @ x
    # The number of columns, where those that move together count as one.
    d = (gram.trace().square() / gram.square().sum()).nan_to_num(0).item()
    terms = (d + 1) * (d + 2) * (d + 3) / 6
    reach = (terms / (terms + smoother.fitting)) ** 2
    if MAX_HIDDEN * reach < 0.05 / smoother.fitting**0.5:  # far below the statistic's noise
        return 0.0
    basis = hat_root(x, 1.0)
    line = _leave_one_out(y - basis @ (basis.T @ y), basis.square().sum(1) + 1 / len(x))
    curve = _leave_one_out(smoother.residual(outputs)[rows], smoother.leverage[rows])
    return reach * min(HIDDEN_RATIO * max(line / curve - 1, 0), MAX_HIDDEN)


def _leave_one_out(residual: Tensor, leverage: Tensor) -> float:
    return max(left_out(residual, leverage[:, None]).square().mean().item(), 1e-30)


def _shown(
    kernel: RegressionKernel,
    smoother: Smoother,
    given: Tensor,
    outputs: Tensor,
    groups: Tensor | None,
) -> float:
    """2.5 times the correlation of neighbouring residuals, beyond that of pure noise and chance.

    The kernel was tuned on a few hundred rows. This sees what is too fine to show among those.
    """
    rows = torch.arange(smoother.fitting, device=given.device)
    if groups is not None:  # the rows of a group are alike anyway
        rows = one_of_each(groups[rows, None].to(given))
    if len(rows) < FEWEST_ROWS:
        return 0.0
    rows = rows[spread_rows(len(rows), MOST_ROWS)]
    neighbours = _neighbours(kernel, given[rows])

    def likeness(values: Tensor) -> Tensor:
        residual = smoother.residual(values)[rows]
        products = sum((residual * residual[others]).sum(1) for others in neighbours.T)
        return products / (NEIGHBOURS * residual.square().sum(1).mean().clamp_min(1e-30))

    excess = likeness(outputs) - likeness(fixed_normals(len(given), 8, given))
    error = excess.std() * (2 / len(rows)) ** 0.5  # most pairs are found from both ends
    return (NEIGHBOUR_MARGIN * (excess.mean() - CHANCE * error)).clamp(0, 1).item()


def _neighbours(kernel: RegressionKernel, given: Tensor) -> Tensor:
    """Each row's nearest rows of the same labels, in the columns that matter most."""
    from scipy.spatial import KDTree

    u, columns = kernel.design(given), kernel.design.columns
    relevance = kernel.smooth * kernel.precisions[:columns] + kernel.additive[:columns]
    chosen = relevance.topk(min(columns, NEIGHBOUR_COLUMNS)).indices
    points = torch.cat([u.smooth[:, chosen], 10 * class_codes(u.labels)[:, None]], 1)
    # Without the jitter, all the rows of a tie would pick the same few neighbours.
    array = (points + 1e-6 * fixed_normals(len(points), points.shape[1], points)).cpu().numpy()
    found = KDTree(array).query(array, NEIGHBOURS + 1, eps=1.0)[1]
    return torch.as_tensor(found[:, 1:], device=given.device)
