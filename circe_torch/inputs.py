"""Turn whatever the user holds into a matrix, and remember which columns are labels."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from circe_torch.containers import Data, Declared, Parsed, describe_column, parse
from circe_torch.state import record

FEW_VALUES = 10
"""A numeric column that repeats at most this many values holds labels."""

WIDE = 16
"""An array with more columns than this is a representation or an image: all numbers."""


def as_labels(data: Data) -> Data:
    """Declare that every column of ``data`` holds class labels, whatever it looks like."""
    return Declared(data, "l")


def as_numbers(data: Data) -> Data:
    """Declare that every column of ``data`` holds quantities, whatever it looks like."""
    return Declared(data, "n")


def with_labels_in(data: Data, columns: Collection[int], name: str) -> Data:
    """Declare that these ``columns`` of ``data`` hold labels, and the others quantities."""
    positions = range(len(parse(data, name, 0).kinds))
    if not set(columns) <= set(positions):
        raise ValueError(f"{name} has {len(positions)} columns, so no labels in {list(columns)}")
    return Declared(data, "".join("l" if j in columns else "n" for j in positions))


@record
class Schema:
    """How the columns of one argument are read.

    Attributes:
        name: The argument's name, for messages.
        columns: The columns' names; empty strings where the data has none.
        labels: The positions of the columns that hold labels.
        tables: For each column of text, its labels in order of first appearance.
        fractional: Label columns with values such as 0.1, which differ between dtypes.
        guessed: The columns whose kind was decided from their values, not declared.
    """

    name: str
    columns: tuple[str, ...]
    labels: tuple[int, ...]
    tables: dict[int, tuple[str, ...]]
    fractional: tuple[int, ...] = ()
    guessed: tuple[int, ...] = ()

    @staticmethod
    def infer(data: Data, name: str) -> "Schema":
        """Decide how to read ``data``."""
        return read(data, name).schema

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def all_labels(self) -> bool:
        """Whether no column is a quantity. True of no columns: one class holds every row."""
        return len(self.labels) == self.width

    @property
    def title(self) -> str:
        """A short name for the variable: its columns' names if it has them."""
        if not all(self.columns) or not self.columns:
            return self.name
        if self.width <= 3:
            return ", ".join(self.columns)
        return f"{self.columns[0]} ... {self.columns[-1]} ({self.width} columns)"

    def describe(self) -> str:
        """Say which columns are numbers and which are labels."""
        if not self.width:
            return "nothing"
        if self.all_labels or not self.labels:
            kind = "labels" if self.labels else "numbers"
            return kind if self.width == 1 else f"{self.width} columns of {kind}"
        named = ", ".join(self.columns[j] or f"column {j}" for j in self.labels)
        return f"numbers, with labels in {named}"

    def declare(self, data: Data) -> Data:
        """``data``, marked so that its columns are read as these were."""
        kinds = (
            "l" if j in self.labels else "?" if j in self.guessed else "n"
            for j in range(self.width)
        )
        return Declared(data, "".join(kinds))

    def encode(self, data: Data, rows: int = 0) -> Tensor:
        """Read more rows as an (n, d) float64 matrix, without looking at the values.

        Numeric labels keep their value, and text becomes a code. ``None`` gives ``rows`` rows of
        no columns.
        """
        return self._encode(parse(data, self.name, rows))

    def _encode(self, parsed: Parsed) -> Tensor:
        values = parsed.numbers
        if values.shape[1] != self.width:
            raise ValueError(
                f"{self.name} has {values.shape[1]} columns, but fit saw {self.width}: pass the "
                "same columns, or call fit again"
            )
        if parsed.names != self.columns and all(parsed.names) and all(self.columns):
            if sorted(parsed.names) != sorted(set(self.columns)):
                raise ValueError(
                    f"{self.name} has the columns {parsed.names}, but fit saw {self.columns}"
                )
            return self._encode(parsed.in_order(self.columns))
        if parsed.text.keys() != self.tables.keys():
            raise ValueError(f"{self.name} holds text where fit saw numbers, or the reverse")
        soft = [j for j in self.labels if parsed.kinds[j] == "f" and j not in self.fractional]
        if self.tables or self.fractional or soft:
            values = values.clone()
        for column in soft:  # a smoothed or mixed label counts as the nearest class
            values[:, column].round_()
        for column, table in self.tables.items():
            codes = {label: code for code, label in enumerate(table)}
            coded = [codes.setdefault(label, len(codes)) for label in parsed.text[column]]
            values[:, column] = values.new_tensor(coded)
        for column in self.fractional:
            values[:, column] = values[:, column].float()
        return values


@dataclass(frozen=True)
class Variable:
    """Checked data: an (n, d) float64 matrix of finite ``values``, and how it was read."""

    values: Tensor
    schema: Schema

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, values=self.values[rows])

    @property
    def is_constant(self) -> bool:
        return not varying_columns(self.values).any()

    def without_constant_columns(self) -> "Variable":
        """The same variable less its dead columns; itself if there is no other column."""
        kept = varying_columns(self.values).nonzero()[:, 0].tolist()
        if len(kept) in (0, self.schema.width):
            return self
        old, new = self.schema, {column: place for place, column in enumerate(kept)}
        labels, fractional, guessed = (
            tuple(new[j] for j in columns if j in new)
            for columns in (old.labels, old.fractional, old.guessed)
        )
        names = tuple(old.columns[j] for j in kept)
        tables = {new[j]: table for j, table in old.tables.items() if j in new}
        return Variable(
            self.values[:, kept], Schema(old.name, names, labels, tables, fractional, guessed)
        )


