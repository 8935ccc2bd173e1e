"""A generator of problems: every seed gives another function, width, distribution and noise."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

MAX_COLUMNS = 20

Function = Callable[[Generator, np.ndarray], np.ndarray]
"""Draws a function, and applies it to (n, d) standardised columns."""


def _some_columns(rng: Generator, c: np.ndarray, fewest: int, most: int) -> np.ndarray:
    return c[:, rng.permutation(c.shape[1])[: rng.integers(fewest, most + 1)]]


def network(rng: Generator, c: np.ndarray) -> np.ndarray:
    """One or two hidden layers of 4 to 32 tanh or ReLU units, on all the columns."""
    activation = (np.tanh, lambda x: x.clip(0))[rng.integers(2)]
    for units in rng.integers(4, 33, rng.integers(1, 3)):
        weights = rng.normal(0, rng.uniform(1, 2) / c.shape[1] ** 0.5, (c.shape[1], units))
        c = activation(c @ weights + rng.normal(0, 0.5, units))
    return c @ rng.normal(size=c.shape[1])


def rules(rng: Generator, c: np.ndarray) -> np.ndarray:
    """A sum of two to six rules, each with thresholds on one to three columns."""
    total = np.zeros(len(c))
    for _ in range(rng.integers(2, 7)):
        columns = _some_columns(rng, c, 1, 3)
        columns = columns * rng.choice([-1, 1], columns.shape[1])
        total += rng.normal() * (columns > np.quantile(columns, rng.uniform(0.2, 0.6), 0)).all(1)
    return total


def products(rng: Generator, c: np.ndarray) -> np.ndarray:
    """A sum of one to four products of two or three columns."""
    picks = (rng.integers(c.shape[1], size=rng.integers(2, 4)) for _ in range(rng.integers(1, 5)))
    return np.sum([rng.normal() * c[:, columns].prod(1) for columns in picks], 0)


def radial(rng: Generator, c: np.ndarray) -> np.ndarray:
    """A cone, a bump or a ripple around a point, in up to six columns."""
    columns = _some_columns(rng, c, 2, 6)
    radius = np.linalg.norm(columns - rng.normal(0, 0.5, columns.shape[1]), axis=1)
    shapes = radius, np.exp(-((radius / radius.mean()) ** 2)), np.cos(rng.uniform(1, 3) * radius)
    return shapes[rng.integers(3)]


def periodic(rng: Generator, c: np.ndarray) -> np.ndarray:
    """A sum of one to three waves, each along a sum of up to four columns."""
    total = np.zeros(len(c))
    for _ in range(rng.integers(1, 4)):
        columns = _some_columns(rng, c, 1, 4)
        index = columns @ rng.normal(size=columns.shape[1])
        total += np.sin(rng.uniform(1, 4) * index / index.std() + rng.uniform(0, 2 * np.pi))
    return total


FAMILIES: dict[str, Function] = {
    f"random-{family.__name__}": family for family in (network, rules, products, radial, periodic)
}


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / x.std(0).clip(1e-12)


def _noise(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Normal, uniform, Laplace, Student or skewed draws, standardised down the rows."""
    kinds = (
        lambda: rng.normal(size=shape),
        lambda: rng.uniform(size=shape),
        lambda: rng.laplace(size=shape),
        lambda: rng.standard_t(4, shape),
        lambda: rng.gamma(2, size=shape),
    )
    return _standardised(kinds[rng.integers(len(kinds))]())


def random_problem(
    family: Function, rng: Generator, n: int, correlation: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, nuisance and given, with the stated partial ``correlation``.

    ``given`` has 1 to 20 columns, correlated in a third of the problems. Each variable is a
    function of it, with 1 to 4 times the spread of its noise. The two functions are the same in
    half of the problems, which is the worst case, and partly the same in the others. In a quarter,
    the spread of both noises varies with one column.
    """
    c = _noise(rng, (n, int(rng.integers(1, MAX_COLUMNS + 1))))
    if rng.random() < 1 / 3:
        c = _standardised(c + rng.normal(size=(n, 1)) * rng.normal(0, 0.7, c.shape[1]))
    first, other = (_standardised(family(rng, c)) for _ in range(2))
    second = first if rng.random() < 0.5 else _standardised(other + rng.normal() * first)
    e, f = (_noise(rng, (n,)) for _ in range(2))
    f = correlation * e + np.sqrt(1 - correlation**2) * f
    spread = np.exp(0.5 * np.tanh(c[:, 0])) if rng.random() < 0.25 else 1
    return rng.uniform(1, 4) * first + spread * e, rng.uniform(1, 4) * second + spread * f, c
