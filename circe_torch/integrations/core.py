"""What the adapters share: many queries about one data set, each regression fitted once."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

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
        return replace(result, p_value=_beyond_the_draws(result))


def _beyond_the_draws(result: IndependenceResult) -> float:
    """Continue the null distribution's exponential tail past its largest draw.

    The host keeps its level to itself. At a level below 1 / draws it would drop every edge.
    """
    if result.null_draws is None or len(result.null_draws) < 100:
        return result.p_value
    tail = np.sort(result.null_draws)[-len(result.null_draws) // 20 :]
    excess, scale = result.statistic - tail[-1], (tail - tail[0]).mean()
    if excess <= 0 or scale <= 0:
        return result.p_value
    return max(result.p_value * math.exp(-excess / scale), 1e-300)
