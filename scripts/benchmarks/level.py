"""How often each test rejects, under the null and under the alternative, with default settings."""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from circe_torch.experiments.studies import problems
from circe_torch.experiments.studies.trials import ALPHA, PEER_TESTS, named_tests
from measure import print_table

from circe_torch import testing

OURS: dict[str, Callable[..., testing.IndependenceResult]] = {
    "split_kci": testing.split_kci,
    "kci": testing.kci,
    "gcm": testing.gcm,
    "weighted_gcm": testing.weighted_gcm,
    "estimated_gcm": partial(testing.weighted_gcm, weights="estimated"),
}
SETS = {
    "standard": [*problems.PROBLEMS],
    "further": [*problems.FURTHER_PROBLEMS],
    "hard": [*problems.HARD_PROBLEMS],
    "random": [*problems.RANDOM_PROBLEMS],
}


def outcomes(options: argparse.Namespace, problem: str, dependent: bool, seed: int) -> list:
    """For each test on one data set: whether it rejects, and whether it is inconclusive."""
    sample = problems.draw(problem, options.rows, dependent, seed)
    a, b, c = (torch.tensor(x, device=options.device) for x in sample) if options.device else sample
    found = []
    with testing.RegressionCache().active():
        for name in options.tests:
            if name in OURS:
                result = OURS[name](a, b, given=c)
                found.append((result.rejected, result.inconclusive))
            else:
                found.append((named_tests([name])[name](sample) <= ALPHA, False))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--runs", type=int, default=200, help="data sets for each cell")
    parser.add_argument("--first-seed", type=int, default=7000)
    parser.add_argument("--tests", nargs="+", default=[*OURS], choices=[*OURS, *PEER_TESTS])
    parser.add_argument("--problems", nargs="+", default=[*SETS], help=f"names, or {[*SETS]}")
    parser.add_argument("--only", choices=["null", "alternative"])
    parser.add_argument("--device", help="run our tests there, such as cuda")
    parser.add_argument("--workers", type=int, default=1, help="processes to share the data sets")
    options = parser.parse_args()
    cases = [options.only == "alternative"] if options.only else [False, True]
    seeds = range(options.first_seed, options.first_seed + options.runs)

    def rows(names: list[str]) -> Iterator[list[str]]:
        jobs = [
            [pool.map(partial(outcomes, options, name, case), seeds) for case in cases]
            for name in names
        ]
        table = []
        for name, by_case in zip(names, jobs, strict=True):
            table.append(100 * np.mean([list(job) for job in by_case], 1).swapaxes(0, 1))
            yield [name, *map(_cell, table[-1])]
        yield ["mean", *map(_cell, np.mean(table, 0))]

    print(f"Percent rejected (inconclusive) of {options.runs} data sets of {options.rows} rows")
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for item in options.problems:
            print_table(["problem", *options.tests], rows(SETS.get(item, [item])))


def _cell(by_case: np.ndarray) -> str:
    return " / ".join(
        f"{round(rejected, 1):g}" + (f" ({round(inconclusive, 1):g})" if inconclusive else "")
        for rejected, inconclusive in by_case
    )


if __name__ == "__main__":
    main()
