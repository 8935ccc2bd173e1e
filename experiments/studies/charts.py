"""The studies' figures: rows of a table drawn as curves or as grouped bars."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import binomtest

from .trials import ALPHA, Row


def panels(*titles: str, width: float = 4.2) -> tuple[Figure, list[Axes]]:
    """A figure with one titled panel for each title."""
    figure = Figure(figsize=(width * len(titles), 3.9), layout="constrained")
    axes = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
        panel.set_axisbelow(True)
    return figure, axes


def where(rows: list[Row], **values: object) -> list[Row]:
    return [row for row in rows if all(row[key] == value for key, value in values.items())]


def curves(
    axes: Axes, rows: list[Row], x: str, y: str = "rejected", by: str = "test", log: bool = True
) -> None:
    """A line for each value of ``by``. Rejection rates get 95% intervals and the level."""
    table = pd.DataFrame(rows)
    for name, own in table.groupby(by, sort=False):
        (line,) = axes.plot(own[x], own[y], "o-", markersize=4, label=name)
        if y == "rejected":
            axes.fill_between(own[x], *_intervals(own), color=line.get_color(), alpha=0.1, lw=0)
    if log:
        axes.set_xscale("log")
    ticks = table[x].unique()
    axes.set_xticks(ticks, [f"{tick:g}" if tick >= 1 else f"{tick:.2g}" for tick in ticks])
    axes.minorticks_off()
    _label(axes, x, y)


def bars(axes: Axes, rows: list[Row], x: str, y: str = "rejected", by: str = "test") -> None:
    """A group of bars for each value of ``x``, with a bar for each value of ``by``."""
    table = pd.DataFrame(rows)
    places = {name: place for place, name in enumerate(table[x].unique())}
    width = 0.8 / table[by].nunique()
    for number, (name, own) in enumerate(table.groupby(by, sort=False)):
        centres = own[x].map(places) - 0.4 + width * (number + 0.5)
        axes.bar(centres, own[y], width, label=name)
        if y == "rejected":
            axes.vlines(centres, *_intervals(own), color="black", linewidth=0.8)
    slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if len(places) > 5 else {}
    axes.set_xticks(list(places.values()), list(places), **slant)
    _label(axes, "", y)


def with_legend(figure: Figure) -> Figure:
    """Add one legend for all the panels."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    columns = min(len(entries), int(figure.get_figwidth() / 2))
    figure.legend(
        entries.values(), list(entries), loc="outside lower center", ncols=columns, frameon=False
    )
    return figure


def _intervals(rows: pd.DataFrame) -> np.ndarray:
    counts = zip(rows["rejected"], rows["runs"], strict=True)
    tests = (binomtest(round(share * runs), runs) for share, runs in counts)
    return np.array([test.proportion_ci(method="wilson") for test in tests]).T


def _label(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
    if y == "rejected":
        axes.axhline(ALPHA, color="black", linestyle=":", linewidth=1, label=f"level {ALPHA}")
        axes.set(ylabel="share rejected", ylim=(0, 1.03))
