"""Turn a table into a task, with all preprocessing fitted on its training rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .preprocessing import Numbers, Preprocessing, Target
from .task import Kind, Rows, Task, split_groups, split_indices, standardise_target


def frame_task(
    frame: pd.DataFrame,
    kind: Kind,
    target: str,
    nuisance: Sequence[str],
    seed: int,
    split: tuple[Tensor, Tensor, Tensor] | None = None,
    groups: str | None = None,
) -> Task:
    """Predict `target` from every column but itself, the nuisance and `groups`.

    Numbers are standardised, with the training median where one is missing; all else is one-hot.
    `split` holds the positions of the training, validation and test rows; by default they are drawn
    from `seed`, keeping each of the `groups` together.
    """
    group_codes = None if groups is None else _codes(frame[groups])
    if split is None:
        generator = torch.Generator().manual_seed(seed)
        if group_codes is None:
            split = split_indices(len(frame), generator)
        else:
            split = split_groups(group_codes, generator)
    roles = list(dict.fromkeys([*([] if groups is None else [groups]), *nuisance, target]))
    training_rows = frame.iloc[split[0].numpy()]

    if kind == "regression":
        targets = torch.tensor(frame[target].to_numpy(dtype=np.float64))
        seen, dates = targets[split[0]], target in frame.attrs.get("dates", ())
        about = Target(target, None, seen.mean().item(), seen.std().item(), dates)
    else:
        targets = _codes(frame[target])
        about = Target(target, pd.factorize(frame[target], sort=True)[1].tolist())
    preprocessing = Preprocessing.fit(training_rows.drop(columns=roles), about)
    inputs = torch.from_numpy(preprocessing.encode(frame, len(frame))[0])
    encoded, coded = _encode_nuisance(frame[list(nuisance)], training_rows)

    rows = Rows(inputs, targets, encoded)
    training, validation, test = (Rows(*rows[index]) for index in split)
    if group_codes is not None:
        test = replace(test, groups=group_codes[split[2]])
    task = Task(
        kind,
        training,
        validation,
        test,
        coded_columns=coded,
        preprocessing=preprocessing,
        test_columns=frame[roles].iloc[split[2].numpy()],
    )
    return standardise_target(task) if kind == "regression" else task


def _codes(column: pd.Series) -> Tensor:
    return torch.tensor(pd.factorize(column, sort=True)[0], dtype=torch.int64)


def _encode_nuisance(frame: pd.DataFrame, training: pd.DataFrame) -> tuple[Tensor, tuple[int, ...]]:
    """Standardised numbers beside codes of labels (integers, if all are), and the codes' places."""
    numbers = frame.select_dtypes("number").columns
    columns = [
        torch.tensor(Numbers.fit(training[name])(frame[name]), dtype=torch.float32)
        if name in numbers
        else _codes(frame[name])
        for name in frame
    ]
    coded = tuple(j for j, name in enumerate(frame) if name not in numbers)
    return torch.column_stack(columns).squeeze(1), coded
