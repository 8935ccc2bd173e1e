"""The tests for causal-learn's ``pc`` and ``fci``."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from causallearn.utils.cit import CIT_Base, register_ci_test

from circe_torch.integrations.core import Method, Queries
from circe_torch.testing import kci, split_kci

_METHODS: dict[str, Method] = {"circe_kci": kci, "circe_split_kci": split_kci}
_OPTIONS = ("groups", "seed", "draws")


class _KCI(CIT_Base):
    name = "circe_kci"

    def __init__(self, data: np.ndarray, **options: Any) -> None:
        if unknown := [key for key in options if key not in _OPTIONS]:
            raise TypeError(f"{self.name} has no option {unknown[0]!r}; it takes {list(_OPTIONS)}")
        if pd.isna(data).any():
            raise ValueError(
                f"{self.name} takes no missing values, and so cannot serve mvpc=True: "
                "drop or impute them first, or use causal-learn's mv_fisherz"
            )
        super().__init__(data)
        self.method = self.name
        self.queries = Queries(_METHODS[self.name], **options)
        # The host's cache on disk is keyed by a hash that collides, so it is not used.
        self.p_values: dict[str, float] = {}

    def __call__(self, X: int, Y: int, condition_set: Iterable[int] | None = None) -> float:
        *columns, key = self.get_formatted_XYZ_and_cachekey(X, Y, condition_set)
        if key not in self.p_values:
            self.p_values[key] = self.queries.result(*(self.data[:, c] for c in columns)).p_value
        return self.p_values[key]


class _SplitKCI(_KCI):
    name = "circe_split_kci"


def register() -> None:
    """Make ``"circe_kci"`` and ``"circe_split_kci"`` valid names for causal-learn's tests.

    ``groups``, ``seed`` and ``draws`` can be passed to ``pc`` and ``fci`` as keywords.
    """
    for adapter in (_KCI, _SplitKCI):
        register_ci_test(adapter.name, adapter)
