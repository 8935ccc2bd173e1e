"""Synthetic problems for conditional-independence tests, each with a null and an alternative."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from .random_problems import FAMILIES, Function, random_problem

STRONG = 0.9
"""The partial correlation in the alternatives of the hard problems."""

MODERATE = 0.5
"""The same for the random problems."""


class Sample(NamedTuple):
    features: np.ndarray
    nuisance: np.ndarray
    given: np.ndarray


Problem = Callable[[Generator, int, bool], Sample]
"""Draws n rows, with features and nuisance conditionally dependent if the flag is set."""


def draw(name: str, rows: int, dependent: bool, seed: int = 0) -> Sample:
    """One data set of the named problem."""
    problems = PROBLEMS | FURTHER_PROBLEMS | HARD_PROBLEMS | RANDOM_PROBLEMS
    if name not in problems:
        raise ValueError(f"no problem is called {name!r}: choose from {', '.join(problems)}")
    return problems[name](np.random.default_rng([seed, dependent]), rows, dependent)


def _correlated(e: np.ndarray, f: np.ndarray, correlation: np.ndarray | float) -> np.ndarray:
    return correlation * e + np.sqrt(1 - correlation**2) * f


def circle(rng: Generator, n: int, dependent: bool) -> Sample:
    angle = rng.uniform(0, 2 * np.pi, n)
    c = np.stack([np.cos(angle), np.sin(angle)], 1)
    e, f = rng.normal(size=(2, n, 2))
    f[:, 0] = _correlated(e[:, 0], f[:, 0], 0.3 * dependent)
    return Sample(c + 0.05 * f, c + 0.05 * e, c)


def oscillating(rng: Generator, n: int, dependent: bool, columns: int = 1) -> Sample:
    c, (e, f) = rng.normal(size=(n, columns)), rng.normal(size=(2, n))
    f = _correlated(e, f, 0.6 * dependent * np.sin(3 * c[:, 0]))
    return Sample(np.cos(c[:, 0]) + 0.1 * e, np.exp(c[:, 0]) + 0.1 * f, c)


def post_nonlinear(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.normal(1, size=(n, 20)), rng.normal(size=(2, n))
    u, v = (weights / weights.sum() for weights in rng.uniform(size=(2, 20)))
    a = np.cos(c @ u + 0.25 * e)
    return Sample(a, np.cos(c @ v + 0.3 * dependent * a + 0.25 * f), c)


def linear(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.normal(size=(n, 10)), rng.normal(size=(2, n))
    return Sample(c.sum(1) / 2 + e, c.sum(1) / 2 + 0.18 * dependent * e + f, c)


def square(rng: Generator, n: int, dependent: bool) -> Sample:
    c, e, f, g = rng.normal(size=(4, n))
    return Sample((c + e) ** 2, c + 0.35 * (e if dependent else g) + f, c)


def heteroscedastic(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.normal(size=(n, 2)), rng.normal(size=(2, n))
    spread = 0.3 + abs(c[:, 0])
    f = f * np.sqrt((1 + e**2) / 2) if dependent else f
    return Sample(c[:, 1] + spread * e, c[:, 1] + spread * f, c)


def wiggly(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.uniform(-2, 2, (n, 2)), rng.normal(size=(2, n))
    mean = np.sin(5 * c[:, 0])
    return Sample(mean + 0.3 * e, mean + 0.3 * (f + 0.2 * dependent * e), c)


def heavy_tailed(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.standard_t(2.5, (n, 3)), rng.standard_t(3, (2, n))
    return Sample(c.sum(1) + e, 2 * np.tanh(c.sum(1)) + f + 0.2 * dependent * e, c)


def features(rng: Generator, n: int, dependent: bool) -> Sample:
    c, e = rng.normal(size=(2, n))
    inputs = np.column_stack([2 * c, rng.normal(size=(n, 8)), 0.4 * dependent * e])
    units = inputs @ rng.normal(0, 1 / 3, (10, 64)) + rng.normal(0, 1 / 2, 64)
    return Sample(units.clip(0), np.sin(2 * c) + c + 0.5 * e, c)


def interaction(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.normal(size=(n, 5)), rng.normal(size=(2, n))
    mean = c[:, 0] * c[:, 1] + np.sin(2 * c[:, 2])
    return Sample(mean + 0.5 * e, mean + 0.5 * (f + 0.2 * dependent * e), c)


def seasonal(rng: Generator, n: int, dependent: bool) -> Sample:
    day, (e, f) = rng.uniform(0, 3 * 365, n), rng.gumbel(size=(2, n))
    season = np.sin(2 * np.pi * day / 365) + day / 500
    return Sample(10 * season + 3 * e, np.exp(season / 2) + 0.3 * (f + 0.2 * dependent * e), day)


def classifier(rng: Generator, n: int, dependent: bool) -> Sample:
    label = rng.choice(5, n, p=[0.5, 0.2, 0.15, 0.1, 0.05])
    group = rng.random(n) < 0.15 + 0.15 * label
    scores = np.exp(3 * np.eye(5)[label] + rng.normal(size=(n, 5)))
    scores[:, 0] *= 1 + dependent * group
    return Sample(scores / scores.sum(1, keepdims=True), group, label)


def wages(rng: Generator, n: int, dependent: bool) -> Sample:
    age, sector, (e, f) = rng.integers(18, 70, n), rng.integers(0, 4, n), rng.normal(size=(2, n))
    seniority = np.minimum(age - 18, 25) / 25 * (1 + sector / 2)
    hours = (30 + 6 * seniority + 4 * (f + 0.25 * dependent * e)).round()
    return Sample(np.exp(10 + seniority + 0.4 * e), hours, np.column_stack([age, sector]))


def collinear(rng: Generator, n: int, dependent: bool) -> Sample:
    factors, (e, f) = rng.normal(size=(n, 2)), rng.laplace(size=(2, n))
    c = factors @ rng.normal(size=(2, 12)) + 0.2 * rng.normal(size=(n, 12))
    mean = np.logaddexp(0, c[:, 0] - c[:, 5]) + np.cos(c[:, 9])
    return Sample(mean + 0.4 * e, mean**2 / 3 + 0.4 * (f + 0.25 * dependent * e), c)


def censored(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.exponential(size=(n, 3)), rng.normal(size=(2, n))
    mean = np.sqrt(c[:, 0] * c[:, 1]) - 1
    return Sample((mean + e).clip(0), (2 * mean + f + 0.35 * dependent * e).clip(0), c)


def _shared(mean: Callable[[np.ndarray, Generator], np.ndarray], columns: int) -> Problem:
    """Both variables are one function of ``given``, with three times their noise's spread."""

    def problem(rng: Generator, n: int, dependent: bool) -> Sample:
        c, (e, f) = rng.normal(size=(n, columns)), rng.normal(size=(2, n))
        signal = mean(c, rng)
        signal *= 3 / signal.std()
        return Sample(signal + e, signal + _correlated(e, f, STRONG * dependent), c)

    return problem


