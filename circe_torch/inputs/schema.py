"""How an argument's columns are read, now and in every later batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from circe_torch.inputs.containers import (
    Column,
    Data,
    Declared,
    Kind,
    Parsed,
    describe_column,
    parse,
)
from circe_torch.inputs.kinds import Field, infer_fields, labels_of, varying_columns
from circe_torch.state import record


@record
class Schema:
    """An argument's ``name``, for messages, and a field for each of its columns.

    Attributes:
        columns: The columns' names; empty strings where the data has none.
        labels: The positions of the labels, with the columns of either kind that count up.
        either: The positions of the columns that may hold labels or numbers.
        fractional: Those of labels such as 0.1.
        tables: The labels of each column of text, by its position.
    """

    name: str
    fields: tuple[Field, ...]

    def __post_init__(self) -> None:
        # Worked out once, because every training step reads them.
        fields = [(j, field) for j, field in enumerate(self.fields) if field.kind != "number"]
        self.columns: tuple[str, ...]
        self.labels: tuple[int, ...]
        self.either: tuple[int, ...]
        self.fractional: tuple[int, ...]
        self.tables: dict[int, tuple[str, ...]]
        vars(self).update(
            columns=tuple([field.name for field in self.fields]),
            labels=tuple(j for j, field in fields if field.is_label),
            either=tuple(j for j, field in fields if field.kind == "either"),
            fractional=tuple(j for j, field in fields if field.fractional),
            tables={j: field.table for j, field in fields if field.table is not None},
        )

    @staticmethod
    def infer(data: Data, name: str) -> "Schema":
        """Decide how to read ``data``."""
        return Variable.of(parse(data, name), name).schema

    @property
    def width(self) -> int:
        return len(self.fields)

    @property
    def guessed(self) -> tuple[int, ...]:
        """The positions of the columns whose kind was decided from their values."""
        return tuple(j for j, field in enumerate(self.fields) if field.guessed)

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
        names: dict[str, list[str]] = {"numbers": [], "labels": []}
        for j, field in enumerate(self.fields):
            words = ["labels", "numbers"] if field.is_label else ["numbers", "labels"]
            word = " or ".join(words) if field.kind == "either" else words[0]
            names.setdefault(word, []).append(field.name or f"column {j}")
        first, *others = (word for word in names if names[word])
        if not others:
            return first if self.width == 1 else f"{self.width} columns of {first}"
        return f"{first}, with " + " and ".join(f"{w} in {', '.join(names[w])}" for w in others)

    def label_name(self, column: int, code: float) -> str:
        """The label that has this code, as the user wrote it."""
        table = self.fields[column].table
        return f"{code:.15g}" if table is None else table[int(code)]

    def with_kinds(self, kinds: Mapping[int, Kind]) -> "Schema":
        """The schema that declaring these kinds, by position, would have given."""
        fields = list(self.fields)
        for j, kind in kinds.items():
            if kind != "label" and j in self.tables:
                raise ValueError(f"{describe_column(self.name, self.columns, j)} holds text")
            fractional = kind == "label" and fields[j].fractional
            fields[j] = Field(fields[j].name, kind, table=fields[j].table, fractional=fractional)
        return Schema(self.name, tuple(fields))

    def declared_only(self) -> "Schema":
        """The same schema, with numbers wherever the kind was a guess."""
        fields = (
            Field(f.name, "number", guessed=True) if f.guessed else replace(f, fractional=False)
            for f in self.fields
        )
        return Schema(self.name, tuple(fields))

    def declare(self, data: Data) -> Data:
        """``data``, marked so that its columns are read as these were."""
        by_name = {field.name: field.kind for field in self.fields if field.name}
        in_order = tuple(field.kind for field in self.fields)
        return Declared(data, by_name if len(by_name) == self.width else in_order)

    def encode(self, data: Data, rows: int = 0) -> Tensor:
        """A batch as an (n, d) float64 matrix, unchecked, so that no device is waited for.

        Numeric labels keep their value, text becomes a code, and what is missing becomes NaN.
        ``None`` gives ``rows`` rows of no columns.
        """
        return self.values_of(self.in_order(parse(data, self.name, rows)))

    def read(self, data: Data, rows: int = 0) -> "Variable":
        """Further rows, checked. Their schema also knows any text labels that are new."""
        return Variable.of(self.in_order(parse(data, self.name, rows)), self.name, like=self)

    def in_order(self, parsed: Parsed) -> Parsed:
        """The columns in this schema's order: by name if both have names, else as they are."""
        if len(parsed.columns) != self.width:
            raise ValueError(
                f"{self.name} has {len(parsed.columns)} columns, but fit saw {self.width}: pass "
                "the same columns, or call fit again"
            )
        if not all(self.columns) or (names := parsed.names) == self.columns or not all(names):
            return parsed
        if sorted(names) != sorted(set(self.columns)):
            raise ValueError(f"{self.name} has the columns {names}, but fit saw {self.columns}")
        places = [names.index(name) for name in self.columns]
        numbers = torch.stack([parsed.numbers[:, place] for place in places], 1)
        return Parsed(numbers, tuple(parsed.columns[place] for place in places))

    def values_of(self, parsed: Parsed) -> Tensor:
        """The matrix of columns that are in this schema's order."""
        values, columns = parsed
        if len([c for c in columns if c.text]) > sum(bool(columns[j].text) for j in self.tables):
            raise ValueError(f"{self.name} holds text where fit saw numbers")
        # A smoothed or mixed label counts as the nearest class.
        soft = [
            j
            for j in self.labels
            if columns[j].kind is None and columns[j].integers is None and j not in self.fractional
        ]
        if not self.tables and not self.fractional and len(soft) in (0, self.width):
            return values.round() if soft else values
        values = values.clone()
        for j in soft:
            values[:, j].round_()
        for j in self.fractional:
            values[:, j] = values[:, j].float()
        for j, table in self.tables.items():
            codes: dict[str | None, float] = {label: code for code, label in enumerate(table)}
            codes[None] = math.nan
            coded = [codes.setdefault(x, len(codes) - 1) for x in self._text(parsed, j)]
            values[:, j] = values.new_tensor(coded)
        return values

    def extended(self, parsed: Parsed) -> "Schema":
        """This schema, with the new text labels of ``parsed`` after those that it knows."""
        fields = list(self.fields)
        for j, table in self.tables.items():
            new = (label for label in self._text(parsed, j) if label is not None)
            fields[j] = replace(fields[j], table=tuple(dict.fromkeys([*table, *new])))
        return Schema(self.name, tuple(fields)) if self.tables else self

    def _text(self, parsed: Parsed, j: int) -> list[str | None]:
        column = parsed.columns[j]
        text = labels_of(column, parsed.numbers[:, j])
        digits = all(label.lstrip("-").isdigit() for label in self.tables[j][:1])
        if text is None or (column.integers is not None and not digits):
            raise ValueError(f"{self.name} holds numbers where fit saw text")
        return text


