"""False rejections and power on the synthetic problems, by size and by problem."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle

import numpy as np

from .charts import bars, curves, panels, where, with_legend
from .post_nonlinear import post_nonlinear_sample
from .problems import PROBLEMS, Sample, draw
from .trials import Findings, data_seeds, named_tests, rejection_rows

TITLES = {"null": "False rejections", "alternative": "Power"}


def against_rows(
    seed: int,
    trials: int,
    rows: Sequence[int],
    tests: Sequence[str],
    problems: Sequence[str] | None,
) -> Findings:
    """Rejection rates at each size, over data sets that take the ``problems`` in turn."""
    table, named = [], named_tests(tests)
    for size in rows:
        for hypothesis in TITLES:
            turns = zip(cycle(problems or PROBLEMS), data_seeds(seed, trials))
            samples = (draw(name, size, hypothesis != "null", own) for name, own in turns)
            table += rejection_rows(named, samples, hypothesis=hypothesis, rows=size)
    figure, axes = panels(*TITLES.values())
    for panel, hypothesis in zip(axes, TITLES, strict=True):
        curves(panel, where(table, hypothesis=hypothesis), "rows")
    return table, {"level_power": with_legend(figure)}


def by_problem(
    seed: int,
    trials: int,
    power_trials: int,
    rows: int,
    tests: Sequence[str],
    problems: Sequence[str] | None,
) -> Findings:
    """Rejection rates on each problem. "extreme" is strong confounding, or strong dependence."""
    table, named = [], named_tests(tests)
    for hypothesis, count in ("null", trials), ("alternative", power_trials):
        for name in problems or [*PROBLEMS, "extreme"]:
            source = _extreme if name == "extreme" else partial(draw, name)
            samples = (source(rows, hypothesis != "null", own) for own in data_seeds(seed, count))
            table += rejection_rows(named, samples, hypothesis=hypothesis, problem=name)
    figure, axes = panels(*TITLES.values(), width=5)
    for panel, hypothesis in zip(axes, TITLES, strict=True):
        bars(panel, where(table, hypothesis=hypothesis), "problem")
    return table, {"by_problem": with_legend(figure)}


def _extreme(rows: int, dependent: bool, seed: int) -> Sample:
    """Near copies of one function of five columns; or a partial correlation of 0.7 given twenty."""
    rng = np.random.default_rng(seed)
    if not dependent:
        return post_nonlinear_sample(rng, rows, 5, "null", noise=0.1, same_weights=True)
    c, (e, f) = rng.normal(size=(rows, 20)), rng.normal(size=(2, rows))
    return Sample(c.sum(1) / 2 + e, c.sum(1) / 2 + 0.7 * e + np.sqrt(0.51) * f, c)
