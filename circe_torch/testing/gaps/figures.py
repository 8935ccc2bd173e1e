"""The measured figures, and what follows from them: the largest gap and the decision."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

from circe_torch.testing.gaps.bounds import divide
from circe_torch.testing.gaps.grouping import Grouping
from circe_torch.testing.gaps.rates import ACCURACY, Outcome

Decision = Literal["within", "exceeds", "undecided"]


@dataclass(frozen=True)
class Gap:
    """The largest gap in one rate between two groups of one attribute, or of one crossing.

    Attributes:
        estimate: NaN if no two groups have enough rows for this rate.
        groups: The two groups that give the estimate, the one with the higher rate first.
        clearest: Those that give `lower`. A wider gap between smaller groups may be less sure.
        least_certain: Those that give `upper`.
        threshold: Where the gap is largest, if all thresholds were tried.
        growth: How many times the rows would show the gap within the tolerance, and beyond it,
            if the rates stayed as they are.
    """

    rate: str
    attribute: str
    estimate: float = math.nan
    lower: float = 0.0
    upper: float = 1.0
    groups: tuple[str, str] | None = None
    clearest: tuple[str, str] | None = None
    least_certain: tuple[str, str] | None = None
    threshold: float | None = None
    growth: tuple[float, float] = field(default=(math.inf, math.inf), repr=False)


@dataclass(frozen=True, eq=False)
class Breakdown:
    """One rate in each of a grouping's G groups; every array has the shape (G,)."""

    grouping: Grouping
    rate: str
    compared: bool
    rows: np.ndarray
    weight: np.ndarray
    judged: np.ndarray
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def overall(self) -> float:
        """The rate of all groups together."""
        return float(np.average(np.nan_to_num(self.estimate), weights=self.weight))

    @property
    def spread(self) -> float:
        """The highest rate less the lowest, of the judged groups; NaN unless there are two."""
        return float(np.ptp(self.estimate[self.judged])) if self.judged.sum() > 1 else math.nan

    def columns(self) -> dict[str, Any]:
        """Its part of `Gaps.table`. Differences and ratios are against the largest group.

        Their margins combine the two groups' own in quadrature; for a ratio, on the log scale.
        """
        grouping, base = self.grouping, int(self.grouping.rows.argmax())
        others = np.arange(len(grouping)) != base

        def against_base(*points: np.ndarray) -> list[np.ndarray]:
            low, middle, high = points
            down, up = middle - low, high - middle
            margins = -np.hypot(down, up[base]), 0, np.hypot(up, down[base])
            return [middle - middle[base] + np.where(others, margin, 0) for margin in margins]

        points = self.lower, self.estimate, self.upper
        with np.errstate(divide="ignore", invalid="ignore"):
            difference = np.clip(against_base(*points), -1, 1)
            low, ratio, high = np.exp(against_base(*np.log(points)))
        # A rate of 0 has no logarithm, so there the limits themselves are divided.
        zero = (self.estimate == 0) | (self.estimate[base] == 0)
        low = np.where(zero, divide(self.lower, self.upper[base]), low)
        high = np.where(zero, divide(self.upper, self.lower[base]), high)
        return {
            "attribute": grouping.title,
            "group": grouping.names,
            "rate": self.rate,
            "rows": self.rows,
            "judged": self.judged,
            "estimate": self.estimate,
            "lower": self.lower,
            "upper": self.upper,
            "reference": grouping.names[base],
            "difference": difference[1],
            "difference_lower": difference[0],
            "difference_upper": difference[2],
            "ratio": ratio,
            "ratio_lower": low,
            "ratio_upper": high,
        }


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GapFigures:
    """The gaps between groups. Rates and gaps are fractions.

    Attributes:
        comparisons: The largest gap in each rate, for each attribute and each crossing.
        n: The number of rows.
        threshold: The one that was given; or, if `over_all_thresholds`, the worst one, at which
            the groups' rates are reported.
        selected: The decision that counts as selecting a row, if two were given.
        min_rows: A group with fewer rows is too small to judge.
        small_groups_count: Whether such groups keep the decision from being "within".
    """

    comparisons: list[Gap]
    n: int
    alpha: float
    tolerance: float | None
    min_rows: int
    small_groups_count: bool
    over_all_thresholds: bool
    groupings: list[Grouping]
    outcome: Outcome
    selected: str | None = None
    threshold: float | None = None
    breakdowns: list[Breakdown] = field(default_factory=list)

    @property
    def largest(self) -> Gap | None:
        """The comparison with the largest estimate; None if no two groups can be compared."""
        measured = (gap for gap in self.comparisons if gap.groups)
        return max(measured, key=lambda gap: gap.estimate, default=None)

    @property
    def estimate(self) -> float:
        """The largest gap in these rows. Among many small groups, chance inflates it."""
        return self.largest.estimate if self.largest else math.nan

    @property
    def lower(self) -> float:
        """The largest gap is at least this."""
        return max((gap.lower for gap in self.comparisons), default=0.0)

    @property
    def upper(self) -> float:
        """No gap is more than this, among the groups that are not too small."""
        return max((gap.upper for gap in self.comparisons), default=1.0)

    @cached_property
    def too_small(self) -> list[tuple[str, str, int]]:
        """The attribute, name and rows of each group that is too small to judge."""
        return [
            (grouping.title, grouping.names[group], int(grouping.rows[group]))
            for grouping in self.groupings
            for group in np.flatnonzero(grouping.rows < self.min_rows)
        ]

    @property
    def decision(self) -> Decision | None:
        """Whether the largest gap is shown to be within the tolerance, or to exceed it."""
        if self.tolerance is None:
            return None
        if self.lower > self.tolerance:
            return "exceeds"
        blocked = self.small_groups_count and self.too_small
        return "within" if self.upper <= self.tolerance and not blocked else "undecided"

    @property
    def rows_needed(self) -> int | None:
        """About how many more rows like these would decide, if the rates stayed as they are.

        None unless the decision is "undecided", or if the rows give no means to tell.
        """
        if self.decision != "undecided" or not self.comparisons:
            return None
        to_clear, to_exceed = zip(*(gap.growth for gap in self.comparisons), strict=True)
        smallest = min((rows for *_, rows in self.too_small), default=math.inf)
        to_judge = self.rows_per_group / smallest if self.small_groups_count else 0
        growth = min(*to_exceed, max(*to_clear, to_judge))
        return _two_digits(self.n * (growth - 1)) if 1 < growth < math.inf else None

    @property
    def rows_per_group(self) -> int:
        """About how many rows show a group with the usual rates to be within the tolerance.

        For a rate p that is about a share f of the rows, it is z² p (1 − p) / (f tolerance²).
        """
        if self.tolerance is None:
            return self.min_rows
        variances = []
        for part in self.breakdowns:
            if part.compared and part.rows.any():
                rate = 0.5 if self.over_all_thresholds else part.overall
                variances.append(rate * (1 - rate) * self.n / part.rows.sum())
        z = NormalDist().inv_cdf(self.alpha / 2)
        return max(self.min_rows, _two_digits(max(variances) * (z / self.tolerance) ** 2))

    @property
    def positive(self) -> str | None:
        """The outcome's positive class, if it has two."""
        classes = self.outcome.classes
        return classes.names[1] if classes and self.outcome.is_binary else None

    @property
    def accuracy(self) -> float | None:
        """The weighted share of right decisions, if the outcome holds the classes decided on."""
        return next((part.overall for part in self.breakdowns if part.rate == ACCURACY), None)


def _two_digits(count: float) -> int:
    return math.ceil(float(f"{count:.2g}"))
