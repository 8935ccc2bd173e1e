"""Train one method on one task, then measure and audit it on rows that chose nothing."""

import inspect
import logging
import math
import re
import warnings
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningDataModule, Trainer, seed_everything
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from circe_torch import AutoWeight
from circe_torch.lightning import AuditCallback, DomainShiftModule, FairnessModule, PenalizedModule

from .callbacks import SaveProgress, StepBudget, StepProgress
from .data.task import Rows, Task
from .folder import CHECKPOINT
from .scoring import keep_model
from .settings import SettingsError

MODULES = {"domain_shift": DomainShiftModule, "fairness": FairnessModule}
VALIDATIONS = 25  # at most; a network that can memorise goes back to the best of them


def train(config: DictConfig, directory: Path, run: Any) -> dict[str, Any]:
    """Train, or go on from the checkpoint in `directory`; return metrics, audit and selection."""
    _quieten_lightning()
    seed_everything(config.seed, verbose=False)
    task = load_task(config)
    try:
        module = build_module(config, task)
    except (TypeError, ValueError) as error:
        raise SettingsError(f"cannot build method={config.method.name}: {error}") from error
    options = instantiate(config.trainer, _convert_="all")
    steps = options.pop("max_steps")
    epochs = steps * config.batch_size // len(task.train)
    options = {
        "max_epochs": -1,
        "check_val_every_n_epoch": max(1, math.ceil(epochs / VALIDATIONS)),
    } | options
    checkpoint = directory / CHECKPOINT
    callbacks: list[Callback] = [StepBudget(steps), SaveProgress(checkpoint, min(50, steps // 2))]
    if options.pop("enable_progress_bar"):
        callbacks.append(StepProgress(steps))
    logger = WandbLogger(experiment=run, save_dir=directory)
    trainer = _trainer(directory, logger=logger, callbacks=callbacks, **options)
    data = TaskData(task, config.batch_size, config.seed)
    trainer.fit(module, data, ckpt_path=checkpoint if checkpoint.exists() else None)
    if not all(weights.isfinite().all() for weights in module.network.parameters()):
        raise SettingsError("training diverged: lower optimizer.learning_rate or method.weight")

    keep_model(directory, module.network, task, OmegaConf.to_container(config.model, resolve=True))
    metrics, audit = evaluate(config, module.network, task, directory)
    run.log({**metrics, "audit/p_value": audit["p_value"]})
    weight = weight_of(config)
    return {
        "weight": weight,
        "selection": _selection(module, weight),
        "metrics": metrics,
        "audit": audit,
    }


def load_task(config: DictConfig) -> Task:
    """Call the data's `_target_`, asking for the oracle's training rows if the method is that."""
    load = instantiate(config.data, _partial_=True, _convert_="all")
    if config.method.oracle and "oracle" not in inspect.signature(load.func).parameters:
        raise SettingsError(
            f"method=oracle needs a shortcut to remove, and experiment={config.experiment} has none"
        )
    try:
        return load(oracle=True) if config.method.oracle else load()
    except (ValueError, OSError) as error:
        # The readers of files speak of "the drop-missing option", which here is a setting.
        message = re.sub(
            r"the ([a-z-]+) option", lambda m: f"data.{m[1].replace('-', '_')}", str(error)
        )
        raise SettingsError(message) from error


def weight_of(config: DictConfig) -> float | str | None:
    """`"auto"` or a number; `None` for a method with nothing to weigh."""
    method = config.method
    return method.weight if method.penalty or method.baseline else None


def build_module(config: DictConfig, task: Task) -> PenalizedModule:
    """A fresh network inside the Lightning module that trains it by the configured method."""
    network = instantiate(config.model, _partial_=True)(task.input_shape, task.outputs)
    method, weight = config.method, weight_of(config)
    options = {
        "weight": 1 if weight == "auto" else weight or 0,
        "layer": method.layer,
        "conditional": method.conditional,
        "nuisance_labels": task.nuisance_labels,
        **config.optimizer,
    }
    if method.baseline:
        return instantiate(method.baseline, _partial_=True)(network, task, **options)
    penalty = instantiate(method.penalty, _convert_="all")
    if weight == "auto":
        penalty = AutoWeight(penalty, tolerance=method.tolerance)
    return MODULES[config.goal](network, penalty, task=task.kind, **options)


def evaluate(
    config: DictConfig, network: nn.Module, task: Task, directory: Path
) -> tuple[dict[str, float], dict[str, Any]]:
    """Measure every method alike, in one process, and audit it on the test rows."""
    method = config.method
    module = MODULES[config.goal](
        network,
        task=task.kind,
        weight=0,
        conditional=method.conditional,
        nuisance_labels=task.nuisance_labels,
    )
    auditor = AuditCallback(method.layer, alpha=config.audit.alpha, seed=config.seed)
    trainer = _trainer(
        directory,
        accelerator=config.trainer.accelerator,
        precision=config.trainer.precision,
        devices=1,
        logger=False,
        callbacks=[auditor],
    )
    splits = {"test": task.test, "shifted": task.shifted, "val": task.validation}
    loaders = {name: loader(rows, config.batch_size) for name, rows in splits.items() if rows}
    if task.test.groups is not None:
        indices: Any = range(len(task.test))
        loaders["test"] = DataLoader(indices, config.batch_size, collate_fn=task.test.with_groups)
    trainer.test(module, loaders, verbose=False)
    metrics = {
        name: value.item()
        for name, value in sorted(trainer.callback_metrics.items())
        if name.partition("/")[0] in loaders and math.isfinite(value)
    }
    assert auditor.result is not None
    return metrics, auditor.result.to_dict()


class TaskData(LightningDataModule):
    """A task's loaders. The order of the rows depends on the seed and epoch, not on the method."""

    trainer: Trainer

    def __init__(self, task: Task, batch_size: int, seed: int) -> None:
        super().__init__()
        self.train, self.validation = task.train, task.validation
        self.batch_size, self.seed = batch_size, seed

    def train_dataloader(self) -> DataLoader:
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        sampler: DistributedSampler = DistributedSampler(self.train, ranks, rank, seed=self.seed)
        batch_size = min(len(self.train), self.batch_size)
        # A short last batch would give the penalty a far noisier step than all the others.
        return loader(self.train, max(1, batch_size // ranks), sampler=sampler, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return loader(self.validation, self.batch_size)


def loader(rows: Rows, batch_size: int, **options: Any) -> DataLoader:
    """Batches sliced straight from the tensors, which leaves nothing to collate."""
    return DataLoader(rows, batch_size, collate_fn=tuple, **options)


def _trainer(directory: Path, **options: Any) -> Trainer:
    defaults: dict[str, Any] = {
        "default_root_dir": directory,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        # Under Slurm a job is one task, which starts its own processes; submitit requeues it.
        "plugins": LightningEnvironment(),
    }
    return Trainer(**defaults | options)


def _selection(module: PenalizedModule, weight: float | str | None) -> str:
    """What chose the reported model, in words."""
    if weight is None:
        return "last step"
    if weight != "auto":
        return getattr(module, "selection", "last step; weight fixed beforehand")
    plan = module.recipe.fitted()
    step = "the step with the least val/shifted_loss" if plan.keep_best else "last step"
    corrected = ", corrected on the validation rows" if plan.correct else ""
    return f"{step}{corrected}; weight set by AutoWeight on the training batches"


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in ("many workers", "logging interval", "LeafSpec"):
        warnings.filterwarnings("ignore", f".*{advice}")
