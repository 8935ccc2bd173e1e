"""Take tensors, arrays, lists, frames and dicts apart into columns of numbers and of text."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from circe_torch.precision import widest_float

Data = Any
"""A tensor, array, list, Series, DataFrame or dict of columns, with a row for each sample."""

Kind = Literal["label", "number", "either"]
"""Labels are equal or different, and numbers near or far. Recurring integers may be either."""

MAX_SPARSE_ENTRIES = 2**28
"""A sparse matrix is made dense, and this many entries take 2 GB."""


@dataclass(frozen=True)
class Declared:
    """Data with one kind for all its columns, or one for each, by position or by name."""

    data: Data
    kinds: Kind | tuple[Kind, ...] | dict[str, Kind]


def as_labels(data: Data) -> Data:
    """Declare that every column of ``data`` holds class labels, whatever it looks like."""
    return Declared(data, "label")


def as_numbers(data: Data) -> Data:
    """Declare that every column of ``data`` holds quantities, whatever it looks like."""
    return Declared(data, "number")


class Column(NamedTuple):
    """What a container says of one column, beyond its numbers.

    Attributes:
        kind: Set by a declaration, or by a type such as text or a category.
        text: The labels of a column of text, with None where one is missing.
        integers: If it holds integers, which float64 may round: the matrix that it came in, and
            its position there.
    """

    name: str = ""
    kind: Kind | None = None
    text: list[str | None] | None = None
    integers: tuple[Any, int] | None = None


class Parsed(NamedTuple):
    """An (n, d) float64 matrix, with NaN for what is missing and 0 for text, and its columns."""

    numbers: Tensor
    columns: tuple[Column, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)


def parse(data: Data, name: str, rows: int = 0) -> Parsed:
    """Take apart the argument called ``name``. ``None`` gives ``rows`` rows of no columns."""
    if isinstance(data, Tensor | np.ndarray):
        return _parse_array(data, name)
    if isinstance(data, Declared):
        return _declare(parse(data.data, name, rows), data, name)
    if data is None:
        if name != "given":
            raise ValueError(f"{name} is None")
        return Parsed(torch.empty(rows, 0, dtype=torch.float64), ())
    if isinstance(data, Mapping):
        return _parse_mapping(data, name)
    if hasattr(data, "as_parsed"):  # a variable that was read before
        return data.as_parsed()
    if (series := _series_of(data, name)) is not None:
        return _parse_series(series, name, len(data))
    return _parse_array(_as_array(data, name), name)


def require_same_order(arguments: Mapping[str, Data]) -> None:
    """Refuse pandas objects whose indexes hold the same rows in different orders."""
    indexes = {}
    for name, data in arguments.items():
        while isinstance(data, Declared):
            data = data.data
        parts = data.items() if isinstance(data, Mapping) else [(None, data)]
        for key, part in parts:
            if hasattr(part := part.data if isinstance(part, Declared) else part, "iloc"):
                indexes[name if key is None else f"{name}[{key!r}]"] = part.index
    named = list(indexes.items())
    for position, (name, index) in enumerate(named):
        for earlier, other in named[:position]:
            differs = len(index) == len(other) and not index.equals(other)
            if differs and index.isin(other).all() and other.isin(index).all():
                raise ValueError(
                    f"{earlier} and {name} have the same pandas index in different orders, and "
                    "rows pair by position: align them with .loc, or if the positions are right, "
                    "drop the indexes with .reset_index(drop=True)"
                )


def describe_column(name: str, names: Sequence[str], column: int) -> str:
    """What a message calls one column of an argument."""
    if names[column]:
        return f"{name} column {names[column]!r}"
    return name if len(names) == 1 else f"{name} column {column}"


def _parse_array(data: Tensor | np.ndarray, name: str) -> Parsed:
    if data.ndim == 0:
        what = "a single value" if data.dtype != object else f"a {type(data.item()).__name__}"
        raise ValueError(f"{name} must have one row for each sample, but is {what}")
    rows, width = data.shape[0], math.prod(data.shape[1:])
    if isinstance(data, Tensor):
        if data.is_complex():
            raise ValueError(f"{name} holds complex numbers: pass their real and imaginary parts")
        if data.layout != torch.strided:
            _require_small(data.shape, name)
            data = data.to_dense()
        data = data.detach() if data.requires_grad else data
        data = data if data.ndim == 2 else data.reshape(rows, width)
        values, whole = data.to(widest_float(data.device)), not data.is_floating_point()
    elif data.dtype.names:
        return _parse_mapping({field: data[field] for field in data.dtype.names}, name)
    else:
        if np.ma.is_masked(data):
            data = np.where(np.ma.getmaskarray(data), None, data)  # type: ignore[call-overload]
        data = np.asarray(data).reshape(rows, width)
        if data.dtype.kind not in "biuf":
            return _parse_columns(list(data.T), ("",) * width, name, rows)
        values = torch.from_numpy(np.array(data, dtype=np.float64, order="C"))
        whole = data.dtype.kind != "f"
    if whole:
        return Parsed(values, tuple(Column(integers=(data, j)) for j in range(width)))
    return Parsed(values, (Column(),) * width)


def _as_array(data: Data, name: str) -> Tensor | np.ndarray:
    if hasattr(data, "toarray"):
        _require_small(data.shape, name)
        return data.toarray()
    try:
        if isinstance(data, list | tuple) and data and all(isinstance(x, Tensor) for x in data):
            return torch.stack(list(data))
        array = np.asarray(data)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} has rows of unequal length") from error
    # NumPy would turn the numbers of a mixed list into text, and round a list of 64-bit hashes.
    rounded = array.dtype.kind == "f" and (np.abs(array) >= 2**63).any()
    mixed = array.dtype.kind in "US" and array.ndim
    return np.asarray(data, dtype=object) if mixed or rounded else array


def _require_small(shape: Sequence[int], name: str) -> None:
    if math.prod(shape) > MAX_SPARSE_ENTRIES:
        raise ValueError(
            f"{name} is a sparse matrix of shape {tuple(shape)}, too large to make dense: reduce "
            "its columns first, with TruncatedSVD say"
        )


def _declare(parsed: Parsed, declared: Declared, name: str) -> Parsed:
    kinds, width = declared.kinds, len(parsed.columns)
    if isinstance(kinds, dict):
        named = all(column.name in kinds for column in parsed.columns)
        kinds = tuple(kinds[c.name] for c in parsed.columns) if named else tuple(kinds.values())
    elif isinstance(kinds, str):
        kinds = (kinds,) * width
    if len(kinds) != width:
        raise ValueError(f"{name} has {width} columns, but {len(kinds)} were declared")
    pairs = list(zip(parsed.columns, kinds, strict=True))
    if any(column.text is not None and kind != "label" for column, kind in pairs):
        raise ValueError(f"{name} was declared as numbers, but holds text")
    return Parsed(parsed.numbers, tuple(Column(c.name, k, c.text, c.integers) for c, k in pairs))


def _parse_mapping(data: Mapping[str, Data], name: str) -> Parsed:
    parts = {str(key): parse(item, f"{name}[{key!r}]") for key, item in data.items()}
    if len({len(part.numbers) for part in parts.values()}) != 1:
        raise ValueError(f"{name} must hold columns of equal length")
    columns = tuple(
        Column(key if len(part.columns) == 1 else f"{key}[{j}]", *column[1:])
        for key, part in parts.items()
        for j, column in enumerate(part.columns)
    )
    blocks = [part.numbers for part in parts.values()]
    device = next((block.device for block in blocks if not block.is_cpu), blocks[0].device)
    return Parsed(torch.cat([x.to(device, widest_float(device)) for x in blocks], 1), columns)


def _series_of(data: Data, name: str) -> list[Any] | None:
    """The columns of a frame or a series of any library; None if ``data`` is neither."""
    if isinstance(data, list | tuple):
        return None
    import narwhals.stable.v2 as nw  # here, so that users of tensors do not wait for it

    if pandas := sys.modules.get("pandas"):
        if isinstance(data, pandas.DataFrame):  # its names may repeat, which Narwhals refuses
            return [nw.from_native(column, series_only=True) for _, column in data.items()]
        if isinstance(data, pandas.api.extensions.ExtensionArray | pandas.CategoricalIndex):
            data = pandas.Series(data)
    if arrow := sys.modules.get("pyarrow"):  # Narwhals knows only its tables and chunked arrays
        data = arrow.table(data) if isinstance(data, arrow.RecordBatch) else data
        data = arrow.chunked_array([data]) if isinstance(data, arrow.Array) else data
    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError(f"{name} is a lazy frame: collect it first")
    if isinstance(frame, nw.DataFrame):
        return list(frame.iter_columns())
    return [frame] if isinstance(frame, nw.Series) else None


def _parse_series(series: list[Any], name: str, rows: int) -> Parsed:
    arrays, types = [column.to_numpy() for column in series], [type(c.dtype) for c in series]
    for j, column in enumerate(series):
        if arrays[j].ndim > 1:
            raise ValueError(f"{name} holds sequences: give each number a column of its own")
        if arrays[j].dtype.kind == "f" and not types[j].is_float():  # nulls made them floats
            arrays[j] = np.array(column.to_list(), dtype=object)
    names = tuple(column.name if isinstance(column.name, str) else "" for column in series)
    values, columns = _parse_columns(arrays, names, name, rows)
    labelled = (
        column._replace(kind="label") if own.__name__ in ("Categorical", "Enum") else column
        for column, own in zip(columns, types, strict=True)
    )
    return Parsed(values, tuple(labelled))


def _parse_columns(arrays: list[np.ndarray], names: Sequence[str], name: str, rows: int) -> Parsed:
    values, columns = np.full((len(arrays), rows), np.nan), []
    for j, array in enumerate(arrays):
        known, typed = slice(None), array
        if array.dtype.kind == "O":
            known, typed = _unbox(array, describe_column(name, names, j))
        if typed.dtype.kind in "mM":
            typed = (typed - np.zeros((), typed.dtype)) / np.timedelta64(1, "s")
        if typed.dtype.kind == "c":
            raise ValueError(f"{name} holds complex numbers: pass their real and imaginary parts")
        if typed.dtype.kind in "biuf":
            values[j, known] = typed
            whole = typed.dtype.kind in "iu" or (
                array.dtype.kind == "O" and len(typed) and all(type(x) is int for x in array[known])
            )
            columns.append(Column(names[j], integers=(array[:, None], 0) if whole else None))
        else:
            values[j, known], text = 0, np.full(rows, None)
            text[known] = np.fromiter(map(str, typed.tolist()), object, len(typed))
            columns.append(Column(names[j], "label", text.tolist()))
    return Parsed(torch.from_numpy(values.T.copy()), tuple(columns))


def _unbox(objects: np.ndarray, place: str) -> tuple[Any, np.ndarray]:
    """An index of the objects that are not missing, and those, typed if numbers or dates."""
    types = set(map(type, objects))
    if any(issubclass(kind, list | tuple | dict | np.ndarray | Tensor) for kind in types):
        raise ValueError(f"{place} holds sequences: give each number a column of its own")
    if types == {str}:
        return slice(None), objects
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    known = np.array([x is not None and x is not missing and x == x for x in objects], dtype=bool)
    present = objects[known]
    types = set(map(type, present))
    numeric = {kind for kind in types if issubclass(kind, numbers.Number | np.bool_)}
    if types == numeric:
        array = np.array(present.tolist())
        return known, array.astype(np.float64) if array.dtype.kind == "O" else array
    if all(issubclass(kind, date) for kind in types):
        plain = [
            t.astimezone(UTC).replace(tzinfo=None) if getattr(t, "tzinfo", None) else t
            for t in present
        ]
        return known, np.array(plain, dtype="datetime64[us]")
    if numeric:
        row = next(row for row in known.nonzero()[0] if type(objects[row]) not in numeric)
        raise ValueError(f"{place} mixes numbers with text, such as {objects[row]!r} in row {row}")
    return known, present
