"""Writing a table chunk by chunk, so that its text stays text."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_PARQUET_SUFFIXES = (".parquet", ".pq")
# What a spreadsheet would run. After +, - or @ that takes a call or a link: -5 and @ann are safe.
_FORMULA = r"(?s)^\s*(=.|[-+@].*([A-Za-z_][\w.]*\(|[|!]))"


class Written(NamedTuple):
    """How many rows were written, and how many cells had to be kept from running as formulas."""

    rows: int
    formulas: int


def check_output(path: str | PathLike[str], source: str | PathLike[str]) -> None:
    """Refuse, before the work, a place that cannot or must not be written."""
    path = Path(path)
    if path.suffix.lower() not in (*_SEPARATORS, *_PARQUET_SUFFIXES):
        raise ValueError(f"the output must end in .csv, .tsv or .parquet, got {path.name!r}")
    if path.exists() and Path(source).exists() and path.samefile(source):
        raise ValueError(f"{path} is the input; choose another name for the output")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written: is its folder missing, or read-only?")


def write_chunks(chunks: Iterable[pd.DataFrame], path: str | PathLike[str]) -> Written:
    """Write frames of the same columns as one CSV, TSV or Parquet file, whole or not at all.

    In CSV and TSV a cell that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    path = Path(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    tables = map(_to_arrow, chunks)
    try:
        with partial.open("wb") as file:
            if separator := _SEPARATORS.get(path.suffix.lower()):
                written = _write_text(tables, file, separator)
            else:
                written = _write_parquet(tables, file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return written


def _to_arrow(frame: pd.DataFrame) -> pa.Table:
    columns = [pa.array(column, from_pandas=True) for _, column in frame.items()]
    plain = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in columns]
    return pa.table(plain, names=[str(name) for name in frame.columns])


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> Written:
    from pyarrow import parquet

    first, rows = next(tables), 0
    # A column that is blank in the first chunk has no type yet, and only text can be blank so.
    fields = [f.with_type(pa.string()) if pa.types.is_null(f.type) else f for f in first.schema]
    with parquet.ParquetWriter(file, pa.schema(fields)) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(writer.schema))
            rows += len(table)
    return Written(rows, 0)


def _write_text(tables: Iterator[pa.Table], file: BinaryIO, separator: str) -> Written:
    rows = formulas = 0
    for table in tables:
        if not rows:
            names, formulas = _disarm(pa.array(table.column_names))
            header = io.StringIO()
            csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names.to_pylist())
            file.write(header.getvalue().encode())
        columns, counts = zip(*map(_disarm, table.columns), strict=True)
        file.write(_lines(pa.table(list(columns), names=table.column_names), separator))
        rows, formulas = rows + len(table), formulas + sum(counts)
    return Written(rows, formulas)


def _disarm(column: pa.Array) -> tuple[pa.Array, int]:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column, 0
    runs = pc.match_substring_regex(column, _FORMULA)
    if not (count := pc.sum(runs).as_py()):
        return column, 0
    return pc.if_else(runs, pc.utf8_replace_slice(column, 0, 0, "'"), column), count


def _lines(table: pa.Table, separator: str) -> pa.Buffer:
    def write(quoting: str) -> pa.Buffer:
        lines = pa.BufferOutputStream()
        options = {"include_header": False, "delimiter": separator, "quoting_style": quoting}
        pyarrow.csv.write_csv(table, lines, pyarrow.csv.WriteOptions(**options))
        return lines.getvalue()

    try:
        return write("none")
    except pa.ArrowInvalid:  # some cell needs quotes, and Arrow then quotes all text
        return write("needed")
