"""Confidence limits for each group's rate, and for the difference between every two groups.

Rows may have weights, and the rows of one subject may be dependent in any way. Subjects are
independent. A `level` is the chance that one limit fails.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circe_torch.testing.gaps.grouping import Grouping


class Differences(NamedTuple):
    """For G groups, (G, G) arrays: group g's rate less group h's, and its two margins."""

    estimate: np.ndarray
    below: np.ndarray
    above: np.ndarray


class Units:
    """The independent units of a grouping: each subject's rows within one group."""

    def __init__(self, grouping: Grouping, subjects: np.ndarray | None) -> None:
        self.grouping = grouping
        self._of_row, self._subject, self.group = None, None, grouping.codes
        if subjects is not None:
            keys, self._of_row = np.unique(
                subjects * len(grouping) + grouping.codes, return_inverse=True
            )
            subject, self.group = np.divmod(keys, len(grouping))
            if (np.diff(subject) == 0).any():  # else no subject has rows in two groups
                self._subject = subject

    def add_rows(self, values: np.ndarray) -> np.ndarray:
        """From a value for each row to the sum for each unit."""
        return values if self._of_row is None else np.bincount(self._of_row, values)

    def add_units(self, values: np.ndarray) -> np.ndarray:
        """From a value for each unit to the sum for each group."""
        return np.bincount(self.group, values, len(self.grouping))

    def shared(self, values: np.ndarray, chosen: np.ndarray) -> np.ndarray | float:
        """Σ_s value(s, g) · value(s, h) over subjects s, for each pair of the chosen groups."""
        if self._subject is None:
            return 0.0
        from scipy.sparse import csc_array

        matrix = csc_array((values, (self._subject, self.group)))[:, chosen]
        return (matrix.T @ matrix).toarray()


