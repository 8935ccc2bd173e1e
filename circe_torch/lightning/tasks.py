"""What regression, binary and multiclass tasks each make of a network's output."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import mean_squared_error

from circe_torch.inputs import as_labels, as_numbers


class Task(ABC):
    """A loss, a rule for predictions, and a way to read the target."""

    classifies: bool

    @abstractmethod
    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss, of shape (n,)."""

    @abstractmethod
    def predictions(self, output: Tensor) -> Tensor:
        """Each row's predicted values or class."""

    def scores(self, output: Tensor) -> Tensor | None:
        """The output as (n, d) numbers, where it is narrow enough to keep for a whole epoch."""
        return widen(output).reshape(len(output), -1)

    def errors(self, predictions: Tensor, target: Tensor) -> Tensor:
        """Each row's squared error, or 1 where its class is wrong."""
        target = target.reshape(predictions.shape)
        if self.classifies:
            return (predictions != target).double()
        return (predictions.double() - target).square().mean(1)

    def score(self, predictions: Tensor, target: Tensor) -> dict[str, float]:
        """The task's headline metric, by name."""
        if self.classifies:
            return {"accuracy": 1 - self.errors(predictions, target).mean().item()}
        target = target.reshape(predictions.shape)
        return {"mse": mean_squared_error(predictions.double(), target.double()).item()}

    def given(self, target: Tensor) -> Any:
        """The target, marked so that no one has to guess whether its integers are classes."""
        if not isinstance(target, Tensor):
            raise TypeError(f"the target must be a tensor, got a {type(target).__name__}")
        return as_labels(target) if self.classifies else as_numbers(target)


class Regression(Task):
    """Squared error on one or several target columns."""

    classifies = False

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        _check(output.numel() == target.numel(), "one output per target value", output, target)
        output = self.predictions(output)
        return (output - target.reshape(output.shape).to(output.dtype)).square().mean(1)

    def predictions(self, output: Tensor) -> Tensor:
        return widen(output).reshape(len(output), -1)


class Binary(Task):
    """Cross-entropy on one logit per row, and targets of 0 or 1."""

    classifies = True

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        fits = output.numel() == target.numel() == len(output)
        _check(
            fits, "one logit and one target per row (task='multiclass' takes more)", output, target
        )
        logits = widen(output).flatten()
        target = target.flatten().to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none")

    def predictions(self, output: Tensor) -> Tensor:
        return (output.flatten() > 0).long()

    def given(self, target: Tensor) -> Any:
        given = super().given(target)
        # The loss would take labels such as -1 or 2 without complaint, and diverge.
        if len(stray := target[(target != 0) & (target != 1)]):
            raise ValueError(f"task='binary' needs a target of 0 or 1, got {stray[0].item()}")
        return given


class Multiclass(Task):
    """Cross-entropy on one logit per class, and targets that are class indices."""

    classifies = True

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        fits = output.ndim == 2 and output.shape[1] > 1 and target.numel() == len(output)
        _check(fits, "a logit per class and one class index per row", output, target)
        return F.cross_entropy(widen(output), target.flatten().long(), reduction="none")

    def predictions(self, output: Tensor) -> Tensor:
        return output.argmax(1)

    def scores(self, output: Tensor) -> None:
        return None

    def given(self, target: Tensor) -> Any:
        given = super().given(target)
        if target.is_floating_point() and len(stray := target[target.frac() != 0]):
            raise ValueError(f"task='multiclass' needs class indices, got {stray[0].item()}")
        return given


TASKS: dict[str, Task] = {
    "regression": Regression(),
    "binary": Binary(),
    "multiclass": Multiclass(),
}


def widen(output: Tensor) -> Tensor:
    """The output in float32, if it is in half precision."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _check(fits: bool, need: str, output: Tensor, target: Tensor) -> None:
    if not fits:
        raise ValueError(
            f"task needs {need}, got an output of shape {tuple(output.shape)} "
            f"and a target of shape {tuple(target.shape)}"
        )
