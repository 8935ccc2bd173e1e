"""Turn whatever the user holds into a matrix, and remember which columns are labels."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from circe_torch.precision import widest_float
from circe_torch.state import record

Data = Any
"""A tensor, array, list, Series, DataFrame or dict of columns, with a row for each sample."""

FEW_VALUES = 10
"""A numeric column that repeats at most this many values holds labels."""

WIDE = 16
"""An array with more columns than this is a representation or an image: all numbers."""


@dataclass(frozen=True)
class _Declared:
    data: Data
    labels: bool


def as_labels(data: Data) -> Data:
    """Declare that every column of ``data`` holds class labels, whatever it looks like."""
    return _Declared(data, labels=True)


def as_numbers(data: Data) -> Data:
    """Declare that every column of ``data`` holds quantities, whatever it looks like."""
    return _Declared(data, labels=False)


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

    def encode(self, data: Data, rows: int = 0) -> Tensor:
        """Read more rows as an (n, d) float64 matrix, without looking at the values.

        Numeric labels keep their value, and text becomes a code. ``None`` gives ``rows`` rows of
        no columns.
        """
        return self._encode(_parse(data, self.name, rows))

    def _encode(self, parsed: "_Parsed") -> Tensor:
        values = parsed.numbers
        if values.shape[1] != self.width:
            raise ValueError(
                f"{self.name} has {values.shape[1]} columns, but fit saw {self.width}: pass the "
                "same columns, or call fit again"
            )
        if parsed.names != self.columns and all(parsed.names) and all(self.columns):
            raise ValueError(
                f"{self.name} has the columns {parsed.names}, but fit saw {self.columns}"
            )
        if parsed.text.keys() != self.tables.keys():
            raise ValueError(f"{self.name} holds text where fit saw numbers, or the reverse")
        if self.tables or self.fractional:
            values = values.clone()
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
    parsed = _parse(data, name, rows)
    if not len(parsed.numbers):
        raise ValueError(f"{name} has no rows")
    _require_finite(parsed, name)
    tables = {column: tuple(dict.fromkeys(text)) for column, text in parsed.text.items()}
    labels = _label_columns(data, parsed, name)
    fractional = tuple(j for j in labels if parsed.numbers[:, j].frac().any())
    undeclared = "" if isinstance(data, _Declared) else parsed.kinds
    guessed = tuple(j for j, kind in enumerate(undeclared) if kind != "l")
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
            raise ValueError(f"{name} has {len(variable)} rows: too few, {min_rows} are needed")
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
            raise ValueError(
                f"{_place(variable.schema.name, variable.schema.columns, column)} holds labels "
                "that never repeat, so no two rows can be compared: is it an identifier, or "
                "numbers stored as text?"
            )


@dataclass(frozen=True)
class _Parsed:
    numbers: Tensor  # zero in the columns of text
    names: tuple[str, ...]
    text: dict[int, list[str]]
    kinds: str  # a letter for each column: [l]abel, [i]nteger or [f]loat


def _parse(data: Data, name: str, rows: int) -> _Parsed:
    if isinstance(data, _Declared):
        data = data.data
    if data is None:
        if name != "given":
            raise ValueError(f"{name} is None")
        data = torch.empty(rows, 0)
    if hasattr(data, "iloc"):
        return _parse_frame(data, name)
    if isinstance(data, Mapping):
        return _parse_mapping(data, name)
    if not isinstance(data, Tensor):
        data = _as_array(data, name)
    if data.ndim == 0:
        raise ValueError(f"{name} must have one row for each sample, but is a single value")
    width = int(np.prod(data.shape[1:]))
    data = data.reshape(len(data), width)
    if not isinstance(data, Tensor):
        if data.dtype.kind not in "biuf":
            return _parse_columns(list(data.T), ("",) * width, name, len(data))
        integers = data.dtype.kind != "f"
        values = torch.from_numpy(np.array(data, dtype=np.float64, order="C"))
    elif data.is_complex():
        raise ValueError(f"{name} holds complex numbers: pass their real and imaginary parts")
    else:
        integers = not data.is_floating_point()
        values = data.detach().to(widest_float(data.device))
    return _Parsed(values, ("",) * width, {}, ("i" if integers else "f") * width)


def _as_array(data: Data, name: str) -> Any:
    try:
        if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):
            return torch.stack(list(data))
        array = np.asarray(data)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} has rows of unequal length") from error
    # NumPy would turn the numbers of a mixed list into text.
    return np.asarray(data, dtype=object) if array.dtype.kind in "US" else array


def _parse_mapping(data: Mapping[str, Data], name: str) -> _Parsed:
    parts = {str(key): _parse(item, f"{name}[{key!r}]", 0) for key, item in data.items()}
    if len({len(part.numbers) for part in parts.values()}) != 1:
        raise ValueError(f"{name} must hold columns of equal length")
    names: list[str] = []
    text: dict[int, list[str]] = {}
    for key, part in parts.items():
        text |= {len(names) + column: labels for column, labels in part.text.items()}
        width = len(part.names)
        names += [key] if width == 1 else [f"{key}[{j}]" for j in range(width)]
    blocks = [part.numbers for part in parts.values()]
    device = next((block.device for block in blocks if not block.is_cpu), blocks[0].device)
    values = torch.cat([block.to(device, widest_float(device)) for block in blocks], 1)
    return _Parsed(values, tuple(names), text, "".join(part.kinds for part in parts.values()))


def _parse_frame(data: Any, name: str) -> _Parsed:
    frame = data.to_frame(data.name) if data.ndim == 1 else data
    names = tuple(label if isinstance(label, str) else "" for label in frame.columns)
    series = [column for _, column in frame.items()]
    columns = [
        column.astype(object).where(column.notna(), None).to_numpy()
        if column.hasnans
        else column.to_numpy()
        for column in series
    ]
    parsed = _parse_columns(columns, names, name, len(frame))
    declared = ["l" if column.dtype == "category" else "" for column in series]
    kinds = "".join(own or seen for own, seen in zip(declared, parsed.kinds, strict=True))
    return replace(parsed, kinds=kinds)


def _parse_columns(columns: list[Any], names: tuple[str, ...], name: str, rows: int) -> _Parsed:
    values, text, kinds = np.zeros((len(columns), rows)), {}, ""
    for j, column in enumerate(columns):
        if column.dtype.kind == "O":
            column = _unbox(column, _place(name, names, j))
        if column.dtype.kind in "mM":
            column = (column - np.zeros((), column.dtype)) / np.timedelta64(1, "s")
        if column.dtype.kind in "biuf":
            values[j] = column
            kinds += "f" if column.dtype.kind == "f" else "i"
        elif column.dtype.kind == "c":
            raise ValueError(f"{name} holds complex numbers: pass their real and imaginary parts")
        else:
            text[j] = [str(label) for label in column]
            kinds += "l"
    return _Parsed(torch.from_numpy(values.T.copy()), names, text, kinds)


def _unbox(column: Any, place: str) -> Any:
    """Give a column of Python objects a numeric dtype if it holds numbers."""
    types = set(map(type, column))
    numeric = {kind for kind in types if issubclass(kind, numbers.Number | np.bool_)}
    if types == numeric:
        array = np.array(column.tolist())
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    if any(issubclass(kind, list | tuple | np.ndarray | Tensor) for kind in types):
        raise ValueError(f"{place} holds sequences: give each number a column of its own")
    if numeric or type(None) in types:
        missing = [row for row, item in enumerate(column) if item is None or item != item]
        if missing:
            raise ValueError(
                f"{place} has {len(missing)} missing values, the first in row {missing[0]}"
            )
        row = next(row for row, item in enumerate(column) if type(item) not in numeric)
        raise ValueError(f"{place} mixes numbers with text, such as {column[row]!r} in row {row}")
    return column


def _place(name: str, names: tuple[str, ...], column: int) -> str:
    if names[column]:
        return f"{name} column {names[column]!r}"
    return name if len(names) == 1 else f"{name} column {column}"


def _require_finite(parsed: _Parsed, name: str) -> None:
    if parsed.numbers.sum().isfinite():
        return
    bad = (~parsed.numbers.isfinite()).nonzero()
    if len(bad):
        row, column = bad[0].tolist()
        kind = "NaN" if parsed.numbers[row, column].isnan() else "infinity"
        raise ValueError(
            f"{_place(name, parsed.names, column)} holds {kind} in row {row} "
            f"({len(bad)} values in all are missing or not finite)"
        )


def _label_columns(data: Data, parsed: _Parsed, name: str) -> tuple[int, ...]:
    columns = range(len(parsed.kinds))
    if isinstance(data, _Declared):
        if parsed.text and not data.labels:
            raise ValueError(f"{name} was declared as numbers, but holds text")
        return tuple(columns) if data.labels else ()
    unnamed_and_wide = len(columns) > WIDE and not any(parsed.names)
    return tuple(
        j
        for j, kind in zip(columns, parsed.kinds, strict=True)
        if kind == "l" or (not unnamed_and_wide and _looks_like_labels(parsed.numbers[:, j], kind))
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
