"""The user's own table."""

from collections.abc import Sequence

import pandas as pd

from circe_torch.inputs import read
from circe_torch.tables import read_table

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
    """
    if kind is not None:
        check_choice("kind", kind, ("regression", "classification"))
    file = read_table(path, decimal=decimal, encoding=encoding)
    targets, nuisances, dropped, declared = (
        file.pick(map(str, names if isinstance(names, list | tuple) else [names]))
        for names in (target, nuisance, drop, labels)
    )
    if len(targets) != 1:
        raise ValueError(f"target must be one column; got {targets}")
    (target,) = targets
    if not nuisances or target in nuisances:
        raise ValueError(f"nuisance must be columns other than the target; got {nuisances}")
    inputs = [name for name in file.columns if name not in {target, *nuisances, *dropped}]
    if not inputs:
        raise ValueError(f"{path} has no column left to predict {target!r} from")

    frame = file.select([target, *nuisances], labels=declared, drop_missing=drop_missing)
    if len(frame) < MIN_ROWS:
        raise ValueError(f"{path} has {len(frame)} rows; training and an audit need {MIN_ROWS}")
    for column in read(frame[nuisances], "nuisance").schema.labels:
        frame = frame.astype({nuisances[column]: "category"})
    columns = [file.select([name], labels=declared, drop_missing=True) for name in inputs]
    return frame_task(frame.join(columns), _kind(frame[target], kind), target, nuisances, seed)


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
