"""The trade-off between a model's error and its reliance on the nuisance."""

from typing import Any

from matplotlib.figure import Figure

from circe_torch.report import plain_text

from .summary import Comparison

LABELS = {
    "test/mse": "test MSE (lower is better)",
    "test/accuracy": "test accuracy (higher is better)",
    "shifted/mse": "shifted MSE (lower is better)",
    "shifted/accuracy": "shifted accuracy (higher is better)",
    "test/odds_gap": "odds gap (lower is better)",
    "test/nuisance_r2": "nuisance R² (lower is better)",
    "effect size": "audit's effect size (lower is better)",
}
STYLES: dict[str, dict[str, Any]] = {
    "": {"marker": "s", "linestyle": "none"},
    ", fixed weight": {"marker": "o", "markersize": 4},
    ", AutoWeight": {"marker": "*", "markersize": 12, "linestyle": "--"},
}


def trade_off(comparison: Comparison) -> Figure:
    """A curve per method through its fixed weights, and one through AutoWeight's tolerances."""
    across, up = [name for name in LABELS if name in comparison.jobs][:2]
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    colours = {name: f"C{i}" for i, name in enumerate(comparison.jobs["method"].unique())}
    curves: dict[tuple[str, str], list[tuple[float, float, float]]] = {}
    for method, weight, jobs in comparison.variants():
        x, y, colour = jobs[across].mean(), jobs[up].mean(), colours[method]
        axes.errorbar(x, y, jobs[up].std(), jobs[across].std(), "none", ecolor=colour, alpha=0.4)
        number = weight.removeprefix("auto").strip()
        rule = ", AutoWeight" if "auto" in weight else ", fixed weight" if weight else ""
        curves.setdefault((method, rule), []).append((float(number or 0), x, y))
        axes.annotate(number, (x, y), (5, 5), textcoords="offset points", size=8, color=colour)
    for (method, rule), points in curves.items():
        _, xs, ys = zip(*sorted(points), strict=True)
        label = plain_text(method) + rule
        axes.plot(xs, ys, color=colours[method], label=label, **STYLES[rule])
    axes.set(xlabel=LABELS[across], ylabel=LABELS[up])
    axes.margins(0.08)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
