"""The time and memory of the independence tests, beside the peers."""

import argparse
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from circe_torch.experiments.studies.problems import Sample, draw
from circe_torch.experiments.studies.trials import named_tests, p_value
from measure import duration, in_fresh_process, print_table, seconds

from circe_torch import testing

OURS, PEERS = ["split_kci", "kci", "gcm"], ["causallearn_kci", "causallearn_rcit"]
SHAPES = [(400, 1, 1, 0), (400, 1, 5, 0), (1000, 1, 5, 0), (2000, 1, 5, 0)]
SHAPES += [(1000, 1, 50, 0), (1000, 2048, 1, 0), (1000, 1, 0, 2)]
"""Rows, features, numeric columns of ``given``, and else its classes."""


def shaped(rows: int, width: int, columns: int, classes: int) -> Sample:
    """A null problem with ``width`` features, given numeric ``columns`` or else ``classes``."""
    rng = np.random.default_rng(0)
    if classes:
        given: np.ndarray = np.arange(rows) % classes
        signal = rng.normal(size=classes)[given]
    else:
        given = rng.normal(size=(rows, columns))
        signal = np.tanh(given.sum(1) / columns**0.5)
    features = signal[:, None] * rng.normal(size=width) + rng.normal(size=(rows, width))
    return Sample(features, signal + rng.normal(size=rows), given)


def conditional(shapes: list[tuple[int, int, int, int]]) -> None:
    tests = named_tests([*OURS, *PEERS])
    for test in tests.values():
        test(draw("interaction", 600, False))  # imports on first use

    def rows() -> Iterator[list[object]]:
        for size, width, columns, classes in shapes:
            sample = shaped(size, width, columns, classes)
            times = {name: seconds(partial(test, sample), 0.4) for name, test in tests.items()}
            given = f"{classes} classes" if classes else f"{columns} numeric"
            ratio = times["causallearn_kci"] / times["kci"]
            yield [f"{size:,}", width, given, *map(duration, times.values()), f"{ratio:.1f}"]

    peers = ["causal-learn's KCI", "its RCIT (not valid)", "`kci` times faster than that KCI"]
    print_table(["rows", "features", "given", *(f"`{name}`" for name in OURS), *peers], rows())


def unconditional() -> None:
    import dcor  # here, so that it does not count in the peak memory of the large runs
    from hyppo.independence import Hsic

    def rows() -> Iterator[list[object]]:
        for size, width in [(100, 1), (1000, 1), (1000, 64), (3000, 1)]:
            x, y = np.random.default_rng(0).normal(size=(2, size, width))
            tests = testing.hsic, Hsic().test, dcor.independence.distance_correlation_t_test
            times = [seconds(partial(test, x, y), 0.3) for test in tests]
            yield [f"{size:,}", width, *map(duration, times), f"{times[1] / times[0]:.1f}"]

    Hsic().test(*np.random.default_rng(0).normal(size=(2, 30, 1)))  # compiles on first use
    header = ["rows", "columns", "`hsic`", "hyppo's Hsic", "dcor's t-test"]
    print_table([*header, "times faster than hyppo"], rows())


def timed(problem: str, rows: int) -> float:
    p_value(testing.split_kci, draw(problem, 1000, False))
    sample, start = draw(problem, rows, False), time.perf_counter()
    p_value(testing.split_kci, sample)
    return time.perf_counter() - start


def at_scale(cases: list[tuple[str, int]]) -> None:
    def rows() -> Iterator[list[object]]:
        for problem, size in cases:
            taken, peak = in_fresh_process(timed, problem, size)
            yield [problem, f"{size:,}", duration(taken), f"{peak:.2f} GB"]

    print_table(["`split_kci` on", "rows", "time", "peak memory, imports included"], rows())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow", action="store_true", help="add cases that take minutes")
    slow = parser.parse_args().slow
    conditional(SHAPES + [(5000, 1, 5, 0), (2000, 64, 0, 1000)] * slow)
    unconditional()
    cases = [("wiggly", 10**power) for power in (4, 5, 6)]
    at_scale(cases + [("interaction", 10**power) for power in (4, 5, 6)] * slow)


if __name__ == "__main__":
    main()
