"""The figure of a test's result."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circe_torch.testing.kernel.effects import Profile

_NULL, _OBSERVED = "#9db4c9", "#c2410c"


def plot_result(
    title: str, statistic: float, draws: np.ndarray | None, profile: Profile | None
) -> Figure:
    """The null distribution and, if the result has one, the profile along ``given``."""
    panels = 1 if profile is None else 2
    figure = Figure(figsize=(4.8 * panels, 3.3), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    _plot_null(axes[0], title, statistic, draws)
    if profile is not None:
        _plot_profile(axes[1], profile)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def _plot_null(axes: Axes, title: str, statistic: float, draws: np.ndarray | None) -> None:
    position, label = statistic, "observed"
    if draws is not None:
        axes.hist(draws, bins=40, color=_NULL, label="if independent")
        low, high = draws.min(), draws.max()
        edge = high + (high - low)
        if position > edge > high:  # drawn to scale, it would squeeze the histogram to a line
            position, label = edge, f"observed: {position:.3g}, off the scale"
    axes.axvline(position, color=_OBSERVED, ymax=0.74, linewidth=2, label=label)
    axes.set(xlabel="statistic", yticks=[], title=title)
    axes.margins(y=0.35)
    axes.legend(frameon=False, loc="upper center")


def _plot_profile(axes: Axes, profile: Profile) -> None:
    places = range(len(profile.positions))
    band = [2 * error for error in profile.errors]
    axes.bar(places, band, width=0.8, color=_NULL, label="within reach of chance")
    axes.plot(places, profile.effect_sizes, "o", color=_OBSERVED, label="observed")
    axes.axhline(0, color="black", linewidth=0.5)
    ticks = [p[:16] if isinstance(p, str) else f"{p:.3g}" for p in profile.positions]
    crowded = sum(map(len, ticks)) > 48
    axes.set_xticks(places, ticks, parse_math=False, rotation=45 if crowded else 0)
    axes.set_xlabel(profile.column, parse_math=False)
    axes.set(ylabel="effect size", title="Where the dependence sits")
    axes.margins(y=0.3)
    axes.legend(frameon=False, loc="upper center", ncols=2, fontsize="small")
