"""Sorting rows into named groups: by label, by range of a number, and by several at once."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from circe_torch.inputs import Variable

MAX_CODES = 30
"""So few recurring whole numbers are taken for sites or years. Ages and amounts have more."""

QUARTERS, NARROW_RANGES = 4, 20
"""Numbers are cut into quarters. Twentieths show harm to the oldest, say, which quarters dilute."""

MAX_CROSSED = 4
"""Up to this many attributes are crossed in every way. Of more, hardly a cell would be large
enough to judge, so they are crossed in pairs."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """A partition of the rows.

    Attributes:
        attributes: The columns that define it.
        labels: For each of its G groups, the value of each attribute.
        codes: Each row's group, (n,) integers below G. No group is empty.
        ranges: Whether its groups are ranges of one column of numbers.
    """

    attributes: tuple[str, ...]
    labels: list[tuple[str, ...]]
    codes: np.ndarray
    ranges: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def title(self) -> str:
        return " × ".join(self.attributes)

    @cached_property
    def names(self) -> list[str]:
        """A crossed cell says which attribute a bare number belongs to."""
        if len(self.attributes) == 1:
            return [label for (label,) in self.labels]
        return [" & ".join(map(in_words, self.attributes, labels)) for labels in self.labels]

    @cached_property
    def rows(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self))


def in_words(attribute: str, label: str) -> str:
    """A group's name in a sentence: `Female`, but `sex 2`."""
    return label if label[:1].isalpha() else f"{attribute} {label}"


def column_of(variable: Variable, position: int = 0) -> np.ndarray:
    """One column's (n,) values."""
    return variable.values[:, position].numpy(force=True)


def by_value(variable: Variable, position: int = 0, key: Callable[[str], Any] = str) -> Grouping:
    """A group for each value of a column, in sorted order; text is sorted by `key`."""
    values, codes = np.unique(column_of(variable, position), return_inverse=True)
    names = [variable.schema.label_name(position, value) for value in values]
    if position in variable.schema.tables:
        order = np.array(sorted(range(len(names)), key=lambda i: key(names[i])))
        names, codes = [names[i] for i in order], order.argsort()[codes]
    return Grouping((_title(variable, position),), [(name,) for name in names], codes)


def by_range(variable: Variable, position: int = 0, count: int = QUARTERS) -> Grouping:
    """A column of numbers in about `count` groups of one size, each named by its range."""
    column = column_of(variable, position)
    edges = np.quantile(column, np.linspace(0, 1, count + 1), method="lower")
    # A value that fills a range by itself is a group by itself.
    common = np.isin(column, edges[1:][np.diff(edges) == 0])
    parts, codes = np.unique(2 * np.searchsorted(edges[1:-1], column) + common, return_inverse=True)
    names = [_name_range(column[codes == code]) for code in range(len(parts))]
    return Grouping((_title(variable, position),), [(name,) for name in names], codes, True)


def by_kind(variable: Variable, position: int = 0) -> Grouping:
    """Labels, and whole numbers that may be codes, by value; other numbers by quarter."""
    schema = variable.schema
    few = position in schema.either and len(np.unique(column_of(variable, position))) <= MAX_CODES
    if few or position in schema.labels:
        return by_value(variable, position, _natural_order)
    return by_range(variable, position)


def cross(*groupings: Grouping) -> Grouping:
    """A group for each combination of these groups that has rows."""
    first, *others = groupings
    if not others:
        return first
    rest = cross(*others)
    cells, codes = np.unique(first.codes * len(rest) + rest.codes, return_inverse=True)
    labels = [first.labels[cell // len(rest)] + rest.labels[cell % len(rest)] for cell in cells]
    return Grouping(first.attributes + rest.attributes, labels, codes)


def with_crossings(groupings: list[Grouping]) -> list[Grouping]:
    """Each grouping alone, then their crossings."""
    deepest = len(groupings) if len(groupings) <= MAX_CROSSED else 2
    depths = range(1, deepest + 1)
    return [cross(*chosen) for depth in depths for chosen in combinations(groupings, depth)]


def _title(variable: Variable, position: int) -> str:
    schema = variable.schema
    name = schema.columns[position]
    is_unique = schema.columns.count(name) == 1
    return (name or schema.name) + (
        "" if is_unique and (name or schema.width == 1) else f"[{position}]"
    )


def _natural_order(name: str) -> list[Any]:
    """So that "5 to 9" comes before "10 to 14"."""
    return [float(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def _name_range(values: np.ndarray) -> str:
    """Both ends, with enough decimals to show three digits of their distance."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return f"{low:.15g}"
    decimals = max(0, 2 - math.floor(math.log10(high - low)))
    return " to ".join(f"{round(end, decimals):z.15g}" for end in (low, high))
