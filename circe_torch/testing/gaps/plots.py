"""A figure of each group's rates."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from circe_torch.report import plain_text
from circe_torch.testing.gaps.figures import GapFigures
from circe_torch.testing.gaps.wording import rate_name

MAX_DRAWN = 40
"""Groups in one figure, which then fits a page. Of more, those at the extremes are drawn."""

_MAX_PANELS = 4
_PLAIN, _MARKED = "#2f6fb3", "#b8392b"


def plot_rates(gaps: GapFigures, attribute: str) -> Figure:
    """A panel for each rate with a wide gap, and in it a dot and an interval for each group."""
    titles = [grouping.title for grouping in gaps.groupings]
    if attribute not in titles:
        raise ValueError(f"attribute must be one of {titles}, got {attribute!r}")
    parts = [b for b in gaps.breakdowns if b.compared and b.grouping.title == attribute]
    spreads = np.nan_to_num([part.spread for part in parts])
    widest = np.argsort(spreads)[::-1]
    grouping, lead = parts[0].grouping, parts[widest[0]]
    shown = np.flatnonzero(grouping.rows >= gaps.min_rows)
    if len(shown) > MAX_DRAWN:
        ranked = np.flatnonzero(lead.judged)
        ranked = ranked[np.argsort(lead.estimate[ranked])]
        shown = np.union1d(ranked[: MAX_DRAWN // 2], ranked[-MAX_DRAWN // 2 :])

    panels = [parts[index] for index in sorted(widest[:_MAX_PANELS])]
    figure = Figure(figsize=(8, 1.0 + 0.24 * len(shown)), layout="constrained")
    all_axes = figure.subplots(
        1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08}
    )[0]
    places, largest = np.arange(len(shown)), gaps.largest
    for axes, part in zip(all_axes, panels, strict=True):
        is_worst = largest and (largest.attribute, largest.rate) == (attribute, part.rate)
        pair = (largest and is_worst and largest.groups) or ()
        colours = np.array([_MARKED if grouping.names[g] in pair else _PLAIN for g in shown])
        axes.hlines(
            places, part.lower[shown], part.upper[shown], colors=colours, alpha=0.45, lw=2.5
        )
        faces = np.where(part.judged[shown], colours, "white")
        axes.scatter(part.estimate[shown], places, s=26, c=faces, edgecolors=colours, zorder=3)
        title = textwrap.fill(plain_text(rate_name(part.rate), 70), 80 // len(panels))
        axes.set_title(title, fontsize=10)
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        axes.locator_params(axis="x", nbins=10 // len(panels))
        axes.grid(axis="x", color="#e6e9ee")
        axes.tick_params(labelsize=9, left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    all_axes[0].set_yticks(places, [plain_text(grouping.names[g]) for g in shown])
    all_axes[0].set_ylim(len(shown) - 0.4, -0.6)
    return figure
