"""Carrying the nuisance's columns past a collator that knows only a model's inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np


class NuisanceCollator:
    """Collates as `collate` does, and adds the rows' `columns` to the batch as `nuisance`.

    They are NumPy arrays, so they may hold text, and neither a device transfer nor a cast to half
    precision touches them. Rows that lack the columns give a batch without a `nuisance`.

    Args:
        shared: Those of the columns that the model takes too.
    """

    def __init__(
        self, collate: Callable[..., Any], columns: Sequence[str], shared: Collection[str] = ()
    ) -> None:
        self.collate, self.columns = collate, columns
        self.hidden = set(columns) - set(shared)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        inputs = [{k: v for k, v in row.items() if k not in self.hidden} for row in rows]
        batch = dict(self.collate(inputs))
        if all(name in rows[0] for name in self.columns):
            found = {name: _column([row[name] for row in rows]) for name in self.columns}
            batch["nuisance"] = found if len(found) > 1 else found[self.columns[0]]
        return batch

    @property
    def tokenizer(self) -> Any:
        """The collator's own, which a `Trainer` saves with the model."""
        return getattr(self.collate, "tokenizer", None)


def _column(values: Sequence[Any]) -> np.ndarray:
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if vector := next((value for value in values if isinstance(value, list)), None):
        return np.array([[None] * len(vector) if v is None else v for v in values], dtype=float)
    # As objects, text, whole numbers and missing values stay what they are in any mixture.
    return np.array(values, dtype=float if all(type(v) is float for v in values) else object)
