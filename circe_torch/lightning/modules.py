"""Lightning modules that add a penalty to a network's task loss."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from circe_torch import metrics
from circe_torch.batches import (
    OUTPUT,
    Batch,
    Layers,
    call_network,
    find_layer,
    layer_names,
    read_batch,
    read_inputs,
    run_network,
    to_host,
)
from circe_torch.inputs import read_known, with_labels_in
from circe_torch.inputs.containers import parse
from circe_torch.invariance.recipe import Recipe
from circe_torch.lightning.casting import keep_labels_exact
from circe_torch.lightning.checkpoints import keep_last_checkpoint
from circe_torch.lightning.held_out import HeldOutSteps
from circe_torch.lightning.loaders import name_loaders, pool_rows
from circe_torch.lightning.randomness import RandomStates
from circe_torch.lightning.streams import read_streams_ahead
from circe_torch.losses import AutoWeight
from circe_torch.losses.base import Penalty
from circe_torch.tasks import find_task, widen


class PenalizedModule(LightningModule):
    """Trains `network` on `task loss + weight · penalty(features, nuisance, given=target)`.

    It follows a `Recipe`: with a validation loader, `fit` ends by going back to the best step and
    correcting the last layer, and the module then holds the model to use.

    The base of `FairnessModule` and `DomainShiftModule`, which differ in what they measure.
    Batches are tuples `(inputs, target, nuisance)` or dicts with those keys. Subclasses may
    override `training_loss`, `task_losses`, `penalized`, `measure` and `configure_optimizers`.

    Args:
        network: Maps a batch's inputs to predicted values or logits.
        penalty: By default `AutoWeight(CIRCE())`. Unless it is fitted already, it is fitted on
            the training data when training starts.
        task: `"regression"`, `"binary"` (one logit per row) or `"multiclass"`.
        layer: The name of the layer to penalise, or several; `None` and `"output"` mean the output.
        weight: Multiplies the penalty. With 0 the training is plain, and nothing is fitted.
        conditional: Whether dependence that the target explains is allowed (equalised odds).
            `False` asks for plain independence (demographic parity).
        nuisance_labels: The positions of the nuisance's columns that hold labels; the others then
            hold numbers. By default they are read as the penalty read them, or by their values.
        offset: Whether training adds log p(y | z) − log p(y) to the logits. See `Recipe`.
        keep_best: Whether `fit` ends at the step with the least `val/shifted_loss`.
        correct: Whether `fit` ends by correcting the last layer on the validation rows.
        learning_rate: Of AdamW.
        weight_decay: Of AdamW.
        fit_rows: How many training rows are loaded to fit the penalty.
    """

    def __init__(
        self,
        network: nn.Module,
        penalty: nn.Module | None = None,
        *,
        task: str,
        layer: Layers = None,
        weight: float = 1.0,
        conditional: bool = True,
        nuisance_labels: Sequence[int] | None = None,
        offset: bool | None = None,
        keep_best: bool | None = None,
        correct: bool | None = None,
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        fit_rows: int = 20_000,
    ) -> None:
        super().__init__()
        steps = {"offset": offset, "keep_best": keep_best, "correct": correct}
        recipe = Recipe(
            task=task,
            penalty=penalty,
            weight=weight,
            conditional=conditional,
            losses=self.task_losses,
            **steps,
        )
        if fit_rows < 1:
            raise ValueError(f"fit_rows must be positive, got {fit_rows}")
        for name in layer_names(layer):
            find_layer(network, name)
        # Only built-in types: a checkpoint with a ListConfig or NumPy scalar cannot be loaded.
        self.save_hyperparameters(
            {
                "task": str(task),
                "layer": layer_names(layer),
                "weight": float(weight),
                "conditional": bool(conditional),
                "nuisance_labels": None
                if nuisance_labels is None
                else [*map(int, nuisance_labels)],
                **{name: None if step is None else bool(step) for name, step in steps.items()},
                "learning_rate": float(learning_rate),
                "weight_decay": float(weight_decay),
                "fit_rows": int(fit_rows),
            }
        )
        self.network = network
        self.recipe = recipe
        self.task = find_task(task)
        self._held_out = HeldOutSteps()
        self._evaluated: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self._random_states = RandomStates()

    @property
    def penalty(self) -> Any:
        """The recipe's penalty."""
        return self.recipe.penalty

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "penalty":  # nn.Module would register it, and pass a property's setter by
            self.recipe.penalty = value
        else:
            super().__setattr__(name, value)

    def forward(self, inputs: Any) -> Any:
        return call_network(self.network, inputs)

    def given(self, target: Tensor) -> Any:
        """What the penalty is fitted on, and an audit conditions on, for this target."""
        given = self.task.given(target)
        return given if self.hparams["conditional"] else None

    def declare_nuisance(self, nuisance: Any) -> Any:
        """The nuisance, marked so that the penalty, the metrics and an audit read it alike."""
        if (labels := self.hparams["nuisance_labels"]) is not None:
            return with_labels_in(nuisance, labels, "nuisance")
        penalty = self.penalty.penalty if isinstance(self.penalty, AutoWeight) else self.penalty
        if isinstance(penalty, Penalty) and penalty.is_fitted:
            return penalty.fitted().schema.declare(nuisance)
        return nuisance

    def task_losses(self, output: Tensor, target: Tensor) -> Tensor:
        """Each row's loss without the penalty, of shape (n,)."""
        return self.task.losses(output, target)

    def training_loss(self, batch: Batch) -> Tensor:
        """The scalar to minimise on one batch."""
        output, features = run_network(self.network, batch.inputs, self.hparams["layer"])
        features = self.penalized(features)
        seen = features if len(features) > 1 else next(iter(features.values()))
        self.recipe.weight = self.hparams["weight"]  # which a callback may put on a schedule
        loss = self.recipe(output, batch.target, batch.nuisance, seen)
        if self._logs_now():
            self.log_training(self.recipe.logs())
        return loss

    def penalized(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the penalty sees of the chosen layers' features."""
        return features

    def log_training(self, values: dict[str, Any], prog_bar: bool = False) -> None:
        """Log under `train/`, on the steps that loggers write and on an epoch's or run's last.

        On a small network, logging at every step would cost as much as the penalty.
        """
        if self._logs_now():
            named = {f"train/{name}": value for name, value in values.items()}
            self.log_dict(named, prog_bar=prog_bar)

    def _logs_now(self) -> bool:
        trainer: Any = self.trainer
        ends = trainer.is_last_batch or trainer.global_step + 1 == trainer.max_steps
        step = trainer.global_step // max(1, len(trainer.optimizers)) + 1
        every = trainer.log_every_n_steps
        return bool(ends or trainer.should_stop or (every and step % every == 0))

    def measure(self, rows: dict[str, Any]) -> dict[str, float]:
        """Metrics of one loader's `predictions`, `scores`, `losses`, `target` and `nuisance`."""
        measures = self.task.score(rows["scores"], rows["target"])
        if known := known_rows(rows):
            errors = self.task.errors(known["predictions"], known["target"])
            given = self.task.given(known["target"]) if self.task.classifies else None
            worst = metrics.worst_group_error(errors, known["nuisance"], given=given)
            measures["worst_group_error"] = worst
        return measures

    def configure_optimizers(self) -> Any:
        parameters = list(self.network.parameters())
        # Under mixed precision Lightning refuses to clip the gradients of a fused optimiser.
        clips = self._trainer is not None and self._trainer.gradient_clip_val
        fusable = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in parameters)
        return torch.optim.AdamW(
            parameters,
            fused=True if fusable and not clips else None,
            lr=self.hparams["learning_rate"],
            weight_decay=self.hparams["weight_decay"],
        )

    def setup(self, stage: str) -> None:
        keep_labels_exact(self.trainer)
        keep_last_checkpoint(self.trainer)
        read_streams_ahead(self.trainer)

    def on_train_start(self) -> None:
        self._random_states.on_train_start(self.trainer)
        # By now a checkpoint is restored, and each rank's loader gives its own share of the rows.
        self._held_out.on_train_start(self)

    def on_train_epoch_end(self) -> None:
        self._held_out.on_train_epoch_end(self)

    def on_train_end(self) -> None:
        self._held_out.on_train_end(self)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.training_loss(read_batch(batch))
        self.log_training({"loss": loss}, prog_bar=True)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(read_batch(batch), dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(read_batch(batch), dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The network's output, for whole batches or for inputs alone."""
        return run_network(self.network, read_inputs(batch))[0]

    def on_validation_epoch_end(self) -> None:
        self._log_metrics(self.trainer.val_dataloaders, "val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics(self.trainer.test_dataloaders, "test")

    def _evaluate(self, batch: Batch, loader_index: int) -> None:
        output, _ = run_network(self.network, batch.inputs)
        rows = {
            "losses": self.task_losses(output, batch.target),
            "predictions": self.task.predictions(output),
            "scores": widen(output),
            "target": batch.target,
            "nuisance": batch.nuisance,
        }
        self._evaluated[loader_index].append(to_host(rows))

    def _log_metrics(self, loaders: Any, stage: str) -> None:
        for index, (name, loader) in enumerate(name_loaders(loaders, stage)):
            rows = pool_rows(self.trainer, loader, self._evaluated.pop(index, []))
            if rows is None:
                continue
            watched = stage == "val" and not index
            estimates = self._held_out.observe(self, rows) if watched else {}
            rows["nuisance"] = self.declare_nuisance(rows["nuisance"])
            rows["scores"] = rows["scores"].reshape(len(rows["scores"]), -1)
            loss = rows["losses"].mean().item()
            # A run that has diverged is for the user's callbacks to stop, not for a metric's check.
            measures = {"loss": loss, **(self.measure(rows) if math.isfinite(loss) else {})}
            measures |= estimates
            self.log_dict({f"{name}/{k}": value for k, value in measures.items()}, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Weight averaging saves its copy of the module, which was made before the penalty's fit.
        checkpoint["state_dict"].update(self.recipe.state_dict(prefix="recipe."))
        self._held_out.on_save_checkpoint(self, checkpoint)
        self._random_states.on_save_checkpoint(self.trainer, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None:
            self._random_states.on_load_checkpoint(self.trainer, checkpoint)
            self._held_out.on_load_checkpoint(self, checkpoint)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Open the state dicts of 0.1.0 too, which hold the penalty and no recipe."""
        for key in [key for key in state if key.startswith(f"{prefix}penalty.")]:
            state[f"{prefix}recipe.{key.removeprefix(prefix)}"] = state.pop(key)
        state.setdefault(f"{prefix}recipe._extra_state", self.recipe.get_extra_state())
        super()._load_from_state_dict(state, prefix, *args)

    def on_fit_start(self) -> None:
        self._random_states.on_fit_start(self.trainer)


def known_rows(rows: dict[str, Any]) -> dict[str, Any]:
    """The rows whose nuisance is known; an empty dict if there are none."""
    known = ~parse(rows["nuisance"], "nuisance").numbers.isnan().any(1)
    if known.all() or not known.any():
        return rows if known.all() else {}
    nuisance, _, _ = read_known(rows["nuisance"], None)
    return {name: nuisance if name == "nuisance" else rows[name][known] for name in rows}


class DomainShiftModule(PenalizedModule):
    """Trains a network to ignore a shortcut or a domain, so that it holds up when that shifts.

    Logs `loss`, `mse` or `accuracy`, and `worst_group_error` for each evaluation loader, under
    the loader's key where they come in a dict. The arguments are those of `PenalizedModule`.

    Example:
        >>> module = DomainShiftModule(nn.Linear(4, 1), task="regression")
        >>> module.penalty.is_fitted  # Trainer.fit fits it
        False
    """


class FairnessModule(PenalizedModule):
    """Trains a network whose output tells nothing of a sensitive attribute, given the outcome.

    A binary classifier's output is penalised as a probability, which stretches the scores near
    the threshold, where decisions are made.

    Logs what `DomainShiftModule` does; for classifiers also `odds_gap` and `parity_gap`; and for
    regression and binary tasks `nuisance_r2`. The arguments are those of `PenalizedModule`.

    Example:
        >>> module = FairnessModule(nn.Linear(4, 1), task="binary", conditional=False)
        >>> module.given(torch.tensor([0, 1])) is None  # demographic parity ignores the outcome
        True
    """

    def penalized(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.hparams["task"] != "binary" or OUTPUT not in features:
            return features
        return features | {OUTPUT: widen(features[OUTPUT]).sigmoid()}

    def measure(self, rows: dict[str, Any]) -> dict[str, float]:
        measures = super().measure(rows)
        if not (rows := known_rows(rows)):
            return measures
        predictions, target, nuisance = rows["predictions"], rows["target"], rows["nuisance"]
        if self.task.classifies:
            measures["odds_gap"] = metrics.odds_gap(predictions, nuisance, given=target)
            measures["parity_gap"] = metrics.parity_gap(predictions, nuisance)
        if self.hparams["task"] != "multiclass":
            given = self.given(target)
            measures["nuisance_r2"] = metrics.nuisance_r2(rows["scores"], nuisance, given=given)
        return measures
