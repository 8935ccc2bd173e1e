"""From a table's columns to a network's inputs, and from its outputs back to the target's terms.

Everything here is fitted on training rows, and is plain data that goes into JSON.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

# Keeps a column of identifiers from becoming a square matrix.
MAX_CATEGORIES = 100

_MISSING = ""  # the category of a blank cell


@dataclass(frozen=True)
class Numbers:
    """One input, (x − mean) / scale, with the median for a missing x. Dates count in days."""

    median: float
    mean: float
    scale: float
    dates: bool = False
    complete: bool = False  # whether training never saw a blank

    @classmethod
    def fit(cls, column: pd.Series, dates: bool = False) -> Self:
        values = column.astype("float64")
        median = float(values.median()) if values.notna().any() else 0.0
        values, complete = values.fillna(median), bool(values.notna().all())
        scale = float(values.std(ddof=0)) if values.min() < values.max() else 1.0
        return cls(median, float(values.mean()), scale, dates, complete)

    def __call__(self, column: pd.Series) -> np.ndarray:
        values = column.to_numpy("float64", na_value=np.nan)
        return (np.where(np.isnan(values), self.median, values) - self.mean) / self.scale


@dataclass(frozen=True)
class Categories:
    """An indicator for each `common` category, and one for all others if any were `rare`."""

    common: list[str]
    rare: list[str]

    @classmethod
    def fit(cls, column: pd.Series) -> Self:
        codes, names = _categories(column)
        counts = dict(zip(names, np.bincount(codes, minlength=len(names)), strict=True))
        seen = sorted(filter(counts.get, names), key=lambda name: (name == _MISSING, name))
        rarest_first = sorted(seen, key=counts.__getitem__)
        rare = set(rarest_first[: 1 - MAX_CATEGORIES] if len(seen) >= MAX_CATEGORIES else ())
        return cls([name for name in seen if name not in rare], sorted(rare))

    @property
    def width(self) -> int:
        return len(self.common) + bool(self.rare)

    def __call__(self, column: pd.Series) -> tuple[np.ndarray, Counter[str]]:
        """Each row's indicator, or `len(common)` for any other; and the counts of unseen ones."""
        codes, names = _categories(column)
        exact, loose = self._positions
        found = [exact.get(name, loose.get(_loosely(name))) for name in names]
        counts = np.bincount(codes, minlength=len(names)).tolist()
        unseen = {n: c for n, c, at in zip(names, counts, found, strict=True) if c and at is None}
        positions = np.array([len(self.common) if at is None else at for at in found])
        return positions[codes], Counter(unseen)

    @cached_property
    def _positions(self) -> tuple[dict[str, int], dict[str | float, int]]:
        exact = {name: at for at, name in enumerate(self.common)}
        exact |= dict.fromkeys(self.rare, len(self.common))
        spellings = Counter(map(_loosely, exact))
        return exact, {_loosely(n): at for n, at in exact.items() if spellings[_loosely(n)] == 1}


def _categories(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, values = pd.factorize(column, use_na_sentinel=False)
    return codes, [_MISSING if pd.isna(value) else str(value) for value in values]


def _loosely(name: str) -> str | float:
    """A spreadsheet saves `true` as `TRUE` and `007` as `7`; pandas saves `7` as `7.0`."""
    try:
        if math.isfinite(number := float(name)) and abs(number) < 2**53:
            return number
    except ValueError:
        pass
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclass(frozen=True)
class Target:
    """The predicted column: its `classes` in the order of their indices, or else its units."""

    name: str
    classes: list[Any] | None = None
    mean: float = 0.0
    scale: float = 1.0
    dates: bool = False

    def decode(self, output: np.ndarray) -> pd.DataFrame:
        """`prediction` for (n, outputs) outputs, with the probability of each class.

        Of two classes only the second's is given, as `score`; of more, each as `score_CLASS`.
        """
        output = output.astype("float64")
        if self.classes is None:
            return pd.DataFrame({"prediction": self.written(output[:, 0] * self.scale + self.mean)})
        if len(self.classes) == 2:
            chosen, scores = (output[:, 0] > 0).astype(int), {"score": expit(output[:, 0])}
        else:
            names = [f"score_{name}" for name in self.classes]
            chosen, scores = output.argmax(1), dict(zip(names, softmax(output, 1).T, strict=True))
        return pd.DataFrame({"prediction": pd.Index(self.classes)[chosen], **scores})

    def written(self, values: Any) -> Any:
        """The target's values as a file would hold them."""
        return pd.to_datetime(np.rint(values * 86_400), unit="s") if self.dates else values


@dataclass(frozen=True)
class Preprocessing:
    """The inputs are all `numbers`, then the indicators of all `categories`."""

    numbers: dict[str, Numbers]
    categories: dict[str, Categories]
    target: Target

    @classmethod
    def fit(cls, inputs: pd.DataFrame, target: Target) -> Self:
        """Columns of a numeric dtype are numbers, and all others are categories."""
        numeric, dates = inputs.select_dtypes("number").columns, inputs.attrs.get("dates", ())
        return cls(
            {name: Numbers.fit(inputs[name], name in dates) for name in numeric},
            {name: Categories.fit(inputs[name]) for name in inputs if name not in numeric},
            target,
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Undo `dataclasses.asdict`."""
        return cls(
            {name: Numbers(**fields) for name, fields in stored["numbers"].items()},
            {name: Categories(**fields) for name, fields in stored["categories"].items()},
            Target(**stored["target"]),
        )

    @property
    def width(self) -> int:
        return len(self.numbers) + sum(column.width for column in self.categories.values())

    def encode(self, columns: Any, rows: int) -> tuple[np.ndarray, dict[str, Counter[str]]]:
        """The (rows, width) inputs of a frame or a dict of columns, and any unseen categories."""
        inputs = np.zeros((rows, self.width), "float32")
        for position, (name, standardise) in enumerate(self.numbers.items()):
            inputs[:, position] = standardise(columns[name])
        start, unseen = len(self.numbers), {}
        for name, categories in self.categories.items():
            positions, unseen[name] = categories(columns[name])
            marked = np.flatnonzero(positions < categories.width)
            inputs[marked, start + positions[marked]] = 1
            start += categories.width
        return inputs, {name: counts for name, counts in unseen.items() if counts}
