"""What regression, binary and multiclass tasks each make of a network's output."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from circe_torch.inputs import Data, as_labels, as_numbers, read

_LEAST_AUC = 0.525  # a model at or below these has learnt nothing of use
_LEAST_R2 = 0.01


class Task(ABC):
    """A loss, a rule for predictions, and a way to read the target."""

    classifies: bool

    @abstractmethod
    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss, of shape (n,)."""

    @abstractmethod
    def predictions(self, output: Tensor) -> Tensor:
        """Each row's predicted values or class."""

    @abstractmethod
    def constant(self, target: Tensor, outputs: int = 0) -> Tensor:
        """The output with the least loss on a target from `read_target`, for `outputs` or more."""

    def errors(self, predictions: Tensor, target: Tensor) -> Tensor:
        """Each row's squared error, or 1 where its class is wrong."""
        target = target.reshape(predictions.shape)
        if self.classifies:
            return (predictions != target).double()
        return (predictions.double() - target).square().mean(1)

    def score(self, output: Tensor, target: Tensor) -> dict[str, float]:
        """The task's metrics by name, and under `constant_` what the best constant would score.

        A constant's AUC is 0.5 and its R² is 0. With more than two classes the AUC is the mean of
        each one's against the rest.
        """
        from torchmetrics.functional.classification import multiclass_auroc  # slow to import

        target = self.read_target(target)
        errors = self.errors(self.predictions(output), target)
        if not self.classifies:
            mse, variance = errors.mean(), target.var(0, correction=0).mean()
            scores = {"mse": mse, "constant_mse": variance, "r2": 1 - mse / variance}
        else:
            classes, codes, counts = target.unique(return_inverse=True, return_counts=True)
            scores = {
                "accuracy": 1 - errors.mean(),
                "constant_accuracy": counts.max() / len(target),
                "balanced_accuracy": 1 - (codes.bincount(errors) / counts).mean(),
                "constant_balanced_accuracy": torch.tensor(1 / len(classes)),
            }
            if len(classes) > 1:
                logits = output.double().reshape(len(output), -1)
                logits = F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
                chances = logits[:, classes].softmax(1)
                scores["auc"] = multiclass_auroc(chances, codes, len(classes), validate_args=False)
        return {name: value.item() for name, value in scores.items() if value.isfinite()}

    def read_target(self, target: Data) -> Tensor:
        """A checked target on the CPU: class indices of shape (n,), or numbers of shape (n, k)."""
        variable = read(as_labels(target) if self.classifies else as_numbers(target), "the target")
        values = variable.values.cpu()
        if not self.classifies:
            return values
        if variable.schema.tables or values.shape[1] != 1:
            raise ValueError("the target must be one column of class indices, from 0")
        self.given(values)
        return values[:, 0].long()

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

    def constant(self, target: Tensor, outputs: int = 0) -> Tensor:
        return target.mean(0)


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

    def constant(self, target: Tensor, outputs: int = 0) -> Tensor:
        return _log_shares(target, 2).diff()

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

    def constant(self, target: Tensor, outputs: int = 0) -> Tensor:
        return _log_shares(target, max(outputs, 2))

    def given(self, target: Tensor) -> Any:
        given = super().given(target)
        if len(stray := target[(target.double().frac() != 0) | (target < 0)]):
            raise ValueError(f"task='multiclass' needs class indices, got {stray[0].item()}")
        return given


TASKS: dict[str, Task] = {
    "regression": Regression(),
    "binary": Binary(),
    "multiclass": Multiclass(),
}


def find_task(name: str) -> Task:
    """The task of this name."""
    if name not in TASKS:
        raise ValueError(f"task must be one of {list(TASKS)}, got {name!r}")
    return TASKS[name]


def describe_collapse(scores: dict[str, float]) -> str | None:
    """Why a model with these `Task.score`s is no better than a constant; `None` if it is better."""
    if scores.get("r2", 1) <= _LEAST_R2:
        reason = f"its R² is {scores['r2']:.2f}"
    elif scores.get("auc", 1) <= _LEAST_AUC:
        reason = f"its AUC is {scores['auc']:.2f}"
    elif "auc" in scores and scores["balanced_accuracy"] <= scores["constant_balanced_accuracy"]:
        reason = (
            f"its balanced accuracy is {scores['balanced_accuracy']:.2f}, though with an AUC of "
            f"{scores['auc']:.2f} another threshold would serve"
        )
    else:
        return None
    return (
        f"on held-out rows the model decides no better than a constant: {reason}. A constant "
        "depends on nothing, so small gaps are no sign of fairness here."
    )


def _log_shares(target: Tensor, classes: int) -> Tensor:
    return (target.bincount(minlength=classes).clamp_min(0.5) / len(target)).log()


def widen(output: Tensor) -> Tensor:
    """The output in float32, if it is in half precision."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


def _check(fits: bool, need: str, output: Tensor, target: Tensor) -> None:
    if not fits:
        raise ValueError(
            f"task needs {need}, got an output of shape {tuple(output.shape)} "
            f"and a target of shape {tuple(target.shape)}"
        )
