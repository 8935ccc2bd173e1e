"""A table whose columns are picked by name and typed on demand."""

import difflib
import fnmatch
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pandas as pd

from circe_torch.tables.cells import decimal_marks, read_column, read_identifiers, read_labels

_EXACT_INTEGERS = 2**53  # float64 holds every integer below this


@dataclass(eq=False)
class Table:
    """The raw cells of a file. Only the columns that are selected need to be well formed.

    Attributes:
        source: Names the file in messages.
        columns: The names in the header, which may repeat.
        cells: One column per name, indexed by the row's number in the file.
        decimal: The decimal mark, where the user has given it.
        expects_points: Whether 1.234 is a decimal when nothing else in the file tells.
        blocks: Names that stand for several columns, as that of a 2-D array does.
        other_sheets: Where else in a spreadsheet a missing column could be.
    """

    source: str
    columns: list[str]
    cells: pd.DataFrame = field(repr=False)
    decimal: str | None = None
    expects_points: bool = True
    blocks: Mapping[str, list[str]] = field(default_factory=dict)
    other_sheets: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def decimal_mark(self) -> str | None:
        """The mark that the user gave, or else the only one that the first rows show."""
        if self.decimal is not None:
            return self.decimal
        text = self.cells.head(1000).select_dtypes("string")
        marks = set().union(*(decimal_marks(column.str.strip()) for _, column in text.items()))
        return marks.pop() if len(marks) == 1 else None

    def pick(self, patterns: Iterable[str]) -> list[str]:
        """The columns that these names, or patterns such as `emb_*`, select; each once.

        Where no name matches exactly, letter case is ignored, and so is the difference between
        spaces, hyphens and underscores.
        """
        return list(dict.fromkeys(name for pattern in patterns for name in self._match(pattern)))

    def select(
        self,
        names: Sequence[str],
        *,
        labels: Collection[str] = (),
        identifiers: Collection[str] = (),
        drop_missing: bool = False,
    ) -> pd.DataFrame:
        """These columns, indexed by the row's number in the file.

        Words become categoricals, whole numbers int64, other numbers float64, and dates days.
        If there are dates, `attrs["dates"]` names their columns.

        Args:
            names: As `pick` returns them.
            labels: Columns to take as categoricals, just as they are written.
            identifiers: Likewise, except that NA and its kin mean missing.
            drop_missing: Leave out the rows with a missing value, which are otherwise an error.
        """
        readers = dict.fromkeys(identifiers, read_identifiers) | dict.fromkeys(labels, read_labels)
        columns = {name: self._read(name, readers.get(name)) for name in names}
        columns |= {n: self._read(n, read_identifiers) for n in names if _are_long_ids(columns[n])}
        frame = pd.DataFrame(columns, index=self.cells.index)
        missing = frame.isna()
        incomplete = missing.any(axis=1)
        if incomplete.all():
            empty = missing.columns[missing.all()]
            cause = f"column {empty[0]!r} has no values" if len(empty) else "no row is complete"
            raise ValueError(f"{self.source}: {cause}")
        if incomplete.any() and not drop_missing:
            row = incomplete.idxmax()
            raise ValueError(
                f"{self.source}: {incomplete.sum():,} of {len(frame):,} rows have a missing value, "
                f"the first in row {row}, column {missing.loc[row].idxmax()!r}; fill them in, or "
                "leave them out with the drop-missing option"
            )
        frame = pd.DataFrame({name: _narrow(column) for name, column in frame[~incomplete].items()})
        if dates := [name for name, column in columns.items() if column.attrs.get("dates")]:
            frame.attrs["dates"] = dates
        return frame

    def find(self, name: str) -> str | None:
        """The column of this name, or else the only one that differs just in case or spacing."""
        if name in self._positions:
            return name
        alike = [own for own in self._positions if _simplify(own) == _simplify(name)]
        return alike[0] if len(alike) == 1 else None

    def column(self, name: str, *, labels: bool = False) -> pd.Series:
        """One column, typed as by `select`, but with every row: NaN where a value is missing."""
        return self._read(name, read_labels if labels else None)

    def beside(self, other: "Table") -> "Table":
        """This table with the columns of `other` added, their rows paired by position."""
        if len(other) != len(self):
            raise ValueError(
                f"{other.source} has {len(other):,} rows, but {self.source} has {len(self):,}"
            )
        cells = pd.concat(
            [self.cells, other.cells.set_axis(self.cells.index)], axis=1, ignore_index=True
        )
        return replace(self, columns=self.columns + other.columns, cells=cells)

    def _match(self, pattern: str) -> list[str]:
        if pattern in self.blocks:
            return self.blocks[pattern]
        if pattern in self.columns:
            return [pattern]
        wanted = _simplify(pattern)
        simple = {name: _simplify(name) for name in [*self.blocks, *self.columns]}
        alike = [name for name in simple if simple[name] == wanted]
        if len(alike) > 1:
            raise ValueError(f"{self.source}: {pattern!r} could be any of the columns {alike}")
        if alike:
            return self._match(alike[0])
        if matches := [name for name in self.columns if fnmatch.fnmatchcase(simple[name], wanted)]:
            return matches
        nearest = max(
            simple, key=lambda n: difflib.SequenceMatcher(None, wanted, simple[n]).ratio()
        )
        sheets = f"; the sheet option picks one of {self.other_sheets}" if self.other_sheets else ""
        raise ValueError(
            f"{self.source} has no column {pattern!r}; the nearest is {nearest!r}{sheets}"
        )

    def _read(self, name: str, reader: Callable[[pd.Series], pd.Series] | None) -> pd.Series:
        copies = [self.cells.iloc[:, position] for position in self._positions.get(name, [])]
        if not copies:
            raise ValueError(f"{self.source} has no column {name!r}")
        if not all(copy.equals(copies[0]) for copy in copies[1:]):
            raise ValueError(f"{self.source} has {len(copies)} different columns named {name!r}")
        try:
            return reader(copies[0]) if reader else read_column(copies[0], self._settle_mark)
        except ValueError as error:
            raise ValueError(f"{self.source}: column {name!r} {error}") from error

    def _settle_mark(self, cell: str) -> str | None:
        return self.decimal_mark or ("." if self.expects_points and "," not in cell else None)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.columns):
            positions.setdefault(name, []).append(position)
        return positions


def _simplify(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


def _are_long_ids(column: pd.Series) -> bool:
    """Recurring numbers that are too long for float64, in which they would merge."""
    if column.dtype.kind != "f" or not column.abs().max() >= _EXACT_INTEGERS:
        return False
    return (column.abs() < _EXACT_INTEGERS).mean() < 0.5 and 2 * column.nunique() <= len(column)


def _narrow(column: pd.Series) -> pd.Series:
    """12 and 12.0 are one value, whichever way a program wrote it."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    whole = column.abs().max() < _EXACT_INTEGERS and (column == column.round()).all()
    return column.astype("int64") if whole else column
