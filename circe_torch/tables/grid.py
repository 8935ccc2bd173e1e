"""Finding the table in a grid of text cells: its header, its rows, and what surrounds them."""

import re
import unicodedata

import numpy as np
import pandas as pd

_HEAD_ROWS = 50
_NUMBER_LIKE = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")
_SUMMARY = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|mean|average)\W*", re.IGNORECASE)


def split_header(grid: pd.DataFrame, allow_margin: bool) -> tuple[list[str], pd.DataFrame]:
    """The column names, and the non-empty rows below them, indexed by their row in the file.

    Args:
        grid: Every cell of a file or sheet, as text.
        allow_margin: Whether cells to the right of the last name are notes. In delimited text
            they mean instead that a row has slipped.
    """
    grid = grid.fillna("").apply(lambda column: column.str.strip())
    grid.index = pd.RangeIndex(1, len(grid) + 1)
    filled = (grid != "").to_numpy(dtype=bool)
    grid, filled = grid[filled.any(axis=1)], filled[filled.any(axis=1)]
    if len(grid) < 2:
        raise ValueError("it has no rows of data below a header")

    position = _find_header(grid.head(_HEAD_ROWS).to_numpy(dtype=object), filled[:_HEAD_ROWS])
    header = [unicodedata.normalize("NFC", cell) for cell in grid.iloc[position]]
    width = np.flatnonzero(filled[position])[-1] + 1
    cells, filled = grid.iloc[position + 1 :], filled[position + 1 :]
    if not allow_margin and (slipped := filled[:, width:].any(axis=1)).any():
        raise ValueError(
            f"row {cells.index[slipped][0]} has more cells than the {width} names of the header "
            f"in row {grid.index[position]}; name every column, and quote text that holds the "
            "separator"
        )
    cells = cells.iloc[filled[:, :width].any(axis=1), :width]
    if cells.empty:
        raise ValueError("it has no rows of data below a header")
    _refuse_summary(cells)
    names = [name or f"column {index}" for index, name in enumerate(header[:width], 1)]
    return names, cells


def _find_header(head: np.ndarray, filled: np.ndarray) -> int:
    """A title, export details or a row of group names leaves gaps; a header leaves few or none."""
    used = np.flatnonzero(filled[len(filled) // 2 :].mean(axis=0) > 0.5)
    # An index column, as pandas writes it, has no name.
    needed = used[1:] if len(used) > 2 else used
    first_full = int(filled[:, needed].all(axis=1).argmax())
    words = [sum(not _NUMBER_LIKE.fullmatch(c) for c in row if c) for row in head[: first_full + 1]]
    position = max(range(first_full + 1), key=lambda row: (words[row], row))
    if any(_NUMBER_LIKE.fullmatch(cell) and not cell.isdigit() for cell in head[position]):
        raise ValueError("it starts with numbers, not with a header; add a row of column names")
    return position


def _refuse_summary(cells: pd.DataFrame) -> None:
    """A row of totals would pass for one more case, with wild values."""
    for column, word in cells.iloc[-1].items():
        if _SUMMARY.fullmatch(word) and (cells[column] == word).sum() == 1:
            raise ValueError(
                f"row {cells.index[-1]} looks like a summary ({word!r}); delete that row"
            )