def read(data: Data, name: str, rows: int = 0) -> Variable:
    """Read and check one argument. ``None`` gives ``rows`` rows of no columns."""
    if isinstance(data, Variable):
        return data
    parsed = parse(data, name, rows)
    if not len(parsed.numbers):
        raise ValueError(f"{name} has no rows")
    _require_finite(parsed, name)
    tables = {column: tuple(dict.fromkeys(text)) for column, text in parsed.text.items()}
    labels = _label_columns(parsed)
    fractional = tuple(j for j in labels if parsed.numbers[:, j].frac().any())
    guessed = tuple(j for j, kind in enumerate(parsed.kinds) if kind in "if")
    schema = Schema(name, parsed.names, labels, tables, fractional, guessed)
    return Variable(schema._encode(parsed), schema)


def read_aligned(min_rows: int = 1, /, **arguments: Data) -> list[Variable]:
    """Read arguments whose rows pair by position. Only ``given`` may be empty."""
    variables: list[Variable] = []
    for name, data in arguments.items():
        variable = read(data, name, len(variables[0]) if variables else 0)
        first = variables[0] if variables else variable
        if name != "given" and not variable.schema.width:
            raise ValueError(f"{name} has no columns")
        if len(variable) != len(first):
            raise ValueError(
                f"{name} has {len(variable)} rows, but {first.schema.name} has {len(first)}"
            )
        if len(variable) < min_rows:
            hint = " (several columns go in a dict)" if isinstance(data, tuple) else ""
            raise ValueError(
                f"{name} has {len(variable)} rows: too few, {min_rows} are needed{hint}"
            )
        if len(variable) > FEW_VALUES:
            _reject_identifiers(variable)
        variables.append(replace(variable, values=variable.values.to(first.values.device)))
    return variables


def read_variables(
    features: Data, nuisance: Data, given: Data, min_rows: int = 8
) -> tuple[Variable, Variable, Variable]:
    """Read the three variables of an independence test."""
    a, b, c = read_aligned(min_rows, features=features, nuisance=nuisance, given=given)
    return a, b, c


def varying_columns(values: Tensor) -> Tensor:
    """A mask of the columns that are not constant."""
    return (values != values[:1]).any(0)


def possible_codes(variable: Variable) -> list[int]:
    """The columns that were taken for numbers, but whose recurring integers may stand for labels.

    Regressions and tests read these both ways. A wide variable is spared the cost.
    """
    schema = variable.schema

    def recur(column: Tensor) -> bool:
        most = min(len(column) / 2, 1000)
        return not column[:256].frac().any() and 2 < len(column.unique()) <= most

    guessed = (j for j in schema.guessed if j not in schema.labels and schema.width <= 2)
    return [j for j in guessed if recur(variable.values[:, j])]


def possible_quantities(variable: Variable) -> list[int]:
    """The columns that were taken for many class indices, but may be percentages or days."""
    guessed = (j for j in variable.schema.guessed if j in variable.schema.labels)
    return [j for j in guessed if len(variable.values[:, j].unique()) > FEW_VALUES]


def class_codes(values: Tensor) -> Tensor:
    """Number the distinct rows 0, 1, ... by first appearance, so that names do not matter."""
    positions = torch.arange(len(values), device=values.device)
    codes = torch.zeros_like(positions)
    for column in values.T:
        distinct, within = column.unique(return_inverse=True)
        codes = (codes * len(distinct) + within).unique(return_inverse=True)[1]
    first = torch.full_like(positions, len(values)).scatter_reduce(0, codes, positions, "amin")
    return first[codes].unique(return_inverse=True)[1]


def _reject_identifiers(variable: Variable) -> None:
    for column in variable.schema.labels:
        if len(variable.values[:, column].unique()) == len(variable):
            place = describe_column(variable.schema.name, variable.schema.columns, column)
            raise ValueError(
                f"{place} holds labels that never repeat, so no two rows can be compared: is it "
                "an identifier, or numbers stored as text?"
            )


def _require_finite(parsed: Parsed, name: str) -> None:
    if parsed.numbers.sum().isfinite():
        return
    bad = (~parsed.numbers.isfinite()).nonzero()
    if len(bad):
        row, column = bad[0].tolist()
        kind = "NaN" if parsed.numbers[row, column].isnan() else "infinity"
        raise ValueError(
            f"{describe_column(name, parsed.names, column)} holds {kind} in row {row} "
            f"({len(bad)} values in all are missing or not finite)"
        )


def _label_columns(parsed: Parsed) -> tuple[int, ...]:
    guessing = len(parsed.kinds) <= WIDE or any(parsed.names)
    return tuple(
        j
        for j, kind in enumerate(parsed.kinds)
        if kind == "l"
        or (guessing and kind != "n" and _looks_like_labels(parsed.numbers[:, j], kind))
    )


def _looks_like_labels(column: Tensor, kind: str) -> bool:
    """Labels are a few repeated values, or integers that count up from zero, all in use."""
    if kind == "f" and len(column[:256].unique()) > FEW_VALUES:
        return False
    distinct, counts = column.unique(return_counts=True)
    if len(distinct) <= 2:
        return len(distinct) == 2
    if len(distinct) > 0.9 * len(column):
        return False
    if len(distinct) <= FEW_VALUES:
        # A rarely active unit has few values too, but only its zero recurs.
        return kind == "i" or bool(counts.median() > 1)
    lowest, highest = distinct[0].item(), distinct[-1].item()
    counts_up = 0 <= lowest <= 1 + highest / 200 and highest < 4 * len(distinct)
    thins_out = (column > 0.8 * highest).sum() < 0.06 * len(column)  # as ages and counts do
    return kind == "i" and counts_up and not thins_out
