"""Baselines that are not penalties. Each builds a Lightning module from a network and a task."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circe_torch.batches import Batch, run_network
from circe_torch.lightning import PenalizedModule

from .data.task import Task
from .models import mlp


class Adversarial(PenalizedModule):
    """Trains the network to defeat an adversary that guesses the nuisance from output and target.

    The adversary minimises its loss, whose gradient reaches the network reversed and multiplied by
    `weight` (Ganin et al., arXiv:1505.07818; Zhang, Lemoine and Mitchell, arXiv:1801.07593).
    """

    def __init__(self, network: nn.Module, task: Task, speed: float = 10.0, **options: Any) -> None:
        super().__init__(network, nn.Identity(), task=task.kind, **options)
        self.speed = speed  # an adversary that lags behind the network teaches it nothing
        self.nuisance_code = Code(task.train.nuisance, task.coded_columns)
        self.target_code = Code(task.train.target)
        with torch.no_grad():
            sample = self._view(Batch(*task.train[:2]), network.eval())[1]
        network.train()
        self.adversary = mlp(sample.shape[1:], self.nuisance_code.width)

    def training_loss(self, batch: Batch) -> Tensor:
        output, view = self._view(batch, self.network)
        loss = self.task_losses(output, batch.target).mean()
        reversed_view = view.detach() - self.hparams["weight"] * (view - view.detach())
        guess, truth = self.adversary(reversed_view), self.nuisance_code(batch.nuisance)
        if self.nuisance_code.of_labels:
            adversary_loss = F.cross_entropy(guess, truth)
        else:
            adversary_loss = F.mse_loss(guess, truth)
        self.log_training({"task_loss": loss, "adversary_loss": adversary_loss})
        return loss + adversary_loss

    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        rate = self.speed * self.hparams["learning_rate"]
        optimizer.add_param_group({"params": list(self.adversary.parameters()), "lr": rate})
        return optimizer

    def _view(self, batch: Batch, network: nn.Module) -> tuple[Tensor, Tensor]:
        output, features = run_network(network, batch.inputs, self.hparams["layer"])
        given = [self.target_code(batch.target)] if self.hparams["conditional"] else []
        # Standardised, so that the network gains nothing by inflating or shrinking them.
        scaled = [F.batch_norm(part, None, None, training=True) for part in features.values()]
        return output, torch.cat([*scaled, *given], dim=1)


class GroupDRO(PenalizedModule):
    """Minimises the worst group's loss (Sagawa et al., arXiv:1911.08731).

    A group is a value of the nuisance, within a class if there are classes. Each step multiplies a
    group's share of the loss by exp(`weight` · its latest loss).
    """

    log_shares: Tensor
    latest: Tensor
    frequencies: Tensor

    def __init__(self, network: nn.Module, task: Task, **options: Any) -> None:
        super().__init__(network, nn.Identity(), task=task.kind, **options)
        if task.train.nuisance.is_floating_point():
            raise ValueError("method=group_dro needs groups, but this nuisance is continuous")
        keys = self._keys(Batch(*task.train[:]))
        self.groups = Code(keys)
        self.register_buffer("frequencies", self.groups.index(keys).bincount() / len(keys))
        self.register_buffer("log_shares", torch.zeros(self.groups.width))
        self.register_buffer("latest", torch.zeros(self.groups.width))

    def training_loss(self, batch: Batch) -> Tensor:
        losses = self.task_losses(run_network(self.network, batch.inputs)[0], batch.target)
        group = self.groups.index(self._keys(batch))
        tally = losses.new_zeros(2, self.groups.width)
        tally.index_add_(1, group, torch.stack([losses.detach(), torch.ones_like(losses)]))
        sums, counts = self.trainer.strategy.reduce(tally, reduce_op="sum")
        self.latest = torch.where(counts > 0, sums / counts, self.latest)
        self.log_shares = (self.log_shares + self.hparams["weight"] * self.latest).log_softmax(0)
        self.log_training({"task_loss": losses.mean()})
        # Dividing by the frequency stands in for the paper's sampling of all groups equally often.
        return (losses * (self.log_shares.exp() / self.frequencies)[group]).mean()

    def _keys(self, batch: Batch) -> Tensor:
        classes = [batch.target] if self.task.classifies else []
        return torch.column_stack([batch.nuisance, *classes])


class Code(nn.Module):
    """Turns numbers into standardised columns, and labels into one-hot training values.

    Each distinct row of integers is one label; among floats, only the `coded` columns hold labels.
    """

    values: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, training: Tensor, coded: Sequence[int] = ()) -> None:
        super().__init__()
        training = training.reshape(len(training), -1)
        self.of_labels = not training.is_floating_point()
        self.coded = list(coded)
        if self.of_labels:
            self.register_buffer("values", training.unique(dim=0))
        else:
            spread = training.std(0)
            self.register_buffer("mean", training.mean(0))
            self.register_buffer("spread", spread.where(spread > 0, 1))
            self.labels = nn.ModuleList(Code(training[:, column].long()) for column in coded)
        self.width = self(training[:1]).shape[1]

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.reshape(len(rows), -1)
        if self.of_labels:
            return (rows[:, None] == self.values).all(2).float()
        columns = list(((rows - self.mean) / self.spread).split(1, 1))
        for column, code in zip(self.coded, self.labels, strict=True):
            columns[column] = code(rows[:, column])
        return torch.cat(columns, 1)

    def index(self, rows: Tensor) -> Tensor:
        """Each row's position among the training values."""
        return self(rows).argmax(1)
