"""False rejections and power on the synthetic problems, by size and by problem."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.random import Generator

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
    seed: int, trials: int, power_trials: int, rows: int, tests: Sequence[str]
) -> Findings:
    """Rejection rates on each problem, and under strong confounding and strong dependence."""
    table, named = [], named_tests(tests)
    for hypothesis, count in ("null", trials), ("alternative", power_trials):
        seeds, dependent = data_seeds(seed, count), hypothesis != "null"
        for name in PROBLEMS:
            samples = (draw(name, rows, dependent, own) for own in seeds)
            table += rejection_rows(named, samples, hypothesis=hypothesis, problem=name)
        name, extreme = (
            ("correlation 0.7", _correlated) if dependent else ("confounded", _confounded)
        )
        samples = (extreme(np.random.default_rng(own), rows) for own in seeds)
        table += rejection_rows(named, samples, hypothesis=hypothesis, problem=name)
    figure, axes = panels(*TITLES.values(), width=5)
    for panel, hypothesis in zip(axes, TITLES, strict=True):
        bars(panel, where(table, hypothesis=hypothesis), "problem")
    return table, {"by_problem": with_legend(figure)}


def _confounded(rng: Generator, rows: int) -> Sample:
    return post_nonlinear_sample(rng, rows, 5, "null", noise=0.1, same_weights=True)


def _correlated(rng: Generator, rows: int) -> Sample:
    c, (e, f) = rng.normal(size=(rows, 20)), rng.normal(size=(2, rows))
    return Sample(c.sum(1) / 2 + e, c.sum(1) / 2 + 0.7 * e + np.sqrt(0.51) * f, c)
