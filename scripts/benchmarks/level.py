"""How often each test rejects, under the null and under the alternative, with default settings."""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from circe_torch.experiments.studies.problems import (
    FURTHER_PROBLEMS,
    HARD_PROBLEMS,
    PROBLEMS,
    Sample,
    draw,
)
from circe_torch.experiments.studies.trials import named_tests, p_values, rate
from measure import print_table

TESTS = ["split_kci", "kci", "gcm", "weighted_gcm", "causallearn_kci", "causallearn_rcit"]
SETS = {"standard": [*PROBLEMS], "further": [*FURTHER_PROBLEMS], "hard": [*HARD_PROBLEMS]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--runs", type=int, default=200, help="data sets for each cell")
    parser.add_argument("--tests", nargs="+", default=TESTS)
    parser.add_argument("--problems", nargs="+", default=["standard"], help=f"names, or {[*SETS]}")
    parser.add_argument("--null-only", action="store_true")
    parser.add_argument("--device", help="run our tests there, such as cuda")
    options = parser.parse_args()
    tests = named_tests(options.tests)

    def percentages(problem: str, dependent: bool) -> list[float]:
        samples = (draw(problem, options.rows, dependent, seed) for seed in range(options.runs))
        if options.device:
            samples = (
                Sample._make(torch.tensor(x, device=options.device) for x in s) for s in samples
            )
        return [100 * rate(found)["rejected"] for found in p_values(tests, samples).values()]

    def rows() -> Iterator[list[str]]:
        cases, table = [False] if options.null_only else [False, True], []
        for problem in (name for item in options.problems for name in SETS.get(item, [item])):
            table.append(np.transpose([percentages(problem, case) for case in cases]))
            yield [problem, *map(_cell, table[-1])]
        yield ["mean", *map(_cell, np.mean(table, 0))]

    print(f"Rejections in percent of {options.runs} data sets of {options.rows} rows")
    print_table(["problem", *tests], rows())


def _cell(percentages: np.ndarray) -> str:
    return " / ".join(f"{round(value, 1):g}" for value in percentages)


if __name__ == "__main__":
    main()