def _network(c: np.ndarray, rng: Generator) -> np.ndarray:
    weights = rng.normal(0, 1.5 / c.shape[1] ** 0.5, (c.shape[1], 16))
    return np.tanh(c @ weights + rng.normal(0, 0.5, 16)) @ rng.normal(size=16)


def noisy_quadrants(rng: Generator, n: int, dependent: bool) -> Sample:
    c, (e, f) = rng.normal(size=(n, 3)), rng.normal(size=(2, n))
    spread = np.where(c[:, 0] * c[:, 1] > 0, 2, 0.5)
    return Sample(spread * e, spread * _correlated(e, f, STRONG * dependent), c)


def _random(family: Function) -> Problem:
    return lambda rng, n, dependent: Sample(*random_problem(family, rng, n, MODERATE * dependent))


PROBLEMS: dict[str, Problem] = {
    "circle": circle,
    "oscillating": oscillating,
    "oscillating-3d": lambda rng, n, dependent: oscillating(rng, n, dependent, columns=3),
    "post-nonlinear": post_nonlinear,
    "linear": linear,
    "square": square,
    "heteroscedastic": heteroscedastic,
    "wiggly": wiggly,
    "heavy-tailed": heavy_tailed,
    "features": features,
    "interaction": interaction,
}

FURTHER_PROBLEMS: dict[str, Problem] = {
    problem.__name__: problem for problem in (seasonal, classifier, wages, collinear, censored)
}
"""Problems that are shaped like real tables."""

HARD_PROBLEMS: dict[str, Problem] = {
    "maximum-4d": _shared(lambda c, _: c.max(1), 4),
    "xor": _shared(lambda c, _: np.sign(c[:, 0] * c[:, 1]), 3),
    "tree": _shared(lambda c, _: np.where(c[:, 0] > 0, c[:, 1], -(c[:, 2] ** 2)), 4),
    "noisy-quadrants": noisy_quadrants,
    "network-5d": _shared(_network, 5),
    "network-10d": _shared(_network, 10),
}
"""Problems at or beyond what a regression on a few hundred rows can resolve."""

RANDOM_PROBLEMS: dict[str, Problem] = {name: _random(family) for name, family in FAMILIES.items()}
"""Families in which every seed draws another problem."""
