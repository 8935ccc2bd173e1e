"""The file formats that a table can come in."""

import csv
import gzip
import io
import pickle
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import clevercsv
import numpy as np
import pandas as pd

from circe_torch.tables.grid import split_header
from circe_torch.tables.table import Table

MAX_BYTES = 2 * 2**30
ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth")

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_SUFFIXES = (".zip", ".bz2", ".xz", ".json", ".jsonl", ".pkl", ".pickle", ".feather", ".h5")
_SAMPLE_LINES = 50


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
        sheet: The name of a spreadsheet's sheet; by default the first.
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
    path = Path(path)
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if not path.is_file():
        raise ValueError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"{path.name} has {size / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB; "
            "save a random sample of its rows, or only the columns you need"
        )
    suffix = path.suffix.lower()
    try:
        if not size:
            raise ValueError("the file is empty")
        if suffix in _OTHER_SUFFIXES:
            raise ValueError(f"{suffix} files are not read; save the table as CSV or Parquet")
        if suffix in ARRAY_SUFFIXES:
            return _from_columns(path, _load_arrays(path), decimal)
        if suffix in (".parquet", ".pq"):
            return _from_columns(path, _load_parquet(path), decimal)
        if suffix in _SPREADSHEET_SUFFIXES:
            return _read_spreadsheet(path, sheet, decimal)
        return _read_text(path, encoding, decimal)
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not {encoding} text; save it as CSV UTF-8, or name its encoding "
            "with the encoding option, such as cp1252 or utf-16"
        ) from error
    except (ValueError, OSError, EOFError, LookupError, csv.Error, zipfile.BadZipFile) as error:
        raise ValueError(f"{path.name}: {' '.join(str(error).split())}") from error


def _read_text(path: Path, encoding: str, decimal: str | None) -> Table:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=encoding) as file:
        sample = "".join(file.readline() for _ in range(_SAMPLE_LINES))
        sample = sample.removeprefix("\ufeff").replace("\0", "")
        dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
        separator = (dialect and dialect.delimiter) or ","
        quote = (dialect and dialect.quotechar) or '"'
        rows = csv.reader(
            io.StringIO(sample), delimiter=separator, quotechar=quote, skipinitialspace=True
        )
        file.seek(0)
        chunks = pd.read_csv(
            file,
            sep=separator,
            quotechar=quote,
            header=None,
            names=range(max([1, *map(len, rows)])),
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,  # so that errors count rows as an editor does
            skipinitialspace=True,
            chunksize=10_000,
        )
        grid = pd.concat(chunks)
    names, cells = split_header(grid, allow_margin=False)
    # Semicolons are how a locale with decimal commas writes CSV, and there 1.234 is in doubt.
    return Table(path.name, names, cells, decimal=decimal, expects_points=separator != ";")


def _read_spreadsheet(path: Path, sheet: str | None, decimal: str | None) -> Table:
    from python_calamine import CalamineError

    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            sheets = book.sheet_names
            if sheet is not None and sheet not in sheets:
                raise ValueError(f"no sheet {sheet!r}; the sheets are {sheets}")
            sheet = sheets[0] if sheet is None else sheet
            grid = pd.read_excel(book, sheet, header=None, dtype=str, na_filter=False)
    except CalamineError as error:
        raise ValueError(f"not a readable spreadsheet ({error})") from error
    names, cells = split_header(grid.astype("string[pyarrow]"), allow_margin=True)
    source = f"{path.name} (sheet {sheet!r})" if len(sheets) > 1 else path.name
    others = [name for name in sheets if name != sheet]
    return Table(source, names, cells, decimal=decimal, other_sheets=others)


def _load_parquet(path: Path) -> dict[str, Any]:
    frame = pd.read_parquet(path)
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    return {str(name): _stack_vectors(column) for name, column in frame.items()}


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


def _from_columns(path: Path, arrays: dict[str, Any], decimal: str | None) -> Table:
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
        frames.append(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)))
    cells = pd.concat(frames, axis=1, ignore_index=True)
    return Table(path.name, names, cells, decimal=decimal, blocks=blocks)
