"""The file formats that a table can come in."""

import csv
import gzip
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circe_torch.tables.delimited import split_text
from circe_torch.tables.grid import split_header
from circe_torch.tables.table import Table

MAX_BYTES = 2 * 2**30
"""The most that a file which is read whole may hold, once it is decompressed."""

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth")

_PARQUET_SUFFIXES = (".parquet", ".pq")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_SUFFIXES = (".zip", ".bz2", ".xz", ".json", ".jsonl", ".pkl", ".pickle", ".feather", ".h5")
_MOST_DEFLATED = 1032  # times; the best ratio that gzip can reach
_LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")
_FILE_FAULTS = (ValueError, OSError, EOFError, LookupError)
_FORMAT_FAULTS = (csv.Error, zipfile.BadZipFile, zlib.error)


def read_table(
    path: str | PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Table:
    """Read delimited text, Parquet, a spreadsheet, or arrays, of at most 2 GiB.

    The suffix gives the format; any unknown one is delimited text, whose dialect is worked out.
    Every fault of the file is a `ValueError` whose one line names the cause.

    Args:
        path: A `.csv`, `.tsv`, `.csv.gz`, `.parquet`, `.xlsx`, `.npy`, `.npz` or `.pt` file.
        sheet: The name of a spreadsheet's sheet; by default the first that is visible.
        decimal: The decimal mark, `"."` or `","`, for files that leave it ambiguous.
        encoding: Of a text file.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = Path(folder, "scores.csv")
        ...     _ = path.write_text("Scores of March\\n\\nScore;Region\\n0,5;NA\\n1,25;EU\\n")
        ...     table = read_table(path)
        >>> table.select(table.pick(["score", "region"])).to_dict("list")
        {'Score': [0.5, 1.25], 'Region': ['NA', 'EU']}
    """
    [table] = _read(Path(path), None, sheet, decimal, encoding)
    return table


def read_chunks(
    path: str | PathLike[str],
    *,
    rows: int = 50_000,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Iterator[Table]:
    """Read as `read_table` does, but delimited text or Parquet of any size, `rows` at a time.

    Other formats come as one chunk. A faulty row is an error only when its chunk is reached.
    """
    if rows < 1:
        raise ValueError(f"rows must be positive, got {rows}")
    return _read(Path(path), rows, sheet, decimal, encoding)


def _read(
    path: Path, rows: int | None, sheet: str | None, decimal: str | None, encoding: str
) -> Iterator[Table]:
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if not path.is_file():
        raise ValueError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    suffix = path.suffix.lower()
    with _naming_faults(path, encoding):
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        if suffix in _OTHER_SUFFIXES:
            raise ValueError(f"{suffix} files are not read; save the table as CSV or Parquet")
        if sheet is not None and suffix not in _SPREADSHEET_SUFFIXES:
            raise ValueError("it is not a spreadsheet, so leave out the sheet option")
        whole = rows is None or suffix in ARRAY_SUFFIXES + _SPREADSHEET_SUFFIXES
        if whole and _is_too_large(path):
            raise ValueError(
                f"it holds data over the limit of {MAX_BYTES // 2**30} GiB; save a random sample "
                "of its rows, or only the columns you need"
            )
        if suffix in ARRAY_SUFFIXES:
            yield _from_columns(path, _load_arrays(path), decimal)
        elif suffix in _PARQUET_SUFFIXES:
            yield from _read_parquet(path, rows, decimal)
        elif suffix in _SPREADSHEET_SUFFIXES:
            yield _read_spreadsheet(path, sheet, decimal)
        else:
            yield from _read_text(path, rows, encoding, decimal)


@contextmanager
def _naming_faults(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not {encoding} text; save it as CSV UTF-8, or name its encoding "
            "with the encoding option, such as cp1252 or utf-16"
        ) from error
    except _FILE_FAULTS + _FORMAT_FAULTS as error:
        raise ValueError(f"{path.name}: {' '.join(str(error).split())}") from error


def _is_too_large(path: Path) -> bool:
    """Whether the file, decompressed, is over the limit. It is measured without being held."""
    size, suffix = path.stat().st_size, path.suffix.lower()
    if suffix == ".gz" and size * _MOST_DEFLATED > MAX_BYTES:
        size = 0  # gzip records its size only modulo 4 GiB
        with gzip.open(path) as file:
            while size <= MAX_BYTES and (block := file.read(2**20)):
                size += len(block)
    elif suffix in _PARQUET_SUFFIXES:
        from pyarrow import parquet

        about = parquet.read_metadata(path)
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        size = max(size, about.num_rows * about.num_columns)  # a repeated value is stored once
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    return size > MAX_BYTES


def _read_text(path: Path, rows: int | None, encoding: str, decimal: str | None) -> Iterator[Table]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding) as file:
        separator, records = split_text(file)
        for names, cells in split_header(records, rows, allow_margin=False):
            # Semicolons are how a locale with decimal commas writes CSV; there 1.234 is in doubt.
            table = Table(path.name, names, cells, decimal=decimal, expects_points=separator != ";")
            yield table
            if rows is not None:  # what one chunk shows holds for the next
                decimal = table.decimal_mark


def _read_spreadsheet(path: Path, sheet: str | None, decimal: str | None) -> Table:
    from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum

    try:
        with pd.ExcelFile(path, engine="calamine") as file:
            sheets = [s for s in file.book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            titles = [about.name for about in sheets]
            if sheet is None:
                sheet = min(sheets, key=lambda s: s.visible != SheetVisibleEnum.Visible).name
            elif sheet not in titles:
                raise ValueError(f"no sheet {sheet!r}; the sheets are {titles}")
            grid = pd.read_excel(file, sheet, header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise ValueError(f"not a readable spreadsheet ({error})") from error
    rows = ([_cell_text(cell) for cell in row] for row in grid.to_numpy())
    [(names, cells)] = split_header(rows, None, allow_margin=True)
    source = f"{path.name} (sheet {sheet!r})" if len(titles) > 1 else path.name
    others = [title for title in titles if title != sheet]
    return Table(source, names, cells, decimal=decimal, other_sheets=others)


def _cell_text(cell: object) -> str:
    """A typed number is written so that it reads one way only: 1.2340 is never 1,234."""
    if not isinstance(cell, float):
        return str(cell)
    text = str(cell).removesuffix(".0")
    return text + "0" if _LIKE_THOUSANDS.fullmatch(text) else text


def _read_parquet(path: Path, rows: int | None, decimal: str | None) -> Iterator[Table]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        first_row = 1
        for batch in file.iter_batches(rows) if rows and file.metadata.num_rows else [file.read()]:
            frame = batch.to_pandas()
            if any(name is not None for name in frame.index.names):
                frame = frame.reset_index(allow_duplicates=True)
            columns = {str(name): _stack_vectors(column) for name, column in frame.items()}
            yield _from_columns(path, columns, decimal, first_row)
            first_row += len(frame)


def _stack_vectors(column: pd.Series) -> Any:
    """A column of equally long lists is a block of columns, such as an embedding."""
    if column.dtype != object:
        return column
    shapes = {cell.shape if isinstance(cell, np.ndarray) else None for cell in column}
    return np.stack(column.tolist()) if len(shapes) == 1 and None not in shapes else column


def _load_arrays(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".pt", ".pth"):
        return _load_tensors(path)
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            return dict(loaded)
    except ValueError as error:
        raise ValueError(
            "not plain arrays of numbers or strings; Python objects are never unpickled"
        ) from error


def _load_tensors(path: Path) -> dict[str, Any]:
    import torch

    problem = "not a tensor or a dict of tensors; Python objects are never unpickled"
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, LookupError) as error:
        raise ValueError(problem) from error
    arrays = {}
    for name, value in (loaded if isinstance(loaded, Mapping) else {path.stem: loaded}).items():
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        elif not isinstance(value, list | tuple):
            raise ValueError(f"{name!r} is {problem}")
        arrays[str(name)] = np.asarray(value)
    return arrays


def _from_columns(
    path: Path, arrays: dict[str, Any], decimal: str | None, first_row: int = 1
) -> Table:
    """An array of several columns gives `name_0`, `name_1` and so on, all picked by `name`."""
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"its arrays have unequal row counts: {counts}")
    if not any(counts.values()):
        raise ValueError("it has no rows of data")
    names, frames, blocks = [], [], {}
    for name, array in arrays.items():
        frame = pd.DataFrame(array.reshape(len(array), -1) if array.ndim > 1 else array)
        width = frame.shape[1]
        blocks[name] = [name] if width == 1 else [f"{name}_{i}" for i in range(width)]
        names += blocks[name]
        frames.append(frame.set_axis(pd.RangeIndex(first_row, first_row + len(frame))))
    cells = pd.concat(frames, axis=1, ignore_index=True)
    return Table(path.name, names, cells, decimal=decimal, blocks=blocks)
