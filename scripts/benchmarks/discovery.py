"""causal-learn's PC with our test and with its own KCI: skeleton errors and time."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from causallearn.search.ConstraintBased.PC import pc
from causallearn.utils.cit import KCI, register_ci_test
from measure import duration, print_table

from circe_torch.integrations import causallearn

LINKS = (np.tanh, np.sin, lambda x: np.sqrt(1 + x**2), lambda x: np.logaddexp(0, 2 * x))


def nonlinear_graph(variables: int, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Data from a random graph with as many edges as variables, and its skeleton."""
    rng = np.random.default_rng(seed)
    edges = np.zeros((variables, variables), dtype=bool)
    parents, children = np.triu_indices(variables, 1)
    chosen = rng.choice(len(parents), variables, replace=False)
    edges[parents[chosen], children[chosen]] = True
    data = np.zeros((rows, variables))
    for child in range(variables):
        data[:, child] = 0.7 * rng.normal(size=rows)
        for parent in edges[:, child].nonzero()[0]:
            effect = LINKS[rng.integers(len(LINKS))](1.5 * data[:, parent])
            data[:, child] += rng.choice([-1, 1]) * effect / effect.std()
        data[:, child] = (data[:, child] - data[:, child].mean()) / data[:, child].std()
    return data, edges | edges.T


class OutOfTime(Exception):
    pass


def search(data: np.ndarray, skeleton: np.ndarray, test: str, limit: float) -> tuple[str, float]:
    """The skeleton errors and the seconds taken. The peer is stopped at the limit."""
    start = time.perf_counter()

    class LimitedKCI(KCI):
        def __call__(self, *query: Any) -> float:
            if time.perf_counter() - start > limit:
                raise OutOfTime
            return super().__call__(*query)

    register_ci_test("limited_kci", LimitedKCI)
    try:
        found = pc(data, 0.05, test, show_progress=False).G.graph != 0
        errors = str((found != skeleton).sum() // 2)
    except OutOfTime:
        errors = "stopped"
    return errors, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--variables", type=int, nargs="+", default=[6, 8, 10])
    parser.add_argument("--limit", type=float, default=600, help="seconds allowed to the peer")
    options = parser.parse_args()
    causallearn.register()

    def rows() -> Iterator[list[object]]:
        for seed, variables in enumerate(options.variables):
            graph = nonlinear_graph(variables, options.rows, seed)
            ours, our_time = search(*graph, "circe_kci", options.limit)
            theirs, their_time = search(*graph, "limited_kci", options.limit)
            times = duration(our_time), duration(their_time), f"{their_time / our_time:.1f}x"
            yield [options.rows, variables, ours, theirs, *times]

    header = ["rows", "variables", "our errors", "KCI's errors", "our time", "KCI's time", "ratio"]
    print_table(header, rows())


if __name__ == "__main__":
    main()