@dataclass(frozen=True, eq=False)
class Shares:
    """Each group's weighted share of hits, p = Σ s_u / Σ w_u over its units u.

    Attributes:
        weights: w_u, each unit's weight among the rows that the rate is about.
        hits: s_u, the weight of its hits.
    """

    units: Units
    weights: np.ndarray
    hits: np.ndarray

    @cached_property
    def total(self) -> np.ndarray:
        return self.units.add_units(self.weights)

    @cached_property
    def subjects(self) -> np.ndarray:
        """How many equal, independent units each share is worth: Kish's (Σ w_u)² / Σ w_u²."""
        return np.nan_to_num(divide(self.total**2, self._moments[0])).round(6)

    @cached_property
    def estimate(self) -> np.ndarray:
        """NaN for a group without such rows."""
        return divide(self.units.add_units(self.hits), self.total)

    def limits(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Clopper and Pearson's limits, extended to weights and subjects; (0, 1) without rows.

        For the upper limit, add one unseen unit of hits alone, as heavy as the group's
        heaviest; for the lower limit, one of misses. With m the share after that, and
        v = Σ (s_u − m w_u)² / (Σ w_u)² its variance, the limit is a quantile of
        Beta(m ν, (1 − m) ν), where ν = m (1 − m) / v. For k hits in n plain rows that is exactly
        Beta(k + 1, n − k) above and Beta(k, n − k + 1) below. The unseen unit keeps the limits
        wide where hits are too few to show how alike a subject's rows are, and where a few heavy
        units agree by chance.
        """
        most_misses = self._upper_limit(1 - self.estimate, -1, level)
        return 1 - most_misses, self._upper_limit(self.estimate, 1, level)

    def differences(self, chosen: np.ndarray, low_level: float, high_level: float) -> Differences:
        """p_g − p_h for the chosen groups, with margins from each group's own limits.

        The margin above is √(a² + b² − 2 r a b), where a reaches from p_g to its upper limit and b
        from p_h to its lower one (Newcombe's method); the margin below mirrors it. r is the
        correlation that shared subjects cause, where it widens the margin. A group without rows
        could have any rate.
        """
        share = np.nan_to_num(self.estimate, nan=0.5)[chosen]
        scale = np.sqrt(self._moments[2])
        standard = np.nan_to_num(divide(self._residuals, scale[self.units.group]))
        correlation = np.minimum(self.units.shared(standard, chosen), 0)

        def margin(level: float) -> np.ndarray:
            lower, upper = self.limits(level)
            a, b = (upper[chosen] - share)[:, None], share - lower[chosen]
            return np.sqrt(a**2 + b**2 - 2 * correlation * a * b)

        return Differences(share[:, None] - share, margin(low_level).T, margin(high_level))

    @cached_property
    def _heaviest(self) -> np.ndarray:
        heaviest = np.zeros(len(self.total))
        np.maximum.at(heaviest, self.units.group, self.weights)
        return heaviest

    @cached_property
    def _residuals(self) -> np.ndarray:
        return self.hits - np.nan_to_num(self.estimate)[self.units.group] * self.weights

    @cached_property
    def _moments(self) -> list[np.ndarray]:
        """Each group's Σ w², Σ w e and Σ e², with e_u = s_u − p w_u."""
        w, e = self.weights, self._residuals
        return [self.units.add_units(product) for product in (w * w, w * e, e * e)]

    def _upper_limit(self, share: np.ndarray, sign: int, level: float) -> np.ndarray:
        """Of the share of hits, or with `sign` −1 of misses."""
        from scipy.special import betaincinv

        ww, we, ee = self._moments
        unseen = self._heaviest
        shift = divide(unseen * (1 - share), self.total + unseen)
        mean = share + shift
        squares = ee - 2 * shift * sign * we + shift**2 * ww + (unseen * (1 - mean)) ** 2
        size = divide(mean * (1 - mean) * (self.total + unseen) ** 2, squares)
        return np.nan_to_num(betaincinv(mean * size, (1 - mean) * size, 1 - level), nan=1.0)


class Curves:
    """Each group's share R_g(t) of scores at or above t, for every threshold t at once."""

    def __init__(self, units: Units, weights: np.ndarray, scores: np.ndarray, order: np.ndarray):
        """`weights` and `scores` are (n,), and `order` sorts the rows by falling score."""
        codes, order = units.grouping.codes, order[weights[order] > 0]
        shares = np.nan_to_num(divide(weights, np.bincount(codes, weights)[codes]))
        self._units, self._unit_shares = units, units.add_rows(shares)
        self._codes, self._shares, self._scores = codes[order], shares[order], scores[order]
        self._last_tie = np.searchsorted(-self._scores, -self._scores, side="right") - 1

    def differences(self, chosen: np.ndarray, low_level: float, high_level: float) -> Differences:
        """D = max_t R_g(t) − R_h(t), the one-sided Kolmogorov–Smirnov distance, with margins.

        With c_sg the share of group g's weight that subject s has, no R_g(t) − R_h(t) has a
        variance above V / 4, where V = Σ_s (c_sg + c_sh)²; for plain rows V = 1/n_g + 1/n_h. The
        margin below must hold at every threshold, and is Smirnov's √(V log(1 / level) / 2). The
        margin above need hold only at the truly worst one, and is the normal quantile of V / 4.
        """
        from scipy.special import ndtri

        # The maximum is reached at a score of group g, so each row is tried for its own group.
        by_group = np.argsort(self._codes, kind="stable")
        present, starts = np.unique(self._codes[by_group], return_index=True)
        counts, ends = np.diff(starts, append=len(by_group)), self._last_tie[by_group]
        climbed = self._shares[by_group].cumsum()
        own = climbed - np.repeat(np.arange(len(present)), counts)  # each group's shares add to 1
        distance = np.zeros((len(self._units.grouping), len(chosen)))
        for place, other in enumerate(chosen):
            distance[present, place] = np.maximum.reduceat(own - self._climb(other)[ends], starts)

        squares = self._units.add_units(self._unit_shares**2)[chosen]
        squares[squares == 0] = np.inf
        spread = np.sqrt(
            squares[:, None] + squares + 2 * self._units.shared(self._unit_shares, chosen)
        )
        below, above = np.sqrt(np.log(1 / low_level) / 2), -ndtri(high_level) / 2
        return Differences(distance[chosen].clip(0, 1), below * spread, above * spread)

    def worst_threshold(self, higher: int, lower: int) -> float:
        """The threshold at which the first group's share exceeds the second's most."""
        lead = (self._climb(higher) - self._climb(lower))[self._last_tie]
        return float(self._scores[lead.argmax()])

    def _climb(self, group: int) -> np.ndarray:
        return np.cumsum(self._shares * (self._codes == group))


def matching_weights(codes: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Weights, (n,), under which every group has the distribution of `values` that all rows have.

    Within a stratum one group may still lie higher than another, and a fair model would then show
    a gap. So each row stands for all the rows whose value is nearer to its own than to any other
    of its group (direct standardisation by nearest neighbour). Where a group has no rows, one of
    them gets a large weight, and the interval widens.
    """
    rows = np.flatnonzero(weights)
    rows = rows[np.argsort(values[rows])]
    pooled, mass = values[rows], np.concatenate([[0], weights[rows].cumsum()])
    rows = rows[np.argsort(codes[rows], kind="stable")]
    matched = np.zeros(len(weights))
    for own in np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1):
        points, point = np.unique(values[own], return_inverse=True)
        borders = np.searchsorted(pooled, (points[1:] + points[:-1]) / 2)
        covered = np.diff(mass[borders], prepend=0, append=mass[-1])
        matched[own] = weights[own] * (covered / np.bincount(point, weights[own]))[point]
    return matched


def divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, in which 0 / 0 is NaN without a warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return top / bottom
