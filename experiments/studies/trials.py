"""What the studies share: tests by name, seeds, and rejection rates."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from circe_torch import testing

from ..data.task import check_choice
from .problems import Sample

ALPHA = 0.05
MAX_TRIALS = 1000
"""Each seed of a study owns this many data seeds, so that different seeds share no data."""

Row = dict[str, Any]
Findings = tuple[list[Row], dict[str, Figure]]
PValue = Callable[[Sample], float]

OUR_TESTS = ("split_kci", "kci", "gcm", "weighted_gcm", "ccit")
PEER_TESTS = ("causallearn_kci", "causallearn_rcit", "causallearn_fisherz")

log = logging.getLogger(__name__)


def named_tests(names: Sequence[str]) -> dict[str, PValue]:
    """The tests with their default settings. causal-learn's need the ``benchmarks`` extra."""
    tests: dict[str, PValue] = {}
    for name in names:
        check_choice("tests", name, [*OUR_TESTS, *PEER_TESTS])
        if name in OUR_TESTS:
            tests[name] = partial(p_value, getattr(testing, name))
        elif find_spec("causallearn"):
            tests[name] = partial(_peer_p_value, name.removeprefix("causallearn_"))
        else:
            log.warning("Leaving out %s: it needs `pip install causal-learn`", name)
    return tests


def p_value(
    test: Callable[..., testing.IndependenceResult], sample: Sample, **options: Any
) -> float:
    return test(sample.features, sample.nuisance, given=sample.given, **options).p_value


def as_published(
    test: Callable[..., testing.IndependenceResult], sample: Sample, **options: Any
) -> float:
    """The p-value of the papers, which allow for no signal that the regressions missed."""
    return test(sample.features, sample.nuisance, given=sample.given, **options).chance_p_value or 1


def _peer_p_value(method: str, sample: Sample) -> float:
    from causallearn.utils.cit import CIT

    parts = [np.reshape(part, (len(part), -1)) for part in sample]
    parts = [part[:, (part != part[0]).any(0)] for part in parts]  # a dead column crashes RCIT
    x, y, z = np.split(
        np.arange(sum(p.shape[1] for p in parts)), np.cumsum([p.shape[1] for p in parts[:2]])
    )
    np.random.seed(0)  # RCIT draws its features from the global generator
    if len(x) == len(y) == 1:
        return float(CIT(np.hstack(parts), method)(int(x[0]), int(y[0]), z.tolist()))
    return float(CIT(np.hstack(parts), method)(x.tolist(), y.tolist(), z.tolist()))


def data_seeds(seed: int, trials: int) -> range:
    if not 1 <= trials <= MAX_TRIALS:
        raise ValueError(f"trials must be from 1 to {MAX_TRIALS}, got {trials}")
    return range(seed * MAX_TRIALS, seed * MAX_TRIALS + trials)


def p_values(tests: dict[str, PValue], samples: Iterable[Sample]) -> dict[str, list[float]]:
    """Run every test on the same samples."""
    found: dict[str, list[float]] = {name: [] for name in tests}
    for sample in tqdm(samples, unit=" data sets", leave=False, disable=None):
        with testing.RegressionCache().active():
            for name, test in tests.items():
                found[name].append(test(sample))
    return found


def rate(values: Sequence[float]) -> Row:
    """The share of p-values that reject, and how many there were."""
    return {"rejected": float(np.mean(np.less_equal(values, ALPHA))), "runs": len(values)}


def rejection_rows(tests: dict[str, PValue], samples: Iterable[Sample], **cell: Any) -> list[Row]:
    """A row of the table for each test."""
    return [cell | {"test": name} | rate(found) for name, found in p_values(tests, samples).items()]
