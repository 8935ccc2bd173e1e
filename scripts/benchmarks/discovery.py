"""causal-learn's PC with our test and with its own KCI: time, or with --graphs, skeleton errors."""

import argparse
import time
from collections.abc import Callable, Iterator

import numpy as np
from causallearn.search.ConstraintBased.PC import pc
from measure import duration, print_table
from numpy.random import Generator

from circe_torch.integrations import causallearn

Edges = list[tuple[int, int]]
Mechanism = Callable[[Generator, np.ndarray], np.ndarray]
"""Draws a variable from the (n, k) values of its parents."""

LINKS = (np.tanh, np.sin, lambda x: np.sqrt(1 + x**2), lambda x: np.logaddexp(0, 2 * x))
TREE = [(0, 1), (1, 2), (1, 3), (1, 4), (4, 5)]


def additive(rng: Generator, parents: np.ndarray) -> np.ndarray:
    effects = [LINKS[rng.integers(len(LINKS))](1.5 * x / x.std()) for x in parents.T]
    signal = sum(rng.choice([-1, 1]) * effect / effect.std() for effect in effects)
    return signal + 0.7 * rng.normal(size=len(parents))


def waves(rng: Generator, parents: np.ndarray) -> np.ndarray:
    signal = sum(np.sin(rng.uniform(2, 3) * x) + x / 4 for x in parents.T)
    return signal + 0.35 * rng.normal(size=len(parents))


def network(rng: Generator, parents: np.ndarray) -> np.ndarray:
    """A random layer of tanh units, whose output also sets the spread of the noise."""
    units = np.tanh(
        parents / parents.std(0) @ rng.normal(size=(parents.shape[1], 8)) + rng.normal(size=8)
    )
    signal = units @ rng.normal(size=8)
    signal = (signal - signal.mean()) / signal.std()
    return signal + 0.5 * np.exp(0.3 * signal) * rng.laplace(size=len(parents))


def random_edges(rng: Generator, variables: int = 6) -> Edges:
    """As many edges as variables."""
    pairs = np.transpose(np.triu_indices(variables, 1))
    return [tuple(pair) for pair in rng.choice(pairs, variables, replace=False).tolist()]


KINDS: dict[str, tuple[Mechanism, Callable[[Generator], Edges]]] = {
    "additive links": (additive, random_edges),
    "strong waves, on a tree": (waves, lambda _: TREE),
    "strong waves": (waves, random_edges),
    "networks, uneven noise": (network, random_edges),
}


def graph(kind: str, rows: int, seed: int) -> tuple[np.ndarray, set[tuple[int, int]]]:
    """Data on six variables, and the edges that made it."""
    rng, (mechanism, make_edges) = np.random.default_rng(seed), KINDS[kind]
    edges, data = make_edges(rng), rng.normal(size=(rows, 6))
    for child in sorted({child for _, child in edges}):
        data[:, child] = mechanism(rng, data[:, [i for i, j in edges if j == child]])
    return data, set(edges)


def search(data: np.ndarray, edges: set[tuple[int, int]], test: str) -> tuple[int, int, float]:
    """The edges that PC misses and adds at level 0.01, and its seconds."""
    start = time.perf_counter()
    adjacent = pc(data, 0.01, test, show_progress=False).G.graph != 0
    found = {tuple(pair) for pair in np.argwhere(np.triu(adjacent | adjacent.T)).tolist()}
    return len(edges - found), len(found - edges), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--graphs", type=int, help="of each kind; by default, one additive graph")
    parser.add_argument("--first-seed", type=int, default=7000)
    options = parser.parse_args()
    causallearn.register()
    search(*graph("additive links", 60, 0), "circe_kci")  # imports on first use
    seeds = range(options.first_seed, options.first_seed + (options.graphs or 1))

    def rows() -> Iterator[list[object]]:
        for kind in list(KINDS)[: None if options.graphs else 1]:
            graphs = [graph(kind, options.rows, seed) for seed in seeds]
            ours, theirs = (
                np.sum([search(*g, test) for g in graphs], 0) for test in ("circe_kci", "kci")
            )
            errors = (
                f"{missing:.0f} missing, {extra:.0f} extra" for missing, extra, _ in (ours, theirs)
            )
            size = f"{kind}: {sum(len(edges) for _, edges in graphs)} edges, {options.rows:,} rows"
            yield [
                size,
                *errors,
                duration(ours[2]),
                duration(theirs[2]),
                f"{theirs[2] / ours[2]:.1f}",
            ]

    header = ["PC on 6 variables", "errors with `circe_kci`", "with causal-learn's KCI"]
    print_table([*header, "our time", "its time", "times faster"], rows())


if __name__ == "__main__":
    main()
