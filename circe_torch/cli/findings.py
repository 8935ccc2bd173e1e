"""Running an audit: the gaps, then the test of all nuisances together and of each one alone."""

import inspect
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from circe_torch import testing
from circe_torch.cli.models import Models, measure_models
from circe_torch.cli.question import Question
from circe_torch.inputs import Data, Variable, as_numbers
from circe_torch.sampling import seeded
from circe_torch.strict_json import without_nan
from circe_torch.testing.gaps.arguments import check_settings
from circe_torch.testing.kernel.arguments import enough_draws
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
    inconclusive: bool

    @property
    def rejected(self) -> bool:
        return self.p_value <= self.result.alpha


@dataclass(frozen=True)
class Findings:
    """An audit's gaps, and its tests, the first of which takes all the nuisances together."""

    question: Question
    models: Models
    tests: list[Finding]

    @property
    def overall(self) -> IndependenceResult:
        """The joint test's result, with the smallest of the corrected p-values."""
        p_value = min(test.p_value for test in self.tests)
        doubt = any(t.inconclusive for t in self.tests) and not any(t.rejected for t in self.tests)
        return replace(self.tests[0].result, p_value=p_value, inconclusive=doubt)

    @property
    def rejected(self) -> bool:
        return self.overall.rejected

    @property
    def inconclusive(self) -> bool:
        return self.overall.inconclusive

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON."""
        tests = [
            {
                "nuisance": test.columns,
                "p_value": test.p_value,
                "uncorrected_p_value": test.result.p_value,
                "rejected": test.rejected,
                "inconclusive": test.inconclusive,
                "effect_size": test.result.effect_size,
            }
            for test in self.tests
        ]
        question = self.question
        asked = {"file": question.source, "roles": question.roles}
        extra = {"dropped_rows": question.dropped_rows, "tests": tests}
        return without_nan(asked | self.overall.to_dict() | extra | self.models.to_dict())


def investigate(question: Question, options: Namespace) -> Findings:
    """Measure the gaps first, since they are quick and may refuse the options; then test."""
    check_settings(options.threshold, options.tolerance, options.min_rows, options.alpha)
    models = measure_models(question, options)
    return Findings(
        question, models, _run_tests(question, options.test, options.alpha, options.seed)
    )


def _run_tests(question: Question, method: str, alpha: float, seed: int) -> list[Finding]:
    """Run the test called `method` on the nuisances together and one by one."""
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
            options[role] = question.read(role) if role == "given" else question.subjects
    if "draws" in parameters:
        options["draws"] = enough_draws(alpha / len(subsets))  # the level once it is corrected
        if options["draws"] > _MAX_DRAWS:
            smallest = 5 * len(subsets) / (_MAX_DRAWS + 1)
            raise ValueError(f"--alpha must be at least {smallest:g} for this test, got {alpha:g}")

    features = question.read("features")
    with testing.RegressionCache(_CACHE_BYTES).active():  # the features are regressed only once
        results = [run(features, question.read("nuisance", s), **options) for s in subsets]
    corrected = holm([result.p_value for result in results])
    doubts = [result.inconclusive for result in results]
    return list(map(Finding, subsets, results, corrected, doubts))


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
