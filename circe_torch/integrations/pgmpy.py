"""The tests for pgmpy's ``PC``."""

import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import pandas as pd

from circe_torch.integrations.core import Method, Queries
from circe_torch.testing import kci

_latest = threading.local()  # pgmpy shares one test between threads, and reads its answer back


class CITest(Queries):
    """A ``ci_test`` for pgmpy: ``PC(ci_test=CITest(data)).fit(data)``.

    Args:
        data: The table that ``PC`` is fitted on; pgmpy passes only its column names. Fitting on
            another table is an error.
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
        self._check_table()
        given = sorted(Z, key=self.data.columns.get_loc)
        _latest.result = self.result(self.data[[X]], self.data[[Y]], self.data[given])
        return self.p_value_ > significance_level

    is_independent = __call__  # the name by which FisherC asks

    def _check_table(self) -> None:
        """pgmpy hands a callable no data, so only its running functions show what it was given."""
        for frame in _pgmpy_frames():
            held = frame.f_locals
            table = held.get("data", held.get("X"))
            asks = held.get("ci_test") is self and isinstance(table, pd.DataFrame)
            if asks and not _holds_columns(self.data, table):
                raise ValueError(
                    "pgmpy was given another table than this CITest: make a CITest(data) for each"
                )

    @property
    def p_value_(self) -> float:
        """Of this thread's latest query."""
        return _latest.result.p_value

    @property
    def effect_size_(self) -> float:
        """Of this thread's latest query."""
        return _latest.result.effect_size


def _pgmpy_frames() -> Iterator[FrameType]:
    """Of every thread, since a parallel search asks from workers while `fit` waits."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_globals.get("__name__", "").startswith("pgmpy."):
                yield frame
            frame = frame.f_back


def _holds_columns(data: pd.DataFrame, table: pd.DataFrame) -> bool:
    return all(
        name in data and np.array_equal(column, data[name]) for name, column in table.items()
    )
