"""Baselines that are not penalties. Each builds a Lightning module from a network and a task."""

import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from circe_torch.batches import Batch, run_network
from circe_torch.inputs import Encoder, class_codes, read, with_labels_in
from circe_torch.invariance.last_layer import NetworkRows, read_rows, write_layer
from circe_torch.invariance.linear import Affine
from circe_torch.invariance.recipe import copy_weights
from circe_torch.lightning import PenalizedModule
from circe_torch.precision import widest_float
from circe_torch.state.records import move

from .data.task import Rows, Task
from .models import mlp

_VALIDATION_BATCH = 512


class Adversarial(PenalizedModule):
    """Trains the network to defeat an adversary that guesses the nuisance from output and target.

    The adversary minimises its loss, whose gradient reaches the network reversed and multiplied by
    `weight` (Ganin et al., arXiv:1505.07818; Zhang, Lemoine and Mitchell, arXiv:1801.07593).
    """

    selection = "last step; weight fixed beforehand"

    def __init__(self, network: nn.Module, task: Task, speed: float = 10.0, **options: Any) -> None:
        super().__init__(network, nn.Identity(), task=task.kind, **options)
        self.speed = speed  # an adversary that lags behind the network teaches it nothing
        self.nuisance_code = _Features(
            with_labels_in(task.train.nuisance, task.nuisance_labels, "nuisance")
        )
        self.target_code = _Features(self.task.given(task.train.target))
        self.strict_loading = False  # checkpoints of 0.1.0 also hold these two
        with torch.no_grad():
            sample = self._view(Batch(*task.train[:2]), network.eval())[1]
        network.train()
        self.adversary = mlp(sample.shape[1:], self.nuisance_code.encoder.width)

    def training_loss(self, batch: Batch) -> Tensor:
        output, view = self._view(batch, self.network)
        loss = self.task_losses(output, batch.target).mean()
        reversed_view = view.detach() - self.hparams["weight"] * (view - view.detach())
        guess, truth = self.adversary(reversed_view), self.nuisance_code(batch.nuisance)
        if self.nuisance_code.one_label:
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


class Groups:
    """The cells of target and nuisance that the methods below need. Numbers are cut in two.

    Args:
        target_cut: Where a numeric target is cut; by default at its median.
        nuisance_cut: The same for the nuisance's numbers.
    """

    def __init__(
        self, task: Task, target_cut: float | None = None, nuisance_cut: float | None = None
    ) -> None:
        columns = self._columns(task.train)
        self.labels = torch.zeros(columns.shape[1], dtype=torch.bool)
        self.labels[[1 + column for column in task.nuisance_labels]] = True
        self.labels[0] = task.kind != "regression"
        self.cuts = columns.median(0).values
        for place, cut in (0, target_cut), (slice(1, None), nuisance_cut):
            if cut is not None:
                self.cuts[place] = cut

    def cells(self, rows: Rows) -> Tensor:
        """Each row's class or side of the cut, for the target and then for the nuisance."""
        columns = self._columns(rows)
        return columns.where(self.labels, columns > self.cuts)

    def weights(self, rows: Rows) -> Tensor:
        """Row weights of mean 1 under which all groups that occur are equally common."""
        codes = class_codes(self.cells(rows))
        weights = 1 / codes.bincount()[codes]
        return weights / weights.mean()

    @staticmethod
    def _columns(rows: Rows) -> Tensor:
        # Rows whose nuisance is unknown are a group of their own, or fall below the cut.
        return torch.column_stack([rows.target, rows.nuisance]).double().nan_to_num(-math.inf)


