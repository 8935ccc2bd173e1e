"""Decide, once and from its values alone, whether a column holds labels, numbers or either."""

import torch
from torch import Tensor

from circe_torch.inputs.containers import Column, Kind, Parsed
from circe_torch.state import record

FEW_VALUES = 10
"""A numeric column that repeats at most this many values holds labels."""

MAX_CODES = 1000
"""More distinct whole numbers than this are amounts, unless they count up like class indices."""

WIDE = 16
"""An array with more columns than this is a representation or an image: all numbers."""

_MOSTLY_DISTINCT = 0.9  # with more values than this share of the rows, hardly any recurs
_TOP_FIFTH = 0.06  # of the rows, at least: even classes put 20% there, and ages about 2%
_HEAD_ROWS = 256  # enough to dismiss a column of measurements without sorting it
_FEW_CLASSES = 16  # comparing with each is faster than a binary search
_EXACT_INTEGERS = 2**53  # float64 holds every integer below this


@record
class Field:
    """How one column is read.

    Attributes:
        name: Empty if the data has no names.
        guessed: Whether the kind was decided from the values, and not by a declaration or a type.
        counts_up: Whether a column of either kind looks like class indices. Code that can use
            only one reading then takes it for labels.
        table: The labels of a column of text, in order of first appearance. They are coded by
            their position in it.
        fractional: Whether labels have values such as 0.1, which differ between dtypes.
    """

    name: str
    kind: Kind
    guessed: bool = False
    counts_up: bool = False
    table: tuple[str, ...] | None = None
    fractional: bool = False

    @property
    def is_label(self) -> bool:
        return self.kind == "label" or self.counts_up


def infer_fields(parsed: Parsed) -> tuple[Field, ...]:
    """A field for each column of data that has no missing value."""
    columns = parsed.columns
    if len(columns) > WIDE and not any(column.name for column in columns):
        plain = Field("", "number", guessed=True)
        return tuple(
            [_infer(c, parsed.numbers[:, j]) if c.kind else plain for j, c in enumerate(columns)]
        )
    return tuple(_infer(column, parsed.numbers[:, j]) for j, column in enumerate(columns))


def labels_of(column: Column, numbers: Tensor) -> list[str | None] | None:
    """A column of text, or of integers that serve as text; None if it holds other numbers."""
    if column.text is not None:
        return column.text
    missing = numbers.isnan().tolist()
    if column.integers is None:
        return [None] * len(missing) if all(missing) else None
    matrix, j = column.integers
    pairs = zip(matrix[:, j].tolist(), missing, strict=True)
    return [None if unknown else str(integer) for integer, unknown in pairs]


def varying_columns(values: Tensor) -> Tensor:
    """A (d,) mask of the columns of (n, d) ``values`` that are not constant."""
    return (values != values[:1]).any(0)


def class_codes(values: Tensor) -> Tensor:
    """Number the distinct rows 0, 1, ... by first appearance, so that names do not matter."""
    positions = torch.arange(len(values), device=values.device)
    codes, count = torch.zeros_like(positions), 1
    for column in values.T if len(values) else ():
        within, size = _numbered(column)
        codes, count = _numbered(codes * size + within) if count > 1 else (within, size)
    first = positions.new_full((count,), len(values)).scatter_reduce(0, codes, positions, "amin")
    return first.argsort().argsort()[codes]


def distinct_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows in order of first appearance, and each row's number among them."""
    codes = class_codes(values)
    classes = values.new_empty(int(codes.max()) + 1, values.shape[1])
    classes[codes] = values
    return classes, codes


def same_rows(x: Tensor, y: Tensor) -> Tensor:
    """An (n, m) mask of the pairs of rows that are equal."""
    if not x.shape[1]:
        return x.new_ones(len(x), len(y), dtype=torch.bool)
    same = x[:, :1] == y[:, 0]
    for column in range(1, x.shape[1]):
        same &= x[:, column, None] == y[:, column]
    return same


def class_positions(labels: Tensor, classes: Tensor) -> Tensor:
    """Each of (n, d) rows' position among (k, d) ``classes``, or k if it is none of them."""
    if classes.shape[1] == 1 and len(classes) > _FEW_CLASSES:
        ordered, order = classes[:, 0].sort()
        nearest = torch.searchsorted(ordered, labels[:, 0].contiguous()).clamp_max(len(order) - 1)
        found, positions = ordered[nearest] == labels[:, 0], order[nearest]
    else:
        found, positions = same_rows(labels, classes).max(1)
    return torch.where(found, positions, len(classes))


def _numbered(column: Tensor) -> tuple[Tensor, int]:
    """An index for each value, and a bound on the indices. Small whole numbers need no sort."""
    lowest, highest = column.aminmax()
    if highest - lowest < len(column) and (column == column.round()).all():
        return (column - lowest).long(), int(highest - lowest) + 1
    distinct, indices = column.unique(return_inverse=True)
    return indices, len(distinct)


def _infer(column: Column, numbers: Tensor) -> Field:
    if column.kind == "number":
        return Field(column.name, "number")
    huge = column.integers is not None and numbers.abs().max() >= _EXACT_INTEGERS
    if column.text is not None or huge:
        table = tuple(map(str, dict.fromkeys(labels_of(column, numbers) or ())))
        # Huge integers that recur are identifiers. Others may be times, in nanoseconds.
        if column.kind == "label" or 2 * len(table) <= len(numbers):
            return Field(column.name, "label", table=table)
    kind = column.kind or _guess(numbers)
    return Field(
        column.name,
        kind,
        guessed=column.kind is None,
        counts_up=kind == "either" and _counts_up(numbers),
        fractional=kind == "label" and bool(numbers.frac().any()),
    )


def _guess(numbers: Tensor) -> Kind:
    """Labels are a few recurring values. Many recurring whole numbers may be codes or amounts."""
    head = numbers[:_HEAD_ROWS]
    if head.frac().any() and len(head.unique()) > FEW_VALUES:
        return "number"
    distinct, counts = numbers.unique(return_counts=True)
    if len(distinct) == 2:
        return "label"
    if len(distinct) == 1 or len(distinct) > _MOSTLY_DISTINCT * len(numbers):
        return "number"
    whole = not distinct.frac().any()
    if len(distinct) <= FEW_VALUES:
        # A rarely active unit has few values too, but only its zero recurs.
        return "label" if whole or counts.median() > 1 else "number"
    recur = len(distinct) <= min(len(numbers) / 2, MAX_CODES)
    return "either" if whole and (recur or _counts_up(numbers)) else "number"


def _counts_up(numbers: Tensor) -> bool:
    """Class indices start near 0 and use most values. Ages and counts thin out at the top."""
    lowest, highest = (end.item() for end in numbers.aminmax())
    starts_low = 0 <= lowest <= 1 + highest / 200  # a sample may miss the first of many classes
    top_fifth = (numbers > 0.8 * highest).sum().item() / len(numbers)
    # At least a quarter of the possible values occur.
    return starts_low and top_fifth >= _TOP_FIFTH and highest < 4 * len(numbers.unique())
