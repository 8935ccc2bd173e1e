"""Compare every two groups on every rate, and keep the largest gap."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from circe_torch.inputs import Variable
from circe_torch.testing.gaps.bounds import Curves, Shares, Units, matching_weights
from circe_torch.testing.gaps.figures import Breakdown, Gap
from circe_torch.testing.gaps.grouping import (
    NARROW_RANGES,
    Grouping,
    by_kind,
    by_range,
    by_value,
    with_crossings,
)
from circe_torch.testing.gaps.rates import (
    Classes,
    Outcome,
    Rate,
    at_threshold,
    define_rates,
)
from circe_torch.testing.gaps.result import Gaps

MIN_ROWS = 20
"""A smaller group is too small to judge: even its selection rate is unsure by 20 points."""

MIN_SUBJECTS = 10
"""A rate that is worth fewer independent rows widens the upper bound, but sets no estimate."""

MAX_GROUPS = 5000
"""In one grouping, of those large enough to judge. Every pair of them is held in memory."""


def judged_groups(shares: Shares, min_rows: int = MIN_ROWS) -> np.ndarray:
    """A (G,) mask of the groups whose share may set an estimate."""
    enough = min(MIN_SUBJECTS, min_rows / 2)
    return (shares.units.grouping.rows >= min_rows) & (shares.subjects >= enough)


def measure_shares(units: Units, rate: Rate, weights: np.ndarray | float = 1.0) -> Shares:
    """One rate in each group."""
    among = _weigh(units, rate, weights)
    return Shares(units, units.add_rows(among), units.add_rows(among * rate.hit))


@dataclass(frozen=True, eq=False)
class Audit:
    """One model's rows, ready to be grouped and compared. Without `decisions`, thresholds vary."""

    scores: np.ndarray
    decisions: Classes | None
    attributes: Variable
    outcome: Outcome
    weights: np.ndarray
    subjects: np.ndarray | None
    threshold: float | None
    min_rows: int | None
    tolerance: float | None
    alpha: float

    def choose_groups(self) -> list[Grouping]:
        """The groups of each attribute."""
        return [self._group_by(self.attributes, j) for j in range(self.attributes.schema.width)]

    def run(self, alone: list[Grouping]) -> Gaps:
        """The gaps between these groups of each attribute, and between their crossed cells."""
        varying = [grouping for grouping in alone if len(grouping) > 1]
        if not varying:
            title = self.attributes.schema.title
            raise ValueError(f"{title} has one value, so there is no gap to measure")
        result = self._add_rates(self._compare(with_crossings(varying)))
        if self.threshold is not None:
            return replace(result, threshold=self.threshold)
        if self.decisions and len(self.decisions.names) == 2:
            return replace(result, selected=self.decisions.names[1])
        return result

    def _group_by(self, attributes: Variable, position: int) -> Grouping:
        """A quarter could hide a harmed range within it or, if the numbers are codes, a value.

        So finer groups are taken where they are shown to differ by more than the coarser ones can.
        """
        chosen = by_kind(attributes, position)
        if not chosen.ranges:
            return chosen
        finer = [by_range(attributes, position, NARROW_RANGES)]
        if position in attributes.schema.either:
            finer.append(by_value(attributes, position))
        upper = self._compare([chosen]).upper
        for grouping in finer:
            if len(grouping) <= MAX_GROUPS and (found := self._compare([grouping])).lower > upper:
                chosen, upper = grouping, found.upper
        return chosen

    def _compare(self, groupings: list[Grouping]) -> Gaps:
        """The largest gap in each rate of each grouping."""
        all_units = [Units(grouping, self.subjects) for grouping in groupings]
        min_rows = self.min_rows or MIN_ROWS
        decisions = self.decisions or at_threshold(self.scores, math.inf)
        rates = partial(define_rates, decisions, self.outcome)  # too many masks to hold at once

        # A lower bound is the best of many tries, so they share the level (Bonferroni). The upper
        # bound fails only if that of the truly worst pair does, so it needs no correction.
        counts = [np.count_nonzero(grouping.rows >= min_rows) for grouping in groupings]
        if max(counts) > MAX_GROUPS:
            raise ValueError(
                f"{groupings[np.argmax(counts)].title} has {max(counts):,} groups, over the limit "
                f"of {MAX_GROUPS:,}; raise the smallest size that counts, or merge groups"
            )
        pairs = sum(count * (count - 1) for count in counts)
        tries = max(1, pairs * sum(rate.compared for rate in rates()))
        found = [
            self._largest_gap(units, rate, self.alpha / 2 / tries)
            for units in all_units
            for rate in rates()
            if rate.compared
        ]
        return Gaps(
            comparisons=[gap for gap in found if gap],
            n=len(self.scores),
            alpha=self.alpha,
            tolerance=self.tolerance,
            min_rows=min_rows,
            small_groups_count=self.min_rows is None,
            over_all_thresholds=self.decisions is None,
            groupings=groupings,
            outcome=self.outcome,
        )

    def _add_rates(self, result: Gaps) -> Gaps:
        """The result with each group's own rates."""
        decisions, choices = self.decisions, 1
        if decisions is None:  # the table's intervals must hold at whichever threshold was worst
            worst = result.largest.threshold if result.largest else None
            worst = float(np.median(self.scores)) if worst is None else worst
            result, decisions = replace(result, threshold=worst), at_threshold(self.scores, worst)
            choices = len(np.unique(self.scores))
        return replace(result, breakdowns=self._tabulate(result.groupings, decisions, choices))

    @cached_property
    def _by_falling_score(self) -> np.ndarray:
        return np.argsort(-self.scores, kind="stable")

    def _largest_gap(self, units: Units, rate: Rate, low_level: float) -> Gap | None:
        """The largest gap in one rate between the groups of one grouping."""
        grouping, min_rows = units.grouping, self.min_rows or MIN_ROWS
        counted = np.flatnonzero(grouping.rows >= min_rows)
        if len(counted) < 2:
            return None
        shares = measure_shares(units, rate, self.weights)
        curves = None
        if self.decisions is None:
            among = _weigh(units, rate, self.weights)
            curves = Curves(units, among, self.scores, self._by_falling_score)
        estimate, below, above = (curves or shares).differences(counted, low_level, self.alpha / 2)
        distinct = ~np.eye(len(counted), dtype=bool)
        judged, seen = (
            distinct & mask[counted] & mask[counted, None]
            for mask in (judged_groups(shares, min_rows), shares.subjects > 0)
        )

        def highest(values: np.ndarray, pairs: np.ndarray) -> tuple[float, list[int]]:
            place = np.unravel_index(np.where(pairs, values, -np.inf).argmax(), pairs.shape)
            return float(values[place].clip(0, 1)), counted[list(place)].tolist()

        def names(pair: list[int]) -> tuple[str, str]:
            return grouping.names[pair[0]], grouping.names[pair[1]]

        upper, pair = highest(estimate + above, distinct)
        gap = Gap(rate.name, grouping.title, upper=upper, least_certain=names(pair))
        if judged.any():
            (largest, pair), (lower, proof) = (
                highest(values, judged) for values in (estimate, estimate - below)
            )
            gap = replace(gap, estimate=largest, lower=lower, groups=names(pair))
            gap = replace(gap, clearest=names(proof))
            gap = replace(gap, threshold=curves.worst_threshold(*pair) if curves else None)
        if self.tolerance is None:
            return gap
        # Margins shrink as 1 / √rows. One pair proves a gap, but all must be cleared.
        room = self.tolerance - estimate
        over, inside = seen & (room < 0), bool((seen & (room > 0))[distinct].all())
        to_exceed = np.min((below[over] / room[over]) ** 2, initial=np.inf)
        to_clear = np.max((above[seen] / room[seen]) ** 2, initial=0) if inside else np.inf
        return replace(gap, growth=(float(to_clear), float(to_exceed)))

    def _tabulate(
        self, groupings: list[Grouping], decisions: Classes, choices: int
    ) -> list[Breakdown]:
        rates = partial(define_rates, decisions, self.outcome)
        # A rate, a difference and a ratio for each group, each with two ends.
        limits = 6 * sum(1 for _ in rates()) * sum(map(len, groupings)) * choices
        breakdowns = []
        for grouping in groupings:
            units = Units(grouping, self.subjects)
            for rate in rates():
                shares = measure_shares(units, rate, self.weights)
                breakdowns.append(
                    Breakdown(
                        grouping,
                        rate.name,
                        rate.compared,
                        np.bincount(grouping.codes[rate.among], minlength=len(grouping)),
                        shares.total,
                        judged_groups(shares, self.min_rows or MIN_ROWS),
                        shares.estimate,
                        *shares.limits(self.alpha / limits),
                    )
                )
        return breakdowns


def _weigh(units: Units, rate: Rate, weights: np.ndarray | float) -> np.ndarray:
    """Each row's weight in a rate; 0 for the rows that it is not about."""
    among = rate.among * weights
    if rate.matched_on is None:
        return among
    return matching_weights(units.grouping.codes, among, rate.matched_on)
