"""The sequential test's stopping times and false alarms (after Podkopaev et al., 2023)."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
from numpy.random import Generator

from circe_torch.kernels import Gaussian
from circe_torch.testing import SequentialTest

from ..data.task import check_choice
from .charts import curves, panels, with_legend
from .trials import ALPHA, Findings, Row, data_seeds

Rows = Callable[[Generator, int], tuple[np.ndarray, np.ndarray, np.ndarray | None]]
"""Draws so many further rows of features, nuisance and given."""

LOOK_EVERY = 250


def gaussian(
    seed: int, trials: int, rows: int, slopes: Sequence[float], kernels: Sequence[str]
) -> Findings:
    """Y = βX + noise, with the paper's lengthscales or the default ones, chosen from the stream."""
    table = []
    for slope, name in product(slopes, kernels):
        check_choice("kernels", name, ["paper", "default"])
        make = partial(SequentialTest)
        if name == "paper":
            x, y = Gaussian(np.sqrt(2)), Gaussian(np.sqrt(2 * (1 + slope**2)))
            make = partial(SequentialTest, feature_kernel=x, nuisance_kernel=y)
        stops = _stops(make, partial(_linear, slope), rows, data_seeds(seed, trials))
        table.append({"slope": slope, "kernels": name} | _summary(stops, rows))
    return _stopping_findings(table, "slope", "kernels", "gaussian")


def spherical(
    seed: int, trials: int, rows: int, dimensions: Sequence[int], payoffs: Sequence[str]
) -> Findings:
    """Two coordinates of a point on a sphere: uncorrelated, and less dependent as it grows."""
    table = []
    for dimension, payoff in product(dimensions, payoffs):
        make = partial(SequentialTest, payoff=payoff)
        stops = _stops(make, partial(_sphere, dimension), rows, data_seeds(seed, trials))
        table.append({"dimension": dimension, "payoff": payoff} | _summary(stops, rows))
    return _stopping_findings(table, "dimension", "payoff", "spherical")


def false_alarms(seed: int, trials: int, rows: int) -> Findings:
    """The share of independent streams that have ever been rejected, as they run on."""
    cases: dict[str, tuple[Callable[[], SequentialTest], Rows]] = {
        "hsic, ons": (SequentialTest, partial(_linear, 0)),
        "kcc, mixture": (partial(SequentialTest, payoff="kcc", bet="mixture"), partial(_linear, 0)),
        "rank, agrapa": (partial(SequentialTest, payoff="rank", bet="agrapa"), partial(_linear, 0)),
        "given a class": (SequentialTest, _confounded),
        "drift, batches of 10": (partial(SequentialTest, batch_size=10), _drifting),
    }
    table = []
    for name, (make, draw) in cases.items():
        stops = _stops(make, draw, rows, data_seeds(seed, trials))
        for seen in rows // 100, rows // 10, rows:
            share = float(np.mean(stops <= seen))
            table.append({"test": name, "rows": seen, "rejected": share, "runs": trials})
    figure, (axes,) = panels("Independent streams ever rejected", width=6.2)
    curves(axes, table, "rows")
    axes.set_ylim(0, 3 * ALPHA)
    return table, {"false_alarms": with_legend(figure)}


def _stops(make: Callable[[], SequentialTest], draw: Rows, rows: int, seeds: range) -> np.ndarray:
    """The rows at which each run rejects; infinite if it does not within ``rows``."""
    stops = []
    for seed in seeds:
        stream, rng = make(), np.random.default_rng(seed)
        while not stream.rejected and stream.n < rows:
            x, y, given = draw(rng, LOOK_EVERY * (1 + stream.n // 1000))
            kept = slice(rows - stream.n)
            stream.update(x[kept], y[kept], given=None if given is None else given[kept])
        stops.append(stream.rejected_at or np.inf)
    return np.array(stops)


def _summary(stops: np.ndarray, rows: int) -> Row:
    used = stops.clip(max=rows)
    rejected = float(np.isfinite(stops).mean())
    spread = {
        "mean_rows_used": float(used.mean()),
        "standard_error": float(used.std() / len(used) ** 0.5),
    }
    return {"rejected": rejected} | spread | {"runs": len(stops)}


def _stopping_findings(table: list[Row], x: str, by: str, name: str) -> Findings:
    figure, axes = panels("Streams rejected", "Stopping time")
    curves(axes[0], table, x, by=by, log=False)
    curves(axes[1], table, x, "mean_rows_used", by, log=False)
    axes[1].set_ylim(bottom=0)
    for panel in axes:
        panel.tick_params(axis="x", labelsize="small")
    return table, {name: with_legend(figure)}


def _linear(slope: float, rng: Generator, rows: int) -> tuple[np.ndarray, np.ndarray, None]:
    x, noise = rng.normal(size=(2, rows))
    return x, slope * x + noise, None


def _sphere(dimension: int, rng: Generator, rows: int) -> tuple[np.ndarray, np.ndarray, None]:
    points = rng.normal(size=(dimension, rows))
    points /= np.linalg.norm(points, axis=0)
    return points[0], points[1], None


def _confounded(rng: Generator, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    label = rng.integers(0, 2, rows)
    return 2 * label + rng.normal(size=rows), rng.random(rows) < 0.2 + 0.6 * label, label


def _drifting(rng: Generator, rows: int) -> tuple[np.ndarray, np.ndarray, None]:
    level = rng.normal(size=rows // 10).repeat(10)
    return level + rng.normal(size=rows), level + rng.normal(size=rows), None
