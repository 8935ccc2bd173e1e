"""What `gaps` found: the largest gap, the decision, and every group's figures."""

import math
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from circe_torch.testing.gaps.bounds import divide
from circe_torch.testing.gaps.grouping import Grouping
from circe_torch.testing.gaps.rates import ACCURACY, Outcome

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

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
class Gaps:
    """The gaps between groups. Print it for the outcome in words. Rates and gaps are fractions.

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
        to_judge = [self.min_rows / rows for *_, rows in self.too_small if self.small_groups_count]
        growth = min(*to_exceed, max(*to_clear, *to_judge, 0))
        if not 1 < growth < math.inf:
            return None
        return math.ceil(float(f"{self.n * (growth - 1):.2g}"))

    @property
    def positive(self) -> str | None:
        """The outcome's positive class, if it has two."""
        classes = self.outcome.classes
        return classes.names[1] if classes and self.outcome.is_binary else None

    @property
    def accuracy(self) -> float | None:
        """The weighted share of right decisions, if the outcome holds the classes decided on."""
        for part in self.breakdowns:
            if part.rate == ACCURACY:
                return float(np.average(part.estimate, weights=part.weight))
        return None

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each group and rate, with intervals that all hold together.

        `rows` counts those that the rate is about, and `judged` says whether they are enough. The
        `estimate`, and its `difference` from and `ratio` to the `reference` group, each have a
        lower and an upper limit. A rate that a group has no rows for is NaN.
        """
        import pandas as pd

        return pd.concat([pd.DataFrame(b.columns()) for b in self.breakdowns], ignore_index=True)

    @cached_property
    def by_group(self) -> "pd.DataFrame":
        """A row for each (attribute, group): its `rows`, and a column for each rate."""
        import pandas as pd

        parts = {}
        for grouping in self.groupings:
            rates = {b.rate: b.estimate for b in self.breakdowns if b.grouping is grouping}
            parts[grouping.title] = pd.DataFrame({"rows": grouping.rows} | rates, grouping.names)
        return pd.concat(parts, names=["attribute", "group"])

    def to_dict(self) -> dict[str, Any]:
        """Plain data: the `decision`, the largest `gap`, and the figures of all `groups`."""
        largest = self.largest
        gap = {"estimate": self.estimate, "lower": self.lower, "upper": self.upper}
        gap |= {name: getattr(largest, name, None) for name in ("rate", "attribute", "groups")}
        gap |= {"threshold": self.threshold, "over_all_thresholds": self.over_all_thresholds}
        groups: dict[tuple[str, str], dict[str, Any]] = {
            (grouping.title, name): {"rows": rows, "too_small": rows < self.min_rows}
            for grouping in self.groupings
            for name, rows in zip(grouping.names, grouping.rows.tolist(), strict=True)
        }
        for figures in self.table.to_dict("records"):
            group, rate = (
                groups[figures.pop("attribute"), figures.pop("group")],
                figures.pop("rate"),
            )
            group[rate] = figures
        return {
            "decision": self.decision,
            "tolerance": self.tolerance,
            "rows_needed": self.rows_needed,
            "gap": gap,
            "positive": self.positive,
            "accuracy": self.accuracy,
            "comparisons": [
                {name: value for name, value in vars(item).items() if name != "growth"}
                for item in self.comparisons
            ],
            "groups": [{"attribute": a, "group": g} | rest for (a, g), rest in groups.items()],
        }

    def plot(self, attribute: str | None = None) -> "Figure":
        """Draw the compared rates by one attribute; by default, that of the largest gap."""
        from circe_torch.testing.gaps.plots import plot_rates

        default = self.largest.attribute if self.largest else self.groupings[0].title
        return plot_rates(self, attribute or default)

    def __repr__(self) -> str:
        from circe_torch.testing.gaps.wording import describe

        return "\n".join(
            textwrap.fill(text, 100, break_on_hyphens=False) for text in describe(self)
        )