@dataclass(frozen=True)
class Variable:
    """Checked data: an (n, d) float64 matrix of finite ``values``, and how it was read."""

    values: Tensor
    schema: Schema

    @staticmethod
    def of(parsed: Parsed, name: str, like: Schema | None = None) -> "Variable":
        """Check the columns, and decide how to read them unless a schema is given."""
        if not len(parsed.numbers):
            raise ValueError(f"{name} has no rows")
        require_finite(parsed, name)
        schema = Schema(name, infer_fields(parsed)) if like is None else like.extended(parsed)
        return Variable(schema.values_of(parsed), schema)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, values=self.values[rows])

    @property
    def is_constant(self) -> bool:
        return not varying_columns(self.values).any()

    def as_parsed(self) -> Parsed:
        """The columns as `parse` would give them, so that they can be declared or joined anew."""
        columns = []
        for j, field in enumerate(self.schema.fields):
            text: list[str | None] | None = None
            if field.table is not None:
                text = [field.table[code] for code in self.values[:, j].long().tolist()]
            columns.append(Column(field.name, field.kind, text))
        return Parsed(self.values, tuple(columns))

    def with_kinds(self, kinds: Mapping[int, Kind]) -> "Variable":
        """The same values, with these kinds declared, by position."""
        return Variable(self.values, self.schema.with_kinds(kinds))

    def read_either_as(self, kind: Kind) -> "Variable":
        """The same values, with each column of either kind declared as ``kind``."""
        return self.with_kinds(dict.fromkeys(self.schema.either, kind))

    def read_one_way(self) -> "Variable":
        """The same values, with each column of either kind as labels if it counts up."""
        schema = self.schema
        return self.with_kinds(
            {j: "label" if j in schema.labels else "number" for j in schema.either}
        )

    def select(self, columns: list[int]) -> "Variable":
        """Some of the columns, by position."""
        fields = tuple(self.schema.fields[j] for j in columns)
        return Variable(self.values[:, columns], Schema(self.schema.name, fields))

    def without_constant_columns(self) -> "Variable":
        """The same variable less its dead columns; itself if there is no other column."""
        kept = varying_columns(self.values).nonzero()[:, 0].tolist()
        return self if len(kept) in (0, self.schema.width) else self.select(kept)


def require_finite(parsed: Parsed, name: str, allow_missing: bool = False) -> None:
    """Refuse infinite and missing values, naming the first."""
    if parsed.numbers.sum().isfinite():
        return
    bad = (parsed.numbers.isinf() if allow_missing else ~parsed.numbers.isfinite()).nonzero()
    if len(bad):
        row, j = bad[0].tolist()
        what = "NaN" if parsed.columns[j].text is None else "a missing value"
        raise ValueError(
            f"{describe_column(name, parsed.names, j)} holds "
            f"{what if parsed.numbers[row, j].isnan() else 'infinity'} in row {row} "
            f"(missing or not finite in all: {len(bad)})"
        )
