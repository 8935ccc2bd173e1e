"""The plain training loop of the accuracy benchmarks: Adam at a constant rate, nothing else."""

import itertools
from collections.abc import Callable, Iterator

import torch
from circe_torch.experiments.data.task import Rows, Task
from torch import Tensor, nn

Regulariser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes a batch's output, nuisance and target."""

LEARNING_RATE = 1e-3


def fitted(penalty: nn.Module, task: Task, weight: float = 1.0) -> Regulariser:
    """``weight`` times one of this package's penalties, fitted on the training rows."""
    penalty.fit(task.train.nuisance, given=task.train.target)  # type: ignore[operator]
    return lambda output, nuisance, target: weight * penalty(output, nuisance, given=target)


def train(
    network: nn.Module, task: Task, regulariser: Regulariser | None, steps: int, batch: int = 256
) -> nn.Module:
    """Train ``network`` in place, and return it."""
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    for inputs, target, nuisance in itertools.islice(_batches(task.train, batch), steps):
        output = network(inputs)
        loss = _task_loss(task, output, target)
        if regulariser is not None:
            loss = loss + regulariser(output, nuisance, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network


@torch.no_grad()
def predict(network: nn.Module, task: Task, rows: Rows) -> Tensor:
    """Numbers for a regression, classes otherwise."""
    output = network(rows.inputs)
    if task.kind == "multiclass":
        return output.argmax(1)
    return output[:, 0] if task.kind == "regression" else (output[:, 0] > 0).long()


def error(predictions: Tensor, target: Tensor) -> float:
    """The mean squared error, or the share of wrong classes."""
    errors = (
        (predictions - target).square() if target.is_floating_point() else predictions != target
    )
    return errors.float().mean().item()


def _task_loss(task: Task, output: Tensor, target: Tensor) -> Tensor:
    if task.kind == "multiclass":
        return nn.functional.cross_entropy(output, target)
    if task.kind == "binary":
        return nn.functional.binary_cross_entropy_with_logits(output[:, 0], target.float())
    return nn.functional.mse_loss(output[:, 0], target)


def _batches(rows: Rows, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    while True:
        for index in torch.randperm(len(rows))[: len(rows) // size * size].view(-1, size):
            yield rows[index]
