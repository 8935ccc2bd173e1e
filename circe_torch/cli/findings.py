"""Running the tests of an audit: all nuisances together, then each one alone."""

import inspect
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from circe_torch import testing
from circe_torch.checks import check_alpha
from circe_torch.cli.gaps import Gaps, measure_gaps
from circe_torch.cli.question import Question
from circe_torch.inputs import Data, Variable, as_numbers, read
from circe_torch.sampling import seeded
from circe_torch.testing.question import enough_draws
from circe_torch.testing.result import IndependenceResult

MAX_SEPARATE = 20
"""More nuisance columns than this, an embedding for instance, are only tested together."""

_MAX_DRAWS = 99_999
_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Finding:
    """One test: its nuisance columns, its result, and its p-value corrected for the others."""

    columns: list[str]
    result: IndependenceResult
    p_value: float

    @property
    def rejected(self) -> bool:
        return self.p_value <= self.result.alpha


@dataclass(frozen=True)
class Findings:
    """An audit's tests, the first of which takes all the nuisances together."""

    question: Question
    tests: list[Finding]

    @property
    def overall(self) -> IndependenceResult:
        """The joint test's result, with the smallest of the corrected p-values."""
        return replace(self.tests[0].result, p_value=min(test.p_value for test in self.tests))

    @property
    def rejected(self) -> bool:
        return self.overall.rejected

    @cached_property
    def gaps(self) -> dict[str, Gaps]:
        """The gaps between the groups of each nuisance column that was tested alone."""
        frame, roles = self.question.frame, self.question.roles
        given = read_columns(self.question, "given")
        names = [test.columns[0] for test in self.tests if len(test.columns) == 1]
        return {
            name: measure_gaps(
                frame[roles["features"]],
                frame[name],
                read_columns(self.question, "nuisance", [name]),
                given,
            )
            for name in names
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON."""
        tests = [
            {
                "nuisance": test.columns,
                "p_value": test.p_value,
                "uncorrected_p_value": test.result.p_value,
                "rejected": test.rejected,
                "effect_size": test.result.effect_size,
            }
            for test in self.tests
        ]
        question = self.question
        asked = {"file": question.source, "roles": question.roles}
        extra = {"dropped_rows": question.dropped_rows, "tests": tests}
        return _without_nan(asked | self.overall.to_dict() | extra)


def investigate(question: Question, method: str, alpha: float, seed: int) -> Findings:
    """Run the test called `method` on the nuisances together and one by one."""
    check_alpha(alpha)
    nuisances = question.roles["nuisance"]
    subsets = [nuisances]
    if 1 < len(nuisances) <= MAX_SEPARATE:
        subsets += [[name] for name in nuisances]

    run: Any = _sequential if method == "sequential" else getattr(testing, method)
    parameters = inspect.signature(run).parameters
    options: dict[str, Any] = {"alpha": alpha, "seed": seed}
    for role in ("given", "groups"):
        if question.roles[role]:
            if role not in parameters:
                raise ValueError(f"--test {method} takes no --{role}")
            options[role] = read_columns(question, role)
    if "draws" in parameters:
        options["draws"] = enough_draws(alpha / len(subsets))  # the level once it is corrected
        if options["draws"] > _MAX_DRAWS:
            smallest = 5 * len(subsets) / (_MAX_DRAWS + 1)
            raise ValueError(f"--alpha must be at least {smallest:g} for this test, got {alpha:g}")

    features = read_columns(question, "features")
    with testing.RegressionCache(_CACHE_BYTES).active():  # the features are regressed only once
        results = [run(features, read_columns(question, "nuisance", s), **options) for s in subsets]
    corrected = holm([result.p_value for result in results])
    return Findings(question, list(map(Finding, subsets, results, corrected)))


def read_columns(question: Question, role: str, names: list[str] | None = None) -> Variable:
    """A role's columns, or these among them, read as the tests read them."""
    names = question.roles[role] if names is None else names
    variable = read(question.frame[names], role)
    numbers = set(question.numbers)
    if role == "features":  # a score from 1 to 10 has few values, but their order matters
        frame = question.frame
        guessed = (names[j] for j in variable.schema.labels if j in variable.schema.guessed)
        numbers |= {name for name in guessed if frame[name].nunique() > 2}
    return variable.with_kinds({j: "number" for j, name in enumerate(names) if name in numbers})


def _sequential(
    features: Variable,
    nuisance: Variable,
    *,
    given: Variable | None = None,
    alpha: float,
    seed: int,
) -> IndependenceResult:
    """The betting test, on the rows in a random order, since a file may be sorted."""
    if given is not None and not given.schema.all_labels:
        raise ValueError("--test sequential takes only labels as --given")
    order = torch.randperm(len(features), generator=seeded(seed))

    def shuffled(variable: Variable) -> Data:
        names, labels = variable.schema.columns, variable.schema.labels
        frame = pd.DataFrame(variable.values[order].numpy(), columns=names)
        return frame.astype({names[j]: "category" for j in labels}) if labels else as_numbers(frame)

    stream = testing.SequentialTest(alpha)
    stream.update(shuffled(features), shuffled(nuisance), given=given and shuffled(given))
    return stream.result()


def holm(p_values: list[float]) -> list[float]:
    """Holm's correction, which holds the chance of any false alarm however the tests overlap.

    Example:
        >>> holm([0.25, 0.01, 0.2])
        [0.4, 0.03, 0.4]
    """
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[order.argsort()].tolist()


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
