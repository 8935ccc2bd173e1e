"""Finding the table in rows of text cells: its header, its rows, and what surrounds them."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from circe_torch.tables.delimited import NUMBER_LIKE

_HEAD_ROWS = 50
_BATCH_CELLS = 500_000  # held as Python strings at one time, at about 60 bytes each
_SUMMARY = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|mean|average)\W*", re.IGNORECASE)
_NO_ROWS = "it has no rows of data below a header"


def split_header(
    rows: Iterator[list[str]], chunk_rows: int | None, allow_margin: bool
) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """The column names, with each chunk of the non-empty rows below, indexed by row in the file.

    Args:
        rows: Every row of a file or sheet.
        chunk_rows: The most rows in a chunk; `None` gives one chunk.
        allow_margin: Whether cells to the right of the last name are notes. In delimited text
            they mean instead that a row has slipped.
    """
    numbered = ((number, row) for number, row in enumerate(rows, 1) if "".join(row).strip())
    head = list(islice(numbered, _HEAD_ROWS))
    if len(head) < 2:
        raise ValueError(_NO_ROWS)
    position, names = _find_header([row for _, row in head], allow_margin)
    body = _fit_rows(chain(head[position + 1 :], numbered), len(names), allow_margin)
    cells = _collect(islice(body, chunk_rows), len(names))
    if cells is None:
        raise ValueError(_NO_ROWS)
    while (following := _collect(islice(body, chunk_rows), len(names))) is not None:
        yield names, cells
        cells = following
    _refuse_summary(cells)
    yield names, cells


def _find_header(rows: list[list[str]], allow_margin: bool) -> tuple[int, list[str]]:
    """A title, export details or a row of group names leaves gaps; a header leaves few or none."""
    width = max(map(len, rows))
    head = [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows]
    filled = np.array(head, dtype=object) != ""
    used = np.flatnonzero(filled[len(filled) // 2 :].mean(axis=0) > 0.5)
    # An index column, as pandas writes it, has no name.
    needed = used[1:] if len(used) > 2 else used
    first_full = int(filled[:, needed].all(axis=1).argmax())
    words = [sum(not NUMBER_LIKE.fullmatch(c) for c in row if c) for row in head[: first_full + 1]]
    position = max(range(first_full + 1), key=lambda row: (words[row], row))
    if any(NUMBER_LIKE.fullmatch(cell) and not cell.isdigit() for cell in head[position]):
        raise ValueError("it starts with numbers, not with a header; add a row of column names")

    header = head[position][: np.flatnonzero(filled[position])[-1] + 1]
    below = head[position + 1 :]
    # R starts each row with a name of its own, and leaves that column out of the header.
    one_short = len(rows[position]) == len(header) == width - 1 and not allow_margin
    if one_short and all(row[-1] for row in below) and len({row[0] for row in below}) == len(below):
        header = ["", *header]
    names = [unicodedata.normalize("NFC", name) for name in header]
    return position, [name or f"column {index}" for index, name in enumerate(names, 1)]


def _fit_rows(
    rows: Iterator[tuple[int, list[str]]], width: int, allow_margin: bool
) -> Iterator[tuple[int, list[str]]]:
    for number, row in rows:
        if len(row) != width:
            if not allow_margin and "".join(row[width:]).strip():
                raise ValueError(
                    f"row {number} has more cells than the {width} names of the header; name "
                    "every column, and quote text that holds the separator"
                )
            row = row[:width] + [""] * (width - len(row))
            if not "".join(row).strip():
                continue
        yield number, row


def _collect(rows: Iterator[tuple[int, list[str]]], width: int) -> pd.DataFrame | None:
    """The rows as compact columns of text, or `None` if there are none."""
    numbers, batches = [], []
    while batch := list(islice(rows, 1 + _BATCH_CELLS // width)):
        numbers.append(np.array([number for number, _ in batch]))
        cells = pa.array(list(chain.from_iterable(row for _, row in batch)), pa.large_string())
        by_column = pc.take(cells, np.arange(len(cells)).reshape(-1, width).T.ravel())
        batches.append([by_column.slice(j * len(batch), len(batch)) for j in range(width)])
    if not batches:
        return None
    columns = {
        j: pd.arrays.ArrowStringArray(pa.chunked_array(parts))
        for j, parts in enumerate(zip(*batches, strict=True))
    }
    return pd.DataFrame(columns, index=np.concatenate(numbers), copy=False)


def _refuse_summary(cells: pd.DataFrame) -> None:
    """A row of totals would pass for one more case, with wild values."""
    for column, word in cells.iloc[-1].items():
        if _SUMMARY.fullmatch(word.strip()) and (cells[column] == word).sum() == 1:
            raise ValueError(
                f"row {cells.index[-1]} looks like a summary ({word!r}); delete that row"
            )
