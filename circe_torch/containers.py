"""Take tensors, arrays, lists, frames and dicts apart into columns of numbers and of text."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, date
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circe_torch.precision import widest_float

Data = Any
"""A tensor, array, list, Series, DataFrame or dict of columns, with a row for each sample."""


@dataclass(frozen=True)
class Declared:
    """Data with the kind of each column, or one kind for all: [l]abel, [n]umber or [?]."""

    data: Data
    kinds: str


@dataclass(frozen=True)
class Parsed:
    """A container's columns, before any value is checked."""

    numbers: Tensor  # zero in the columns of text
    names: tuple[str, ...]
    text: dict[int, list[str]]
    kinds: str  # of each column: [l]abel or [n]umber if known, else [i]nteger or [f]loat

    def in_order(self, names: tuple[str, ...]) -> "Parsed":
        """The same columns, in the order of ``names``."""
        places = [self.names.index(name) for name in names]
        return Parsed(
            torch.stack([self.numbers[:, old] for old in places], 1),
            names,
            {new: self.text[old] for new, old in enumerate(places) if old in self.text},
            "".join(self.kinds[old] for old in places),
        )


def parse(data: Data, name: str, rows: int) -> Parsed:
    """Take apart the argument called ``name``. ``None`` gives ``rows`` rows of no columns."""
    if isinstance(data, Declared):
        return _parse_declared(data, name, rows)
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
    width = math.prod(data.shape[1:])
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
    return Parsed(values, ("",) * width, {}, ("i" if integers else "f") * width)


def _parse_declared(declared: Declared, name: str, rows: int) -> Parsed:
    parsed = parse(declared.data, name, rows)
    width = len(parsed.kinds)
    kinds = declared.kinds * width if len(declared.kinds) == 1 else declared.kinds.ljust(width, "?")
    if len(kinds) > width:
        raise ValueError(f"{name} has {width} columns, but {len(kinds)} were declared")
    if any(kinds[column] == "n" for column in parsed.text):
        raise ValueError(f"{name} was declared as numbers, but holds text")
    pairs = zip(kinds, parsed.kinds, strict=True)
    return replace(parsed, kinds="".join(seen if own == "?" else own for own, seen in pairs))


def _as_array(data: Data, name: str) -> Any:
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has {np.ma.count_masked(data)} masked values: drop their rows")
    try:
        if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):
            return torch.stack(list(data))
        array = np.asarray(data)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} has rows of unequal length") from error
    # NumPy would turn the numbers of a mixed list into text.
    return np.asarray(data, dtype=object) if array.dtype.kind in "US" else array


def _parse_mapping(data: Mapping[str, Data], name: str) -> Parsed:
    parts = {str(key): parse(item, f"{name}[{key!r}]", 0) for key, item in data.items()}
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
    return Parsed(values, tuple(names), text, "".join(part.kinds for part in parts.values()))


def _parse_frame(data: Any, name: str) -> Parsed:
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


def _parse_columns(columns: list[Any], names: tuple[str, ...], name: str, rows: int) -> Parsed:
    values, text, kinds = np.zeros((len(columns), rows)), {}, ""
    for j, column in enumerate(columns):
        if column.dtype.kind == "O":
            column = _unbox(column, describe_column(name, names, j))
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
    return Parsed(torch.from_numpy(values.T.copy()), names, text, kinds)


def _unbox(column: Any, place: str) -> Any:
    """Give a column of Python objects a dtype of its own if it holds numbers or dates."""
    types = set(map(type, column))
    numeric = {kind for kind in types if issubclass(kind, numbers.Number | np.bool_)}
    if types == numeric:
        array = np.array(column.tolist())
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    if all(issubclass(kind, date) for kind in types):
        aware = [getattr(item, "tzinfo", None) for item in column]
        plain = (
            t.astimezone(UTC).replace(tzinfo=None) if zone else t
            for t, zone in zip(column, aware, strict=True)
        )
        return np.array(list(plain), dtype="datetime64[us]")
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


def describe_column(name: str, names: tuple[str, ...], column: int) -> str:
    """What a message calls one column of an argument."""
    if names[column]:
        return f"{name} column {names[column]!r}"
    return name if len(names) == 1 else f"{name} column {column}"
