"""Does a verdict survive other seeds, other splits and smaller regressions?"""

import inspect
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from circe_torch.inputs import Data
from circe_torch.testing.cache import RegressionCache
from circe_torch.testing.kernel.pipeline import progress
from circe_torch.testing.kernel_tests import split_kci
from circe_torch.testing.result import IndependenceResult


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """The results of one test under each variation, by the variation's description."""

    results: dict[str, list[IndependenceResult]]

    @property
    def rejection_share(self) -> float:
        """The share of all the runs that found dependence."""
        return statistics.mean(run.rejected for runs in self.results.values() for run in runs)

    @property
    def stable(self) -> bool:
        """Whether at least four runs in five agree on the verdict."""
        return max(self.rejection_share, 1 - self.rejection_share) >= 0.8

    def __repr__(self) -> str:
        finding = "found dependence" if self.rejection_share > 0.5 else "found no dependence"
        agreement = max(self.rejection_share, 1 - self.rejection_share)
        word = "stable" if self.stable else "not stable"
        lines = [f"The verdict is {word}: {agreement:.0%} of the runs {finding}."]
        for variation, runs in self.results.items():
            p_values = [run.p_value for run in runs]
            lines.append(
                f"  {variation}: dependence in {sum(run.rejected for run in runs)} of {len(runs)} "
                f"runs, p from {min(p_values):.3g} to {max(p_values):.3g}"
            )
        return "\n".join(lines)


def sensitivity(
    features: Data,
    nuisance: Data,
    *,
    method: Callable[..., IndependenceResult] = split_kci,
    seeds: int = 5,
    test_shares: Sequence[float] = (0.7, 0.5),
    **arguments: Any,
) -> Sensitivity:
    """Rerun a test over seeds and, if it regresses, over the size of its regressions.

    Args:
        features: (n, ...) what the model computes.
        nuisance: (n, ...) what it must not depend on.
        method: The test.
        seeds: How many seeds, and so splits, to try under each variation.
        test_shares: Shares of the rows to test while regressing on the rest.
        **arguments: ``given`` and the test's other arguments.

    Example:
        >>> x = [float(i % 17) for i in range(60)]
        >>> sensitivity(x, x, seeds=2).stable
        True
    """
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, got {seeds}")
    first_seed = arguments.pop("seed", 0)
    variations: dict[str, dict[str, float]] = {"as asked": {}}
    if "test_share" in inspect.signature(method).parameters and arguments.get("given") is not None:
        variations |= {
            f"regressions on {1 - s:.0%} of the rows": {"test_share": s} for s in test_shares
        }
    runs = [(name, first_seed + seed) for name in variations for seed in range(seeds)]
    results: dict[str, list[IndependenceResult]] = {name: [] for name in variations}
    with RegressionCache().active():
        for name, seed in progress(runs, "sensitivity"):
            results[name].append(
                method(features, nuisance, seed=seed, **arguments | variations[name])
            )
    return Sensitivity(results)
