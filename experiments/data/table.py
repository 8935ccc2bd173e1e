"""The user's own table."""

from collections.abc import Sequence

import pandas as pd

from circe_torch.inputs import read
from circe_torch.tables import Table, read_table

from .embeddings import embedding_frame, open_embeddings
from .frames import frame_task
from .task import Kind, Task, check_choice

MIN_ROWS = 100

Columns = str | Sequence[str]


def table(
    path: str,
    target: str,
    nuisance: Columns,
    drop: Columns = (),
    labels: Columns = (),
    kind: str | None = None,
    drop_missing: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8",
    seed: int = 0,
    groups: str | None = None,
    embeddings: str | None = None,
    sheet: str | None = None,
) -> Task:
    """Predict one column of a file from all the others but the nuisance.

    Args:
        path: A CSV or Parquet file, or any other that `circe-audit` reads.
        target: The column to predict.
        nuisance: The columns that the prediction must not depend on.
        drop: Other columns to keep from the model, such as identifiers.
        labels: Columns of numbers that stand for categories.
        kind: `regression` or `classification`; by default, whichever the target looks like.
        drop_missing: Leave out rows that lack the target or nuisance. Inputs may always be missing.
        decimal: The decimal mark, where the file does not show it.
        encoding: Of a text file.
        seed: Decides the split.
        groups: A column that names each row's person or place. These stay on one side of the split.
        embeddings: An `.npy` file with a row of further inputs for each row of the table.
        sheet: Of a spreadsheet; by default the first.
    """
    if kind is not None:
        check_choice("kind", kind, ("regression", "classification"))
    file = read_table(
        path, sheet=None if sheet is None else str(sheet), decimal=decimal, encoding=encoding
    )
    targets, nuisances, dropped, declared, grouping = (
        file.pick(map(str, names if isinstance(names, list | tuple) else [names]))
        for names in (target, nuisance, drop, labels, () if groups is None else groups)
    )
    if len(targets) != 1:
        raise ValueError(f"target must be one column; got {targets}")
    (target,) = targets
    if not nuisances or target in nuisances:
        raise ValueError(f"nuisance must be columns other than the target; got {nuisances}")
    roles = [target, *nuisances]
    if len(grouping) > 1 or set(grouping) & set(roles):
        raise ValueError(f"groups must be one column, not the target or nuisance; got {grouping}")
    roles += grouping
    inputs = [name for name in dict.fromkeys(file.columns) if name not in {*roles, *dropped}]
    if not inputs and embeddings is None:
        raise ValueError(f"{path} has no column left to predict {target!r} from")

    frame = file.select(roles, labels=declared, identifiers=grouping, drop_missing=drop_missing)
    if len(frame) < MIN_ROWS:
        raise ValueError(f"{path} has {len(frame)} rows; training and an audit need {MIN_ROWS}")
    dates = frame.attrs.get("dates", [])
    for column in read(frame[nuisances], "nuisance").schema.labels:
        frame = frame.astype({nuisances[column]: "category"})
    columns = _read_inputs(file, inputs, declared)
    parts = [frame, pd.DataFrame(columns, file.cells.index)]
    if embeddings is not None:
        if len(array := open_embeddings(embeddings)) != len(file):
            raise ValueError(f"{embeddings} has {len(array):,} rows, but {path} has {len(file):,}")
        parts.append(embedding_frame(array, file.cells.index))
    frame = pd.concat(parts, axis=1, join="inner", verify_integrity=True)
    frame.attrs["dates"] = dates + [n for n, column in columns.items() if column.attrs.get("dates")]
    chosen = _kind(frame[target], kind)
    return frame_task(frame, chosen, target, nuisances, seed, groups=next(iter(grouping), None))


def _read_inputs(file: Table, names: list[str], labels: list[str]) -> dict[str, pd.Series]:
    """The columns, or an error that names all the unclear ones, so that one run finds them."""
    columns, errors = {}, {}
    for name in names:
        try:
            columns[name] = file.column(name, labels=name in labels)
        except ValueError as error:
            errors[name] = error
    if errors:
        first, *others = errors
        more = f" Also unclear: {', '.join(map(repr, others[:20]))}." if others else ""
        raise ValueError(f"{errors[first]}.{more} To leave a column out, name it in data.drop.")
    return columns


def _kind(target: pd.Series, wanted: str | None) -> Kind:
    distinct = target.nunique()
    if distinct < 2:
        raise ValueError(f"target column {target.name!r} is constant: there is nothing to predict")
    if wanted is None:
        wanted = "classification" if read(target, "target").schema.all_labels else "regression"
    if wanted == "regression":
        if not pd.api.types.is_numeric_dtype(target):
            raise ValueError(f"kind=regression needs numbers, but {target.name!r} holds labels")
        return "regression"
    if distinct > len(target) / 2:
        raise ValueError(
            f"target column {target.name!r} has {distinct} classes in {len(target)} rows: "
            "is it an identifier, or a number?"
        )
    return "binary" if distinct == 2 else "multiclass"
