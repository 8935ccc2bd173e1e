"""Scoring new rows with a table job's model: a frame in memory, or a file of any size."""

import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from torch import nn

from circe_torch.tables import Table, read_chunks
from circe_torch.tables.writing import check_output, write_chunks

from .data.embeddings import check_embeddings, open_embeddings
from .data.task import Task
from .folder import TEST_PREDICTIONS
from .predictor import Builder, Predictor

PathName = str | PathLike[str]

_CHUNK_ROWS = 50_000
_CHUNK_INPUTS = 2**24  # 64 MB of float32, however wide the model's inputs are


def predict(
    job: PathName,
    rows: Any,
    *,
    embeddings: Any = None,
    prefix: str = "",
    network: Builder | None = None,
) -> pd.DataFrame:
    """`rows` with the predictions of a `circe-run` job on a table added.

    It adds `prediction`, in the target's own labels or units. For two classes it adds `score`, the
    probability of the one that sorts last; for more, `score_CLASS` for each. Missing values are
    filled as in training, and categories that training never saw are named in a warning.

    Args:
        job: The job's folder.
        rows: A pandas or polars frame, a dict of columns, or the path of a file. Columns go by
            name; the target and the nuisance need not be there.
        embeddings: An array or `.npy` file, row for row, if the job had `data.embeddings`.
        prefix: For the names of the added columns, should `rows` have such columns already.
        network: The function that the job had as `model._target_`, if it was your own.
    """
    predictor = Predictor.load(job, network)
    if isinstance(rows, str | PathLike):
        tables = read_chunks(rows, rows=_chunk_rows(predictor))
        scored = pd.concat(_score(predictor, tables, embeddings, prefix), ignore_index=True)
    else:
        frame = _as_pandas(rows)
        tables = _split(frame, _chunk_rows(predictor))
        scored = pd.concat(_score(predictor, tables, embeddings, prefix))
        scored.columns = [*frame.columns, *scored.columns[frame.shape[1] :]]
    for note in predictor.notes():
        warnings.warn(note, stacklevel=2)
    return scored


def predict_file(
    job: PathName,
    source: PathName,
    output: PathName,
    *,
    embeddings: Any = None,
    prefix: str = "",
    network: Builder | None = None,
    **reading: Any,
) -> list[str]:
    """As `predict`, from one file to another in bounded memory; returns what the user should know.

    Args:
        output: A `.csv`, `.tsv` or `.parquet` file. It appears only once every row is scored.
        **reading: `sheet`, `decimal` or `encoding`, as for `circe_torch.tables.read_table`.
    """
    check_output(output, source)
    predictor = Predictor.load(job, network)
    tables = read_chunks(source, rows=_chunk_rows(predictor), **reading)
    written = write_chunks(_score(predictor, tables, embeddings, prefix), output)
    notes = [f"wrote {written.rows:,} rows to {Path(output)}"]
    target = predictor.preprocessing.target
    if target.classes is not None and len(target.classes) == 2:
        notes.append(
            f"{prefix}score is the probability that {target.name} is {target.classes[1]!r}"
        )
    if written.formulas:
        notes.append(
            f"{written.formulas:,} cells that a spreadsheet would run as formulas now start with "
            "an apostrophe; a .parquet output keeps them as they were"
        )
    return notes + predictor.notes()


def keep_model(job: Path, network: nn.Module, task: Task, model: Any) -> None:
    """Leave in the folder of a job on a table what `predict` needs, and its test predictions."""
    if task.preprocessing is None or task.test_columns is None:
        return
    predictor, target = Predictor(network, task.preprocessing, model), task.preprocessing.target
    predictor.save(job)
    known = task.test_columns.copy()
    known[target.name] = target.written(known[target.name])
    added = predictor.score_inputs(task.test.inputs, known.index).reset_index(names="row")
    while added.columns.isin(known.columns).any():
        added = added.add_prefix("model_")
    rows = pd.concat([added.iloc[:, :1], known.reset_index(drop=True), added.iloc[:, 1:]], axis=1)
    write_chunks([rows.sort_values(added.columns[0])], job / TEST_PREDICTIONS)


def _score(
    predictor: Predictor, tables: Iterator[Table], embeddings: Any, prefix: str
) -> Iterator[pd.DataFrame]:
    """Each chunk's own cells, with the model's columns after them."""
    array: np.ndarray | None = None
    if embeddings is not None:
        is_path = isinstance(embeddings, str | PathLike)
        array = open_embeddings(embeddings) if is_path else check_embeddings(embeddings)
    done = 0
    for table in tables:
        start, done = done, done + len(table)
        if array is not None and done > len(array):
            raise ValueError(f"the embeddings have {len(array):,} rows, but the table has more")
        added = predictor.score(table, None if array is None else array[start:done])
        added = added.add_prefix(prefix)
        if taken := [name for name in added if name in table.columns]:
            raise ValueError(
                f"{table.source} already has a column {taken[0]!r}: set the prefix option, "
                "such as model_, to name the new columns apart"
            )
        cells = table.cells.set_axis(table.columns, axis=1)
        yield pd.concat([cells, added], axis=1)
    if array is not None and done < len(array):
        raise ValueError(f"the embeddings have {len(array):,} rows, but the table has {done:,}")


def _chunk_rows(predictor: Predictor) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_INPUTS // predictor.preprocessing.width))


def _as_pandas(rows: Any) -> pd.DataFrame:
    frame = nw.from_native(rows, eager_only=True, pass_through=True)
    is_foreign = isinstance(frame, nw.DataFrame) and not isinstance(rows, pd.DataFrame)
    frame = frame.to_pandas() if is_foreign else pd.DataFrame(rows)
    if not len(frame):
        raise ValueError("there are no rows to score")
    return frame


def _split(frame: pd.DataFrame, rows: int) -> Iterator[Table]:
    names = [str(name) for name in frame.columns]
    for start in range(0, len(frame), rows):
        yield Table("the frame", names, frame.iloc[start : start + rows])
