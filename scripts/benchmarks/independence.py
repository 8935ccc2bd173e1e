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

OURS = ["split_kci", "kci", "gcm", "weighted_gcm"]


def beside_causal_learn(sizes: list[int]) -> None:
    tests = named_tests([*OURS, "causallearn_kci", "causallearn_rcit"])
    for test in tests.values():
        test(draw("square", 50, False))

    def rows() -> Iterator[list[object]]:
        for size in sizes:
            sample = draw("interaction", size, False)
            times = {name: seconds(partial(test, sample)) for name, test in tests.items()}
            ratio = times["causallearn_kci"] / max(times["split_kci"], times["kci"])
            yield [size, *map(duration, times.values()), f"{ratio:.1f}x"]

    print_table(["rows", *tests, "their KCI / our slower"], rows())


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


def over_shapes() -> None:
    tests = named_tests([*OURS, "causallearn_kci", "causallearn_rcit"])
    shapes = [
        (100, 1, 1, 0),
        (1000, 1, 50, 0),
        (1000, 2048, 1, 0),
        (1000, 1, 0, 2),
        (2000, 64, 0, 1000),
    ]
    rows = (
        [
            *shape,
            *(duration(seconds(partial(test, shaped(*shape)), 0.5)) for test in tests.values()),
        ]
        for shape in shapes
    )
    print_table(["rows", "features", "given columns", "classes", *tests], rows)


def unconditional() -> None:
    import dcor  # here, so that it does not count in the peak memory of the large runs
    from hyppo.independence import Hsic

    def rows() -> Iterator[list[object]]:
        for size, width in [(100, 1), (1000, 1), (1000, 64), (5000, 1)]:
            x, y = np.random.default_rng(0).normal(size=(2, size, width))
            jobs = [
                partial(testing.hsic, x, y),
                partial(Hsic().test, x, y),
                partial(dcor.independence.distance_correlation_t_test, x, y),
            ]
            yield [size, width, *(duration(seconds(job, 0.5)) for job in jobs)]

    Hsic().test(*np.random.default_rng(0).normal(size=(2, 30, 1)))  # compiles on first use
    print_table(["rows", "columns", "hsic", "hyppo's Hsic", "dcor's t-test"], rows())


def timed(name: str, problem: str, rows: int) -> tuple[float, float]:
    sample, start = draw(problem, rows, False), time.perf_counter()
    return p_value(getattr(testing, name), sample), time.perf_counter() - start


def at_scale() -> None:
    def rows() -> Iterator[list[object]]:
        cases = [("split_kci", "interaction", 10**4), ("split_kci", "interaction", 10**5)]
        cases += [("kci", "interaction", 10**5)]
        cases += [("split_kci", "wiggly", 10**power) for power in (4, 5, 6)]
        for case in cases:
            (p, taken), peak = in_fresh_process(timed, *case)
            yield [*case, duration(taken), f"{peak:.2f} GB", p]

    print_table(["test", "problem", "rows", "time", "peak memory", "p (null)"], rows())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[400, 3000, 5000])
    beside_causal_learn(parser.parse_args().sizes)
    over_shapes()
    unconditional()
    at_scale()


if __name__ == "__main__":
    main()
