"""Lightning callbacks for a budget that is counted in steps."""

import math
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm


class StepBudget(Callback):
    """Lowers every learning rate along half a cosine, and stops after `steps` steps.

    With Lightning's own `max_steps`, a resumed run gets a stray batch and skips most of an epoch.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_start(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step >= self.steps:
            trainer.should_stop = True

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        factor = (1 + math.cos(math.pi * trainer.global_step / self.steps)) / 2
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = factor * group.setdefault("initial_lr", group["lr"])

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.on_train_start(trainer)


class SaveProgress(Callback):
    """Saves a checkpoint at the end, and after any epoch that leaves `interval` steps unsaved."""

    def __init__(self, path: Path, interval: int) -> None:
        self.path, self.interval, self.saved = path, interval, 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step >= self.saved + self.interval:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self.saved = trainer.global_step


class StepProgress(Callback):
    """One bar for the whole run, where Lightning's starts again with each short epoch."""

    bar: tqdm

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar = tqdm(
            desc="  training",
            total=self.steps,
            initial=trainer.global_step,
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 5,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
        del self.bar
