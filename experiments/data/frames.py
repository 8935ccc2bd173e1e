"""Turn a table into a task, with all preprocessing fitted on its training rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor

from .task import Kind, Rows, Task, split_indices, standardise_target

# Keeps a column of identifiers from becoming a square matrix.
MAX_CATEGORIES = 100


def frame_task(
    frame: pd.DataFrame,
    kind: Kind,
    target: str,
    nuisance: Sequence[str],
    seed: int,
    split: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Task:
    """Predict `target` from every column but itself and the nuisance.

    Numbers are standardised, with the training median where one is missing; all else is one-hot.
    `split` holds the positions of the training, validation and test rows; by default they are drawn
    from `seed`.
    """
    split = split or split_indices(len(frame), torch.Generator().manual_seed(seed))
    train = split[0]
    inputs = _encode(frame.drop(columns=[target, *nuisance]), train)
    if kind == "regression":
        targets = torch.tensor(frame[target].to_numpy(dtype=np.float64))
    else:
        targets = _codes(frame[target])
    encoded, coded = _encode_nuisance(frame[list(nuisance)], train)
    rows = Rows(inputs, targets, encoded)
    training, validation, test = (Rows(*rows[index]) for index in split)
    task = Task(kind, training, validation, test, coded_columns=coded)
    return standardise_target(task) if kind == "regression" else task


def _number_columns(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes("number").columns)


def _codes(column: pd.Series) -> Tensor:
    return torch.tensor(pd.factorize(column, sort=True)[0], dtype=torch.int64)


def _encode(frame: pd.DataFrame, train: Tensor) -> Tensor:
    numbers = _number_columns(frame)
    labels = [name for name in frame if name not in numbers]
    frame = frame.astype(dict.fromkeys(numbers, "float64") | dict.fromkeys(labels, str))
    one_hot = OneHotEncoder(
        handle_unknown="infrequent_if_exist", max_categories=MAX_CATEGORIES, sparse_output=False
    )
    scale = make_pipeline(
        SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler()
    )
    encoder = make_column_transformer((scale, numbers), (one_hot, labels))
    encoder.fit(frame.iloc[train.numpy()])
    return torch.tensor(encoder.transform(frame), dtype=torch.float32)


def _encode_nuisance(frame: pd.DataFrame, train: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Standardised numbers beside codes of labels (integers, if all are), and the codes' places."""
    numbers = _number_columns(frame)
    columns = [
        _encode(frame[[name]], train) if name in numbers else _codes(frame[name]) for name in frame
    ]
    coded = tuple(j for j, name in enumerate(frame) if name not in numbers)
    return torch.column_stack(columns).squeeze(1), coded
