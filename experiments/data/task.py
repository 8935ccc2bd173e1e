"""What every loader returns: rows held in memory, split by their role."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .preprocessing import Preprocessing

Kind = Literal["regression", "binary", "multiclass"]

_MIN_GROUPS = 100  # the test's share of them must be enough for an audit


@dataclass(frozen=True)
class Rows(Dataset):
    """Aligned tensors, which a `DataLoader` slices a whole batch at a time.

    Attributes:
        inputs: Shape (n, ...).
        target: Shape (n,): floats for regression, class indices otherwise.
        nuisance: Shape (n,) or (n, d): integers if it holds labels, floats otherwise.
        groups: Shape (n,): the person or place of each row, where these repeat. The audit needs it.
    """

    inputs: Tensor
    target: Tensor
    nuisance: Tensor
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, index: int | slice | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.inputs[index], self.target[index], self.nuisance[index]

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        return self[torch.tensor(indices)]

    def with_groups(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """A dict batch of these rows, with their `groups` if there are any."""
        return {name: rows[list(indices)] for name, rows in vars(self).items() if rows is not None}


@dataclass(frozen=True)
class Task:
    """A prediction problem with a nuisance.

    Attributes:
        kind: What is predicted.
        train: The rows that fit the model, the penalty and all preprocessing.
        validation: Rows from the training distribution, which may inform choices.
        test: Rows from the training distribution, for the final metrics and the audit.
        shifted: Rows in which the shortcut is useless, if the task has them. They choose nothing.
        coded_columns: The columns of a floating-point nuisance that hold the codes of labels.
        preprocessing: How a table's columns became the inputs, if they did.
        test_columns: That table's test rows, with the columns that are not inputs.
    """

    kind: Kind
    train: Rows
    validation: Rows
    test: Rows
    shifted: Rows | None = None
    coded_columns: tuple[int, ...] = ()
    preprocessing: Preprocessing | None = None
    test_columns: pd.DataFrame | None = None

    @property
    def nuisance_labels(self) -> tuple[int, ...]:
        """The columns of the nuisance that hold labels."""
        row = self.train.nuisance[0]
        return self.coded_columns if row.is_floating_point() else tuple(range(row.numel()))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.train.inputs.shape[1:])

    @property
    def outputs(self) -> int:
        """How many numbers the network returns for a row."""
        if self.kind != "multiclass":
            return 1
        return 1 + max(int(rows.target.max()) for rows in (self.train, self.validation, self.test))


def draw_shift_task(
    draw: Callable[[int, bool], Rows], rows: int, held_out: int, oracle: bool
) -> Task:
    """Build a regression task from `draw(n, shifted)`. An oracle trains on shifted draws."""
    task = Task(
        "regression",
        train=draw(rows, oracle),
        validation=draw(held_out, oracle),
        test=draw(held_out, False),
        shifted=draw(held_out, True),
    )
    return standardise_target(task)


def pool_shift_task(
    kind: Kind, draw: Callable[[Tensor, bool], Rows], pools: Sequence[Tensor], oracle: bool
) -> Task:
    """Build a task from `draw(pool, shifted)` and disjoint training, validation and test pools."""
    train, validation, test = pools
    return Task(
        kind, draw(train, oracle), draw(validation, oracle), draw(test, False), draw(test, True)
    )


def standardise_target(task: Task) -> Task:
    """Put the target in units of its training spread, so that predicting the mean scores 1."""
    target = task.train.target.double()
    mean, spread = target.mean(), target.std()
    if not spread > 0:
        raise ValueError("target is constant on the training rows, so there is nothing to predict")

    def scale(rows: Rows) -> Rows:
        return replace(rows, target=((rows.target.double() - mean) / spread).float())

    splits = {name: scale(rows) for name, rows in vars(task).items() if isinstance(rows, Rows)}
    return replace(task, **splits)  # type: ignore[arg-type]


def split_indices(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Shuffle n rows into 60% for training, 10% for validation and 30% for the test and audit."""
    order = torch.randperm(n, generator=generator)
    train, validation, test = order.tensor_split([6 * n // 10, 7 * n // 10])
    return train, validation, test


def split_groups(groups: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """As `split_indices`, but of the groups, which are numbered from 0: each stays in one part."""
    if (count := int(groups.max()) + 1) < _MIN_GROUPS:
        raise ValueError(
            f"there are {count} groups, and a split by group needs {_MIN_GROUPS}: groups are for "
            "the people or places that recur, not for the nuisance"
        )
    parts = split_indices(count, generator)
    train, validation, test = (torch.isin(groups, part).nonzero()[:, 0] for part in parts)
    return train, validation, test


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_shortcut(shortcut: str) -> None:
    check_choice("shortcut", shortcut, ("linear", "tricky", "cone"))
