"""The tests for pgmpy's ``PC``."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

import pandas as pd

from circe_torch.integrations.core import Method, Queries
from circe_torch.testing import kci

_latest = threading.local()  # pgmpy shares one test between threads, and reads its answer back


class CITest(Queries):
    """A ``ci_test`` for pgmpy: ``PC(ci_test=CITest(data)).fit(data)``.

    Args:
        data: The table that ``PC`` is fitted on; pgmpy passes only its column names.
        method: The test, such as `kci` or `split_kci`.
        **options: Passed on to it.
    """

    def __init__(self, data: pd.DataFrame, method: Method = kci, **options: Any) -> None:
        super().__init__(method, **options)
        self.data = data

    def __call__(
        self,
        X: Hashable,
        Y: Hashable,
        Z: Iterable[Hashable] = (),
        significance_level: float = 0.01,
        **kwargs: Any,
    ) -> bool:
        """True if no dependence is found."""
        given = sorted(Z, key=self.data.columns.get_loc)
        _latest.result = self.result(self.data[[X]], self.data[[Y]], self.data[given])
        return self.p_value_ > significance_level

    @property
    def p_value_(self) -> float:
        """Of this thread's latest query."""
        return _latest.result.p_value

    @property
    def effect_size_(self) -> float:
        """Of this thread's latest query."""
        return _latest.result.effect_size
