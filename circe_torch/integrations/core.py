"""What the adapters share: many queries about one data set, each regression fitted once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from circe_torch.inputs import Data, read_variables
from circe_torch.testing import IndependenceResult, RegressionCache, kci

Method = Callable[..., IndependenceResult]


class Queries:
    """Runs a test on pairs of variables. It can be pickled and shared between threads.

    Every query starts from the same seed, so its answer does not depend on the order of the
    queries, or of its two variables.

    Args:
        method: The test, such as `kci` or `split_kci`.
        **options: Passed on to it.
    """

    def __init__(self, method: Method = kci, **options: Any) -> None:
        self.method, self.options, self.cache = method, options, RegressionCache()

    def result(self, x: Data, y: Data, given: Data = None) -> IndependenceResult:
        """The test of whether ``x`` and ``y`` are independent given ``given``."""
        *pair, conditions = read_variables(x, y, given)
        pair.sort(key=lambda variable: variable.values.cpu().numpy().tobytes())
        with self.cache.active():
            asked = {"given": conditions} if conditions.schema.width else {}
            result = self.method(*pair, **asked, **self.options)
        # Hosts take a large p-value for independence, which an inconclusive test has not shown.
        # They also keep their level to themselves, and it may lie below 1 / draws.
        return replace(result, p_value=result.settings.get("tail_p_value", result.p_value))