class GroupMethod(PenalizedModule):
    """Plain training that ends at the step with the least group-balanced validation loss."""

    selection = "the step with the least group-balanced validation loss"

    def __init__(
        self,
        network: nn.Module,
        task: Task,
        target_cut: float | None = None,
        nuisance_cut: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(network, nn.Identity(), task=task.kind, **options)
        self.rows, self.validation = task.train, task.validation
        self.groups = Groups(task, target_cut, nuisance_cut)
        self.codes = self.groups.cells(task.train).unique(dim=0, return_inverse=True)[1]
        self.validation_weights = self.groups.weights(task.validation)
        self.strict_loading = False  # group DRO's checkpoints of 0.1.0 also hold its groups

    def training_loss(self, batch: Batch) -> Tensor:
        loss = self.row_losses(batch).mean()
        self.log_training({"task_loss": loss})
        return loss

    def row_losses(self, batch: Batch) -> Tensor:
        """Each row's task loss."""
        return self.task_losses(run_network(self.network, batch.inputs)[0], batch.target)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # As often as keeps validation to a fraction of the time.
        if self.global_step % math.ceil(2 * len(self.validation) / len(batch[1])) == 0:
            self._keep_if_best()

    def on_train_end(self) -> None:
        self._keep_if_best()
        if self.recipe.best is not None:
            self.network.load_state_dict(self.recipe.best["weights"], strict=False)

    def _keep_if_best(self) -> None:
        rows = self._read_validation()
        loss = (self.task_losses(rows.output, rows.target) * self.validation_weights).mean().item()
        if loss < (self.recipe.best or {"loss": math.inf})["loss"]:
            self.recipe.best = {"loss": loss, "weights": copy_weights(self.network)}

    def _read_validation(self) -> NetworkRows:
        plugin, count = self.trainer.precision_plugin, len(self.validation)
        starts = range(0, count, _VALIDATION_BATCH)
        batches = (plugin.convert_input(self.validation[i : i + _VALIDATION_BATCH]) for i in starts)
        with plugin.forward_context():
            rows = read_rows(self.network, batches, count)
        assert rows is not None
        return rows


class BalancedSampling(GroupMethod):
    """Draws its own batches, with replacement, so that all groups are equally common."""

    def __init__(self, network: nn.Module, task: Task, **options: Any) -> None:
        super().__init__(network, task, **options)
        self.edges = self.chances().double().cumsum(0)

    def chances(self) -> Tensor:
        """How often each training row is drawn, up to a factor."""
        return self.groups.weights(self.rows)

    def training_loss(self, batch: Batch) -> Tensor:
        return super().training_loss(self.draw_like(batch)[0])

    def draw_like(self, batch: Batch) -> tuple[Batch, Tensor]:
        """A batch of this one's size, type and device, and its rows' groups."""
        places = torch.rand(self.trainer.world_size, len(batch.target))[self.global_rank]
        chosen = torch.searchsorted(self.edges, self.edges[-1] * places.double(), right=True)
        drawn = (part.to(like) for part, like in zip(self.rows[chosen], batch, strict=True))
        return Batch(*drawn), self.codes[chosen].to(self.device)


class Subsampling(BalancedSampling):
    """Trains on as many rows of each group as the smallest has."""

    def chances(self) -> Tensor:
        counts = self.codes.bincount()
        order = torch.randperm(len(self.codes))
        order = order[self.codes[order].argsort(stable=True)]
        rank_in_group = order.argsort() - (counts.cumsum(0) - counts)[self.codes]
        return rank_in_group < counts.min()


class GroupDRO(BalancedSampling):
    """Minimises the worst group's loss (Sagawa et al., arXiv:1911.08731), on balanced batches.

    Each step multiplies a group's share of the loss by exp(`weight` · its latest loss).
    """

    log_shares: Tensor
    latest: Tensor

    def __init__(self, network: nn.Module, task: Task, **options: Any) -> None:
        super().__init__(network, task, **options)
        self.register_buffer("log_shares", torch.zeros(len(self.codes.unique())))
        self.register_buffer("latest", torch.zeros_like(self.log_shares))

    def training_loss(self, batch: Batch) -> Tensor:
        batch, group = self.draw_like(batch)
        losses = self.row_losses(batch)
        tally = losses.new_zeros(2, len(self.latest))
        tally.index_add_(1, group, torch.stack([losses.detach(), torch.ones_like(losses)]))
        sums, counts = self.trainer.strategy.reduce(tally, reduce_op="sum")
        self.latest = torch.where(counts > 0, sums / counts, self.latest)
        self.log_shares = (self.log_shares + self.hparams["weight"] * self.latest).log_softmax(0)
        self.log_training({"task_loss": losses.mean()})
        return len(self.latest) * (losses * self.log_shares.exp()[group]).mean()


class DFR(GroupMethod):
    """Plain training, then a new last layer from group-balanced validation rows.

    Deep feature reweighting (arXiv:2204.02937), with weights in place of repeated subsampling, and
    a ridge that cross-validation chooses.
    """

    selection = "last step; last layer refitted on the validation rows"

    def on_train_batch_end(self, *args: Any) -> None:
        """No step is kept."""

    def on_train_end(self) -> None:
        from sklearn.linear_model import LogisticRegressionCV, RidgeCV

        rows = self._read_validation()
        if rows.layer is None or rows.features is None:
            raise ValueError("method=dfr needs a network that ends in an nn.Linear with a bias")
        spread, mean = torch.std_mean(rows.features.double(), 0)
        spread = spread + 0.05 * spread.mean()
        ridges = np.logspace(-1, 4, 11)
        model = RidgeCV(ridges)
        if self.task.classifies:
            model = LogisticRegressionCV(Cs=1 / ridges, cv=3, scoring="neg_log_loss", max_iter=300)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.fit((rows.features - mean) / spread, rows.target, self.validation_weights.numpy())
        weight = torch.tensor(model.coef_).reshape(-1, len(mean)).T / spread[:, None]
        if weight.shape[1] != rows.layer.out_features:
            raise ValueError("method=dfr needs every class among the validation rows")
        write_layer(rows.layer, Affine(weight, torch.tensor(model.intercept_) - mean @ weight))


class _Features:
    """Turns a batch's column into the encoder's features, on the batch's device."""

    def __init__(self, training: Any) -> None:
        variable = read(training, "a column of the batch")
        self.schema, self.encoder = variable.schema, Encoder.fit(variable)
        self.one_label = variable.schema.all_labels and variable.schema.width == 1

    def __call__(self, rows: Tensor) -> Tensor:
        values = self.schema.encode(rows.cpu()).to(rows.device, widest_float(rows.device))
        return move(self.encoder, rows.device)(values).float()
