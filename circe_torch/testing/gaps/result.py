"""What `gaps` returns: the figures, as tables, plain data, a plot and words."""

import textwrap
from functools import cached_property
from typing import TYPE_CHECKING, Any

from circe_torch.testing.gaps.figures import GapFigures
from circe_torch.testing.gaps.wording import describe

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Gaps(GapFigures):
    """The gaps between groups. Print it for the outcome in words.

    The largest gap is `estimate`, between `lower` and `upper`; `largest` says in which rate and
    between which groups. With a tolerance there is a `decision`. Rates and gaps are fractions.
    """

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
        gap: dict[str, Any] = {"estimate": self.estimate, "lower": self.lower, "upper": self.upper}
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
        return "\n".join(
            textwrap.fill(text, 100, break_on_hyphens=False) for text in describe(self)
        )
